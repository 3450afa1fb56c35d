"""Under default keywords, convert_tree and assert_close are right or raise."""

import collections
import dataclasses
import functools
import re
import sys
import types
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.testing import assert_close
from tests.support import need
from tests.trees.samples import SWAPPED, Box, Named, Pair, came_from, converted, tensor

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")


# Refusals


@dataclasses.dataclass
class Output(dict):
    loss: object = None


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda x: {"a": x}, "obj['a']"),
        (Box, "obj.item"),
        (Output, "obj.loss"),
        (lambda x: types.SimpleNamespace(a=x), "obj.a"),
        (lambda x: collections.deque([x]), "obj[0]"),
        (lambda x: collections.UserList([x]), "obj[0]"),
        (lambda x: [Box({"a": (x,)})], "obj[0].item['a'][0]"),
    ],
)
def test_a_refused_tensor_raises_in_any_container(make, path):
    given = make(need("torch").ones(2, requires_grad=True))
    with pytest.raises(db.BridgeError, match=rf"^at {re.escape(path)}: .*grad"):
        converted(given)
    assert_close(converted(given, detach=True), make(np.ones(2, "f4")))


def test_a_refused_tensor_raises_in_a_registered_node():
    node = need("jax").tree_util.Partial(np.add, SWAPPED)
    with pytest.raises(db.CopyRequiredError, match=r"^at obj.*byte order"):
        converted(node, copy=False)


class Closed(Named):
    def __iter__(self):
        raise OSError("closed")


def test_a_container_that_cannot_be_read_raises():
    with pytest.raises(OSError, match="closed") as caught:
        converted(Box(Closed("n")))
    assert caught.value.__notes__ == ["at obj.item"]


def test_a_dead_weak_pointer_raises():
    with pytest.raises(ReferenceError) as caught:
        converted(Box(tensor(), weakref.proxy(Box(None))))
    assert caught.value.__notes__ == ["at obj.other"]


def test_a_record_that_cannot_be_rebuilt_raises():
    class Computed(Box):
        item = property(lambda self: tensor(), lambda self, value: None)

    with pytest.raises(TypeError, match=r"^at obj\[0\]: Computed cannot be rebuilt"):
        converted([Computed(None)])


def test_a_mapping_does_not_become_a_dict_that_lacks_its_fields():
    @dataclasses.dataclass
    class Computed(Named):
        _data: dict
        mask: object

        def __getitem__(self, key):
            return tensor()

    with pytest.raises(TypeError, match=r"^at obj: Computed cannot be rebuilt"):
        converted(Computed({"x": None}, tensor()))


def test_a_setter_does_not_undo_the_conversion():
    class Widening(dict):
        def __copy__(self):
            return Widening(self)

        def __setitem__(self, key, value):
            super().__setitem__(key, [x.astype("f8") for x in value])

    assert converted(Widening(a=[np.ones(2)]), dtype="float32")["a"][0].dtype == "float32"


def test_a_tree_that_is_too_deep_raises():
    class Endless(Named):
        def __getitem__(self, key):
            return Endless("n", self._data)

    depth = sys.getrecursionlimit() + 1000
    deep = functools.reduce(lambda inner, _: Box(inner), range(depth), tensor())
    for given in deep, Box(Endless("n", {1: 0, 2: 0})):
        with pytest.raises(ValueError, match=r"^at obj\.item.* containers deep"):
            converted(given)


# Cycles


def test_a_cycle_of_lists_and_dicts_is_rebuilt():
    loop = [x := tensor()]
    loop.append({"a": loop})
    result = converted(loop)
    assert result[1]["a"] is result
    assert came_from(result[0], x)
    assert loop[1]["a"] is loop


def test_a_cycle_through_many_tuples_is_rebuilt():
    inner = [x := tensor()]
    inner.append(functools.reduce(lambda item, _: (item,), range(500), inner))
    result = converted(inner[1])
    new_inner = functools.reduce(lambda outer, _: outer[0], range(500), result)
    assert new_inner[1] is result
    assert came_from(new_inner[0], x)


def test_a_cycle_with_no_container_to_fill_raises():
    @dataclasses.dataclass
    class Failure(Exception):
        item: object

    given = Failure(None)
    given.item = Pair(tensor(), given)
    with pytest.raises(ValueError, match=r"^at obj.* is on a cycle"):
        converted(given)


