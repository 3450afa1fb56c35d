"""Memory is shared by default only if both sides agree on whether it can change."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.frameworks.natives import dtype_or_skip, framework, jax_with_permuted_arrays
from tests.support import aligned, need, read_only, run_child

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")

each_immutable = pytest.mark.parametrize("to", ["jax", "tensorflow"])
CAN_CHANGE = {
    "an array": lambda array: array,
    "a read-only view": read_only,
    "a torch tensor": lambda array: need("torch").from_numpy(array),
    "a Tensor": db.from_dlpack,
    "a capsule": db.to_dlpack,
    "a memoryview": memoryview,
    "an Arrow array": lambda array: need("pyarrow").array(array),
    "a series": lambda array: need("pandas").Series(array, copy=False),
}


def address(x, name):
    return framework(name).address(x)


def copies_made(call):
    call()  # the first call may ask the framework what it can do
    with db.track_copies() as copies:
        call()
    return len(copies)


@each_immutable
@pytest.mark.parametrize("source", CAN_CHANGE.values(), ids=CAN_CHANGE)
def test_a_result_does_not_follow_its_source(source, to):
    need(to)
    buffer, results = aligned(np.zeros(16, "f")), []
    for value in range(3):
        buffer.fill(value)
        assert db.explain(source(buffer), to).action == "copy"
        results.append(db.convert(source(buffer), to))
    assert [float(x[0]) for x in results] == [0, 1, 2]


@each_immutable
def test_a_copy_that_the_user_holds_can_change_too(to):
    need(to)
    for held in db.require(np.zeros((4, 4), "f").T, "C"), db.empty((4, 4)):
        np.asarray(held)[...] = 1
        result = db.convert(held, to)
        np.asarray(held)[...] = 2
        assert np.asarray(result).tolist() == [[1] * 4] * 4


@each_immutable
def test_a_tree_and_a_tensor_as_the_target_copy_too(to):
    need(to)
    buffer = aligned(np.zeros(16, "f"))
    like = db.convert_tree({"x": buffer}, to)["x"]
    result = db.convert(buffer, like)
    buffer.fill(1)
    assert not np.asarray(like).any()
    assert not np.asarray(result).any()


def test_a_buffer_may_be_refilled_while_jitted_calls_are_pending():
    jax = need("jax")
    slow = jax.jit(lambda x, busy: x + 0 * (busy @ busy).sum())
    busy, buffer = jax.numpy.ones((500, 500)), aligned(np.zeros(1024, "f"))
    results = []
    for value in range(20):
        buffer.fill(value)
        results.append(slow(db.convert(buffer, "jax"), busy))
    assert [float(x[0]) for x in results] == [*range(20)]


def test_a_tensorflow_variable_leaves_every_source_alone():
    tf, jnp = need("tensorflow"), need("jax.numpy")
    for source in aligned(np.ones((2, 64), "f")), jnp.ones((2, 64)), need("torch").ones(2, 64):
        tf.Variable(db.convert(source, "tensorflow")[0]).assign_add(tf.ones(64))
        assert float(source.sum()) == 128


@each_immutable
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int4", "bfloat16"])
def test_a_low_precision_result_does_not_follow_its_source(dtype, to):
    need(to)
    buffer = aligned(np.ones(64, dtype_or_skip(dtype)))
    result = db.convert(buffer, to)
    buffer[...] = 2
    assert np.asarray(result).astype("f").tolist() == [1] * 64
    assert copies_made(lambda: db.convert(buffer, to)) == 1


@each_immutable
@pytest.mark.parametrize("promise", [{"copy": False}, {"assume_no_writes": True}])
def test_a_promise_shares_writable_memory(promise, to):
    array = aligned(np.ones((4, 16), "f"))
    assert address(db.convert(array, to, **promise), to) == array.ctypes.data
    assert db.explain(array, to, **promise).action == "share"


def test_jax_shares_what_can_never_change():
    tensor, array = need("tensorflow").ones((4, 16)), need("jax.numpy").ones((4, 16))
    assert address(db.convert(tensor, "jax"), "jax") == address(tensor, "tensorflow")
    assert address(db.convert(db.from_dlpack(array), "jax"), "jax") == address(array, "jax")
    assert address(db.convert(array, "tensorflow"), "tensorflow") != address(array, "jax")


@each_immutable
def test_memory_that_the_call_made_is_not_copied_again(to):
    need(to)
    array, like = np.ones((4, 16), "f"), db.convert(np.ones(1, "f"), to)
    assert copies_made(lambda: db.convert(array, to)) == 1
    assert copies_made(lambda: db.convert(array.T, to)) == 1
    assert copies_made(lambda: db.convert(array.T, to, dtype="int32")) == 1
    assert copies_made(lambda: db.convert(array, to, copy=True)) == 1
    assert copies_made(lambda: db.empty((4, 16), like=like)) == 0


@pytest.mark.parametrize("keywords", [{}, {"copy": True}, {"dtype": "int32"}, {"order": "dense"}])
def test_jax_gets_row_major_unless_another_order_is_asked_for(keywords):
    safetensors = need("safetensors.numpy")
    need("jax")
    array = aligned(np.arange(6, dtype="f").reshape(2, 3)).T
    result = np.asarray(db.convert(array, "jax", **keywords))
    assert result.flags.c_contiguous
    assert safetensors.load(safetensors.save({"x": result}))["x"].tolist() == array.tolist()


def test_a_permuted_array_is_refused_where_jax_would_scramble_it():
    jnp, array = need("jax.numpy"), aligned(np.arange(6, dtype="f").reshape(2, 3)).T
    calls = [
        lambda: db.convert(array, "jax", copy=False),
        lambda: db.convert(array, "jax", order="F"),
        lambda: db.accepts(x=db.Spec("F"))(lambda x: x)(jnp.asarray(array.copy())),
    ]
    for call in calls:
        if jax_with_permuted_arrays() == "is right":
            assert np.asarray(call()).flags.f_contiguous
            assert call().tolist() == array.tolist()
            continue
        with pytest.raises((db.CopyRequiredError, db.LayoutError)):
            call()
    assert db.convert(array, "jax", assume_no_writes=True).tolist() == array.tolist()


def test_read_only_memory_goes_to_tensorflow_only_with_a_promise():
    source = read_only(aligned(np.ones(16, "f")))
    with pytest.raises(db.CopyRequiredError, match=r"tf\.Variable.*assume_no_writes"):
        db.convert(source, framework("tensorflow").name, copy=False)
    shared = db.convert(source, "tensorflow", copy=False, assume_no_writes=True)
    assert address(shared, "tensorflow") == source.ctypes.data


def test_an_immutable_adapter_gets_the_same_protection():
    class Frozen(db.Adapter):
        name, module, packages, immutable = "frozen", "numpy", ("no_such_package",), True

    db.register(Frozen)
    array = aligned(np.ones(16, "f"))
    assert not np.shares_memory(db.convert(array, "frozen"), array)
    assert np.shares_memory(db.convert(array, "frozen", copy=False), array)


def test_wrap_still_lends_its_inputs():
    x, seen = need("torch").ones(64), []

    def function(x):
        seen.append(x.unsafe_buffer_pointer())
        return x + 1

    need("jax")
    assert db.wrap(function, "jax")(x).tolist() == [2] * 64
    assert seen == [x.data_ptr()]


def test_leaves_over_one_memory_can_be_donated_to_jax():
    jax, weight = need("jax"), need("torch").ones(64)
    step = jax.jit(lambda tree: {key: tree[key] + 1 for key in tree}, donate_argnums=0)
    for keywords in {}, {"assume_no_writes": True}:
        tree = db.convert_tree({"a": weight, "b": weight.detach()}, "jax", **keywords)
        assert tree["a"] is not tree["b"]
        assert [x.tolist() for x in step(tree).values()] == [[2] * 64] * 2
    assert weight.tolist() == [1] * 64


@pytest.mark.parametrize("kind", ["BCOO", "BCSR"])
def test_a_sparse_jax_array_goes_to_no_other_framework(kind):
    need("torch")
    dense = need("jax.numpy").eye(3)
    sparse = getattr(need("jax.experimental.sparse"), kind).fromdense(dense)
    for to in "torch", "numpy", db.Tensor:
        with pytest.raises(db.BridgeError, match=r"\['x'\].*todense"):
            db.convert_tree({"x": sparse}, to)
    with pytest.raises(db.BridgeError, match="todense"):
        db.wrap(lambda x: x, "torch")(sparse)
    assert db.convert_tree({"x": sparse}, "jax")["x"].todense().tolist() == dense.tolist()
    assert db.convert_tree({"x": sparse.todense()}, "torch")["x"].tolist() == dense.tolist()


def test_an_mlx_array_is_read_only():
    mx = need("mlx.core")
    x = mx.ones(3)
    twin = mx.array(x)
    assert db.from_dlpack(x).readonly
    assert not db.convert(x, "numpy").flags.writeable
    db.convert(x, framework("torch").name).zero_()
    with pytest.raises(db.ReadOnlyError):
        db.require(x, writable=True)
    assert x.tolist() == [1, 1, 1]

    db.copyto(x, np.full(3, 2, "f"))
    assert x.tolist() == [2, 2, 2]

    @db.accepts(out=db.Spec("C", writable=True))
    def fill(out):
        out[:] = 3

    fill(x)
    assert (x.tolist(), twin.tolist()) == ([3, 3, 3], [1, 1, 1])


@pytest.mark.parametrize("to", ["onnxruntime", "warp"])
def test_unclean_bools_that_may_be_an_output_are_refused(to):
    need(to)
    unclean = np.array([255, 0, 2], "u1").view(bool)
    for keywords in {}, {"copy": False}:
        with pytest.raises(db.BridgeError, match=r"copy=True for an input.*zero an output"):
            db.convert(unclean, to, **keywords)
        assert db.explain(unclean, to, **keywords).action == "refuse"
    inputs = [(unclean, {"copy": True}), (unclean, {"assume_no_writes": True})]
    for source, keywords in *inputs, (read_only(unclean), {}):
        assert db.convert(source, to, **keywords).numpy().view("u1").tolist() == [1, 0, 1]
    output = db.convert(zeroed := np.zeros(3, bool), to)
    db.copyto(output, unclean)
    assert zeroed.view("u1").tolist() == [1, 0, 1]


@pytest.mark.parametrize("to", ["jax", "onnxruntime", "paddle", "tensorflow", "torch", "warp"])
def test_a_build_for_the_cpu_refuses_a_cuda_tensor(to):
    need(to)
    code = f"""
        from dlpack_bridge.conformance import Forged
        forged = Forged(device=(2, 0), data=2**40)
        print(db.explain(forged.capsule(), {to!r}, stream=-1).action)
        try:
            db.convert(forged.capsule(), {to!r}, stream=-1)
        except db.DeviceError:
            print("refused")
    """
    assert run_child(code, env={"CUDA_VISIBLE_DEVICES": ""}).split()[-2:] == ["refuse", "refused"]


@pytest.mark.parametrize("make", [lambda: np.zeros(2), lambda: np.zeros(0)])
def test_only_one_value_has_a_truth_or_equals_a_number(make):
    for tensor in db.from_dlpack(make()), db.from_dlpack(Forged(device=(7, 0)).capsule()):
        with pytest.raises(TypeError, match="is not None"):
            bool(tensor)
        with pytest.raises(TypeError, match="one value on the host"):
            tensor == 0  # noqa: B015
        with pytest.raises(TypeError, match="one value on the host"):
            tensor != 0  # noqa: B015
