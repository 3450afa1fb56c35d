"""convert_tree on the containers of the standard library and of users, with NumPy alone."""

import argparse
import collections
import dataclasses
import enum
import functools
import gc
import os
import sys
import types
import warnings
import weakref
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlpack_bridge as db

pytestmark = pytest.mark.filterwarnings("error")

SWAPPED = np.ones(2, ">f4")  # refused under copy=False


def tensor(value=1.0):
    return db.from_dlpack(np.full(2, value))


def converted(tree, **keywords):
    return db.convert_tree(tree, "numpy", **keywords)


def came_from(result, source):
    return type(result) is np.ndarray and result.ctypes.data == source.data_ptr


@dataclasses.dataclass(eq=False)
class Box:
    item: object
    other: object = None


Pair = collections.namedtuple("Pair", "image label")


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


# Mappings


class Named(Mapping):
    def __init__(self, name, data=()):
        self.name, self._data = name, dict(data)

    def __getitem__(self, key):
        return self._data[key]

    def __iter__(self):
        return iter(self._data)

    def __len__(self):
        return len(self._data)


class Proxied(Named):
    def __init__(self, **data):
        self.name, self._data = "n", types.MappingProxyType(data)


class Columns(MutableMapping):
    __slots__ = ("__keys", "__values", "name")

    def __init__(self, name, data):
        self.name, self.__keys, self.__values = name, list(data), list(data.values())

    def __getitem__(self, key):
        return dict(zip(self.__keys, self.__values, strict=True))[key]

    def __setitem__(self, key, value):
        self.__keys.append(key)
        self.__values.append(value)

    def __delitem__(self, key):
        raise NotImplementedError

    def __iter__(self):
        return iter(self.__keys)

    def __len__(self):
        return len(self.__keys)


class NamedUserDict(collections.UserDict):
    def __init__(self, name, data):
        super().__init__(data)
        self.name = name


class NamedOrderedDict(collections.OrderedDict):
    def __init__(self, name, data):
        super().__init__(data)
        self.name = name


class NamedDefaultDict(collections.defaultdict):
    def __init__(self, name, data):
        super().__init__(list, data)
        self.name = name


class Frozen(dict):
    def __init__(self, name, data):
        super().__init__(data)
        self.name = name

    def __setitem__(self, key, value):
        raise TypeError("frozen")

    def __copy__(self):
        return self


class Indexed(dict):
    def __init__(self, name, data):
        self.name, self.index = name, {}
        for key, value in data.items():
            self[key] = value

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        self.index[key] = value


@dataclasses.dataclass(frozen=True)
class Fields(Named):
    name: str
    _data: dict


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


MAPPINGS = {
    **{
        cls.__name__: functools.partial(cls, "n")
        for cls in (Named, Columns, NamedUserDict, NamedOrderedDict, NamedDefaultDict, Frozen)
    },
    "Indexed": functools.partial(Indexed, "n"),
    "Fields": functools.partial(Fields, "n"),
    "Proxied": lambda data: Proxied(**data),
    "Dotted": Dotted,
    "proxy": types.MappingProxyType,
    "ChainMap": lambda data: collections.ChainMap(data).new_child(),
    "Counter": collections.Counter,
}


@pytest.mark.parametrize("name", MAPPINGS)
def test_a_mapping_keeps_its_type_items_and_attributes(name):
    x = tensor()
    given = MAPPINGS[name]({"x": x, "inner": {"y": x}, "n": ("n",)})
    result = converted(given)
    db.testing.assert_close(result, dict(given))
    assert (type(result), list(result)) == (type(given), ["x", "inner", "n"])
    assert result["n"] is given["n"]
    assert came_from(result["x"], x)
    assert result["inner"]["y"] is result["x"]
    if name not in ("Dotted", "proxy", "ChainMap", "Counter"):
        assert result.name == "n"
    if isinstance(result, MutableMapping) and name != "Frozen":
        result["new"] = 1
    assert dict(given) == dict(getattr(given, "__dict__", {}).get("index", given))
    assert dict(given) == {"x": x, "inner": {"y": x}, "n": ("n",)}


def test_a_default_factory_is_kept():
    assert converted(collections.defaultdict(list, x=tensor()))["missing"] == []


def test_an_ordered_dict_keeps_its_order_and_its_attributes():
    given = collections.OrderedDict(a=(x := tensor()), b=1)
    given.move_to_end("a")
    given.alias, given.itself = x, given
    result = converted(given)
    assert (list(result), came_from(result["a"], x)) == (["b", "a"], True)
    assert (result.alias is result["a"], result.itself is result) == (True, True)
    given.__dict__ = given
    assert came_from(converted(given).a, x)


def test_a_weak_mapping_does_not_lose_its_results():
    result = converted(weakref.WeakValueDictionary(a=(x := np.arange(2))), copy=True)
    assert result["a"].tolist() == x.tolist()


def test_a_dict_that_is_its_own_namespace():
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    given = Attributes(a=(x := tensor()))
    result = converted(given)
    result.b = 2
    assert came_from(result.a, x)
    assert (result["a"] is result.a, result["b"], given) == (True, 2, {"a": x})


def test_an_attribute_that_mirrors_an_item_follows_it():
    given = NamedOrderedDict("n", {"x": (x := tensor())})
    given.x, given.unrelated = x, tensor()
    result = converted(given)
    assert (result.x is result["x"], result.unrelated is given.unrelated) == (True, True)


def test_a_mapping_with_its_own_copy_is_asked():
    class Journaled(dict):
        def __copy__(self):
            twin = Journaled(self)
            twin.journal = [*self.journal]
            return twin

    given = Journaled(x=(x := tensor()))
    given.journal, given.note = [1], "kept"
    result = converted(given)
    assert came_from(result["x"], x)
    assert (result.journal, result.journal is given.journal, result.note) == ([1], False, "kept")


