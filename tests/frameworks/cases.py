"""Seeded layouts and contracts, for comparing a decorated function with the bare one."""

import random
from typing import NamedTuple

import numpy as np

import dlpack_bridge as db


class Case(NamedTuple):
    base: np.ndarray  # the argument is `view` of this
    order: tuple
    index: tuple
    terms: dict

    def view(self, base):
        """By the framework's own operations, so that its transforms follow."""
        permute = base.permute if hasattr(type(base), "permute") else base.transpose
        return permute(self.order)[self.index]

    @property
    def shape(self):
        return self.view(self.base).shape

    @property
    def weights(self):
        return np.arange(1, 1 + np.prod(self.shape), dtype="f").reshape(self.shape)

    def decorated(self, function):
        return db.accepts(x=db.Spec(**self.terms))(function)

    def assert_laid_out(self, shape, strides):
        """By NumPy's flags, not ours."""
        array = np.lib.stride_tricks.as_strided(np.zeros(1, "u1"), shape, strides)
        order, rank = self.terms.get("order"), len(shape)
        if order == "dense":
            order = sorted(range(rank), key=lambda axis: -strides[axis])
        elif isinstance(order, str):
            named = {"C": range(rank), "F": range(rank)[::-1]}
            order = named.get(order) or (0, *range(2, rank), 1)
        assert order is None or array.transpose(order).flags.c_contiguous
        assert "strides" not in self.terms or shape[-1] == 1 or strides[-1] == 1


def cases(count, seed, *, orders=("C", "F", "dense", "channels_last", "any order", "rows", None)):
    draw = random.Random(seed)
    for _ in range(count):
        rank = draw.randint(1, 4)
        shape = [draw.choice([1, 2, 3, 4]) for _ in range(rank)]
        base = np.random.default_rng(draw.randrange(99)).integers(-4, 5, shape).astype("f")
        index = tuple(slice(None, None, draw.choice([1, 1, 1, 2])) for _ in shape)
        case = Case(base, tuple(draw.sample(range(rank), rank)), index, {})
        order = draw.choice(orders)
        if order == "rows":
            case.terms["strides"] = (..., 1)
        elif order == "any order":
            case.terms["order"] = tuple(draw.sample(range(rank), rank))
        elif order != "channels_last" or rank >= 3:
            case.terms["order"] = order
        if draw.random() < 0.5:
            case.terms["dtype"] = draw.choice(["float32", {"float16", "float32"}])
        if draw.random() < 0.5:
            case.terms["shape"] = draw.choice([case.shape, ("n", ...), (..., case.shape[-1])])
        if draw.random() < 0.2:
            case.terms["copy"] = True
        if draw.random() < 0.2:
            case.terms["align"] = 16
        yield case
