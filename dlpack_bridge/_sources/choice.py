"""Which reader a source gets. Its library is never imported here."""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

from dlpack_bridge._model.errors import NotATensorError
from dlpack_bridge._model.private_names import PrivateNames
from dlpack_bridge._sources import arrays, arrow, frames, lists
from dlpack_bridge._sources.reading import Reading

_BUILT_IN = {bool, *lists.NUMBERS, *lists.SEQUENCES}  # a subclass may also be an array
_Reader: TypeAlias = Callable[[Any, Reading], object]
_readers: weakref.WeakKeyDictionary[type, _Reader] = weakref.WeakKeyDictionary()
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")


class Private(PrivateNames):
    framework, releases = "xarray", "2026.9"

    # Attributes of a Variable. The public `data` would load a lazy array.
    data = "_data"
    is_in_memory = "_in_memory"


def _is_a(x: object, module: str, *names: str) -> bool:
    if (found := sys.modules.get(module)) is None:
        return False
    return isinstance(x, tuple([getattr(found, name, ()) for name in names]))


def is_array_like(x: object) -> bool:
    return not isinstance(x, type) and (hasattr(x, "__array__") or arrow.offers_arrow(x))


def _labelled(x: Any, reading: Reading) -> object:
    """xarray wraps an array of any library. Its Arrow export is a table, with the labels."""
    variable = getattr(x, "variable", x)
    inner = getattr(variable, Private.data, None)
    if not str(type(inner).__module__).startswith("xarray.") and inner is not None:
        return inner
    column = getattr(inner, "array", None)
    if _is_a(column, "pandas", "Index") or _is_a(column, "pandas.api.extensions", "ExtensionArray"):
        return column
    return arrays.read(x, reading, is_lazy=not getattr(variable, Private.is_in_memory, False))


class Boxed:
    """Hides a source from the importer, which would look for each protocol for memory on it."""

    __slots__ = ("source",)

    def __init__(self, source: object) -> None:
        self.source = source


def is_only_read(cls: type) -> bool:
    """Whether it is a frame or labelled array, which searches its labels for any other name."""
    if str(cls.__module__).partition(".")[0] not in ("pandas", "polars", "xarray"):
        return False
    return hasattr(cls, "__array__") and not any(hasattr(cls, name) for name in _PROTOCOLS)


def _reader_of_class(x: object) -> _Reader | None:
    if _is_a(x, "pandas", "DataFrame"):
        return frames.read_frame
    if isinstance(x, frames.Unprotected):
        return frames.read_unprotected
    if _is_a(x, "xarray", "DataArray", "Variable"):
        return _labelled
    if arrow.offers_arrow(x):  # before `__array__`, since only this shows the nulls
        return arrow.read
    if hasattr(type(x), "__array__") and not isinstance(x, type):
        return partial(arrays.read, is_lazy=arrays.is_chunked(x))
    return None


def stand_in(x: Any, reading: Reading) -> object:
    """A source that the importer takes, with the values of `x`."""
    if type(x) in _BUILT_IN:
        return lists.read(x, reading)
    if type(x) is Boxed:
        x = x.source
    if (reader := _readers.get(type(x))) is None:
        reader = _reader_of_class(x)
        if reader and x.__class__ is type(x):  # a proxy may stand for another class next time
            _readers[type(x)] = reader
    if reader:
        return reader(x, reading)
    if is_array_like(x):
        return arrays.read(x, reading, is_lazy=arrays.is_chunked(x))
    if isinstance(x, lists.NUMBERS + lists.SEQUENCES):
        return lists.read(x, reading)
    raise NotATensorError(
        "expected a DLPack producer or capsule, a buffer, an array, a table, a list or a number, "
        f"found {type(x).__name__}{_likely_fix(x)}"
    )


def _likely_fix(x: object) -> str:
    if isinstance(x, str | ModuleType):
        return '; the tensor is the first argument, as in convert(x, "numpy")'
    if isinstance(x, Mapping) or dataclasses.is_dataclass(x):
        return "; convert_tree converts the tensors in a container"
    if hasattr(type(x), "state_dict"):
        return "; convert_tree converts the tensors in its state_dict()"
    return ""
