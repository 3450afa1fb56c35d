"""Trees as the tensors and plain values that a graph's node can take and give.

Dynamo traces this code. It decides nothing about what a tensor is or where it goes: the ordinary
code does, on the unpacked arguments. Loaded once the compiler is.
"""

# mypy: disable-error-code="untyped-decorator"

import argparse
import collections
import functools
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._trees import is_container, is_tensor
from dlpack_bridge._trees.nodes import slots_of

torch: Any = sys.modules["torch"]
TENSORS = (torch.Tensor, np.ndarray)  # Dynamo holds a NumPy array as a tensor
PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_comptime = Private.comptime  # Dynamo cannot trace a look-up in the table
_GUARDS_ATTRIBUTES = all(
    [_comptime, Private.tracker_of, Private.AttrSource, Private.length_guard, Private.install_guard]
)
_MAX_DEPTH = 16  # Dynamo recurses, and a cycle would never end
_COPY_HOOKS = "__new__", "__copy__", "__reduce__", "__reduce_ex__", "__setstate__", "__getattr__"
# Classes and other objects, by name. Dynamo reads an attribute on demand, but a dict all at once.
_objects = types.ModuleType("objects")


@torch.compiler.assume_constant_result
def _name_of(obj: object, identity: int = 0) -> str:
    """Passing `id(obj)` as `identity` makes the compiler compile again for another object."""
    name = f"at_{id(obj)}"
    if is_immutable_tensor(obj):  # a loop may pass a new one at each step
        obj = weakref.ref(obj, lambda _: vars(_objects).pop(name, None))
    setattr(_objects, name, obj)
    return name


def is_immutable_tensor(x: object) -> bool:
    adapter = is_tensor(x) and _native.dispatch_entry(x).adapter
    return bool(adapter and adapter.immutable)


def named(name: str) -> Any:
    return getattr(_objects, name)


@torch.compiler.assume_constant_result
def _packing_of(cls: Any, is_traced: bool) -> tuple[str, tuple[str, ...], bool]:
    """How its instances are packed, the slots to pack, and whether to pack their `__dict__`.

    For a class that PyTorch can flatten, such as `list` and `dict`, the first item is the name of
    its registration.
    """
    has_dict = cls.__dictoffset__ != 0
    if not Private.node_registration:
        return "refused", (), False
    if registration := Private.node_registration(cls):
        # Dynamo 2.5 and 2.14 cannot read an OrderedDict's attributes, or tell whether it has any.
        is_ordered = cls is collections.OrderedDict
        if is_ordered and is_traced and not "2.6" <= torch.__version__ < "2.14":
            return "refused", (), False
        return name_of(registration), (), is_ordered
    own = {name: value for base in cls.__mro__[-2::-1] for name, value in vars(base).items()}
    if issubclass(cls, tuple) and "_fields" in own:
        base = next(base for base in cls.__mro__ if "_fields" in vars(base))
        if cls.__new__ is base.__new__ and cls.__init__ is base.__init__:
            return "named tuple", (), has_dict
    if cls is torch.Size:
        return "size", (), False
    if issubclass(cls, (list, tuple, collections.deque, collections.UserList, Mapping)):
        return "refused", (), False
    if cls in (types.SimpleNamespace, argparse.Namespace):
        return "attributes", (), True
    if "__dataclass_fields__" not in own:
        return "object", (), False
    hooks = [own[name] for name in _COPY_HOOKS if name in own]
    caches = any(isinstance(value, functools.cached_property) for value in own.values())
    if caches or any(getattr(hook, "__module__", None) != "dataclasses" for hook in hooks):
        return "refused", (), False
    return "attributes", tuple(slots_of(cls)), has_dict


@torch.compiler.assume_constant_result
def _cannot_pack(cls: type) -> str:
    return (
        f"a {cls.__name__} cannot pass through a compiled graph as it is; use a dict or a "
        "dataclass, or register its class with torch.utils._pytree.register_pytree_node"
    )


