"""The kinds of container: how each is taken apart and rebuilt, and how a step into it is written.

`kind_of(obj)(obj)` is a `Node`. Rebuilding never changes the container that was taken apart.
"""

import contextlib
import copy
import dataclasses
import sys
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from dlpack_bridge._sources.arrays import is_chunked
from dlpack_bridge._trees import registries, twins
from dlpack_bridge._trees.leaves import ATOMS

Children: TypeAlias = Any  # a dict or a list, so that `children[key]` can be read and assigned

_LEAST_DEPTH_LIMIT = 1000
_DEEPEST_STORAGE = 4  # the levels of attributes and collections under which items are looked for
_LONGEST_PATH = 40  # steps
_UNSET = object()


def depth_limit() -> int:
    """How many containers may lie one inside another: never fewer than recursion could reach."""
    return max(_LEAST_DEPTH_LIMIT, sys.getrecursionlimit())


def too_deep() -> str:
    return f"the tree is nested more than {depth_limit()} containers deep, which is the limit"


@dataclasses.dataclass(frozen=True, slots=True)
class Attribute:
    """The key of a child that is an attribute, which no key of a mapping can equal."""

    name: str


class Node:
    """One container, taken apart. It holds its children, so their ids last as long as it does."""

    __slots__ = ("children", "container")

    family: ClassVar[str]
    """Nodes of one family can be compared, key by key."""
    is_plain: ClassVar[bool] = False
    """It is exactly a dict or a list."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.children: Children = container

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return iter(self.children.items())  # type: ignore[no-any-return]

    def step(self, key: Any) -> str:
        """The part of a path that leads to one child."""
        return f".{key.name}" if type(key) is Attribute else f"[{key!r}]"

    def keep_only_items(self) -> None:
        """Forget the attributes of a mapping or a sequence that has some among its children."""

    def add_all_fields(self) -> None:
        """For a mapping or a sequence that is also a dataclass: even those that hold no tensor."""

    def rebuilt(self, children: Children) -> Any:
        """A container like this one. `children` is a changed copy of its own, and is taken over."""
        return children


def path_of(root: str, steps: list[tuple[Node, Any]]) -> str:
    """As Python would write it, such as `obj['x'][0].weight`. A long one loses its middle."""
    if len(steps) > _LONGEST_PATH:
        half = _LONGEST_PATH // 2
        return path_of(path_of(root, steps[:half]) + "...", steps[-half:])
    return root + "".join(node.step(key) for node, key in steps)


class _Dict(Node):
    __slots__ = ()
    family, is_plain = "mapping", True


class _List(Node):
    __slots__ = ()
    family, is_plain = "sequence", True

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return enumerate(self.children)


class _Tuple(_List):
    __slots__ = ()
    is_plain = False

    def __init__(self, container: Any) -> None:
        self.container, self.children = container, list(container)

    def rebuilt(self, children: Children) -> Any:
        return tuple(children)


class _NamedTuple(_Tuple):
    """A named tuple that holds nothing but its items."""

    __slots__ = ()

    def rebuilt(self, children: Children) -> Any:
        return tuple.__new__(type(self.container), children)


def _is_bare_named_tuple(obj: object) -> bool:
    cls: Any = type(obj)
    is_named = issubclass(cls, tuple) and hasattr(cls, "_make")
    return is_named and cls.__iter__ is tuple.__iter__ and not hasattr(obj, "__dict__")


def _swaps(old: dict[Any, Any], new: dict[Any, Any]) -> twins.Swaps:
    return {id(a): b for a, b in zip(old.values(), new.values(), strict=True) if a is not b}


class _OrderedDict(_Dict):
    """Exactly that class, as a state dict is. Its storage is known, so nothing is searched."""

    __slots__ = ()
    is_plain = False

    def __init__(self, container: Any) -> None:
        self.container, self.children = container, dict(container.items())

    def rebuilt(self, children: Children) -> Any:
        twin = OrderedDict(children)
        if vars(self.container):
            twins.add_missing_attributes(twin, self.container, _swaps(self.children, children))
        return twin


class _Instance(Node):
    """Of a class whose constructor and storage we do not know. Every rebuilt one is read back."""

    __slots__ = ()

    def rebuilt(self, children: Children) -> Any:
        swaps = _swaps(self.children, children) or {id(new): new for new in children.values()}
        for twin in self._twins(children, swaps):
            return twin
        raise TypeError(f"{type(self.container).__name__} cannot be rebuilt with other tensors")

    def _twins(self, children: Children, swaps: twins.Swaps) -> Iterator[Any]:
        """The containers that hold `children`, the most faithful first."""
        raise NotImplementedError

    def _copied(
        self, children: Children, swaps: twins.Swaps, keys: Iterable[object] = (), depth: int = 0
    ) -> Iterator[Any]:
        depths = range(depth, _DEEPEST_STORAGE)
        for twin in twins.with_swaps(self.container, swaps, keys, self.children.values(), depths):
            if self._holds(twin, children, exactly=True):
                yield twin

    def _made_by(
        self, make: Callable[[], Any], children: Children, swaps: twins.Swaps, *, exactly: bool
    ) -> Iterator[Any]:
        try:
            twin = make()
        except Exception:  # the class takes other arguments, or refuses these
            return
        if twin is not self.container and type(twin) is type(self.container):
            twins.add_missing_attributes(twin, self.container, swaps)
            if self._holds(twin, children, exactly=exactly):
                yield twin

    def _holds(self, twin: Any, children: Children, *, exactly: bool) -> bool:
        """Not `exactly` allows for a class that hands out views or copies of what it stores."""
        try:
            found = type(self)(twin).children
            return len(found) == len(children) and all(
                found[key] is new or new is old or (not exactly and _is_alike(found[key], new))
                for (key, new), old in zip(children.items(), self.children.values(), strict=True)
            )
        except Exception:
            return False


def _is_alike(found: Any, given: Any) -> bool:
    if found is given or type(found) is not type(given):
        return found is given
    if kind := kind_of(given):
        ours, theirs = dict(kind(found).pairs()), dict(kind(given).pairs())
        return ours.keys() == theirs.keys() and all(_is_alike(ours[k], theirs[k]) for k in ours)
    has_its_dtype = getattr(found, "dtype", None) == getattr(given, "dtype", None)
    return has_its_dtype and bool(np.array_equal(found, given))


class _Collection(_Instance):
    """It has items. If it is also a dataclass or a registered node, that may add attributes."""

    __slots__ = ()

    def _add_attributes(self) -> None:
        container = self.container
        if type(container) in (OrderedDict, defaultdict, deque):
            return
        if not (attributes := twins.attributes_of(container)):
            return
        declared = [attributes.get(name) for name in _field_names(container) or ()]
        if flatten := registries.flattener_of(container):
            with contextlib.suppress(Exception):  # its items do not depend on its registration
                declared = flatten(container).children
        others = {*map(id, declared)} - {*map(id, self.children.values())}
        for name, value in attributes.items():
            if id(value) in others and type(value) not in ATOMS:
                self.children[Attribute(name)] = value

    def keep_only_items(self) -> None:
        self.children = _items_among(self.children)

    def add_all_fields(self) -> None:
        self.children |= _Record(self.container).children

    def _twins(self, children: Children, swaps: twins.Swaps) -> Iterator[Any]:
        cls, items = type(self.container), _items_among(children)
        plain = self._plain(items)

        def assigned() -> Any:
            twin = copy.copy(self.container)
            for key, child in items.items() if twin is not self.container else ():
                twin[key] = child
            return twin

        if isinstance(self.container, WeakValueDictionary):  # it would let the results die
            yield plain
        if isinstance(self.container, dict | list) and _defines(cls, "__copy__"):
            yield from self._made_by(assigned, children, swaps, exactly=False)
        keys = items if self.family == "mapping" else ()
        # Its own setter may keep a second record of the items, in an attribute.
        yield from self._copied(children, swaps, keys, depth=int(_defines(cls, "__setitem__")))
        yield from self._made_by(lambda: cls(copy.copy(plain)), children, swaps, exactly=False)
        if len(items) == len(children):  # a plain one would lose the fields
            yield plain

    def _plain(self, items: dict[Any, Any]) -> Any:
        raise NotImplementedError


def _items_among(children: dict[Any, Any]) -> dict[Any, Any]:
    return {key: child for key, child in children.items() if type(key) is not Attribute}


def _defines(cls: type, method: str) -> bool:
    """Whether it has the method from outside the standard library's collections."""
    owner = next((base for base in cls.__mro__ if method in vars(base)), object)
    return owner.__module__ not in ("builtins", "collections")


