"""A sparse, ragged or quantized tensor passes to its own framework, and is refused for others."""

import dataclasses
import sys
import types

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.testing import assert_close
from tests.frameworks.unstrided_tensors import CASES, DENSE, JAX, TORCH
from tests.support import need, run_child, since

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::dlpack_bridge.BridgeWarning")
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def made(name, dense=DENSE):
    return CASES[name].make(dense)


def other_than(case):
    return need("torch" if case.framework == "numpy" else "numpy").__name__


def cured(error, tensor):
    """Runs the expression that the error ends with."""
    need("scipy.sparse")
    names = {name: sys.modules.get(name) for name in ("numpy", "scipy", "torch", "onnxruntime")}
    names |= {"tf": sys.modules.get("tensorflow"), "tensor": tensor}
    names |= {"min_range": 0, "max_range": 127.5, "number_of_rows": 2}
    return db.convert(eval(str(error).rpartition(" pass ")[2], names), "numpy", detach=True)


def dense_of(tensor):
    with pytest.raises(db.BridgeError, match="has no strided memory") as refusal:
        db.convert(tensor, db.Tensor, detach=True)
    return cured(refusal.value, tensor)


@dataclasses.dataclass
class Graph:
    edges: object
    features: object


@each_case
def test_it_passes_unchanged_to_its_own_framework(case):
    x, to = case.make(DENSE), case.framework
    for keywords in {}, {"copy": False}, {"device": "cpu"}, {"narrow": True}:
        assert db.convert(x, to, **keywords) is x
        assert db.explain(x, to, **keywords).action == "share"
    result = db.convert_tree({"a": [x], "graph": Graph(x, DENSE)}, to)
    assert result["a"][0] is x
    assert result["graph"].edges is x
    assert type(result["graph"].features) is type(db.convert(DENSE, to))
    assert db.convert_tree(x, to) is x
    assert db.wrap(lambda tree: tree["a"], to)({"a": x}) is x


@each_case
def test_any_other_use_is_refused_with_a_cure_that_works(case, tmp_path):
    x, to = case.make(DENSE), other_than(case)
    calls = [
        ("^this", lambda: db.convert(x, to)),
        ("^this", lambda: db.convert(x, to, dtype="float64", copy=True)),
        ("^this", lambda: db.from_dlpack(x)),
        ("^this", lambda: db.to_dlpack(x)),
        ("^this", lambda: db.require(x, "C")),
        ("this", lambda: db.convert([x, x], to)),
        (r"^at obj\['a'\]\[1\]: ", lambda: db.convert_tree({"a": [DENSE, x]}, to)),
        (r"^at obj\.edges: ", lambda: db.convert_tree(Graph(x, 1), to, dtype="float16")),
        ("'a'", lambda: db.save(tmp_path / "file", {"a": x})),
        (r"argument 0\[0\]: ", lambda: db.wrap(lambda a: a, to)([x])),
        ("result", lambda: db.wrap(lambda a: x, case.framework)(db.convert(DENSE, to))),
    ]
    for where, call in calls:
        with pytest.raises(db.BridgeError, match=f"{where}.*no strided memory") as refusal:
            call()
        np.testing.assert_array_equal(cured(refusal.value, x), DENSE, strict=True)
    action, (reason,) = db.explain(x, to)
    assert action == "refuse"
    assert cured(reason, x).tolist() == DENSE.tolist()


@pytest.mark.parametrize("name", ["dok_array", "torch to_sparse_coo", "jax BCOO", "tf ragged"])
def test_no_spec_takes_one(name):
    x = made(name)
    with pytest.raises(db.BridgeError, match="argument 'a': this") as refusal:
        db.accepts(a=db.Spec("C"))(lambda a: a)(x)
    assert cured(refusal.value, x).tolist() == DENSE.tolist()


@pytest.mark.parametrize("name", ["dok_matrix", "csr_array", "torch jagged", "tf sparse"])
def test_assert_close_names_the_cure(name):
    x = made(name)
    with pytest.raises(db.BridgeError, match=r"actual\[0\]: this") as refusal:
        assert_close([x], [DENSE])
    assert_close([cured(refusal.value, x)], [DENSE])


@pytest.mark.parametrize("name", JAX)
def test_assert_close_compares_what_two_of_jaxs_store(name):
    assert_close({"a": made(f"jax {name}")}, {"a": made(f"jax {name}")})
    with pytest.raises(AssertionError, match="4 of 4 values"):
        assert_close(made(f"jax {name}"), made(f"jax {name}", 2 * DENSE))


