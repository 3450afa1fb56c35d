"""Which reader a source gets. Its library is never imported here."""

import dataclasses
from collections.abc import Iterator, Mapping, Set, ValuesView
from types import ModuleType
from typing import Any, cast

import numpy as np

from dlpack_bridge._loading import load
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DTypeError, NotATensorError
from dlpack_bridge._model.private_names import PrivateNames
from dlpack_bridge._model.views import defer
from dlpack_bridge._sources import arrays, lists
from dlpack_bridge._sources.reading import PROTOCOLS, Reader, Reading, Unread

_BUILT_IN = {bool, *lists.NUMBERS, *lists.SEQUENCES}  # a subclass may also be an array
_ARROW = ("__arrow_c_stream__", "__arrow_c_array__", "__arrow_c_device_array__")


class Private(PrivateNames):
    framework, releases = "xarray", "2026.9"

    # Attributes of a Variable. The public `data` would load a lazy array.
    data = "_data"
    is_in_memory = "_in_memory"


def _labelled(x: Any, reading: Reading) -> object:
    """xarray wraps an array of any library. Its Arrow export is a table, with the labels."""
    variable = getattr(x, "variable", x)
    inner = getattr(variable, Private.data, None)
    if not str(type(inner).__module__).startswith("xarray.") and inner is not None:
        return inner
    if reader_for(type(column := getattr(inner, "array", None))).is_column:
        return column
    return arrays.read(x, reading, is_lazy=not getattr(variable, Private.is_in_memory, False))


def reader_for(cls: type) -> Reader:
    """That of its nearest base, unless a subclass has added a protocol for memory."""
    for base in cls.__mro__:
        library = str(base.__module__).partition(".")[0]
        if library == "xarray" and base.__name__ in ("DataArray", "Variable"):
            return Reader(_labelled)
        if library in ("pandas", "polars", "pyarrow"):
            if reader := load(f"{__package__}.{library}").READERS.get(base.__name__):
                return cast(Reader, reader)
        elif any(name in vars(base) for name in PROTOCOLS):
            break
    return Reader()


def _offers_arrow(cls: type) -> bool:
    return any(hasattr(cls, name) for name in _ARROW)


def _is_read_once(cls: type) -> bool:
    return not any(hasattr(cls, name) for name in ("__len__", *_ARROW[1:]))


def may_be_column(cls: type) -> bool:
    """Whether it offers only Arrow, and is neither a frame nor a stream that is read only once."""
    others = "columns", *PROTOCOLS
    return _offers_arrow(cls) and not (_is_read_once(cls) or any(hasattr(cls, n) for n in others))


def nanoarrow() -> Any:
    return load(f"{__package__}.nanoarrow")


def is_array_like(x: object) -> bool:
    return not isinstance(x, type) and (hasattr(x, "__array__") or _offers_arrow(type(x)))


def stand_in(x: Any, reading: Reading) -> object:
    """The last resort: a source that the importer takes, with the values of `x`."""
    if type(x) in _BUILT_IN:
        return lists.read(x, reading)
    if isinstance(x, np.ndarray):  # of objects
        if not x.size:
            return defer("it holds objects", x.shape, DType("float64"), lambda: np.empty(x.shape))
        if not x.ndim and not lists.is_scalar(x.item()):
            raise DTypeError(f"this 0-d array holds a {type(x.item()).__name__}; pass its item()")
        return lists.read(np.asarray(x) if x.ndim else x.item(), reading, lists.ARRAY)
    if x.__class__ is not type(x) and (read := reader_for(x.__class__).read):  # a proxy
        return read(x, reading)
    if _offers_arrow(type(x)):  # before `__array__`, since only this shows the nulls
        if reading.options.only_looks and _is_read_once(type(x)):
            raise Unread(x, may_share=True)
        return nanoarrow().read(x, reading)
    if is_array_like(x):
        return arrays.read(x, reading, is_lazy=arrays.is_chunked(x))
    if isinstance(x, lists.NUMBERS) or lists.is_row(x):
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
    if isinstance(x, Iterator | Set | ValuesView):
        return "; pass list(x)"
    if hasattr(type(x), "collect"):
        return "; a lazy frame has no values until you call collect()"
    if hasattr(type(x), "state_dict"):
        return "; convert_tree converts the tensors in its state_dict()"
    return ""
