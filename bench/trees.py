"""`convert_tree` beside the line that a user would write: python -m bench.trees

Each peer converts its leaves with `convert`, so a ratio shows only the cost of the walk. The last
column of figures is our time over that of the same line with the framework's own unchecked call.
"""

import collections
import dataclasses
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import jax
import numpy as np
import torch
from torch.utils import _pytree

import dlpack_bridge as db
from bench._timing import Targets, best_seconds, machine

Leaf = Callable[[], Any]


class Direction(NamedTuple):
    label: str
    to: str
    source: Callable[[torch.Tensor], Any]
    unchecked: str  # the framework's own call


DIRECTIONS = [
    Direction("PyTorch to NumPy", "numpy", lambda x: x, "{}.numpy()"),
    Direction("NumPy to PyTorch", "torch", torch.Tensor.numpy, "from_numpy({})"),
    Direction("NumPy to JAX", "jax", torch.Tensor.numpy, "asarray({})"),
]


@dataclasses.dataclass
class Batch:
    x: Any
    y: Any


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: Any
    y: Any


@dataclasses.dataclass(slots=True)
class Slotted:
    x: Any
    y: Any


@attrs.define
class Attrs:
    x: Any
    y: Any


class Pair(NamedTuple):
    x: Any
    y: Any


class Layer:
    def __init__(self, x: Any, y: Any) -> None:
        self.x, self.y = x, y


class TorchNode(Layer):
    pass


class JaxNode(Layer):
    pass


_pytree.register_pytree_node(TorchNode, lambda n: ([n.x, n.y], None), lambda xs, _: TorchNode(*xs))
jax.tree_util.register_pytree_node(
    JaxNode, lambda n: ((n.x, n.y), None), lambda _, xs: JaxNode(*xs)
)


class Row(NamedTuple):
    """In `peer`, `<x>` converts the leaf `x`, and `t` is the tree."""

    label: str
    make: Callable[[Callable[[torch.Tensor], Any]], Any]
    peer: str
    most: float | None = None
    keywords: str = ""


def of_leaves(make: Callable[[Leaf], Any]) -> Callable[..., Any]:
    return lambda source: make(lambda: source(torch.rand(3, 5)))


def state_dict(layers: int, cls: type = collections.OrderedDict) -> Callable[..., Any]:
    """Of 7 tensors for each layer, one of which holds an integer."""

    def make(source: Callable[[torch.Tensor], Any]) -> Any:
        pairs = [(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6)) for _ in range(layers)]
        state = torch.nn.Sequential(*(torch.nn.Sequential(*pair) for pair in pairs)).state_dict()
        for key, tensor in state.items():
            state[key] = source(tensor.int() if tensor.dtype == torch.int64 else tensor)
        return state if cls is collections.OrderedDict else cls(state)

    return make


def of_two(cls: Any, label: str, most: float | None = None) -> Row:
    make = of_leaves(lambda leaf: cls(x=leaf(), y=leaf()))
    by_name = cls is types.SimpleNamespace
    return Row(label, make, "cls(x=<t.x>, y=<t.y>)" if by_name else "cls(<t.x>, <t.y>)", most)