def test_a_cycle_through_a_mapping_that_changes_its_type_raises():
    given = weakref.WeakValueDictionary()
    given["child"] = child = Box(tensor(), given)
    with pytest.raises(ValueError, match=r"^at obj: this WeakValueDictionary is on a cycle"):
        converted(given)
    assert child.other is given


def test_a_cycle_is_rebuilt_past_a_setter_that_copies():
    class Copying(dict):
        def __copy__(self):
            return Copying(self)

        def __setitem__(self, key, value):
            super().__setitem__(key, list(value))

    given = [tensor()]
    given.append(Copying(parent=given))
    result = converted(given)
    assert result[1]["parent"] is result


def test_a_cycle_through_a_class_that_copies_its_items_raises():
    class Copying(Named):
        def __init__(self, data):
            super().__init__("n", data)

        def __getitem__(self, key):
            return list(self._data[key])

    given = [tensor()]
    given.append(Copying({"parent": given}))
    with pytest.raises(ValueError, match=r"^at obj\[1\]: this Copying is on a cycle"):
        converted(given)


# Casts

NAMES = ["bool", "uint8", "int64", "float16", "float64", "complex128"]


class Producer:
    """It has no `dtype`, and gives out a copy on each export."""

    def __init__(self, array):
        self.array, self.exports = array, 0

    def __dlpack__(self, **keywords):
        self.exports += 1
        return db.from_dlpack(self.array).__dlpack__(max_version=(1, 0), copy=True)


SOURCES = {
    "numpy": lambda x: x,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "Tensor": db.from_dlpack,
    "capsule": db.to_dlpack,
    "producer": Producer,
    "interface": lambda x: types.SimpleNamespace(__array_interface__=x.__array_interface__, x=x),
    "torch": lambda x: need("torch").tensor(x),
    "tensorflow": lambda x: need("tensorflow").constant(x),
    "paddle": lambda x: need("paddle").to_tensor(x),
    "pandas": lambda x: need("pandas").Series(x),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("dtype", "casts"),
    [
        ("float32", {"float16": "float32", "float64": "float32"}),
        (np.int16, {"uint8": "int16", "int64": "int16"}),
        ("complex64", {"complex128": "complex64"}),
        (bool, {}),
        ({}, {}),
        ({np.uint8: "float16", "float16": float}, {"uint8": "float16", "float16": "float64"}),
        ({bool: db.DType("int8")}, {"bool": "int8"}),
    ],
)
def test_dtype_casts_its_kind_or_what_a_mapping_names(source, dtype, casts):
    arrays = {name: np.array([0, 1, 1], name) for name in NAMES}
    result = converted({name: SOURCES[source](x) for name, x in arrays.items()}, dtype=dtype)
    for name, array in arrays.items():
        np.testing.assert_array_equal(
            result[name], array.astype(casts.get(name, name)), strict=True
        )


def test_a_bare_tensor_is_cast_whatever_its_kind():
    assert converted(np.arange(2), dtype="float32").dtype == "float32"
    assert converted(db.to_dlpack(np.arange(2)), dtype="float32").dtype == "float32"
    assert converted(np.arange(2), dtype={"uint8": "float32"}).dtype == "int64"


@pytest.mark.parametrize(
    ("dtype", "error", "message"),
    [
        ("flaot32", ValueError, "unknown dtype 'flaot32'"),
        ({"floating": "float32"}, ValueError, "in the entry 'floating': 'float32' of dtype: unkn"),
        ({"uint8": None}, TypeError, "in the entry 'uint8': None of dtype: expected a dtype"),
        ({"uint8": "int8", np.uint8: "int16"}, ValueError, "casts uint8 to both int8 and int16"),
    ],
)
def test_a_bad_dtype_is_refused_before_the_walk(dtype, error, message):
    with pytest.raises(error, match=message):
        converted(Closed("n"), dtype=dtype)


def test_a_cast_is_checked_and_names_its_path():
    with pytest.raises(db.DTypeError, match=r"^at obj\.item: the value 300"):
        converted(Box(np.array([300])), dtype="uint8")


def test_a_leaf_of_another_kind_is_shared():
    ids, names = np.arange(3), np.array(["a"])
    result = converted([ids, names], dtype="float32", copy=False)
    assert np.shares_memory(result[0], ids)
    assert result[1] is names


