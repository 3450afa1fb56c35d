"""One table of awkward inputs through all four doors, and through an operator.

NumPy and each framework are the oracles.
"""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._tools.matrix.grid import LAYOUTS, sample
from dlpack_bridge.conformance import Forged
from dlpack_bridge.conformance._frameworks import FRAMEWORKS
from tests.frameworks.natives import framework
from tests.support import aligned, need, read_only, release

IMMUTABLE = {"jax", "tensorflow", "mlx"}
UNWRITABLE = {
    "read-only": db.ReadOnlyError,
    **dict.fromkeys(
        ["broadcast", "overlapping", "misaligned", "record-field", "byte-swapped"], db.LayoutError
    ),
}


def matrix():
    return np.arange(1, 13, dtype="f").reshape(3, 4)


def cells_of(name):
    """Each layout that the framework can hold, as its tensor and a NumPy copy of the values."""
    library = framework(name)
    for layout_name, layout in LAYOUTS.items():
        if library.offers(layout, "float32"):
            given = sample(layout, "float32")
            yield layout_name, library.make(given), given.array.astype("f")


@pytest.mark.parametrize("name", sorted(FRAMEWORKS))
def test_every_layout_of_every_framework_as_an_input(door, name):
    library, cells = framework(name), list(cells_of(name))
    assert cells
    for layout, x, values in cells:
        for result, expected in (door.doubled(x), values + values), (door.packed(x), values):
            assert type(result).__module__.split(".")[0] == type(x).__module__.split(".")[0]
            found = library.read(library.use(result))
            np.testing.assert_array_equal(found.astype("f"), expected, layout, strict=True)


@pytest.mark.parametrize("name", sorted(FRAMEWORKS))
def test_every_layout_of_every_framework_as_an_output(door, name):
    library = framework(name)
    for layout, out, values in cells_of(name):
        is_immutable = name in IMMUTABLE or (
            name == "pyarrow" and not getattr(out, "is_mutable", 0)
        )
        refusal = db.ReadOnlyError if is_immutable else UNWRITABLE.get(layout)
        if refusal:
            with pytest.raises(refusal):
                door.count_into(out)
        else:
            door.count_into(out)
            values = np.arange(values.size).reshape(values.shape)
        np.testing.assert_array_equal(library.read(out), values, layout)


def torch_matrix(**keywords):
    return need("torch").tensor(matrix(), **keywords)


def negated():
    return need("torch").complex(torch_matrix(), -torch_matrix()).conj().imag


def frame():
    return need("pandas").DataFrame(dict(enumerate(matrix().T)), copy=False)


def shrunk():
    x = need("torch").zeros(6, 4)[3:]
    x.untyped_storage().resize_(x.nbytes)
    return x


# Each has the values of `matrix()`. Its row gives the error as an input, if any, and as an output.
WRONG_DTYPE = "wrong dtype"
TABLE = {
    "read-only": (lambda: read_only(matrix()), None, db.ReadOnlyError),
    "a read-only buffer": (lambda: memoryview(read_only(matrix())), None, db.ReadOnlyError),
    "big-endian": (lambda: matrix().astype(">f"), None, db.LayoutError),
    "misaligned": (lambda: aligned(matrix(), 2), None, db.LayoutError),
    "negated": (negated, None, db.LayoutError),
    "a frame": (frame, None, db.BridgeError),
    "requires grad": (lambda: torch_matrix(requires_grad=True), db.BridgeError, db.BridgeError),
    "sparse": (lambda: torch_matrix().to_sparse(), db.BridgeError, db.BridgeError),
    "masked": (lambda: np.ma.masked_equal(matrix(), 2), db.BridgeError, db.BridgeError),
    "past its storage": (shrunk, db.BridgeError, db.BridgeError),
    "invalid": (lambda: Forged(shape=(-3, 4)), db.InvalidTensorError, db.InvalidTensorError),
    "one axis": (lambda: matrix().ravel(), db.LayoutError, db.LayoutError),
    "0-d": (lambda: np.ones((), "f"), db.LayoutError, db.LayoutError),
    "on a GPU": (lambda: Forged(shape=(3, 4), device=(2, 0)), db.DeviceError, db.DeviceError),
    "float64": (lambda: matrix().astype("d"), WRONG_DTYPE, WRONG_DTYPE),
    "conjugated": (lambda: (torch_matrix() + 1j).conj(), WRONG_DTYPE, WRONG_DTYPE),
    "objects": (lambda: matrix().astype(object), WRONG_DTYPE, WRONG_DTYPE),
    "text": (lambda: "a matrix", TypeError, TypeError),
    "None": (lambda: None, TypeError, TypeError),
}