@each_case
def test_copy_and_dtype_are_met_or_refused(case):
    x, to = case.make(DENSE), case.framework
    dtype = "float64" if to == "numpy" else "float16"
    for is_met, keywords in (case.has_copy, {"copy": True}), (case.has_cast, {"dtype": dtype}):
        assert db.explain(x, to, **keywords).action == ("copy" if is_met else "refuse")
        if not is_met:
            with pytest.raises(db.BridgeError, match=f"drop {next(iter(keywords))}=") as refusal:
                db.convert(x, to, **keywords)
            assert cured(refusal.value, x).tolist() == DENSE.tolist()
            continue
        with db.track_copies() as copies:
            result = db.convert(x, to, **keywords)
        assert result is not x
        assert type(result) is type(x)
        assert getattr(result, "layout", None) == getattr(x, "layout", None)
        assert sum(copy.nbytes for copy in copies) > 0
        expected = DENSE.astype(keywords.get("dtype", "float32"))
        np.testing.assert_array_equal(dense_of(result), expected, strict=True)
    np.testing.assert_array_equal(dense_of(x), DENSE, strict=True)
    assert dense_of(db.convert(x, to, detach=True)).tolist() == DENSE.tolist()


@each_case
def test_keywords_that_cannot_be_met(case):
    x, to = case.make(DENSE), case.framework
    with pytest.raises(db.LayoutError, match="drop order=") as refusal:
        db.convert(x, to, order="C")
    assert cured(refusal.value, x).tolist() == DENSE.tolist()
    with pytest.raises(db.BridgeError, match="drop stream="):
        db.convert(x, to, stream=1)
    with pytest.raises(db.DeviceError):
        db.convert(x, to, device="cuda:99")
    with pytest.raises(db.CopyRequiredError if case.has_cast else db.DTypeError):
        db.convert(x, to, dtype="int8", copy=False)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.has_cast])
def test_a_cast_checks_the_values(name):
    with pytest.raises(db.DTypeError, match=r"stored values: the value (150|200|300|400)\b"):
        db.convert(made(name, DENSE * 100), CASES[name].framework, dtype="int8")


def twice(name, value):
    """A 1 x 2 matrix that stores its first element as two of `value`."""
    values, zeros, ends = np.full(2, value, "float32"), np.zeros(2, "int32"), np.int32([0, 2])
    pairs, shape = np.zeros((2, 2), "int32"), (1, 2)
    library, _, form = name.partition(" ")
    if library == "scipy":
        indices = [(zeros, zeros)] if form == "coo_array" else [zeros, ends]
        return "numpy", getattr(need("scipy.sparse"), form)((values, *indices), shape)
    if library == "jax":
        indices = {"BCOO": [pairs], "COO": [zeros, zeros], "CSC": [zeros, np.int32([0, 2, 2])]}
        parts = map(need("jax.numpy").array, [values, *indices.get(form, [zeros, ends])])
        return "jax", getattr(need("jax.experimental.sparse"), form)((*parts,), shape=shape)
    if library == "tensorflow":
        tf = need(library)
        rows = tf.constant([[value, 0.0]] * 2)
        return library, tf.IndexedSlices(rows, tf.constant(zeros), tf.constant(shape))
    maker = need(library) if library == "torch" else need(library).sparse
    return library, maker.sparse_coo_tensor(pairs.tolist(), values, shape)


@pytest.mark.parametrize(
    "name",
    ["scipy coo_array", "scipy csr_array", "torch", "tensorflow", "paddle"]
    + [f"jax {form}" for form in JAX],
)
def test_values_for_one_element_are_added_up_before_a_cast(name):
    to, x = twice(name, 0.75)
    assert dense_of(db.convert(x, to, dtype="int32")).tolist() == [[1, 0]]
    to, x = twice(name, 100)
    with pytest.raises(db.DTypeError, match="the value 200"):
        db.convert(x, to, dtype="int8")


@pytest.mark.parametrize("keywords", [{"copy": True}, {"copy": True, "dtype": "float64"}])
def test_a_copy_shares_nothing(keywords):
    x = made("csr_array")
    result = db.convert(x, "numpy", **keywords)
    result.data[:], result.indices[:] = 9, 0
    assert x.toarray().tolist() == DENSE.tolist()
    x = made("torch to_sparse_csr")
    result = db.convert(x, "torch", **keywords)
    result.values().zero_(), result.col_indices().zero_()
    assert x.to_dense().tolist() == DENSE.tolist()


