"""A tree as a flat list of tensors, and the *form* that puts others in their places.

A form is an index for a tensor, a `Fixed` for what passes as it is, or a `Branch`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._native import dispatch_entry
from dlpack_bridge._trees import leaves, nodes
from dlpack_bridge._trees.leaves import ATOMS

_ALWAYS_NUMBERS = ("torch", "jax")  # their tensors never hold text or objects
NUMBERS = (bool, int, float, complex)
Form: TypeAlias = "int | Fixed | Branch"


class Fixed(NamedTuple):
    value: Any
    kind: type  # without it, 1 and 1.0 would be equal forms


class Branch(NamedTuple):
    maker: Any  # a built-in container's type, a `Node`, or JAX's description of one level
    keys: tuple[Any, ...]
    children: tuple[Form, ...]


def is_tensor(leaf: Any) -> bool:
    if type(leaf) is np.ndarray and leaf.dtype.kind in "fiubc":
        return True
    if (adapter := dispatch_entry(leaf).adapter) and adapter.name in _ALWAYS_NUMBERS:
        return True
    return leaves.is_tensor(leaf) and not leaves.holds_no_numbers(leaf)


class Walk:
    """Finds the tensors of a tree. A subclass says what else has a place, and how it is indexed."""

    keeps_containers = True  # one with no tensor in it passes as the very same object

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.has_nodes = False  # a container was met that only its own `Node` can rebuild
        self._open: list[int] = []

    def index(self, leaf: Any) -> int | None:
        if type(leaf) in ATOMS or not is_tensor(leaf):
            return None
        self.tensors.append(leaf)
        return len(self.tensors) - 1

    def form(self, obj: Any) -> Form:
        kind = nodes.BUILT_IN.get(type(obj))
        if kind is None:
            if (index := self.index(obj)) is not None:
                return index
            kind = None if type(obj) in ATOMS else nodes.kind_of(obj)
        if kind is None or id(obj) in self._open:
            return Fixed(obj, type(obj))
        node = kind(obj)
        keys = tuple([key for key, _ in node.pairs()])
        self._open.append(id(obj))
        children = tuple([self.form(node.children[key]) for key in keys])
        self._open.pop()
        is_built_in = type(obj) in nodes.BUILT_IN
        may_stay = self.keeps_containers or not is_built_in
        if may_stay and all(type(child) is Fixed for child in children):
            return Fixed(obj, type(obj))
        return Branch(type(obj) if is_built_in else self.maker(node), keys, children)

    def maker(self, node: nodes.Node) -> object:
        self.has_nodes = True
        return node


def rebuilt(form: Any, tensors: Sequence[Any]) -> Any:
    if type(form) is int:
        return tensors[form]
    if type(form) is Fixed:
        return form.value
    maker, keys, forms = form
    children = [tensors[each] if type(each) is int else rebuilt(each, tensors) for each in forms]
    if maker is tuple or maker is list:
        return maker(children)
    if maker is dict:
        return dict(zip(keys, children, strict=True))
    if not isinstance(maker, nodes.Node):
        return maker.unflatten(children)
    changed = maker.children.copy()
    for key, child in zip(keys, children, strict=True):
        changed[key] = child
    return maker.rebuilt(changed)


def map_tensors(change: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with each tensor changed, or the very same tree if `change` changes none."""
    walk = Walk()
    form = walk.form(tree)
    changed = [*map(change, walk.tensors)]
    is_same = all(new is old for new, old in zip(changed, walk.tensors, strict=True))
    return tree if is_same else rebuilt(form, changed)


def leaves_of(form: Any, path: str = "") -> Iterator[tuple[str, "int | Fixed"]]:
    """Each leaf with its path, written as in Python."""
    if type(form) is not Branch:
        yield path, form
        return
    for key, child in zip(form.keys, form.children, strict=True):
        step = form.maker.step(key) if isinstance(form.maker, nodes.Node) else f"[{key!r}]"
        yield from leaves_of(child, path + step)


def path_to(index: int, form: Any) -> str | None:
    return next((path for path, leaf in leaves_of(form) if leaf == index), None)


class Mismatch(BridgeError):
    """A tree has another form than it must."""


def gather(obj: Any, form: Any, found: list[Any]) -> None:
    """Appends what `obj` has in the places of the form's tensors."""
    if type(form) is int:
        found.append(obj)
    elif type(form) is Fixed:
        if not _is_same(obj, form.value):
            raise Mismatch(f"found {_in_words(obj)} in the place of {_in_words(form.value)}")
    else:
        children = _children(obj)
        if children is None or children.keys() != {*form.keys}:
            raise Mismatch(f"found {_in_words(obj)} in the place of one with {[*form.keys]}")
        for key, child in zip(form.keys, form.children, strict=True):
            gather(children[key], child, found)


def _children(obj: Any) -> Mapping[Any, Any] | None:
    kind = nodes.BUILT_IN.get(type(obj)) or (None if is_tensor(obj) else nodes.kind_of(obj))
    return dict(kind(obj).pairs()) if kind else None


def _is_same(found: Any, fixed: Any) -> bool:
    """Other objects than plain data may be made anew by each run, and need not be comparable."""
    if type(fixed) not in ATOMS:
        return type(found) is type(fixed)
    return type(found) in ATOMS and (found == fixed or (found != found and fixed != fixed))


def _in_words(obj: Any) -> str:
    if type(obj) in ATOMS:
        return repr(obj)
    children = _children(obj)
    return f"a {type(obj).__name__}" + ("" if children is None else f" with {[*children]}")