@pytest.mark.parametrize("source", ["numpy", "Tensor", "interface"])
def test_tied_leaves_stay_tied_through_a_cast(source):
    weight, ids = np.ones(3), np.arange(3)
    result = converted([SOURCES[source](x[:]) for x in (weight, ids) * 2], dtype="float32")
    assert result[0] is result[2]
    assert result[1] is result[3]


def test_narrow_applies_to_every_leaf():
    need("jax")
    given = [np.arange(2), np.ones(2), np.ones(2, "u1")]
    for dtype, expected in [
        ("float16", ["int32", "float16", "uint8"]),
        ({"uint8": "float64"}, ["int32", "float32", "float32"]),
    ]:
        result = db.convert_tree(given, "jax", dtype=dtype, narrow=True)
        assert [x.dtype for x in result] == expected


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_are_floats(name):
    small = np.array([0.5, 2], getattr(need("ml_dtypes"), name))
    assert converted([small], dtype="int8")[0].dtype == small.dtype
    assert converted([small], dtype="float32")[0].dtype == "float32"
    floats, ids = converted([np.array([0.5, 2]), np.arange(2)], dtype=name)
    assert (floats.dtype, floats.tobytes(), ids.dtype) == (small.dtype, small.tobytes(), "int64")


@pytest.mark.parametrize(
    "dtype", ["int8", {"int4": "int8"}, {db.DType("int4", padded=True): "int8"}]
)
def test_every_encoding_of_a_sub_byte_type_is_cast(dtype):
    padded, byte = np.array([1, -2], need("ml_dtypes").int4), np.array([0xE1], "u1")
    packed = db.from_pointer(byte.ctypes.data, (2,), "int4", owner=byte)
    for result in converted([padded, packed], dtype=dtype):
        np.testing.assert_array_equal(result, np.array([1, -2], "i1"), strict=True)


def test_a_refused_capsule_is_not_used_up():
    capsule = db.to_dlpack(np.ones(2))
    with pytest.raises(db.CopyRequiredError):
        converted([capsule], dtype="float32", copy=False)
    assert db.convert(capsule, "numpy").tolist() == [1, 1]


@pytest.mark.parametrize("copy", [None, True])
def test_choosing_a_cast_costs_no_export_and_no_copy(copy):
    pa, image = need("pyarrow"), need("PIL.Image").new("L", (2, 2), 7)
    floats, ids = Producer(np.ones(2)), Producer(np.arange(2))
    leaves = [floats, ids, pa.chunked_array([[1.0], [2.0]]), pa.chunked_array([[1], [2]]), image]
    with db.track_copies() as together:
        results = converted(leaves, dtype="float32", copy=copy)
    assert (floats.exports, ids.exports) == (1, 1)
    with db.track_copies() as apart:
        for leaf, result, dtype in zip(
            leaves, results, ["f4", "i8", "f4", "i8", "u1"], strict=True
        ):
            expected = db.convert(leaf, "numpy", dtype=np.dtype(dtype), copy=copy)
            np.testing.assert_array_equal(result, expected, strict=True)
    assert [each.nbytes for each in together] == [each.nbytes for each in apart]


def test_the_exported_dtype_outranks_an_unknown_librarys_attribute():
    source = Producer(np.ones(2))
    source.dtype = "int64"
    assert converted([source], dtype="float32")[0].dtype == "float32"


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_choosing_a_cast_skips_no_check_of_convert(dtype):
    def outcome(call):
        source = Producer(np.ones(2))
        source.requires_grad = True
        try:
            return call(source).tolist()
        except db.BridgeError as error:
            return type(error)

    in_a_tree = outcome(lambda x: converted([x], dtype=dtype)[0])
    assert in_a_tree == outcome(lambda x: db.convert(x, "numpy"))


def test_a_cast_keeps_pytorchs_gradient():
    torch = need("torch")
    weight, ids = torch.ones(2, requires_grad=True), torch.arange(2)
    result = db.convert_tree([weight, ids], "torch", dtype=torch.float64)
    assert [x.dtype for x in result] == [torch.float64, torch.int64]
    (3 * result[0]).sum().backward()
    assert weight.grad.tolist() == [3, 3]
    with pytest.raises(db.BridgeError, match=r"^at obj\[0\]: .*grad"):
        converted([weight], dtype="int8")