class _Mapping(_Collection):
    __slots__ = ()
    family = "mapping"

    def __init__(self, container: Any) -> None:
        self.container, self.children = container, dict(iter(container.items()))
        self._add_attributes()

    def _plain(self, items: dict[Any, Any]) -> Any:
        return items


class _Sequence(_Collection):
    __slots__ = ()
    family = "sequence"

    def __init__(self, container: Any) -> None:
        self.container, self.children = container, dict(enumerate(container))
        self._add_attributes()

    def _plain(self, items: dict[Any, Any]) -> Any:
        return (tuple if isinstance(self.container, tuple) else list)(items.values())


def _field_names(obj: Any) -> Iterable[str] | None:
    """Of a dataclass, an attrs class or a namespace."""
    cls = type(obj)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if (fields := getattr(cls, "__attrs_attrs__", None)) is not None:
        return [field.name for field in fields]
    if isinstance(obj, (SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", ()))):
        return list(vars(obj))
    return None


class _Record(_Instance):
    __slots__ = ()
    family = "record"

    def __init__(self, container: Any) -> None:
        self.container = container
        self.children = {
            Attribute(name): value
            for name in _field_names(container) or ()
            if (value := getattr(container, name, _UNSET)) is not _UNSET
        }

    def _twins(self, children: Children, swaps: twins.Swaps) -> Iterator[Any]:
        def assigned() -> Any:
            twin = copy.copy(self.container)
            for key, child in children.items() if twin is not self.container else ():
                object.__setattr__(twin, key.name, child)
            return twin

        yield from self._copied(children, swaps)
        # A field that is a descriptor might write to storage that the copy shares.
        cls = type(self.container)
        if not any(hasattr(getattr(cls, key.name, None), "__set__") for key in children):
            yield from self._made_by(assigned, children, swaps, exactly=True)


class Registered(_Instance):
    """A node of PyTorch or JAX. Its children are numbered, and the rest of it is `static`."""

    __slots__ = ("_flattened",)
    family = "registered"

    def __init__(self, container: Any) -> None:
        flatten = registries.flattener_of(container)
        assert flatten is not None
        self.container, self._flattened = container, flatten(container)
        self.children = dict(enumerate(self._flattened.children))

    @property
    def static(self) -> object:
        return self._flattened.static

    def step(self, key: Any) -> str:
        if steps := self._flattened.steps():
            return steps[key]  # type: ignore[no-any-return]
        attributes = twins.attributes_of(self.container).items()
        names = (f".{name}" for name, value in attributes if value is self.children[key])
        return next(names, f"[<child {key}>]")

    def _twins(self, children: Children, swaps: twins.Swaps) -> Iterator[Any]:
        registries.check_children(self.container, children.values())

        def unflattened() -> Any:
            return self._flattened.unflatten(list(children.values()))

        yield from self._made_by(unflattened, children, swaps, exactly=True)
        # Its constructor refuses another framework's tensors, or converts them back.
        yield from self._copied(children, swaps)
        yield from self._made_by(unflattened, children, swaps, exactly=False)


BUILT_IN: dict[type, type[Node]] = {dict: _Dict, list: _List, tuple: _Tuple}


def kind_of(obj: object) -> type[Node] | None:
    """None for a leaf. A registration outranks a dataclass, as it says which fields are static."""
    if type(obj) is OrderedDict and vars(obj) is not obj:
        return _OrderedDict
    if _is_bare_named_tuple(obj):
        return _NamedTuple
    if isinstance(obj, (list, tuple, deque, UserList, Mapping)):
        return BUILT_IN.get(type(obj)) or (_Mapping if isinstance(obj, Mapping) else _Sequence)
    if obj is None or isinstance(obj, Enum):  # a copy of a member would be no member
        return None
    if registries.flattener_of(obj):
        return Registered
    if _field_names(obj) is None or (hasattr(obj, "__array__") and is_chunked(obj)):
        return None  # a Zarr array is a dataclass, but its fields are not its values
    return _Record