BY_KEY = "{k: <v> for k, v in t.items()}"
FLOATS = "{k: convert(v, to, dtype='float16' if v.dtype is f32 else None) for k, v in t.items()}"
ROWS = [
    Row("dict of 2", of_leaves(lambda f: {"x": f(), "y": f()}), "jax_map(one, t)", 1),
    Row(
        "nested dict of 5, a number and a string",
        of_leaves(lambda f: {"a": {"x": f(), "y": [f(), f()]}, "b": (f(), f()), "n": 3, "s": "a"}),
        "jax_map(if_tensor, t)",
        1,
    ),
    *(Row(f"state dict of {7 * n}", state_dict(n), BY_KEY, 1.2) for n in (3, 13, 41)),
    *(Row(f"plain dict of {7 * n}", state_dict(n, dict), BY_KEY, 1.2) for n in (3, 41)),
    of_two(Batch, "dataclass of 2", 4),
    of_two(Frozen, "frozen dataclass of 2"),
    of_two(Slotted, "dataclass of 2 with slots"),
    of_two(Attrs, "attrs class of 2"),
    of_two(Pair, "named tuple of 2"),
    of_two(types.SimpleNamespace, "namespace of 2"),
    Row("JAX node of 2", of_leaves(lambda f: JaxNode(f(), f())), "jax_map(one, t)"),
    Row("PyTorch node of 2", of_leaves(lambda f: TorchNode(f(), f())), "torch_map(one, t)"),
    Row("tuple of 3", of_leaves(lambda f: (f(), f(), f())), "tuple([<v> for v in t])"),
    Row("list of 50", of_leaves(lambda f: [f() for _ in range(50)]), "[<v> for v in t]"),
    Row("list of 30,000", of_leaves(lambda f: [f() for _ in range(30_000)]), "[<v> for v in t]"),
    Row(
        "list of 700 dataclasses",
        of_leaves(lambda f: [Batch(f(), f()) for _ in range(700)]),
        "[Batch(<b.x>, <b.y>) for b in t]",
    ),
    Row("UserDict of 21", state_dict(3, collections.UserDict), f"cls({BY_KEY})"),
    Row("state dict of 91, dtype='float16'", state_dict(13), FLOATS, keywords="dtype='float16'"),
    Row(
        "state dict of 91, dtype={'float32': 'float16'}",
        state_dict(13),
        FLOATS,
        keywords="dtype={'float32': 'float16'}",
    ),
]
targets = Targets()


def with_calls(line: str, call: str) -> str:
    first, *rest = line.split("<")
    return first + "".join(call.format(x) + after for x, after in (p.split(">") for p in rest))


def report(row: Row, direction: Direction) -> None:
    tree, to, sample = row.make(direction.source), direction.to, direction.source(torch.ones(1))
    names = {
        "t": tree,
        "to": to,
        "cls": type(tree),
        "leaf_type": type(sample),
        "f32": sample.dtype,
        "Batch": Batch,
        "convert": db.convert,
        "convert_tree": db.convert_tree,
        "from_numpy": torch.from_numpy,
        "asarray": jax.numpy.asarray,
        "jax_map": jax.tree.map,
        "torch_map": _pytree.tree_map,
    }
    calls = {"ours": f"convert_tree(t, to, {row.keywords})"}
    for name, call in ("peer", "convert({}, to)"), ("unchecked", direction.unchecked):
        converted = call.format("v")
        names[f"one_{name}"] = eval(f"lambda v: {converted}", names)
        names[f"if_tensor_{name}"] = eval(
            f"lambda v: {converted} if type(v) is leaf_type else v", names
        )
        line = row.peer.replace("(one,", f"(one_{name},").replace("if_tensor", f"if_tensor_{name}")
        calls[name] = with_calls(line, call)
    db.testing.assert_close(eval(calls["ours"], names), eval(calls["peer"], names))
    ours, peer, unchecked = best_seconds(calls, names, rounds=15 if to == "jax" else 40).values()
    label, verdict = f"{row.label}, {direction.label}", ""
    if row.most:
        verdict = f"{row.most:6.1f} {targets.verdict(label, ours <= row.most * peer)}"
    beside = "" if row.keywords else f"{ours / unchecked:.2f}"
    print(f"{ours * 1e6:10.2f}{peer * 1e6:10.2f}{ours / peer:7.2f}{verdict:14}{beside:>9}  {label}")


def main() -> None:
    """Arguments choose the rows whose labels contain one of them."""
    versions = f"NumPy {np.__version__}, PyTorch {torch.__version__}, JAX {jax.__version__}"
    print(f"{machine()}; {versions}")
    print(f"{'us':>10}{'peer':>10}{'ratio':>7}{'most':>6}{'':8}unchecked")
    for direction in DIRECTIONS:
        for row in ROWS:
            label = f"{row.label}, {direction.label}"
            if any(word in label for word in sys.argv[1:] or [""]):
                report(row, direction)
    targets.exit()


if __name__ == "__main__":
    main()
