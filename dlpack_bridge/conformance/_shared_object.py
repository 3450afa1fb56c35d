"""A library with no Python, driven through the functions of `dlpack_bridge/conformance.h`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import cffi  # type: ignore[import-untyped, unused-ignore]
import numpy as np

from dlpack_bridge import abi, get_include
from dlpack_bridge._harness.channel import StartError
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._forge import Forged
from dlpack_bridge.conformance._geometry import Indices, indices_of
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._pointers import address_of, static_name
from dlpack_bridge.conformance._reader import newest_capsule
from dlpack_bridge.conformance._rule import expect
from dlpack_bridge.conformance._values import Values

_HEADER = Path(get_include(), "dlpack_bridge", "conformance.h").read_text(encoding="utf-8")
# cffi has no preprocessor, so it is given only what lies inside `extern "C" { ... }`.
_DECLARATIONS = _HEADER.split('extern "C" {\n#endif')[1].split("#ifdef")[0]
_ffi = cffi.FFI()
_ffi.include(abi.ffi)
_ffi.cdef(_DECLARATIONS.replace("DLB_SUITE_EXPORT_", ""))
_SUFFIXES = {facts.VERSIONED_NAME: "", facts.LEGACY_NAME: "_legacy"}
# cffi closes a library that is dropped, and an export's deleter may still be in it.
_loaded: list[Any] = []


@dataclass(frozen=True, kw_only=True)
class _WithoutPython(Library):
    _has_python: ClassVar[bool] = False


def _text(pointer: Any) -> str:
    return str(_ffi.string(pointer).decode(errors="replace")) if pointer else ""


def _result(function: Any, argument: Any) -> Any:
    out = _ffi.new("void **")
    if message := function(argument, _ffi.cast("void *", out)):
        raise BufferError(_text(message))
    expect(out[0], "a function reported success and gave NULL")
    return out[0]


def _functions(library: Any, job: str) -> dict[str, Any]:
    """The library's functions for a job, by the name of the capsule that each is for."""
    names = {name: f"dlb_suite_{job}{suffix}" for name, suffix in _SUFFIXES.items()}
    return {name: getattr(library, each) for name, each in names.items() if hasattr(library, each)}


class _Array:
    def __init__(self, library: Any, handle: Any) -> None:
        self.library, self.handle = library, _ffi.gc(handle, library.dlb_suite_free)

    def values(self) -> Values:
        """The elements are not read until they are asked for, as there may be billions."""
        dtype, ndim = _ffi.new("DLDataType *"), _ffi.new("int32_t *")
        extents = _ffi.new("int64_t[]", facts.MAX_READABLE_NDIM)
        self.library.dlb_suite_describe(self.handle, dtype, ndim, extents)
        expect(0 <= ndim[0] <= len(extents), f"dlb_suite_describe gave ndim {ndim[0]}")
        shape, size = tuple(extents[0 : ndim[0]]), -(-dtype.bits * dtype.lanes // 8)

        def read(indices: Indices | None) -> bytes:
            if indices is None:
                indices = indices_of(shape, np.arange(math.prod(shape), dtype=np.int64))
            out = bytearray(len(indices) * size)
            buffers = _ffi.from_buffer("int64_t[]", indices.tobytes()), _ffi.from_buffer(out)
            message = self.library.dlb_suite_read(self.handle, len(indices), *buffers)
            expect(not message, f"dlb_suite_read failed: {_text(message)}")
            return bytes(out)

        scalar = facts.dtype_name((dtype.code, dtype.bits, 1))
        return Values(scalar or f"({dtype.code}, {dtype.bits})", shape, read, lanes=dtype.lanes)


class _ExportingArray(_Array):
    def __dlpack__(self, *, max_version: Any = None, copy: bool | None = None) -> Any:
        name = facts.VERSIONED_NAME if max_version else facts.LEGACY_NAME
        exports = _functions(self.library, "export")
        if copy:
            raise BufferError("the functions have no way to ask for a copy")
        if name not in exports:
            if not max_version:
                raise BufferError("the library has no dlb_suite_export_legacy")
            name = facts.LEGACY_NAME
        managed = _result(exports[name], self.handle)
        return _probe.make_capsule(address_of(managed), static_name(name), _probe.DESTROY_FOREIGN)


class _Functions:
    def __init__(self, library: Any) -> None:
        self._library, self.imports = library, _functions(library, "import")
        self._kind = _ExportingArray if _functions(library, "export") else _Array
        self.produces = hasattr(library, "dlb_suite_create") and self._kind is _ExportingArray

    def from_dlpack(self, x: Any) -> _Array:
        if hasattr(x, "__dlpack__"):
            x = newest_capsule(x) if facts.VERSIONED_NAME in self.imports else x.__dlpack__()
        label, managed = _probe.open_capsule(x) or (None, 0)
        if (name := (label or b"").decode()) not in self.imports:
            raise BufferError(f"the library has no dlb_suite_import{_SUFFIXES.get(name, '')}")
        _probe.rename_capsule(x, static_name(f"used_{name}"))
        return self._kind(self._library, _result(self.imports[name], _ffi.cast("void *", managed)))

    def from_numpy(self, source: Any) -> _Array:
        values = np.asarray(source, order="C")
        dtype = facts.DTYPES[values.dtype.name]
        lent = Forged(data=values.ctypes.data, dtype=dtype, shape=values.shape)
        return self._kind(self._library, _result(self._library.dlb_suite_create, lent._plain))


def load_shared_object(path: Path) -> Library:
    if not path.is_file():
        raise StartError("there is no such file")
    library = _ffi.dlopen(str(path.resolve()))
    _loaded.append(library)
    functions = _Functions(library)
    for job in "describe", "read", "free":
        if not hasattr(library, f"dlb_suite_{job}"):
            raise StartError(f"it exports no dlb_suite_{job}; see dlpack_bridge/conformance.h")
    if not (functions.imports or functions.produces):
        raise StartError("it exports neither an import, nor dlb_suite_create and an export")
    about = _ffi.new("dlb_suite_library *", {"min_ndim": -1, "max_ndim": -1})
    if hasattr(library, "dlb_suite_about"):
        library.dlb_suite_about(about)
    fewest, most = about.min_ndim, about.max_ndim
    ranks = max(fewest, 0), facts.MAX_NDIM if most < 0 else most
    layouts: Any = _text(about.layouts) or None
    return _WithoutPython(
        name=_text(about.name) or path.name,
        version=_text(about.version),
        from_dlpack=functions.from_dlpack if functions.imports else None,
        from_numpy=functions.from_numpy if functions.produces else None,
        to_numpy=_Array.values,
        ranks=None if max(fewest, most) < 0 else ranks,
        dtypes=_text(about.dtypes).split() or None,
        layouts=layouts,
    )
