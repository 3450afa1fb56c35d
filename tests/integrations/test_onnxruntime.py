import gc
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.integrations.onnxruntime import run
from tests.support import aligned, need, read_only, run_child

X = np.arange(12, dtype=np.float32).reshape(3, 4)
LAYOUTS = {
    "row-major": lambda a: a.copy(),
    "column-major": np.asfortranarray,
    "sliced": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "misaligned": lambda a: aligned(a, 1),
}


def session_of(graph):
    onnx, ort = need("onnx"), need("onnxruntime")
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + graph)
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def session():
    return session_of("""
        model (float[n, 4] x, float[n, 4] y) => (float[n, 4] total, float[4, n] flipped) {
            total = Add(x, y)
            flipped = Transpose(x)
        }""")


def test_binding_a_raw_pointer_is_wrong_without_us(session):
    x = np.asfortranarray(X)
    binding = session.io_binding()
    for name in "xy":
        binding.bind_input(name, "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("total")
    session.run_with_iobinding(binding)
    assert not np.array_equal(binding.copy_outputs_to_cpu()[0], X + X)


@pytest.mark.parametrize("destination", LAYOUTS)
@pytest.mark.parametrize("source", LAYOUTS)
def test_any_layout_in_and_out(session, source, destination):
    out = LAYOUTS[destination](np.zeros_like(X))
    results = run(session, {"x": LAYOUTS[source](X), "y": X * 10}, {"flipped": None, "total": out})
    assert list(results) == ["flipped", "total"]
    np.testing.assert_array_equal(out, X * 11)
    np.testing.assert_array_equal(results["flipped"], X.T)
    assert results["total"].data_ptr == out.ctypes.data


def test_frameworks_mix(session):
    torch, jnp = need("torch"), need("jax.numpy")
    x = torch.tensor(X.T.copy(), requires_grad=True).T
    total, flipped = torch.zeros(3, 4), torch.zeros(3, 4).T
    run(session, {"x": x, "y": jnp.asarray(X)}, {"total": total, "flipped": flipped})
    np.testing.assert_array_equal(total.numpy(), X + X)
    np.testing.assert_array_equal(flipped.numpy(), X.T)
    with pytest.raises(db.ReadOnlyError, match="output 'total'"):
        run(session, {"x": X, "y": X}, {"total": jnp.asarray(X)})
    with pytest.raises(db.BridgeError, match=r"output 'total'.*grad"):
        run(session, {"x": X, "y": X}, {"total": x})


class Spy:
    """A real session, which notes the addresses that are bound when it runs."""

    def __init__(self, session):
        self.session, self.inputs, self.outputs = session, {}, None

    def __getattr__(self, name):
        return getattr(self.session, name)

    def io_binding(self):
        binding = self.session.io_binding()
        bind = binding.bind_ortvalue_input

        def note(name, value):
            self.inputs[name] = value.data_ptr()
            bind(name, value)

        binding.bind_ortvalue_input = note
        return binding

    def run_with_iobinding(self, binding, options):
        self.session.run_with_iobinding(binding, options)
        self.outputs = [value.data_ptr() for value in binding.get_outputs()]


@pytest.mark.parametrize("copy", [None, False, True])
def test_row_major_memory_is_bound_in_place(session, copy):
    spy, out = Spy(session), np.zeros((5, 4), np.float32)
    run(spy, {"x": X, "y": read_only(X)}, {"total": out[1:4]}, copy=copy)
    shared = [address == X.ctypes.data for address in spy.inputs.values()]
    assert [*shared, spy.outputs == [out[1:].ctypes.data]] == [not copy] * 3
    np.testing.assert_array_equal(out, np.pad(X + X, [(1, 1), (0, 0)]))


def test_copy_false_raises_before_the_model_runs(session):
    spy, other = Spy(session), np.asfortranarray(X)
    with pytest.raises(db.CopyRequiredError, match=r"input 'y'.*strides \(1, 3\)"):
        run(spy, {"x": X, "y": other}, copy=False)
    with pytest.raises(db.CopyRequiredError, match=r"output 'total'.*strides \(1, 3\)"):
        run(spy, {"x": X, "y": X}, {"total": other}, copy=False)
    assert spy.outputs is None


def test_an_output_may_overwrite_an_input(session):
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    expected = x.T.copy()
    with pytest.raises(db.CopyRequiredError, match="shares memory with input 'x'"):
        run(session, {"x": x, "y": x}, {"flipped": x}, copy=False)
    run(session, {"x": x, "y": x}, {"flipped": x})
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("copy", [None, True])
def test_autograd_notices_an_overwritten_destination(session, copy):
    torch = need("torch")
    weight, out = torch.ones(3, 4, requires_grad=True), torch.zeros(3, 4)
    loss = (weight * out).sum()
    run(session, {"x": X, "y": X}, {"total": out}, copy=copy)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_mlx_destination_changes_alone(session):
    mx = need("mlx.core")
    out = mx.array(X)
    twin, pending = mx.array(out), out + 1
    results = run(session, {"x": X, "y": X}, {"total": out})
    assert out.tolist() == results["total"].tolist() == (2 * X).tolist()
    assert (twin.tolist(), pending.tolist()) == (X.tolist(), (X + 1).tolist())
    with pytest.raises(db.LayoutError, match="output 'total'"):
        run(session, {"x": X, "y": X}, {"total": mx.broadcast_to(mx.zeros(4), (3, 4))})


def test_outputs_may_interleave_but_not_overlap(session):
    x, both = np.arange(16, dtype=np.float32).reshape(4, 4), np.zeros((4, 4, 2), np.float32)
    run(session, {"x": x, "y": x}, {"total": both[..., 0], "flipped": both[..., 1]})
    np.testing.assert_array_equal(both, np.stack([x + x, x.T], -1))
    for out in (x.copy(), both[..., 0]):
        with pytest.raises(db.LayoutError, match="'flipped': it shares memory with output 'total'"):
            run(session, {"x": x, "y": x}, {"total": out, "flipped": out.T})


def test_results_are_never_overwritten_and_outlive_the_session():
    printed = run_child("""
        import gc
        from tests.integrations.test_onnxruntime import run, session_of
        session = session_of("m (float[n] x) => (float[n] y) { y = Neg(x) }")
        results = [run(session, {"x": np.full(1 << 20, i, "f")})["y"] for i in range(4)]
        del session
        gc.collect()
        litter = [np.full(1 << 20, 9, "f") for _ in range(8)]
        print([np.unique(y).tolist() for y in results])
    """)
    assert printed == "[[-0.0], [-1.0], [-2.0], [-3.0]]"


def test_neither_the_session_nor_an_input_is_kept_alive():
    session, x = session_of("m (float[n] x) => (float[n] y) { y = Neg(x) }"), np.ones(3, "f")
    references = weakref.ref(session), weakref.ref(x)
    result = run(session, {"x": x})
    del session, x
    gc.collect()
    assert all(reference() is None for reference in references)
    np.testing.assert_array_equal(result["y"], [-1, -1, -1])


def test_a_returned_input_or_constant_is_not_shared():
    session = session_of("""
        m (float[2] x) => (float[2] x, float[2] same, float[2] c) <float[2] c = {5, 6}> {
            same = Identity(x)
        }""")
    x = np.array([1, 2], np.float32)
    for result in run(session, {"x": read_only(x)}).values():
        np.asarray(result)[:] = 0
    outputs = {name: np.zeros(2, np.float32) for name in ("x", "same", "c")}
    run(session, {"x": x}, outputs)
    assert [out.tolist() for out in outputs.values()] == [[1, 2], [1, 2], [5, 6]]


@pytest.mark.parametrize(
    ("onnx_type", "dtype"),
    [
        *((name, name) for name in ("bool", "int8", "uint16", "int64", "float16", "bfloat16")),
        ("double", "float64"),
        ("float8e4m3fn", "float8_e4m3fn"),
        ("float8e5m2fnuz", "float8_e5m2fnuz"),
    ],
)
def test_dtypes(onnx_type, dtype):
    need("ml_dtypes")
    session = session_of(f"m ({onnx_type}[a, b] x) => (float[a, b] y) {{ y = Cast<to=1>(x) }}")
    x = (X % 3).astype(dtype).T
    np.testing.assert_array_equal(run(session, {"x": x})["y"], x.astype(np.float32))
    session = session_of(f"m ({onnx_type}[a, b] x) => ({onnx_type}[a, b] y) {{ y = Identity(x) }}")
    result = np.asarray(run(session, {"x": x})["y"])
    assert (result.dtype, result.tobytes()) == (x.dtype, x.tobytes())


def test_empty_scalar_and_overridden_inputs(session):
    torch = need("torch")
    empty = torch.zeros(0, 4)
    results = run(session, {"x": empty, "y": empty}, {"total": empty, "flipped": None})
    assert [result.shape for result in results.values()] == [(0, 4), (4, 0)]
    scale = session_of("m (float x, float k) => (float y) <float k = {2}> { y = Mul(x, k) }")
    assert np.asarray(run(scale, {"x": np.float32(3)}, ["y"])["y"]) == 6
    assert np.asarray(run(scale, {"x": np.float32(3), "k": np.float32(5)})["y"]) == 15


def on_device(array):
    return db.from_pointer(4096, array.shape, array.dtype, device="vulkan:0")


@pytest.mark.parametrize(
    ("inputs", "outputs", "error", "message"),
    [
        ({"x": X}, None, ValueError, r"also needs the inputs \['y'\]"),
        ({"x": X, "z": X}, None, ValueError, r"input 'z'.*it has \['x', 'y'\]"),
        ({"x": X, "y": X.astype("d")}, None, db.DTypeError, "input 'y'.*float64.*float32"),
        ({"x": X, "y": X.T}, None, db.LayoutError, r"input 'y'.*\(4, 3\)"),
        ({"x": X, "y": X.tolist()}, None, db.DTypeError, "input 'y'.*float64.*float32"),
        ({"x": X, "y": "text"}, None, TypeError, "input 'y'.*found str"),
        ({"x": X, "y": on_device(X)}, None, db.DeviceError, "input 'y'.*vulkan:0"),
        ([X, X], None, TypeError, "map names to tensors"),
        (None, "total", TypeError, r"pass \['total'\]"),
        (None, [], ValueError, "no output"),
        (None, ["sum"], ValueError, r"output 'sum'.*it has \['total', 'flipped'\]"),
        (None, {"total": np.zeros((3, 4))}, db.DTypeError, "output 'total'.*float64"),
        (None, {"total": np.zeros((3, 5), "f")}, db.LayoutError, r"output 'total'.*\(3, 5\)"),
        (None, {"total": np.zeros((4, 2), "f").T}, db.LayoutError, r"\(2, 4\), needed.*\(3, 4\)"),
        (None, {"total": np.zeros((2, 4), "f")}, RuntimeError, r"(?s)\{2,4\}.*\{3,4\}"),
        (None, {"total": read_only(X)}, db.ReadOnlyError, "output 'total'"),
    ],
)
def test_bad_input(session, inputs, outputs, error, message):
    with pytest.raises(error, match=message):
        run(session, inputs or {"x": X, "y": X}, outputs)


def test_what_is_no_session_or_no_tensor():
    with pytest.raises(TypeError, match="InferenceSession, found str"):
        run("model.onnx", {})
    session = session_of("m (float[n] x) => (string[n] y) { y = Cast<to=8>(x) }")
    with pytest.raises(db.DTypeError, match=r"output 'y'.*tensor\(string\).*session.run"):
        run(session, {"x": X[0]})
