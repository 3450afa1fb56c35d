"""Leaves and containers for the tests of convert_tree."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np

import dlpack_bridge as db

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


class Named(Mapping):
    def __init__(self, name, data=()):
        self.name, self._data = name, dict(data)

    def __getitem__(self, key):
        return self._data[key]

    def __iter__(self):
        return iter(self._data)

    def __len__(self):
        return len(self._data)


class Frozen(dict):
    def __init__(self, name, data):
        super().__init__(data)
        self.name = name

    def __setitem__(self, key, value):
        raise TypeError("frozen")

    def __copy__(self):
        return self


class Starred(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class Queue(collections.deque):
    def __init__(self, *items):
        super().__init__(items, maxlen=5)