def test_tracers_and_random_keys_stay_in_jax():
    jax = need("jax")
    given = [jax.numpy.ones(2, "float16"), jax.numpy.arange(2), jax.random.key(0)]
    cast = functools.partial(db.convert_tree, to="jax", dtype="float32")
    for result in cast(given), jax.jit(cast)(given):
        assert [x.dtype for x in result] == ["float32", "int32", given[2].dtype]
        assert jax.random.uniform(result[2]) == jax.random.uniform(given[2])
    with pytest.raises(db.DTypeError, match=r"^at obj\[2\]: .*key_data"):
        converted(given, dtype="float32")


def test_warps_vectors_are_of_the_kind_of_their_parts():
    warp = need("warp")
    points = warp.ones(2, dtype=warp.vec3, requires_grad=True)
    assert db.convert_tree([points], "warp", dtype="int8")[0] is points
    assert converted([points], dtype="float64", detach=True)[0].dtype == "float64"


# Comparing


@pytest.mark.parametrize("other", [[1.0], {"a": 1.0}, None, "a", np.array(["a"])])
def test_a_tensor_beside_something_else_is_a_difference(other):
    for pair in (np.ones(1), other), (other, np.ones(1)):
        with pytest.raises(AssertionError, match="Structures differ") as caught:
            assert_close(*pair)
        assert type(caught.value) is AssertionError


@pytest.mark.parametrize("other", [np.ones(1), [1.0], None])
def test_what_cannot_be_compared_is_a_type_error(other):
    with pytest.raises(TypeError, match=r"assert_close\(\) expected: .*found object") as caught:
        assert_close(other, object())
    assert not isinstance(caught.value, AssertionError)


def test_arrays_of_text_are_compared_as_arguments_too():
    assert_close(np.array(["a"]), np.array(["a"]))
    with pytest.raises(AssertionError, match="Values differ"):
        assert_close(np.array(["a"]), np.array(["b"]))


def test_a_number_in_a_field_of_a_mapping_is_compared():
    assert_close(Output(0.25), Output(0.25))
    with pytest.raises(AssertionError, match=r"At actual\.loss: "):
        assert_close(Output(0.25), Output(0.5))


def test_a_mask_over_text_is_compared():
    hidden = np.ma.masked_array(["a"], [True])
    assert_close([hidden], [hidden.copy()])
    with pytest.raises(AssertionError, match="Values differ"):
        assert_close([hidden], [np.array(["a"])])


@pytest.mark.parametrize("other", [{"b": [2**53], "x": [0.5]}, {"a": [2**53 + 1], "x": [0.5]}])
def test_the_labels_and_integers_of_a_frame_are_compared(other):
    frame = need("pandas").DataFrame({"a": [2**53], "x": [0.5]})
    assert_close([frame], [frame.copy()])
    with pytest.raises(AssertionError, match="Values differ"):
        assert_close([frame], [type(frame)(other)])


def test_the_layout_of_an_array_is_compared_and_not_that_of_its_copy():
    gapped = np.ones(8, ">f4")[::2]
    assert_close(gapped, np.ones(8, "f4")[::2], check_layout=True)
    with pytest.raises(AssertionError, match="Layouts differ"):
        assert_close(gapped, np.ones(4, "f4"), check_layout=True)
    field = np.ones(4, [("a", "f4"), ("b", "u1")])["a"]
    assert_close(field, np.ones(4, "f4"))
    with pytest.raises(db.LayoutError, match="a stride of actual"):
        assert_close(field, np.ones(4, "f4"), check_layout=True)


def test_a_container_that_cannot_be_compared_names_its_path():
    with pytest.raises(OSError, match="closed") as caught:
        assert_close([{}], [Closed("n")])
    assert caught.value.__notes__ == ["assert_close() expected[0]"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_comparing_only_reads_values():
    torch, tf, forward = need("torch"), need("tensorflow"), need("torch.autograd.forward_ad")

    def checked(x):
        assert_close(Box(x), Box(np.ones(2, "f4")))
        with pytest.raises(AssertionError, match="2 of 2"):
            assert_close(x, np.zeros(2, "f4"))
        return x + 1

    checked(torch.ones(2, requires_grad=True))
    with forward.dual_level():
        checked(forward.make_dual(torch.ones(2), torch.ones(2)))
    torch.jit.trace(checked, torch.ones(2), check_trace=False)
    with tf.GradientTape() as tape:
        tape.watch(watched := tf.ones(2))
        checked(watched)