def test_a_copy_counts_only_the_stored_values():
    x = need("scipy.sparse").coo_array(([1.0], ([0], [0])), (10**9, 10**9))
    with db.track_copies() as copies:
        db.convert(x, "numpy", copy=True), db.convert(x, "numpy", dtype="float32")
    assert [copy.nbytes for copy in copies] == [8, 4]


def test_scipy_is_not_given_a_dtype_that_it_lacks():
    x = made("csr_array")
    with pytest.raises(db.DTypeError, match=r"^at obj\[0\]: .*cannot be cast to float16"):
        db.convert_tree([x], "numpy", dtype="float16")


@pytest.mark.parametrize("name", ["dok_array", "torch to_sparse_csr", "jax BCOO", "tf sparse"])
def test_a_tree_casts_it_by_the_kind_of_its_values(name):
    x, to = made(name), CASES[name].framework
    assert db.convert_tree([x], to, dtype="int16")[0] is x  # although its indices are integers
    result = db.convert_tree([x, x], to, dtype={"float32": "int32"})
    assert result[0] is result[1]
    np.testing.assert_array_equal(dense_of(result[0]), DENSE.astype("int32"), strict=True)


@pytest.mark.parametrize("name", ["torch quantized", "tf quantized"])
def test_a_quantized_dtype_is_of_no_kind(name):
    x, to = made(name), CASES[name].framework
    for dtype in "float16", "int32":
        assert db.convert_tree([x], to, dtype=dtype)[0] is x
    assert db.convert(x, to, copy=True).dtype == x.dtype


@pytest.mark.parametrize("name", ["ort value", "ort csr", "torch subclass"])
def test_a_tree_does_not_skip_a_cast_that_it_cannot_make(name):
    x, to = made(name), CASES[name].framework
    assert db.convert_tree([x], to, dtype="float32")[0] is x
    assert db.convert_tree([x], to, dtype="int8")[0] is x
    with pytest.raises(db.DTypeError, match=r"^at obj\[0\]: .*cannot be cast"):
        db.convert_tree([x], to, dtype="float16")


def test_a_subclass_that_ignores_a_cast_is_found_out():
    x = made("torch subclass")
    del type(x).dequantize
    with pytest.raises(db.DTypeError, match="keeps its dtype"):
        db.convert(x, "torch", dtype="float64")


@pytest.mark.parametrize("name", [*TORCH[:2], "to_mkldnn", "nested", "jagged"])
def test_torch_keeps_the_gradient_of_a_cast(name):
    torch, x = need("torch"), made(f"torch {name}").requires_grad_()
    result = db.convert(x, "torch", dtype="bfloat16" if name == "to_mkldnn" else "float64")
    dense = torch.cat(result.unbind()) if result.is_nested else result.to_dense()
    (dense * dense).sum().backward()
    assert dense_of(x.grad).tolist() == (2 * DENSE).tolist()
    assert not db.convert(x, "torch", dtype="float16", detach=True).requires_grad
    with pytest.raises(db.BridgeError, match="argument 0: this torch"):
        db.wrap(np.sin, "numpy")(x)


def test_a_cast_jagged_tensor_has_the_rows_of_its_source():
    since("torch", 2, 6)
    x = made("torch jagged")
    result = db.convert(x, "torch", dtype="float64")
    assert result.shape == x.shape
    assert result.to_padded_tensor(0.0).tolist() == DENSE.tolist()


@pytest.mark.parametrize("keywords", [{"copy": True}, {"dtype": "float64"}])
def test_paddle_keeps_the_gradient(keywords):
    x = made("paddle coo")
    x.stop_gradient = False
    dense = db.convert(x, "paddle", **keywords).to_dense()
    (dense * dense).sum().backward()
    assert x.grad.to_dense().tolist() == (2 * DENSE).tolist()
    assert db.convert(x, "paddle", detach=True).stop_gradient
    _, x = twice("paddle", 0.75)
    x.stop_gradient = False
    assert db.convert(x, "paddle", dtype="int32").to_dense().tolist() == [[1, 0]]


def test_under_jaxs_transforms():
    jax, x = need("jax"), made("jax BCOO")

    def total(scale, **keywords):
        return db.convert_tree([x * scale], "jax", **keywords)[0].todense().sum().astype("float32")

    assert jax.jit(jax.grad(lambda scale: total(scale, dtype="float16")))(1.0) == DENSE.sum()
    assert jax.grad(total)(1.0, detach=True) == 0