def raises(door, error):
    if error is not WRONG_DTYPE:
        return pytest.raises(error, check=lambda raised: type(raised) is not db.DTypeError)
    if "bind" in door.__name__:
        return pytest.raises(TypeError, match=r"Tensor\[dtype=float32, shape=\(\*, \*\)")
    return pytest.raises(db.DTypeError)


@pytest.mark.parametrize("row", TABLE)
def test_an_awkward_input(door, row):
    make, error, _ = TABLE[row]
    x, out = make(), np.zeros((3, 4), "f")
    if error:
        with raises(door, error):
            door.axpy(2, x, matrix(), out)
    else:
        door.axpy(2, x, matrix(), out)
    np.testing.assert_array_equal(out, 0 if error else 3 * matrix())


@pytest.mark.parametrize("row", TABLE)
def test_an_awkward_output(door, row):
    make, _, error = TABLE[row]
    out = make()
    with raises(door, error):
        door.axpy(2, matrix(), matrix(), out)


def compiled(function):
    need("torch").compiler.reset()
    return need("torch").compile(lambda *args: function(*args), backend="aot_eager")


def refused(error, name):
    error = db.DTypeError if error is WRONG_DTYPE else error
    return pytest.raises(error, match=f"argument '{name}'")


@pytest.mark.parametrize("name", sorted(FRAMEWORKS))
def test_every_layout_of_every_framework_through_an_operator(wrapped, name):
    library, doubled = framework(name), wrapped.doubled
    compiler = {"torch": compiled, "jax": lambda function: need("jax").jit(function)}.get(name)
    for layout, x, values in cells_of(name):
        # An old JAX misreads a permuted array in any jitted function.
        is_misread = name == "jax" and release("jax") < (0, 5, 1)
        is_misread = is_misread and not db.from_dlpack(x).layout.matches("C")
        for result in doubled(x), *([compiler(doubled)(x)] if compiler and not is_misread else []):
            assert type(result).__module__.split(".")[0] == type(x).__module__.split(".")[0]
            found = library.read(library.use(result))
            np.testing.assert_array_equal(found.astype("f"), values + values, layout, strict=True)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["numpy", "torch", "torch.compile", "jax.jit"])
