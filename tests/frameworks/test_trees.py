"""convert_tree on the frameworks' own containers, and on the nodes registered with them."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.testing import assert_close
from tests.support import need, run_child

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")


def register(framework, cls, flatten, unflatten):
    """`unflatten` takes the children, and then the static part."""
    if framework == "torch":
        need("torch.utils._pytree").register_pytree_node(cls, flatten, unflatten)
    else:
        need("jax.tree_util").register_pytree_node(cls, flatten, lambda a, b: unflatten(b, a))


def layer_class():
    class Layer:
        def __init__(self, weight, table=None):
            self.weight, self.table = weight, table

    return Layer


def register_layer(framework, cls):
    register(framework, cls, lambda x: ([x.weight], x.table), lambda xs, table: cls(*xs, table))
    return cls


both = pytest.mark.parametrize("framework", ["torch", "jax"])


@both
def test_a_type_is_walked_as_soon_as_it_is_registered(framework):
    cls, x = layer_class(), db.from_dlpack(np.arange(3))
    given = cls({"x": x}, "static")
    given.note = "kept"
    assert db.convert_tree([given], "numpy")[0] is given
    register_layer(framework, cls)
    result = db.convert_tree([given], "numpy")[0]
    assert (type(result), result.table, result.note) == (cls, "static", "kept")
    assert (result.weight["x"].ctypes.data, given.weight["x"] is x) == (x.data_ptr, True)
    assert db.convert_tree(empty := cls(1), "numpy") is empty


@both
def test_what_a_registration_calls_static_stays(framework):
    @dataclasses.dataclass
    class Layer:
        weight: object
        table: object

    given = Layer(db.from_dlpack(b"a"), db.from_dlpack(b"b"))
    assert type(db.convert_tree(given, "numpy").table) is np.ndarray
    register_layer(framework, Layer)
    result = db.convert_tree(given, "numpy")
    assert (type(result.weight), result.table is given.table) == (np.ndarray, True)


@both
@pytest.mark.parametrize("habit", ["refuses", "converts back"])
def test_a_constructor_that_insists_on_its_own_tensors(framework, habit):
    class Layer:
        def __init__(self, weight, table=None):
            assert habit != "refuses" or isinstance(weight, db.Tensor)
            self.weight, self.table = db.from_dlpack(weight), table

    result = db.convert_tree(register_layer(framework, Layer)(db.from_dlpack(b"a")), "numpy")
    assert (type(result), type(result.weight)) == (Layer, np.ndarray)


@both
def test_a_node_that_cannot_be_rebuilt_is_an_error(framework):
    cls = layer_class()
    register(framework, cls, lambda x: ([x.weight[:]], None), lambda *_: 1 / 0)
    with pytest.raises(TypeError, match=r"at obj\[0\]: Layer cannot be rebuilt"):
        db.convert_tree([cls(np.ones(2))], "numpy")


@both
def test_a_registered_mapping_keeps_giving_all_its_items(framework):
    class Batch(dict):
        pass

    register(framework, Batch, lambda x: ([x.mask], None), lambda *_: Batch())
    given = Batch(x=db.from_dlpack(b"a"))
    given.mask = db.from_dlpack(b"b")
    result = db.convert_tree(given, "numpy")
    assert (type(result), result["x"].tobytes(), result.mask.tobytes()) == (Batch, b"a", b"b")


@both
def test_a_registered_node_may_hold_itself(framework):
    cls = layer_class()
    register(framework, cls, lambda x: ([x.weight, x.table], None), lambda xs, _: cls(*xs))
    given = cls(db.from_dlpack(b"a"))
    given.table = given
    result = db.convert_tree(given, "numpy")
    assert (result.table is result, type(result.weight)) == (True, np.ndarray)


@both
def test_paths_and_comparison_of_registered_nodes(framework):
    cls = register_layer(framework, layer_class())
    with pytest.raises(db.BridgeError, match=r"at obj\.weight\[0\]: .*mask"):
        db.convert_tree(cls([np.ma.masked_array([1], [True])]), framework)
    assert_close(cls(np.ones(2), "a"), cls(np.ones(2), "a"))
    with pytest.raises(AssertionError, match=r"At actual\.weight: 2 of 2"):
        assert_close(cls(np.ones(2)), cls(np.zeros(2)))
    with pytest.raises(AssertionError, match="Static data differ"):
        assert_close(cls(1, "a"), cls(1, "b"))


def test_a_registrations_own_keys_name_the_path():
    tree_util, pytree = need("jax.tree_util"), need("torch.utils._pytree")
    in_jax, in_torch = layer_class(), layer_class()
    tree_util.register_pytree_with_keys(
        in_jax, lambda x: ([(tree_util.DictKey("w"), x.weight)], None), lambda _, xs: in_jax(*xs)
    )
    pytree.register_pytree_node(
        in_torch,
        lambda x: ([x.weight], None),
        lambda xs, _: in_torch(*xs),
        flatten_with_keys_fn=lambda x: ([(pytree.MappingKey("w"), x.weight)], None),
    )
    for cls in in_jax, in_torch:
        with pytest.raises(AssertionError, match=r"At actual\['w'\]"):
            assert_close(cls(1), cls(2))


@both
def test_a_registered_node_does_not_wait_for_the_collector(framework):
    cls, array = register_layer(framework, layer_class()), np.ones(2)
    reference = weakref.ref(array)
    gc.disable()
    try:
        with pytest.raises(db.BridgeError):
            db.convert_tree(cls([array, np.ma.masked_array([1], [True])]), framework)
        del array
        assert reference() is None
    finally:
        gc.enable()


def test_no_framework_is_imported_for_its_registry():
    code = """
        import sys, types
        db.convert_tree([types.SimpleNamespace(x=np.ones(1)), object()], "numpy")
        db.testing.assert_close([types.SimpleNamespace(x=1)], [types.SimpleNamespace(x=1)])
        print({"torch", "jax", "attr"} & set(sys.modules))
    """
    assert run_child(code) == "set()"


def test_torch_compile_neither_warns_of_the_call_nor_compiles_its_rules():
    need("torch")
    code = """
        import dataclasses, warnings, torch

        @dataclasses.dataclass
        class Batch:
            x: object

        def run(x):
            return db.convert_tree(Batch(x + 1), "torch", dtype="float64").x * 2

        compiled = torch.compile(run, backend="eager")
        itself = torch.compile(db.convert_tree, backend="eager")
        traced = []
        torch._dynamo.convert_frame.register_bytecode_hook(
            lambda code, _: traced.append(code.co_filename)
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            result = compiled(torch.ones(1))
            array = itself([torch.ones(1)], "numpy")[0]
        warned = [str(each.message) for each in caught if each.category is UserWarning]
        print(result, type(array).__name__, warned, [name for name in traced if "_trees" in name])
    """
    assert run_child(code) == "tensor([4.], dtype=torch.float64) ndarray [] []"


def test_pytorchs_own_containers():
    torch, fixed = need("torch"), need("torch.fx.immutable_collections")
    x = torch.tensor([[1.0, 3.0, 2.0]])
    packed = torch.nn.utils.rnn.pack_sequence([x[0]])
    given = [x.max(1), fixed.immutable_list([x]), fixed.immutable_dict(a=x), packed, x.shape]
    peak, listed, mapped, sequence, shape = result = db.convert_tree(given, "numpy")
    assert [*map(type, result)] == [*map(type, given)]
    arrays = peak.values, peak.indices, listed[0], mapped["a"], sequence.data
    assert {*map(type, arrays)} == {np.ndarray}
    assert (peak.indices.tolist(), shape is given[-1]) == ([1], True)


def test_a_state_dict_and_an_optimisers_state_load_after_a_round_trip():
    torch = need("torch")

    def step(model, optimiser):
        optimiser.zero_grad()
        model(torch.arange(6.0).reshape(3, 2)).pow(3).sum().backward()
        optimiser.step()

    torch.manual_seed(0)
    models = [torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)) for _ in "ab"]
    first, second = ((model, torch.optim.Adam(model.parameters())) for model in models)
    step(*first)
    saved = db.convert_tree([part.state_dict() for part in first], "numpy", copy=True)
    assert saved[0]._metadata == first[0].state_dict()._metadata
    assert type(saved[1]["state"][0]["exp_avg"]) is np.ndarray
    for part, state in zip(second, db.convert_tree(saved, "torch"), strict=True):
        part.load_state_dict(state)
    step(*first), step(*second)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


def test_a_jax_gradient_with_a_float0_leaf():
    jax, torch = need("jax"), need("torch")
    parameters = {"w": jax.numpy.ones(2), "step": jax.numpy.arange(2)}
    gradient = jax.grad(lambda p: 3 * p["w"].sum(), allow_int=True)(parameters)
    result = db.convert_tree(gradient, "torch")
    assert (result["step"] is gradient["step"], result["step"].dtype) == (True, jax.dtypes.float0)
    assert torch.equal(result["w"], torch.full((2,), 3.0))
    assert_close(result, gradient)


def test_jaxs_own_nodes():
    jax = need("jax")
    State = dataclasses.make_dataclass("State", ["x", "name"], frozen=True)
    jax.tree_util.register_dataclass(State, data_fields=["x"], meta_fields=["name"])
    given = [State(jax.numpy.ones(2), "a"), jax.tree_util.Partial(np.add, jax.numpy.ones(2))]
    result = db.convert_tree(given, "numpy")
    assert jax.tree.structure(result) == jax.tree.structure(given)
    assert [*map(type, jax.tree.leaves(result))] == [np.ndarray] * 2


def test_other_frameworks_text_and_dates_stay():
    tf, pa, pd = need("tensorflow"), need("pyarrow"), need("pandas")
    leaves = [
        *(tf.constant(["a"]), tf.ragged.constant([["a"], []]), pa.array(["a"])),
        *(pa.chunked_array([["a"]]), pa.array([1], pa.timestamp("s")), pd.Series(["a"])),
        *(pd.Series(["a"], dtype="category"), pd.Series(["a"], dtype=pd.ArrowDtype(pa.string()))),
        *(pd.date_range("2020", periods=2, tz="UTC"), pd.DataFrame({"a": [1.0]})),
    ]
    assert all(a is b for a, b in zip(db.convert_tree(leaves, "numpy"), leaves, strict=True))
    assert db.convert_tree([pd.Series([1.0])], "numpy")[0].tolist() == [1]
    for numbers in pa.array([1, None]), pd.Series([1, None], dtype="Int64"):
        with pytest.raises(db.BridgeError, match=r"at obj\[0\]"):
            db.convert_tree([numbers], "numpy")


def test_tensorflows_tracked_containers():
    tf = need("tensorflow")
    module, x = tf.Module(), tf.ones(2)
    module.parts = {"listed": [x], "paired": (x, 1)}
    result = db.convert_tree(module.parts, "numpy")
    for new, old in (result, module.parts), *((result[k], module.parts[k]) for k in result):
        assert type(new) is type(old)
    assert type(result["listed"][0]) is type(result["paired"][0]) is np.ndarray
    assert module.parts["listed"][0] is x


def test_a_dtype_that_only_the_target_lacks_is_refused():
    need("pyarrow")
    with pytest.raises(db.DTypeError, match=r"at obj\[0\]"):
        db.convert_tree([np.ones(2, need("ml_dtypes").bfloat16)], "pyarrow")


@pytest.mark.parametrize("back_end", ["torch", "jax", "tensorflow", "numpy"])
def test_keras_weights_are_converted(back_end):
    need(back_end), need("tensorflow"), need("jax")  # Keras comes with the one and uses the other
    code = """
        import os, sys
        if os.environ["KERAS_BACKEND"] != "tensorflow":
            sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it
        import keras
        layer = keras.layers.Dense(2, kernel_initializer="ones")
        layer.build((3,))
        named = {weight.name: weight for weight in layer.weights}
        step = keras.Variable(7, dtype="int32", trainable=False)
        result = db.convert_tree([named, layer.weights, step], "numpy", detach=True)
        assert {type(x) for x in [*result[0].values(), *result[1], result[2]]} == {np.ndarray}
        assert result[0]["kernel"] is result[1][0]
        print(result[0]["kernel"].tolist(), result[0]["bias"].tolist(), result[2])
        cast = db.convert_tree([layer.kernel, step], db.Tensor, detach=True, dtype="float16")
        print(*(x.dtype for x in cast))
        if (own := keras.backend.backend()) != "numpy":
            print(keras.ops.is_tensor(x := db.convert_tree(named, own)["bias"]), x is layer.bias)
    """
    values, dtypes, *own = run_child(code, env={"KERAS_BACKEND": back_end}).splitlines()
    assert values == "[[1.0, 1.0], [1.0, 1.0], [1.0, 1.0]] [0.0, 0.0] 7"
    assert dtypes == "float16 int32"
    assert own == ([] if back_end == "numpy" else ["True False"])