def test_under_tensorflows_tape_and_graph():
    tf = need("tensorflow")

    def gradient(values, **keywords):
        with tf.GradientTape() as tape:
            tape.watch(values)
            x = tf.RaggedTensor.from_row_lengths(values, [2, 0])
            total = tf.reduce_sum(db.convert(x, "tensorflow", **keywords))
        return tape.gradient(total, values)

    for run in gradient, tf.function(gradient, autograph=False):
        for keywords in {}, {"copy": True}, {"dtype": "float64"}:
            assert run(tf.ones(2), **keywords).numpy().tolist() == [1, 1]
        assert run(tf.ones(2), detach=True) is None


def test_tensorflows_other_composites():
    tf = need("tensorflow")
    words = tf.ragged.constant([["a"], []])
    assert db.convert(words, "tensorflow") is words
    assert db.convert(words, "tensorflow", copy=True).to_list() == [[b"a"], []]
    data = tf.data.Dataset.range(2)
    assert db.convert_tree([data], "tensorflow", dtype="float16")[0] is data
    with pytest.raises(db.BridgeError, match="cannot be copied"):
        db.convert(data, "tensorflow", copy=True)
    with pytest.raises(db.BridgeError, match="expand_composites"):
        db.convert(data, "numpy")


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_inside_a_registered_node(framework):
    class Layer(types.SimpleNamespace):
        pass

    if framework == "torch":
        register = need("torch.utils._pytree").register_pytree_node
        register(Layer, lambda x: ([x.mask, x.w], None), lambda xs, _: Layer(mask=xs[0], w=xs[1]))
    else:
        register = need("jax.tree_util").register_pytree_node
        register(Layer, lambda x: ([x.mask, x.w], None), lambda _, xs: Layer(mask=xs[0], w=xs[1]))
    for name, to in ("jax BCOO", "jax"), ("dok_array", "numpy"):
        layer = Layer(mask=made(name), w=db.from_dlpack(DENSE))
        result = db.convert_tree(layer, to)
        assert result.mask is layer.mask
        assert result.w.tolist() == DENSE.tolist()
        with pytest.raises(db.BridgeError, match=r"^at obj\.mask: this"):
            db.convert_tree(layer, db.Tensor)


def test_it_stands_for_its_framework_as_a_target_but_its_class_does_not():
    for name, dense in ("csr_array", np.ndarray), ("jax BCOO", need("jax").Array):
        x = made(name)
        assert isinstance(db.convert(DENSE, x), dense)
        assert db.convert(x, x) is x
        with pytest.raises(TypeError, match="no tensor type"):
            db.convert(DENSE, type(x))


def test_a_scipy_matrix_does_not_show_who_calls_a_wrapped_function():
    torch = need("torch")
    result = db.wrap(lambda a, b: a @ b, "numpy")(made("csr_array"), torch.ones(4))
    assert torch.equal(result, torch.tensor([3.5, 7]))


def test_a_sparse_constant_of_a_jitted_function():
    torch, jax, a = need("torch"), need("jax"), made("jax BCOO")
    product, x = db.wrap(jax.jit(lambda x, a: a @ x), "jax"), torch.ones(4, requires_grad=True)
    for given in a, a.todense():
        (gradient,) = torch.autograd.grad(product(x, given).sum(), x)
        assert gradient.tolist() == DENSE.sum(0).tolist()


def test_the_values_of_a_sparse_constant_are_not_handed_out():
    torch, jax, count = need("torch"), need("jax"), 2**14
    parts = jax.numpy.ones(count), jax.numpy.arange(count)[:, None]
    a = need("jax.experimental.sparse").BCOO(parts, shape=(count,))
    db.wrap(jax.jit(lambda x, a: a.data), "jax")(torch.ones(1), a).zero_()
    assert a.data.sum() == count


def test_a_users_adapter_comes_first_and_scipy_is_never_imported():
    need("scipy.sparse")
    code = """
        import collections, sys
        db.convert_tree(collections.OrderedDict(a=np.ones(2), b=collections.Counter()), "numpy")
        print("scipy" in sys.modules)
        import scipy.sparse

        class Densely(db.Adapter):
            name, unwrap_copies = "scipy", True
            owns = lambda self, cls: hasattr(cls, "toarray")
            unwrap = lambda self, x: x.toarray()

        db.register(Densely)
        print(db.convert_tree([scipy.sparse.dok_array(np.eye(1))], "numpy")[0].tolist())
    """
    assert run_child(code).split() == ["False", "[[1.0]]"]
