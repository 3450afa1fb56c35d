"""Random trees of many classes of container. `RECIPES` makes and reads each in plain Python."""

import argparse
import collections
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.trees.samples import Frozen, Named, Queue, Starred, tensor

NAMES = ("c", "a", "b")


class Recipe(NamedTuple):
    make: Callable  # from three children
    read: Callable  # gives them back


def mapping(make):
    return Recipe(lambda xs: make(dict(zip(NAMES, xs, strict=True))), lambda c: [*c.values()])


def sequence(make):
    return Recipe(make, list)


def record(cls):
    return Recipe(
        lambda xs: cls(**dict(zip(NAMES, xs, strict=True))),
        lambda c: [getattr(c, name) for name in NAMES],
    )


def subclass(base, **members):
    return type(f"My{base.__name__}", (base,), members)


def dataclass(**options):
    return dataclasses.make_dataclass("Record", NAMES, eq=False, **options)


def reordered(items):
    """Its order is not that of the dict beneath it."""
    ordered = collections.OrderedDict(reversed(items.items()))
    for key in items:
        ordered.move_to_end(key)
    return ordered


def set_backwards(xs, cls=dataclass()):  # noqa: B008
    made = object.__new__(cls)
    vars(made).update(reversed([*zip(NAMES, xs, strict=True)]))
    return made


Triple = collections.namedtuple("Triple", NAMES)
NotedTriple = subclass(Triple)
RECIPES = {
    "dict": mapping(dict),
    "OrderedDict": mapping(collections.OrderedDict),
    "reordered": mapping(reordered),
    "defaultdict": mapping(functools.partial(collections.defaultdict, list)),
    "dict subclass": mapping(subclass(dict)),
    "dict with slots": mapping(subclass(dict, __slots__=("note", "alias", "itself"))),
    "OrderedDict subclass": mapping(subclass(collections.OrderedDict)),
    "UserDict": mapping(collections.UserDict),
    "Mapping": mapping(functools.partial(Named, "n")),
    "frozen dict": mapping(functools.partial(Frozen, "n")),
    "list": sequence(list),
    "tuple": sequence(tuple),
    "list subclass": sequence(subclass(list)),
    "tuple subclass": sequence(lambda xs: Starred(*xs)),
    "named tuple": sequence(Triple._make),
    "named tuple subclass": sequence(NotedTriple._make),
    "UserList": sequence(collections.UserList),
    "deque": sequence(lambda xs: Queue(*xs)),
    "dataclass": record(dataclass()),
    "frozen dataclass": record(dataclass(frozen=True)),
    "dataclass with slots": record(dataclass(slots=True, frozen=True)),
    "slots and a dict": record(subclass(dataclass(slots=True))),
    "dataclass with __del__": record(subclass(dataclass(), __del__=lambda self: None)),
    "fields out of order": Recipe(set_backwards, record(None).read),
    "SimpleNamespace": record(types.SimpleNamespace),
    "argparse.Namespace": record(argparse.Namespace),
}
STAYING = (None, 1, 2.5, "text", b"bytes", len, np.array(["a"]), {1}, object())


class Tree:
    """`parts` has each container, by id, with its recipe. Some are shared, as are some tensors."""

    def __init__(self, random, names=tuple(RECIPES)):
        self.parts, self.tensors = {}, [tensor(float(value)) for value in range(4)]
        pool = [*self.tensors, *random.sample(STAYING, 4)]
        for _ in range(random.randint(1, 12)):
            recipe = RECIPES[random.choice(names)]
            children = [pool[-1], *random.choices(pool, k=2)]
            random.shuffle(children)
            pool.append(container := recipe.make(children))
            self.parts[id(container)] = container, recipe
            self._add_attributes(random, container, children)
        self.root = pool[-1]

    def _add_attributes(self, random, container, children):
        if isinstance(container, types.SimpleNamespace | argparse.Namespace):
            return  # they would be children
        attributes = {"note": ["kept"], "alias": random.choice(children), "itself": container}
        for name, value in attributes.items():
            if random.random() < 0.25 and hasattr(container, "__dict__") | hasattr(
                type(container), name
            ):
                object.__setattr__(container, name, value)

    def children(self, container, like=None):
        return self.parts[id(container if like is None else like)][1].read(container)

    def has_tensor(self, x):
        if id(x) in self.parts:
            return any(map(self.has_tensor, self.children(x)))
        return any(x is each for each in self.tensors)
