"""Which objects are containers, what their children are, and how a path to a child is written."""

import contextlib
import dataclasses
import sys
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Iterable, Mapping
from enum import Enum
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias

from dlpack_bridge._adapters.unstrided import unstrided
from dlpack_bridge._sources.arrays import is_chunked
from dlpack_bridge._trees import registries
from dlpack_bridge._trees.leaves import ATOMS, is_array, is_sparse_dict

# Two containers of one family can be compared, key by key.
Family: TypeAlias = Literal["mapping", "sequence", "record", "registered"]

_LEAST_DEPTH_LIMIT = 1000
_LONGEST_PATH = 40  # steps
STANDARD = {dict, list, tuple, OrderedDict, defaultdict, deque}  # these have no fields
_UNSET = object()


class Attribute(NamedTuple):
    """The key of a child that is an attribute."""

    name: str
    marker: object = _UNSET  # so that no key of a mapping equals it


@dataclasses.dataclass(slots=True)
class Node:
    """One container, taken apart."""

    container: Any
    family: Family
    children: dict[Any, Any]
    registration: registries.Flattened | None = None

    def items(self) -> dict[Any, Any]:
        """The children, but for the fields that a mapping or a sequence has beside its items."""
        return self.children if self.family == "record" else without_attributes(self.children)

    def with_all_fields(self) -> dict[Any, Any]:
        """The children, and the fields of a mapping or a sequence that only repeat an item."""
        if self.family in ("record", "registered") or type(self.container) in STANDARD:
            return self.children
        return self.children | _fields_of(self.container, _field_names(self.container))

    def step(self, key: Any) -> str:
        """The part of a path that leads to one child."""
        if not self.registration:
            return f".{key.name}" if type(key) is Attribute else f"[{key!r}]"
        if steps := self.registration.steps():
            return steps[key]  # type: ignore[no-any-return]
        attributes = attributes_of(self.container).items()
        names = (f".{name}" for name, value in attributes if value is self.children[key])
        return next(names, f"[<child {key}>]")


def without_attributes(children: dict[Any, Any]) -> dict[Any, Any]:
    return {key: child for key, child in children.items() if type(key) is not Attribute}


def is_container(x: object) -> bool:
    return take_apart(x) is not None


def take_apart(x: Any) -> Node | None:
    """None if `x` is a leaf."""
    if family := collection_family(x):
        return _collection(x, family)
    if type(x) in ATOMS or isinstance(x, Enum):  # a copy of a member would be no member
        return None
    flatten, names = registries.flattener_of(x), _field_names(x)
    if (flatten is None and names is None) or is_array(x):
        return None
    if flatten:  # a registration outranks a dataclass, as it says which fields are static
        return registered_node(x, flatten)
    if hasattr(x, "__array__") and is_chunked(x):
        return None  # a Zarr array is a dataclass, but its fields are not its values
    return Node(x, "record", _fields_of(x, names))


def parts_of_sparse(x: object) -> Node | None:
    """A sparse array of JAX is one tensor, but two of them are compared by what they store."""
    flatten = registries.flattener_of(x) if unstrided(x) else None
    return registered_node(x, flatten) if flatten else None


def registered_node(x: object, flatten: type[registries.Flattened]) -> Node:
    registration = flatten(x)
    return Node(x, "registered", dict(enumerate(registration.children)), registration)


def collection_family(x: object) -> Family | None:
    if isinstance(x, (dict, Mapping)):
        return None if type(x) not in STANDARD and is_sparse_dict(x) else "mapping"
    return "sequence" if isinstance(x, (list, tuple, deque, UserList)) else None


def _collection(x: Any, family: Family) -> Node:
    children: dict[Any, Any] = dict(iter(x.items()) if family == "mapping" else enumerate(x))
    if type(x) not in STANDARD:
        children |= _fields_beside(x, children.values())
    return Node(x, family, children)


def _fields_beside(x: object, items: Iterable[object]) -> dict[Attribute, Any]:
    """For a mapping or a sequence that is also a dataclass or a registered node."""
    if not (attributes := attributes_of(x)):
        return {}
    declared = [attributes.get(name) for name in _field_names(x) or ()]
    if flatten := registries.flattener_of(x):
        with contextlib.suppress(Exception):  # its items can be read without its registration
            declared = flatten(x).children
    others = {*map(id, declared)} - {*map(id, items)}
    return {
        Attribute(name): value
        for name, value in attributes.items()
        if id(value) in others and type(value) not in ATOMS
    }


def declared_fields(cls: type) -> list[str] | None:
    """Of a dataclass or an attrs class."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if (fields := getattr(cls, "__attrs_attrs__", None)) is not None:
        return [field.name for field in fields]
    return None


def is_namespace(x: object) -> bool:
    return isinstance(x, (SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", ())))


def _field_names(x: Any) -> Iterable[str] | None:
    names = declared_fields(type(x))
    return list(vars(x)) if names is None and is_namespace(x) else names


def _fields_of(x: object, names: Iterable[str] | None) -> dict[Attribute, Any]:
    return {
        Attribute(name): value
        for name in names or ()
        if (value := getattr(x, name, _UNSET)) is not _UNSET
    }


def namespace_of(x: object) -> Any:
    """Its `__dict__` or None, found without calling its class's `__getattr__`."""
    try:
        return object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None


def slots_of(cls: type) -> dict[str, Any]:
    slots: dict[str, Any] = {}
    for base in cls.__mro__[-2::-1]:
        if vars(base).get("__slots__") or base is defaultdict:
            slots |= {k: v for k, v in vars(base).items() if type(v) is MemberDescriptorType}
    return slots


def attributes_of(x: object) -> dict[str, Any]:
    """What its `__dict__` and its slots hold. A dict that is its own `__dict__` has only items."""
    namespace = namespace_of(x)
    attributes = {} if namespace is None or namespace is x else dict(namespace)
    for name, slot in slots_of(type(x)).items():
        with contextlib.suppress(AttributeError):  # it is unset
            attributes[name] = slot.__get__(x)
    return attributes


def check_depth(depth: int) -> int:
    """Returns the one limit of depth. It is never less than a recursive program could reach."""
    if depth > (limit := max(_LEAST_DEPTH_LIMIT, sys.getrecursionlimit())):
        raise ValueError(
            f"the tree is nested more than {limit} containers deep, which is the limit"
        )
    return limit


def joined(steps: list[str]) -> str:
    """A path as Python would write it, such as `['x'][0].weight`. A long one loses its middle."""
    half = _LONGEST_PATH // 2
    return "".join([*steps[:half], "...", *steps[-half:]] if len(steps) > _LONGEST_PATH else steps)
