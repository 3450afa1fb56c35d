"""One call's arguments, sorted into the caller's tensors, constants and a structure."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.unstrided import unstrided
from dlpack_bridge._loading import load
from dlpack_bridge._trees import TreeDef, is_tensor
from dlpack_bridge._trees.leaves import NUMBERS


def is_number(x: object) -> bool:
    return type(x) in NUMBERS


@functools.cache
def caller_named(name: str) -> Any:
    """The module that serves a framework's gradients and transforms, if there is one."""
    return load(f"{__package__}.{name}_caller") if name in ("torch", "jax") else None


def _is_followed(x: Any, adapter: Any) -> bool:
    """Whether it has a gradient or is a tracer."""
    caller = adapter and caller_named(adapter.name)
    return bool(caller and caller.is_followed(x))


def _is_incidental(x: Any, adapter: Any) -> bool:
    """A NumPy scalar, a SciPy matrix or a random key of JAX does not show who the caller is."""
    if adapter and adapter.name == "numpy" and not isinstance(x, np.ndarray):
        return isinstance(x, np.generic) or unstrided(x) is not None
    return type(x).__name__ == "PRNGKeyArray"


@dataclasses.dataclass(slots=True)
class Structure:
    """All of a call's arguments but the tensors and constants."""

    treedef: TreeDef | None  # None if each argument is a tensor, and comes by position
    places: tuple[int, ...]  # of each leaf: the index of a tensor, or ~index of a constant

    def unflatten(self, tensors: Sequence[Any], constants: Sequence[Any]) -> Any:
        """The `args` and `kwargs`."""
        given = [*tensors, *constants[::-1]] if constants else tensors
        leaves = [given[place] for place in self.places]
        if self.treedef is None:
            return leaves, {}
        kwargs = self.treedef.unflatten_all(leaves)
        return [kwargs.pop(key) for key in [*kwargs] if type(key) is int], kwargs

    def detach(self, tensors: Sequence[Any], constants: Sequence[Any]) -> None:
        """Stops referring to the caller's containers, which are about to be changed."""
        args, kwargs = self.unflatten(tensors, constants)
        self.treedef = TreeDef(_name_of)
        self.treedef.add(dict(enumerate(args)) | kwargs, renews=True)

    def is_flat(self) -> bool:
        return self.treedef is None and self.places == tuple(range(len(self.places)))

    def path_to(self, place: int) -> str:
        """Such as `argument 'state'['x']`."""
        leaf = self.places.index(place)
        return self.treedef.path_to(leaf) if self.treedef else _name_of(leaf)

    def key_for_jit(self) -> Hashable | None:
        if self.treedef is None:
            return self.places
        key = self.treedef.key_for_jit()
        return key and (key, self.places)


def _name_of(key: int | str) -> str:
    return f"argument {key!r}"


class Arguments:
    """`tensors` are of the caller's framework, and `constants` of others. Each is listed once.

    `is_traced` says which positions and keywords a jitted function takes as data. The Python
    numbers in those are constants too, so that a new value needs no new compilation.

    `key` is the data of a JAX key. If JAX is the caller it is the last tensor, and `has_key`.
    """

    written: tuple[int, ...] = ()  # the tensors that the function is declared to write

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_traced: Callable[[int | str], bool] | None = None,
        key: Any = None,
    ) -> None:
        self.given = args, kwargs
        self.tensors: list[Any] = []
        self.constants: list[Any] = []
        leaves: Sequence[Any] = args
        treedef = None
        if kwargs or not all(map(is_tensor, args)):
            treedef, trees = TreeDef(_name_of), dict(enumerate(args)) | kwargs
            leaves = (
                _flatten_for_jit(treedef, trees, is_traced) if is_traced else treedef.add(trees)
            )
        self.adapter = _callers_adapter(leaves if key is None else [*leaves, key])
        self.structure = Structure(treedef, self._sort(leaves))
        self.has_key = key is not None and _native.dispatch_entry(key).adapter is self.adapter
        self.key = None if self.has_key else key
        if self.has_key:
            self.tensors.append(key)

    def _sort(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        tensors, constants, places = self.tensors, self.constants, []
        tied: dict[int, int] = {}
        for leaf in leaves:
            if type(leaf) in NUMBERS:  # never tied, as two numbers are one object only by chance
                place = ~len(constants)
                constants.append(leaf)
            elif id(leaf) in tied:
                place = tied[id(leaf)]
            else:
                adapter = _native.dispatch_entry(leaf).adapter
                is_callers = adapter is self.adapter and (
                    bool(tensors) or not _is_incidental(leaf, adapter)
                )
                tied[id(leaf)] = place = len(tensors) if is_callers else ~len(constants)
                (tensors if is_callers else constants).append(leaf)
            places.append(place)
        return tuple(places)


def _callers_adapter(leaves: Sequence[Any]) -> Any:
    """That of a tensor that is followed, or else of the first that is not incidental."""
    tensors: list[tuple[Any, Any]] = [
        (x, _native.dispatch_entry(x).adapter) for x in leaves if type(x) not in NUMBERS
    ]
    if len({adapter for _, adapter in tensors}) > 1:
        # A tracer could be no constant, but a module's parameter can.
        followed = {adapter.name: adapter for x, adapter in tensors if _is_followed(x, adapter)}
        if followed:
            return followed.get("jax") or followed["torch"]
    for x, adapter in tensors:
        if not _is_incidental(x, adapter):
            return adapter
    return None


def _flatten_for_jit(
    treedef: TreeDef, trees: dict[Any, Any], is_traced: Callable[[int | str], bool]
) -> list[Any]:
    if all(map(is_traced, trees)):
        return treedef.add(trees, is_number, renews=True)
    leaves = []
    for key, tree in trees.items():
        is_data = is_traced(key)
        leaves += treedef.add({key: tree}, is_number if is_data else None, renews=is_data)
    return leaves
