"""One container of each kind that the manual names, for every call that walks a tree.

Each holds two tensors, and is read by plain Python, so no oracle depends on our walker.
"""

import argparse
import collections
import dataclasses
import enum
import importlib.util
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tests.support import need

jax, pytree = need("jax"), need("torch.utils._pytree")


class Kind(NamedTuple):
    make: Callable  # from two tensors
    read: Callable  # gives the two tensors back
    # A number that the container holds besides. It is 3 unless a rebuild has lost something.
    scale: Callable = lambda container: 3


def by_key(container):
    return container["a"], container["b"]


def by_index(container):
    return container[0], container[1]


def by_name(container):
    return container.a, container.b


def own_scale(container):
    return container.scale


def with_scale(container):
    container.scale = 3
    return container


class DictSubclass(dict):
    pass


class ListSubclass(list):
    pass


class TupleSubclass(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


Point = collections.namedtuple("Point", "a b")


class TypedPoint(NamedTuple):
    a: object
    b: object
    scale: int = 1


class ReadOnlyMapping(Mapping):
    def __init__(self, scale, **items):
        self.scale, self._items = scale, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@dataclasses.dataclass
class Plain:
    a: object
    b: object
    scale: int = 1


@dataclasses.dataclass
class Pair:
    a: object
    b: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object
    b: object


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object
    b: object


@dataclasses.dataclass
class Doubling:
    """Running its constructor again would double `a` and `scale` again."""

    a: object
    b: object
    scale: float

    def __post_init__(self):
        self.a, self.scale = self.a * 2, self.scale * 2


@dataclasses.dataclass
class Late:
    a: object
    b: object = dataclasses.field(init=False, default=None)
    scale: int = dataclasses.field(init=False, default=1)


def late(a, b):
    container = Late(a)
    container.b = b
    return with_scale(container)


@dataclasses.dataclass
class MappingWithFields(dict):
    b: object


def mapping_with_fields(a, b):
    container = MappingWithFields(b)
    container["a"] = a
    return container


class Layer:
    def __init__(self, a, b, scale):
        self.a, self.b, self.scale = a, b, scale


class TorchNode(Layer):
    pass


class JaxNode(Layer):
    pass


pytree.register_pytree_node(
    TorchNode, lambda x: ([x.a, x.b], x.scale), lambda xs, scale: TorchNode(*xs, scale)
)
jax.tree_util.register_pytree_node(
    JaxNode, lambda x: ([x.a, x.b], x.scale), lambda scale, xs: JaxNode(*xs, scale)
)


def shared(a, b):
    inner = [a, b]
    return [inner, inner]


def list_cycle(a, b):
    container = [a, b]
    container.append({"parent": container})
    return container


def tuple_cycle(a, b):
    container = (a, b, [])
    container[2].append(container)
    return container


def record_cycle(a, b):
    container = Plain(a, None)
    container.b = Plain(b, container)
    return container


class Colour(enum.Enum):
    RED = 3


STAYING = (1, 2.5, "text", b"bytes", None, Colour.RED, np.array(["a"]), len, Layer(1, 2, 3))


def three_if(condition):
    return 3 if condition else 1


KINDS = {
    "dict": Kind(lambda a, b: {"a": a, "b": b}, by_key),
    "list": Kind(lambda a, b: [a, b], by_index),
    "tuple": Kind(lambda a, b: (a, b), by_index),
    "nested": Kind(lambda a, b: {"a": [(a,)], 7: b}, lambda c: (c["a"][0][0], c[7])),
    "dict subclass": Kind(lambda a, b: DictSubclass(a=a, b=b), by_key),
    "list subclass": Kind(lambda a, b: ListSubclass([a, b]), by_index),
    "tuple subclass": Kind(TupleSubclass, by_index),
    "named tuple": Kind(Point, by_name),
    "typed named tuple": Kind(lambda a, b: TypedPoint(a, b, 3), by_name, own_scale),
    "OrderedDict": Kind(
        lambda a, b: collections.OrderedDict(b=b, a=a),
        by_key,
        lambda c: three_if(list(c) == ["b", "a"]),
    ),
    "defaultdict": Kind(
        lambda a, b: collections.defaultdict(list, a=a, b=b),
        by_key,
        lambda c: three_if(getattr(c, "default_factory", None) is list),
    ),
    "Mapping": Kind(lambda a, b: ReadOnlyMapping(3, a=a, b=b), by_key, own_scale),
    "UserDict": Kind(lambda a, b: collections.UserDict(a=a, b=b), by_key),
    "ChainMap": Kind(lambda a, b: collections.ChainMap({"a": a}, {"b": b}), by_key),
    "mappingproxy": Kind(lambda a, b: types.MappingProxyType({"a": a, "b": b}), by_key),
    "deque": Kind(lambda a, b: collections.deque([a, b], 3), by_index, lambda c: c.maxlen),
    "UserList": Kind(lambda a, b: collections.UserList([a, b]), by_index),
    "dataclass": Kind(lambda a, b: Plain(a, b, 3), by_name, own_scale),
    "frozen dataclass": Kind(Frozen, by_name),
    "dataclass with slots": Kind(Slotted, by_name),
    "__post_init__": Kind(lambda a, b: Doubling(a / 2, b, 1.5), by_name, own_scale),
    "init=False": Kind(late, by_name, own_scale),
    "SimpleNamespace": Kind(
        lambda a, b: types.SimpleNamespace(a=a, b=b, scale=3), by_name, own_scale
    ),
    "argparse.Namespace": Kind(
        lambda a, b: argparse.Namespace(a=a, b=b, scale=3), by_name, own_scale
    ),
    "PyTorch node": Kind(lambda a, b: TorchNode(a, b, 3), by_name, own_scale),
    "JAX node": Kind(lambda a, b: JaxNode(a, b, 3), by_name, own_scale),
    "mapping with fields": Kind(mapping_with_fields, lambda c: (c["a"], c.b)),
    "dict with attribute": Kind(lambda a, b: with_scale(DictSubclass(a=a, b=b)), by_key, own_scale),
    "list with attribute": Kind(lambda a, b: with_scale(ListSubclass([a, b])), by_index, own_scale),
    "OrderedDict with attribute": Kind(
        lambda a, b: with_scale(collections.OrderedDict(a=a, b=b)), by_key, own_scale
    ),
    "dataclass with attribute": Kind(lambda a, b: with_scale(Pair(a, b)), by_name, own_scale),
    "shared": Kind(shared, lambda c: (c[0][0], c[1][1]), lambda c: three_if(c[0] is c[1])),
    "list cycle": Kind(list_cycle, by_index, lambda c: three_if(c[2]["parent"] is c)),
    "tuple cycle": Kind(tuple_cycle, by_index, lambda c: three_if(c[2][0] is c)),
    "record cycle": Kind(record_cycle, lambda c: (c.a, c.b.a), lambda c: three_if(c.b.b is c)),
    "leaves that stay": Kind(
        lambda a, b: [a, b, *STAYING],
        by_index,
        lambda c: three_if(all(c[2 + at] is leaf for at, leaf in enumerate(STAYING))),
    ),
}

if importlib.util.find_spec("attrs"):  # the oldest and newest sets of releases lack it
    import attrs

    @attrs.define
    class Attrs:
        a = attrs.field(converter=lambda x: x * 2)
        b = attrs.field()

    KINDS["attrs"] = Kind(lambda a, b: Attrs(a / 2, b), by_name)