@torch.compiler.assume_constant_result
def _holds_no_tensor(obj: object) -> bool:
    return not (is_container(obj) or is_tensor(obj))


# Dynamo 2.5 stores such a function's result in a global of its name, unless that starts with "_".
name_of, cannot_pack, holds_no_tensor = _name_of, _cannot_pack, _holds_no_tensor


def _guard_attribute_count(context: Any) -> None:
    """Dynamo 2.13 and 2.14 guard each attribute that is read, but not that there are no others."""
    if source := Private.tracker_of(context.get_local("obj")).source:
        attributes = Private.AttrSource(source, "__dict__")
        Private.install_guard(attributes.make_guard(Private.length_guard))


def _attribute_names(obj: Any) -> tuple[str, ...]:
    _comptime(_guard_attribute_count)  # it does nothing outside Dynamo
    return (*obj.__dict__,)


def pack(obj: Any, leaves: list[Any], refusals: list[str], depth: int = 0) -> Any:
    """Appends to `leaves`, and returns a treedef: None for a leaf, or else tuples of strings."""
    if isinstance(obj, (*TENSORS, *PLAIN)):
        leaves.append(obj)
        return None
    cls = type(obj)
    packing, slots, has_dict = _packing_of(cls, torch.compiler.is_dynamo_compiling())
    if packing == "object":
        leaves.append(obj)
        return None
    if packing == "refused" or (has_dict and not _GUARDS_ATTRIBUTES):
        refusals.append(cannot_pack(cls))
    elif depth > _MAX_DEPTH:
        refusals.append("a container holds itself, or is too deep for a compiled graph")
    if refusals:
        return None
    if packing == "attributes":
        items = []
    elif packing in ("named tuple", "size"):
        items = [*obj]
    else:
        children, context = named(packing).flatten_fn(obj)
        items = [context, *children]
    names = tuple([name for name in slots if hasattr(obj, name)])
    if has_dict:
        names += _attribute_names(obj)
    items = [getattr(obj, name) for name in names] + items
    parts = tuple([pack(item, leaves, refusals, depth + 1) for item in items])
    return packing, name_of(cls), names, parts


def unpack(treedef: Any, leaves: Iterator[Any]) -> Any:
    if treedef is None:
        return next(leaves)
    packing, cls, names, parts = treedef[0], named(treedef[1]), treedef[2], treedef[3]
    values = [unpack(part, leaves) for part in parts]
    items = values[len(names) :]
    if packing == "attributes":
        obj = cls.__new__(cls)  # so that `__post_init__` does not run again
    elif packing in ("named tuple", "size"):
        obj = cls(*items) if packing == "named tuple" else cls(items)
    else:
        obj = named(packing).unflatten_fn(items[1:], items[0])
    for at, name in enumerate(names):
        object.__setattr__(obj, name, values[at])
    return obj


def check_packed(tree: Any, tensors: list[Any]) -> tuple[Any, list[Any]]:
    """Packs a tree outside Dynamo. Raises unless that finds just `tensors`, and loses nothing."""
    leaves: list[Any] = []
    refusals: list[str] = []
    treedef = pack(tree, leaves, refusals)
    refusals += [cannot_pack(type(x)) for x in leaves if is_container(x)]
    if refusals:
        raise TypeError(refusals[0])
    known = {*map(id, tensors)}
    if any(is_tensor(x) and id(x) not in known for x in leaves):
        raise TypeError("a container has a tensor in an attribute that is not one of its fields")
    # Dynamo 2.5 cannot tell whether two containers are one, so any that may be one are refused.
    seen: set[object] = set()

    def visit(treedef: Any, rest: Iterator[Any]) -> tuple[int, ...]:
        if treedef is None:
            return (id(next(rest)),)
        held = tuple(each for part in treedef[3] for each in visit(part, rest))
        if known.intersection(held) and not issubclass(named(treedef[1]), tuple):
            if (treedef, held) in seen:
                raise TypeError("one container is in two places, which a graph cannot keep")
            seen.add((treedef, held))
        return held

    visit(treedef, iter(leaves))
    return treedef, leaves
