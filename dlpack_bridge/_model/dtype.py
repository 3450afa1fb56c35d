"""Element types, and their NumPy counterparts."""

import functools
import re
import sys
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._loading import load
from dlpack_bridge._model.caches import keep
from dlpack_bridge._model.errors import DTypeError
from dlpack_bridge._model.public import public

# The array API's kinds, each before its parts, with how the names of their dtypes begin. Its kind
# "bool" is left out, as that is also the name of its one dtype.
KINDS = {
    "numeric": ("int", "uint", "float", "bfloat", "complex", "bcomplex"),
    "integral": ("int", "uint"),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "real floating": ("float", "bfloat"),
    "complex floating": ("complex", "bcomplex"),
}


@public
class DType:
    """An element type. It equals its name, unless it is padded.

    Parameters
    ----------
    dtype
        A name such as "float32" or "float32x4", a `DType`, or a framework's dtype.
    padded
        Whether each sub-byte element has a byte of its own. By default a name means packed, as in
        DLPack, and an ml_dtypes type padded.

    Examples
    --------
    >>> DType(numpy.float32), DType("int4").padded
    (DType('float32'), False)
    """

    __slots__ = ("_fields", "_name")
    _fields: tuple[int, int, int, bool]
    _name: str

    def __new__(cls, dtype: object, /, *, padded: bool | None = None) -> "DType":
        found = dtype if isinstance(dtype, DType) else _parse(dtype)
        if padded is None:
            return found
        if padded and found.bits >= 8:
            raise ValueError(f"only sub-byte types can be padded, and {found} is not one")
        return from_fields(found.code, found.bits, found.lanes, bool(padded))

    @property
    def code(self) -> int:
        """DLPack's type code."""
        return self._fields[0]

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return self._fields[1]

    @property
    def lanes(self) -> int:
        """The number of values in one element."""
        return self._fields[2]

    @property
    def padded(self) -> bool:
        """Whether each element of a sub-byte type is rounded up to whole bytes."""
        return self._fields[3]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return self._name == other and not self.padded
        return self._fields == other._fields if isinstance(other, DType) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields if self._fields[3] else self._name)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"DType({self._name!r}{', padded=True' if self.padded else ''})"

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(DType, padded=self.padded), (self._name,)


@functools.lru_cache(maxsize=1024)
def from_fields(code: int, bits: int, lanes: int, padded: bool) -> DType:
    name = _native.dtype_name(code, bits, lanes)
    if name is None:
        raise DTypeError(f"DLPack has no dtype with code {code}, bits {bits} and lanes {lanes}")
    dtype = object.__new__(DType)
    dtype._fields, dtype._name = (code, bits, lanes, padded), name
    return dtype


@functools.cache
def scalar_types() -> dict[str, DType]:
    """Every dtype of one lane, by name. The sub-byte ones are packed."""
    return {
        name: from_fields(code, bits, 1, False)
        for code in range(_native.DLB_DTYPE_CODES)
        for bits in (1, 2, 4, 6, 8, 16, 32, 64, 128)
        if (name := _native.dtype_name(code, bits, 1))
    }


def spelled_out(dtype: DType) -> str:
    """The name, with the encoding where the name leaves it open."""
    if dtype.bits >= 8 or dtype.lanes > 1:
        return str(dtype)
    return f"{dtype} ({'padded' if dtype.padded else 'packed'})"


def _from_name(name: str) -> DType | None:
    if name in scalar_types():
        return scalar_types()[name]
    vector = re.fullmatch(r"(.+?)_?x([0-9]{1,5})", name)
    if vector and (lane := scalar_types().get(vector[1])):
        return from_fields(lane.code, lane.bits, int(vector[2]), False)
    return None


def _one_per_byte(dtype: DType) -> DType:
    return DType(dtype, padded=dtype.bits < 8 and dtype.lanes == 1)


def is_dtype_class(cls: type) -> bool:
    """Whether its name is that of a framework's class of dtypes, whose instances never change."""
    return cls.__name__.lower().endswith(("dtype", "datatype"))


def unknown_name(name: str, *, with_kinds: bool = False) -> ValueError:
    known = f"the names are {', '.join(scalar_types())}"
    if with_kinds:
        known = f"the kinds are {', '.join(map(repr, ['bool', *KINDS]))}, and {known}"
        choices = [*KINDS, *scalar_types()]
        if close := load("difflib").get_close_matches(name[:40].lower(), choices, 1, 0.8):
            known = f"did you mean {close[0]!r}? Otherwise {known}"
    return ValueError(f"unknown dtype {name!r}; {known}")


_EXAMPLES = ("float32", "int32", "uint8", "complex64")
_BY_ID: dict[int, tuple[object, DType]] = {}  # it holds each dtype, so that the id lasts
_IDS_KEPT = 256


def _parse(dtype: object) -> DType:
    if known := _BY_ID.get(id(dtype)):
        return known[1]
    if isinstance(dtype, str):
        if found := _from_name(str(dtype)):
            return found
        if dtype in KINDS:
            example = next(name for name in _EXAMPLES if name.startswith(KINDS[dtype]))
            raise ValueError(
                f"{dtype!r} is a kind of dtype, which only a Spec or require takes; "
                f"name one dtype here, such as {example!r}"
            )
        raise unknown_name(dtype)
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        if not (given := np.dtype(dtype)).isnative:
            raise DTypeError(
                f"DLPack has only {sys.byteorder}-endian dtypes, and {given.str} is not"
            )
        return from_numpy(given)
    if isinstance(dtype, type) and dtype in (bool, int, float, complex):
        return from_numpy(np.dtype(dtype))
    if isinstance(dtype, type) and isinstance(wrapped := getattr(dtype, "dtype", None), np.dtype):
        return from_numpy(wrapped)  # jax.numpy.float32
    # The frameworks agree on NumPy's names, and differ in where they keep them.
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    name = str(name).rpartition(".")[2].lower()
    if type(dtype).__module__.startswith("pyarrow"):
        name = {"halffloat": "float16", "float": "float32", "double": "float64"}.get(name, name)
    if found := _from_name(name):
        found = _one_per_byte(found)
        if is_dtype_class(type(dtype)):
            keep(_BY_ID, id(dtype), (dtype, found), _IDS_KEPT)
        return found
    raise TypeError(f"expected a dtype name, a DType or a framework's dtype, found {dtype!r}")


_BY_NUMPY_TYPE: dict[type, DType] = {}  # NumPy works out a dtype's name in Python, on each call


def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The dtype of the same values, whatever their byte order."""
    if found := _BY_NUMPY_TYPE.get(dtype.type):
        return found
    if found := scalar_types().get(dtype.name):
        return _BY_NUMPY_TYPE.setdefault(dtype.type, _one_per_byte(found))
    if dtype.names:
        fix = f"select one field, such as array[{dtype.names[0]!r}]"
    else:
        fix = "convert it to a bool, integer, float or complex dtype with astype"
    raise DTypeError(f"DLPack has no dtype for {dtype}; {fix}")


@functools.cache
def to_numpy(dtype: DType) -> np.dtype[Any]:
    """NumPy's or ml_dtypes' type of this name. Sub-byte elements must be padded to use it."""
    name = str(dtype)
    if name in np.sctypeDict:
        return np.dtype(name)
    try:
        ml_dtypes = load("ml_dtypes")
    except ImportError as error:
        raise DTypeError(f"NumPy needs ml_dtypes for {name}: pip install ml_dtypes") from error
    if not hasattr(ml_dtypes, name):
        raise DTypeError(f"neither NumPy nor ml_dtypes {ml_dtypes.__version__} has {name}")
    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)
