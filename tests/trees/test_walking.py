"""How convert_tree walks a tree: its leaves, cycles and limits. With NumPy alone."""

import collections
import enum
import functools
import gc
import sys
import types
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlpack_bridge as db
from tests.trees.samples import (
    SWAPPED,
    Box,
    Frozen,
    Named,
    Pair,
    Queue,
    Starred,
    came_from,
    converted,
    tensor,
)

pytestmark = pytest.mark.filterwarnings("error")


def test_a_batch():
    x = tensor()
    state = collections.OrderedDict(a=[x, (x, None)], b=Pair(np.float32(2), "cat"), c=b"")
    state._metadata = {"version": 1}
    result = converted(state)
    assert (type(result), result["c"]) == (type(state), b"")
    assert result._metadata is state._metadata
    assert came_from(result["a"][0], x)
    assert result["a"][1][0] is result["a"][0]
    assert (type(result["b"]), type(result["b"].image)) == (Pair, np.ndarray)
    assert state["a"][0] is x


def test_a_leaf_alone_is_a_tree():
    x = tensor()
    assert came_from(converted(x), x)
    assert converted(3) == 3


def test_errors_name_the_leaf():
    with pytest.raises(db.CopyRequiredError, match=r"at obj\['x'\]\[1\]: .*byte order"):
        converted({"x": [np.ones(1), SWAPPED]}, copy=False)


@pytest.mark.parametrize("tree", [{}, Box(1), Box(np.ones(1))])
def test_a_wrong_target_is_always_an_error(tree):
    with pytest.raises(ValueError, match="unknown target"):
        db.convert_tree(tree, "numpi")


def test_a_wrong_keyword_is_no_refusal():
    with pytest.raises(TypeError, match="copy must be"):
        converted(Box(np.ones(1)), copy="yes")


# Leaves


def test_what_is_no_tensor_stays():
    class Lazy:
        def __array__(self, dtype=None, copy=None):
            raise AssertionError("computed")

    names = np.array(["a.png"])
    leaves = [
        *(1, 2.5, 1j, True, None, "a", b"a", bytearray(2), memoryview(b"a"), {1}, range(2), Lazy()),
        *(names, names.astype("S"), names.astype(object), names[0], np.ma.masked_array(names)),
        *(np.datetime64("2020-01-01"), np.zeros(2, "M8[s]"), np.timedelta64(1, "s")),
        np.zeros(2, [("a", "f4")]),
        types.SimpleNamespace(__array_interface__=names.__array_interface__),
    ]
    for result in converted([*leaves, tensor()]), converted(Box([*leaves, tensor()])).item:
        assert all(a is b for a, b in zip(result, leaves, strict=False))
        assert type(result[-1]) is np.ndarray


def test_a_member_of_an_enum_stays_a_member():
    class Kernels(Box, enum.Enum):
        BLUR = tensor()

    assert converted([Kernels.BLUR])[0] is Kernels.BLUR


def test_an_array_of_numbers_is_never_passed_over():
    with pytest.raises(db.BridgeError, match=r"at obj\[0\]: .*copy"):
        converted([SWAPPED], copy=False)


def test_a_record_that_is_a_tensor_is_converted_whole():
    class Producer(Box):
        def __dlpack__(self, **keywords):
            return self.item.__dlpack__(**keywords)

    array = np.arange(2)
    leaves = [Producer(array), types.SimpleNamespace(__array_interface__=array.__array_interface__)]
    assert [each.ctypes.data for each in converted(leaves)] == [array.ctypes.data] * 2


# Sharing, cycles and depth


def test_shared_containers_are_walked_once_and_stay_shared():
    tree = x = tensor()
    for level in range(90):
        tree = [[tree, tree], (tree, tree), Queue(tree, tree)][level % 3]
    result = converted(tree, copy=True)
    for _ in range(90):
        assert result[0] is result[1]
        result = result[0]
    assert (result.tolist(), came_from(result, x)) == ([1, 1], False)


def test_a_parent_pointer_leads_to_the_new_parent():
    root = Box([Box(None), Box(x := tensor())])
    for child in root.item:
        child.other = root
    result = converted(root)
    assert all(child.other is result for child in result.item)
    assert came_from(result.item[1].item, x)
    assert all(child.other is root for child in root.item)


def test_a_cycle_with_no_tensor_is_returned_as_it_is():
    box = Box([])
    box.item += [box, box.item]
    assert converted([box, tensor()])[0] is box


@given(data=st.data(), size=st.integers(1, 7))
def test_any_graph_keeps_its_shape(data, size):
    makers = [list, collections.deque, collections.OrderedDict, types.SimpleNamespace, dict]
    nodes = [data.draw(st.sampled_from(makers))() for _ in range(size)]
    parts = [*nodes, *(Starred(node) for node in nodes), tensor(), tensor(), 1]
    parts += [(data.draw(st.sampled_from(parts)), part) for part in parts[size : 2 * size]]
    for node in nodes:
        for key, child in enumerate(data.draw(st.lists(st.sampled_from(parts), max_size=3))):
            if hasattr(node, "append"):
                node.append(child)
            else:
                (node if isinstance(node, dict) else vars(node))[f"k{key}"] = child

    def children(node):
        node = vars(node) if isinstance(node, types.SimpleNamespace) else node
        return list(node.values() if isinstance(node, dict) else node)

    def reaches_tensor(node, seen):
        if isinstance(node, db.Tensor | int) or id(node) in seen:
            return isinstance(node, db.Tensor)
        seen.add(id(node))
        return any(reaches_tensor(child, seen) for child in children(node))

    before = [[*map(id, children(node))] for node in nodes]
    root = data.draw(st.sampled_from(parts))
    pending, twins = [(root, converted(root))], {}
    while pending:
        old, new = pending.pop()
        if isinstance(old, db.Tensor):
            assert came_from(new, old)
        elif not reaches_tensor(old, set()):
            assert (new is old) == (type(old) not in (dict, list))
        elif id(old) not in twins:
            assert (type(new), new is old) == (type(old), False)
            pending += zip(children(old), children(new), strict=True)
        assert twins.setdefault(id(old), new) is new
    assert before == [[*map(id, children(node))] for node in nodes]


def nested(depth, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), tensor())


def test_depth_has_a_limit():
    limit = max(1000, sys.getrecursionlimit())
    result = converted(nested(limit, lambda inner: [inner]))
    assert type(functools.reduce(lambda outer, _: outer[0], range(limit), result)) is np.ndarray
    with pytest.raises(ValueError, match=f"more than {limit} containers deep") as caught:
        converted(nested(limit + 1, lambda inner: [inner]))
    assert len(str(caught.value)) < 300


# Memory


@pytest.mark.parametrize("ending", ["result", "error", "text"])
def test_nothing_waits_for_the_collector(ending):
    def run():
        array, last = np.ones(3), {"result": 1, "text": np.array(["a"])}.get(ending, SWAPPED)
        parts = [Box(array), Named("n", {"a": array}), Starred(array), Frozen("n", {"a": array})]
        parts += [types.MappingProxyType({"a": array}), Box(last)]
        try:
            outcome = type(converted(parts, copy=False))
        except db.BridgeError as error:  # `pytest.raises` would keep the frames alive
            outcome = type(error)
        assert outcome is (db.CopyRequiredError if ending == "error" else list)
        return weakref.ref(array)

    run()  # the first call loads modules
    gc.disable()
    try:
        assert run()() is None
    finally:
        gc.enable()
