"""How convert_tree rebuilds each kind of container, the standard library's and users'."""

import argparse
import collections
import dataclasses
import functools
import itertools
import os
import types
import weakref
from collections.abc import MutableMapping

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need
from tests.trees.samples import (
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


# Mappings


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


class Sealed(list):
    def __init__(self, *items):
        super().__init__(items)

    def __setitem__(self, index, value):
        raise TypeError("sealed")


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


# The copy and pickle protocols


def test_a_class_that_only_its_reduce_can_make():
    class Span(itertools.repeat):  # a base that is written in C, and needs an argument
        def __new__(cls, item):
            return super().__new__(cls, item)

        def __reduce_ex__(self, protocol):
            return type(self), (self.item,), vars(self)

    Span = dataclasses.make_dataclass("Span", ["item"], bases=(Span,))
    given = Span(x := tensor())
    given.note = ["kept"]
    result = converted(given)
    assert (type(result), result.note is given.note, given.item is x) == (Span, True, True)
    assert came_from(next(result), x)


def test_a_setter_never_reaches_the_original_through_a_shallow_copy():
    class Careless(Indexed):
        def __copy__(self):
            new = Careless(self.name, self)
            new.index = self.index
            return new

    given = Careless("n", {"x": (x := tensor())})
    result = converted(given)
    assert (came_from(result.index["x"], x), given.index["x"] is x) == (True, True)


def test_a_constructor_does_not_reset_a_setting():
    class Views(Named):
        def __init__(self, data, name="default"):
            super().__init__(name, data)

        def __getitem__(self, key):
            return self._data[key][...]

    result = converted(Views({"x": np.ones(2)}, "chosen"))
    assert (type(result), result.name) == (Views, "chosen")


@pytest.mark.parametrize("cls", [collections.UserList, collections.UserDict])
def test_a_result_has_its_own_storage_even_if_no_tensor_changed(cls):
    x = need("jax").numpy.ones(2)
    given = cls([x] if cls is collections.UserList else {0: x})
    result = db.convert_tree(given, "jax")
    assert result[0] is x
    result[0] = None
    assert given[0] is x
