"""Copying a container with some of the objects in it replaced.

No constructor or setter of its class runs: one may take other arguments, refuse, compute again, or
write to storage that the copy still shares with the original.
"""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, TypeAlias

Swaps: TypeAlias = dict[int, Any]  # the replacement, by the id of the object that it replaces

_COLLECTIONS = (OrderedDict, dict, list, tuple, deque, set)


def _collection_of(cls: type) -> Any:
    return next((base for base in _COLLECTIONS if issubclass(cls, base)), None)


def _namespace_of(obj: object) -> dict[str, Any] | None:
    try:
        namespace: dict[str, Any] = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return namespace


def _slots_of(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if vars(base).get("__slots__") or base is defaultdict
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


def attributes_of(obj: object) -> dict[str, Any]:
    """What its `__dict__` and its slots hold, unless that `__dict__` is the object itself."""
    namespace = _namespace_of(obj)
    attributes = {} if namespace is None or namespace is obj else dict(namespace)
    for name, slot in _slots_of(type(obj)).items():
        try:
            attributes[name] = slot.__get__(obj)
        except AttributeError:
            continue
    return attributes


def _cached_properties(cls: Any) -> set[str]:
    """The names of those that the class itself defines."""
    members = vars(cls)
    names = {name for name, member in members.items() if type(member) is functools.cached_property}
    # In a class with slots, attrs turns each into a slot that `__getattr__` fills.
    if "__attrs_attrs__" in members and "__getattr__" in members:
        fields = {field.name for field in cls.__attrs_attrs__}
        names |= {*members.get("__slots__", ())} - fields - {"_attrs_cached_hash"}
    return names


def _lasting_attributes(obj: object) -> dict[str, Any]:
    """Without the values of cached properties, which the twin must compute from its own tensors."""
    cached = {
        name
        for base in type(obj).__mro__
        if base.__module__ not in ("builtins", "collections")
        for name in _cached_properties(base)
    }
    return {name: value for name, value in attributes_of(obj).items() if name not in cached}


def _set_attributes(twin: object, attributes: dict[str, Any], original: object) -> None:
    slots, namespace = _slots_of(type(twin)), _namespace_of(twin)
    for name, value in attributes.items():
        if value is original:
            value = twin
        elif type(value) is MethodType and value.__self__ is original:
            value = MethodType(value.__func__, twin)
        if name in slots:
            slots[name].__set__(twin, value)
        elif namespace is not None:
            namespace[name] = value


def _contents_of(obj: Any) -> Any:
    """What it holds as a built-in collection, whatever its own methods say: a dict or a list."""
    base = _collection_of(type(obj))
    if base in (OrderedDict, dict):
        return dict(base.items(obj))
    return list(base.__iter__(obj)) if base else []


def blank(obj: Any) -> Any:
    """An empty object of the same class, for `fill`. None if only a constructor can make one."""
    cls = type(obj)
    base = _collection_of(cls) or (SimpleNamespace if isinstance(obj, SimpleNamespace) else object)
    try:
        return None if base is tuple else base.__new__(cls)
    except TypeError:
        return None


def _fill(twin: Any, original: Any, contents: Any, attributes: dict[str, Any]) -> None:
    base = _collection_of(type(twin))
    if base is OrderedDict:
        for key, value in contents.items():
            OrderedDict.__setitem__(twin, key, value)
    elif base is deque:
        deque.__init__(twin, contents, original.maxlen)
    elif base in (dict, list, set):
        base.__init__(twin, contents)
    if _namespace_of(original) is original:
        object.__setattr__(twin, "__dict__", twin)
    _set_attributes(twin, attributes, original)


def fill(empty: Any, model: Any) -> None:
    """Give a `blank` all that another object of its class holds."""
    _fill(empty, model, _contents_of(model), attributes_of(model))


def add_missing_attributes(twin: object, original: object, swaps: Swaps) -> None:
    """For a twin that its class has made, and so knows only of the attributes that it set."""
    present = attributes_of(twin)
    missing = {
        name: swaps.get(id(value), value)
        for name, value in _lasting_attributes(original).items()
        if name not in present
    }
    _set_attributes(twin, missing, original)


def with_swaps(
    original: Any, swaps: Swaps, keys: Iterable[object], children: Collection[object], depths: range
) -> Iterator[Any]:
    """Twins with swaps made, looking ever deeper for where the `children` are stored.

    At depth 0 only the original's own items and attributes are replaced; at depth 1 also the items
    of a collection that is an attribute, and so on. Such a collection is copied if it holds one of
    `swaps` or `keys`, so that a write to the twin never reaches the original.
    """
    # A twin that is dropped again might close a file that it shares with the original.
    suffices = all if hasattr(type(original), "__del__") else any
    for depth in depths:
        if depth:
            search = _Search({id(key): key for key in keys} | swaps, [original, *children])
        else:
            search = _Search(swaps, [])
        contents, attributes = search.state_of(original, depth)
        if suffices(swapped in search.found for swapped in swaps):
            if (twin := _made(original, contents, attributes)) is None:
                return
            yield twin


def _made(original: Any, contents: Any, attributes: dict[str, Any]) -> Any:
    try:
        is_tuple = issubclass(type(original), tuple)
        twin = tuple.__new__(type(original), contents) if is_tuple else blank(original)
    except TypeError:  # a struct sequence
        return None
    if twin is not None:
        _fill(twin, original, contents, attributes)
    return twin


class _Search:
    def __init__(self, swaps: Swaps, passed_over: list[object]) -> None:
        self._swaps = swaps
        self.found: set[int] = set()
        self._hits = 0
        self._copies: dict[int, Any] = {id(each): each for each in passed_over}
        # Anything much longer than the container is not its storage, and may be shared by many.
        self._longest = 2 * len(passed_over) + 16

    def state_of(self, obj: Any, depth: int) -> tuple[Any, dict[str, Any]]:
        contents, attributes = _contents_of(obj), _lasting_attributes(obj)
        if type(contents) is dict:
            self._hits += not self._swaps.keys().isdisjoint(map(id, contents))
            contents = dict(zip(contents, self._swapped(contents.values(), depth), strict=True))
        else:
            contents = self._swapped(contents, depth)
        values = self._swapped(attributes.values(), depth)
        return contents, dict(zip(attributes, values, strict=True))

    def _swapped(self, values: Iterable[Any], depth: int) -> list[Any]:
        swaps = self._swaps
        hits = swaps.keys() & map(id, values)
        self.found |= hits
        self._hits += len(hits)
        if not depth:
            return [swaps.get(id(value), value) for value in values]
        return [swaps[id(x)] if id(x) in swaps else self._storage(x, depth - 1) for x in values]

    def _storage(self, value: Any, depth: int) -> Any:
        """A copy with the swaps made, or `value` itself if it holds none."""
        if id(value) not in self._copies:
            self._copies[id(value)] = value
            self._copies[id(value)] = self._searched(value, depth)
        self._hits += self._copies[id(value)] is not value
        return self._copies[id(value)]

    def _searched(self, value: Any, depth: int) -> Any:
        cls, before = type(value), self._hits
        if not issubclass(cls, (*_COLLECTIONS, Mapping)) or hasattr(cls, "__del__"):
            return value
        if (_collection_of(cls) or cls is MappingProxyType) and len(value) > self._longest:
            return value
        is_proxy = cls is MappingProxyType
        contents, attributes = self.state_of(dict(value) if is_proxy else value, depth)
        if self._hits == before:
            return value
        if cls is list:  # a ChainMap writes to the first of its maps, which is often still empty
            contents = [
                {} if type(x) is dict and not x and id(x) not in self.found else x for x in contents
            ]
        twin = MappingProxyType(contents) if is_proxy else _made(value, contents, attributes)
        return value if twin is None else twin
