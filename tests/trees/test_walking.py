"""How convert_tree walks a tree: its leaves, refusals, cycles and limits. With NumPy alone."""

import collections
import enum
import functools
import gc
import sys
import types
import warnings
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


# Refusals


@pytest.mark.parametrize(
    ("make", "get", "path"),
    [
        (Box, lambda tree: tree.item, r"obj\.item"),
        (lambda x: collections.deque([x]), lambda tree: tree[0], r"obj\[0\]"),
        (
            lambda x: [Box({"a": (x,)})],
            lambda tree: tree[0].item["a"][0],
            r"obj\[0\]\.item\['a'\]\[0\]",
        ),
    ],
)
def test_a_refused_leaf_stays_in_other_containers(make, get, path):
    given = make(SWAPPED)
    with pytest.warns(
        db.BridgeWarning, match=rf"at {path}: this ndarray stays .*byte order"
    ) as seen:
        result = db.convert_tree(given, "numpy", copy=False)
    assert get(result) is SWAPPED
    assert [each.filename for each in seen] == [__file__]


def test_the_rest_is_converted_around_a_refused_leaf():
    with pytest.warns(db.BridgeWarning):
        result = converted(Box(SWAPPED, x := tensor()), copy=False)
    assert (result.item is SWAPPED, came_from(result.other, x)) == (True, True)


@pytest.mark.parametrize("shared", [SWAPPED, [[SWAPPED]]])
def test_what_one_container_forgives_another_does_not(shared):
    for tree in {"a": Box(shared), "b": shared}, {"b": shared, "a": Box(shared)}:
        with pytest.raises(db.CopyRequiredError, match=r"at obj\['b'\]"):
            converted(tree, copy=False)


def test_many_refusals_give_few_warnings():
    with pytest.warns(db.BridgeWarning) as seen:
        converted(Box([SWAPPED.copy() for _ in range(100)]), copy=False)
    assert (len(seen), str(seen[-1].message)[:7]) == (11, "90 more")


def test_a_container_that_cannot_be_read():
    class Closed(Named):
        def __iter__(self):
            raise OSError("closed")

    with pytest.raises(OSError, match="closed"):
        converted([Closed("n")])
    with pytest.warns(db.BridgeWarning, match="obj.item: this Closed stays as it is: closed"):
        assert type(converted(Box(Closed("n"), tensor())).other) is np.ndarray


def test_a_dead_weak_pointer_stays():
    given = Box(tensor(), weakref.proxy(Box(None)))
    with pytest.warns(db.BridgeWarning, match="obj.other"):
        assert converted(given).other is given.other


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


def test_a_list_that_holds_itself_is_an_error():
    loop = []
    loop.append({"a": loop})
    with pytest.raises(ValueError, match=r"obj\[0\]\['a'\].*holds itself"):
        converted(loop)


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
    root = types.SimpleNamespace(first=nodes[0])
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


def test_other_containers_stay_whole_past_the_limit():
    class Endless(Named):
        def __getitem__(self, key):
            return Endless("n", self._data)

    shared = [x := tensor(), None]
    for deep in nested(sys.getrecursionlimit() + 1000, Box), Box(Endless("n", {1: 0, 2: 0})):
        with pytest.warns(db.BridgeWarning, match=r"obj\[0\]: this Box stays .* deep") as seen:
            result = converted([given := Box(shared, deep), shared])
        assert (result[0] is given, came_from(result[1][0], x), len(seen)) == (True, True, 1)


# Memory


@pytest.mark.parametrize("ending", ["result", "error", "warning", "warning as error", "text"])
def test_nothing_waits_for_the_collector(ending):
    def run():
        array, last = np.ones(3), {"result": 1, "text": np.array(["a"])}.get(ending, SWAPPED)
        parts = [Box(array), Named("n", {"a": array}), Starred(array), Frozen("n", {"a": array})]
        parts += [types.MappingProxyType({"a": array}), last if ending == "error" else Box(last)]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if ending == "warning" else "error")
            try:
                converted(parts, copy=False)
            except (db.BridgeError, db.BridgeWarning):
                assert "error" in ending
        return weakref.ref(array)

    run()  # the first call loads modules
    gc.disable()
    try:
        assert run()() is None
    finally:
        gc.enable()