@pytest.mark.parametrize("row", TABLE)
def test_an_awkward_input_of_an_operator(wrapped, row, how):
    make, error, _ = TABLE[row]
    x, axpy = make(), wrapped.axpy
    if row == "requires grad" and how != "jax.jit":  # an operator takes it, and asks for a vjp
        error, x = None, x.detach() if how == "torch.compile" else x
    if row == "objects" and how == "jax.jit":  # JAX takes them as it takes a list
        error = None
    call = {
        "numpy": lambda: axpy(2, x, matrix()),
        "torch": lambda: axpy(2, x, torch_matrix()),
        "torch.compile": lambda: compiled(axpy)(2, x, torch_matrix()),
        "jax.jit": lambda: need("jax").jit(lambda y: axpy(2, x, y))(matrix()),
    }[how]
    if error:
        with refused(error, "x"):
            call()
    else:
        assert call().tolist() == (3 * matrix()).tolist()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("how", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("row", TABLE)
def test_an_awkward_output_of_an_operator(wrapped, row, how):
    make, _, error = TABLE[row]
    if how is compiled and row == "read-only":
        pytest.skip("Dynamo makes the array writable before it calls us")
    is_pytorchs = how is compiled and row == "past its storage"  # its graph clones the argument
    with (
        pytest.raises(RuntimeError, match="out of bounds") if is_pytorchs else refused(error, "out")
    ):
        how(wrapped.axpy_into)(2, torch_matrix(), torch_matrix(), make())


def test_a_refusal_gives_found_and_needed(door):
    with pytest.raises(db.LayoutError, match="found 1 dimensions, needed 2"):
        door.axpy_new(1, np.ones(3, "f"), matrix())
    with pytest.raises(db.LayoutError, match=r"4-byte alignment of float32; writes .* be lost"):
        door.count_into(aligned(matrix(), 2))
    with pytest.raises(db.BridgeError, match="requires grad"):
        door.doubled(torch_matrix(requires_grad=True))


def test_a_conjugated_view_arrives_resolved(door):
    x = (torch_matrix() + 1j).conj()
    assert door.describe(x)[0] != x.data_ptr()
    assert door.describe(x.conj())[0] == x.data_ptr()


@pytest.mark.parametrize("make", [np.asarray, lambda array: need("torch").from_numpy(array)])
def test_an_output_that_shares_memory_with_an_input(door, make):
    array = np.arange(32, dtype="f").reshape(4, 8)
    before, base = array.copy(), make(array)
    for x, out in (base[:3], base[1:]), (base[:, :4], base[:, :4].T), (base[:, :4], base[:, ::2]):
        with pytest.raises(db.LayoutError, match="memory that another tensor shares"):
            door.axpy(2, x, np.ones(x.shape, "f"), out)
    np.testing.assert_array_equal(array, before)
    door.axpy(2, base[:, ::2], base[:, ::2], base[:, 1::2])
    np.testing.assert_array_equal(array[:, 1::2], 3 * before[:, ::2])
    door.axpy(-1, base, base, base)
    assert not array.any()


def test_what_complies_is_shared_and_comes_back_itself(door):
    for x in matrix(), torch_matrix(), db.from_dlpack(matrix()):
        with db.track_copies() as copies:
            assert door.packed(x) is x
        assert (door.describe(x), len(copies)) == ((db.from_dlpack(x).data_ptr, 1, 0), 0)
    with db.track_copies() as copies:
        assert door.packed(matrix().T).flags.c_contiguous
    assert [(copy.nbytes, copy.filename) for copy in copies] == [(48, __file__)]


@pytest.mark.parametrize(
    ("make", "answer"),
    [
        (db.from_dlpack, db.Tensor),
        (db.to_dlpack, db.Tensor),
        (memoryview, np.ndarray),
        (lambda array: need("pandas").DataFrame(array), np.ndarray),
    ],
)
def test_a_source_of_no_framework_is_answered(door, make, answer):
    for kernel, factor in (door.doubled, 2), (door.packed, 1):
        result = kernel(make(matrix()))
        assert type(result) is answer
        np.testing.assert_array_equal(result, factor * matrix())


def test_autograd_notices_a_write_even_to_a_part(door):
    weights, saved = torch_matrix(requires_grad=True), torch_matrix()
    loss = (weights * saved).sum()
    door.doubled(saved)
    loss.backward(retain_graph=True)
    door.count_into(saved[1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_without_grad_mode_a_parameter_is_taken(door):
    torch, weights = need("torch"), torch_matrix(requires_grad=True)
    with torch.no_grad():
        door.axpy(1, weights, weights, weights)
    with torch.inference_mode():
        out = torch.zeros(3, 4)
        door.axpy(1, weights, weights, out)
    np.testing.assert_array_equal(out, 4 * matrix())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_trace_that_cannot_see_the_kernel_is_refused(door):
    with pytest.raises(db.BridgeError, match="tracing"):
        need("torch").jit.trace(lambda x: door.doubled(x) + x, torch_matrix(), check_trace=False)