def test_a_mapping_that_makes_its_values_on_demand(tmp_path):
    class Views(Named):
        def __init__(self, data):
            super().__init__("n", data)

        def __getitem__(self, key):
            return self._data[key][...]

    class Doubles(Views):
        def __getitem__(self, key):
            return self._data[key] * 2

    data = {key: np.full(2, key) for key in range(50)}
    views, doubles = converted(Views(data)), converted(Doubles(data))
    assert (type(views), type(doubles)) == (Views, dict)
    assert [(views[key][0], doubles[key][0]) for key in data] == [(key, 2 * key) for key in data]
    np.savez(tmp_path / "a.npz", x=np.arange(2))
    with np.load(tmp_path / "a.npz") as archive:
        assert converted(archive)["x"].tolist() == archive["x"].tolist() == [0, 1]


# Sequences


class Starred(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class Sealed(list):
    def __init__(self, *items):
        super().__init__(items)

    def __setitem__(self, index, value):
        raise TypeError("sealed")


class Queue(collections.deque):
    def __init__(self, *items):
        super().__init__(items, maxlen=5)


class Rows(collections.UserList):
    def __init__(self, *items):
        super().__init__(items)


@pytest.mark.parametrize("cls", [Starred, Sealed, Queue, Rows])
@pytest.mark.parametrize("rest", [(), ("text",)])
def test_a_sequence_keeps_its_type_items_and_attributes(cls, rest):
    given = cls(x := tensor(), *rest)
    given.note = "kept"
    result = converted(given)
    assert (type(result), result.note, tuple(result)[1:]) == (cls, "kept", rest)
    assert came_from(result[0], x)
    assert getattr(result, "maxlen", 5) == 5
    assert given[0] is x


def test_a_named_tuple_with_attributes():
    class Noted(Pair):
        pass

    given = Noted(x := tensor(), "cat")
    given.note = "kept"
    result = converted(given)
    assert (type(result), result.note, came_from(result.image, x)) == (Noted, "kept", True)


def test_a_struct_sequence():
    result = converted(os.terminal_size((x := tensor(), 2)))
    assert (type(result), came_from(result.columns, x), result.lines) == (os.terminal_size, True, 2)


# Records


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_is_rebuilt_without_running_its_code(frozen, slots):
    runs = []

    @dataclasses.dataclass(frozen=frozen, slots=slots)
    class Sample:
        x: object
        seed: dataclasses.InitVar[int]
        derived: object = dataclasses.field(init=False)
        unset: object = dataclasses.field(init=False)
        name: str = dataclasses.field(default="a", kw_only=True)

        def __post_init__(self, seed):
            runs.append(seed)
            object.__setattr__(self, "derived", [tensor(seed)])

    given = Sample(x := tensor(), 7, name="b")
    result = converted(given)
    assert (type(result), result.name, hasattr(result, "unset"), runs) == (Sample, "b", False, [7])
    assert came_from(result.x, x)
    assert came_from(result.derived[0], given.derived[0])
    assert given.x is x


def test_other_attributes_are_kept_and_caches_are_not():
    class Cached(Box):
        @functools.cached_property
        def kind(self):
            return type(self.item)

        def get(self):
            return self.item

    given = Cached(tensor())
    given.note, given.alias, given.call = ["kept"], given.item, given.get
    assert given.kind is db.Tensor
    result = converted(given)
    assert (result.kind, result.note is given.note) == (np.ndarray, True)
    assert result.alias is result.call() is result.item


def test_a_field_behind_a_property_and_a_base_written_in_c():
    class Guarded(Box):
        item = property(lambda self: self.store["item"])

        def __init__(self, item):
            self.store = {"item": item}

    @dataclasses.dataclass
    class Failure(Exception):
        item: object

    x = tensor()
    for record in Guarded(x), Failure(x):
        result = converted(record)
        assert (type(result), record.item is x) == (type(record), True)
        assert came_from(result.item, x)


@pytest.mark.parametrize("cls", [types.SimpleNamespace, argparse.Namespace])
def test_a_namespace(cls):
    given = cls(x=(x := tensor()), n=1)
    result = converted(given)
    assert (type(result), came_from(result.x, x), result.n, given.x is x) == (cls, True, 1, True)


def test_a_dict_that_is_also_a_dataclass():
    @dataclasses.dataclass
    class Both(dict):
        field: object

    given = Both(x := tensor())
    given["item"] = y = tensor()
    result = converted(given)
    assert (list(result), came_from(result.field, x), came_from(result["item"], y)) == (
        ["item"],
        True,
        True,
    )


# What stays


def test_only_plain_dicts_and_lists_are_rebuilt_without_a_tensor():
    others = [Box([1]), ([1], {}), Pair(1, [2]), collections.OrderedDict(a=[]), Queue(1), Box]
    given = {"others": others, "empty": {}}
    result = converted(given)
    assert result == given
    assert not any(a is b for a, b in [(result, given), (result["others"], others)])
    assert result["empty"] is not given["empty"]
    assert all(a is b for a, b in zip(result["others"], others, strict=True))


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
        (collections.deque, None, r"obj\[0\]"),
        (
            lambda x: [Box({"a": (x,)})],
            lambda tree: tree[0].item["a"][0],
            r"obj\[0\]\.item\['a'\]\[0\]",
        ),
    ],
)
def test_a_refused_leaf_stays_in_other_containers(make, get, path):
    given = make(SWAPPED) if get else make([SWAPPED])
    with pytest.warns(
        db.BridgeWarning, match=rf"at {path}: this ndarray stays .*byte order"
    ) as seen:
        result = converted(given, copy=False)
    assert (get(result) if get else result[0]) is SWAPPED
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
