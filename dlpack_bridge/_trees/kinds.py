"""What a class settles about its instances, so that C can walk and copy them without asking.

C remembers each answer until the class changes or an adapter is registered. An answer must not
refer to its class, which would then never be freed.
"""

import sys
from collections import OrderedDict, UserDict, UserList
from enum import Enum
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._sources.arrays import is_chunked
from dlpack_bridge._sources.reading import PROTOCOLS
from dlpack_bridge._trees import copies, nodes
from dlpack_bridge._trees.leaves import ATOMS, is_always_tensor, is_array_type, is_tensor


class Kind(NamedTuple):
    """`form` says where the children are. With `FORM_UNKNOWN`, each instance is taken apart."""

    form: int
    is_bare: bool = False  # an instance has no attributes, so its class says all
    heeds_registries: bool = False  # a registration would change what its children are
    protocols: tuple[str, ...] = ()  # an instance with one of these attributes is an array
    fields: tuple[str, ...] | None = None  # of a record. None stands for all of its `__dict__`.
    storage: str | None = None  # the attribute in which a plain dict or list holds the items
    slots: tuple[str, ...] = ()
    base: type | None = None  # whose `__new__` starts a copy. None leaves copies to Python.
    cached: tuple[str, ...] | None = None  # the attributes that a copy lacks
    has_own_setter: bool = False  # an attribute may be a second record of the items


_UNKNOWN = Kind(_native.FORM_UNKNOWN)
_BARE = {dict: _native.FORM_DICT, list: _native.FORM_LIST, tuple: _native.FORM_TUPLE}
_THROUGH_INDEXING = ("__iter__", "__getitem__", "__len__")
# Each with the methods through which `take_apart` reads its items. The first that fits applies.
_COLLECTIONS = (
    (OrderedDict, Kind(_native.FORM_ORDERED_DICT), ("items",)),
    (dict, Kind(_native.FORM_DICT), ("items",)),
    (list, Kind(_native.FORM_LIST), ("__iter__",)),
    (tuple, Kind(_native.FORM_TUPLE), ("__iter__",)),
    (UserDict, Kind(_native.FORM_DICT, storage="data"), ("items", *_THROUGH_INDEXING)),
    (UserList, Kind(_native.FORM_LIST, protocols=PROTOCOLS, storage="data"), _THROUGH_INDEXING),
)
_PLAIN_LOOKUPS = {
    cls.__getattribute__ for cls in (*nodes.STANDARD, object, SimpleNamespace, BuiltinFunctionType)
}


def kind_of(x: Any) -> _native.Kind:
    """For the class of `x`, and for a NumPy array the class of its dtype too."""
    return _native.Kind(**_kind_of(x, type(x))._asdict())


def _kind_of(x: Any, cls: Any) -> Kind:
    if cls in _BARE:
        return Kind(_BARE[cls], is_bare=True, base=cls)
    if cls in ATOMS or cls is np.ndarray or _is_numpys_scalar(cls):
        return Kind(_native.FORM_TENSOR if is_tensor(x) else _native.FORM_STAYS, is_bare=True)
    if not issubclass(cls, (dict, list, tuple)) and is_always_tensor(x):
        return Kind(_native.FORM_TENSOR)
    if _may_be_a_proxy(cls):
        return _UNKNOWN
    if family := nodes.collection_family(x):
        return _of_collection(x, cls, family)
    forwards_dict = hasattr(cls, "__getattr__") and not cls.__dictoffset__
    if is_array_type(x) or is_chunked(x) or forwards_dict:
        return _UNKNOWN
    fields = nodes.declared_fields(cls)
    if (is_member := isinstance(x, Enum)) or (fields is None and not nodes.is_namespace(x)):
        return Kind(_native.FORM_STAYS, heeds_registries=not is_member, protocols=PROTOCOLS)
    names = None if fields is None else tuple(map(sys.intern, fields))
    record = Kind(_native.FORM_FIELDS, heeds_registries=True, protocols=PROTOCOLS, fields=names)
    return _with_copying(record, x, [object, SimpleNamespace])


def _is_numpys_scalar(cls: type) -> bool:
    """One of ml_dtypes counts too, but no subclass that is written in Python."""
    return issubclass(cls, np.generic) and np.dtype(cls).type is cls


def _may_be_a_proxy(cls: type) -> bool:
    """Whether an instance may claim another class, or other attributes than it has."""
    return cls.__getattribute__ not in _PLAIN_LOOKUPS or any(
        "__class__" in members or isinstance(members.get("__dict__"), property)
        for members in map(vars, cls.__mro__[:-1])
    )


def _of_collection(x: Any, cls: Any, family: nodes.Family) -> Kind:
    rows = (row for row in _COLLECTIONS if issubclass(cls, row[0]))
    base, kind, readers = next(rows, (None, _UNKNOWN, ()))
    if base is None or any(getattr(cls, name) is not getattr(base, name) for name in readers):
        return _UNKNOWN
    if family == "mapping" and not issubclass(base, (dict, UserDict)):
        return _UNKNOWN
    if base is UserList and is_array_type(x):
        return _UNKNOWN
    kind = _with_copying(kind, x, [object] if kind.storage else [base])
    if kind.base is tuple and hasattr(cls, "_make") and not cls.__dictoffset__:
        return kind._replace(is_bare=True)
    if nodes.declared_fields(cls) is not None or nodes.is_namespace(x):
        return _UNKNOWN  # it may have fields beside its items
    return kind._replace(heeds_registries=cls not in nodes.STANDARD)


def _with_copying(kind: Kind, x: Any, bases: list[type]) -> Kind:
    """With one of `bases`, if `Copier` would only set attributes and items on a new object."""
    cls, base, slots = type(x), copies.base_of(x), nodes.slots_of(type(x))
    own = [each for each in cls.__mro__[::-1] if each not in base.__mro__]
    members = {name: value for each in own for name, value in vars(each).items()}
    cached = tuple(name for name in members if copies.is_cached(cls, name))
    is_plain = (
        base in bases
        and not hasattr(cls, "__del__")
        and not copies.copies_itself(x)
        and all(members[name] is slot for name, slot in slots.items())
        and copies.empty_like(x) is not None
    )
    # C finds a field at once if it comes in its turn.
    in_order = dict.fromkeys([*(kind.fields or ()), *slots])
    return kind._replace(
        slots=tuple(name for name in in_order if name in slots and name not in cached),
        base=base if is_plain else None,
        cached=cached or None,
        has_own_setter=copies.has_own(x, "__setitem__"),
    )
