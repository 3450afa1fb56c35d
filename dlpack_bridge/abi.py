"""Tensors to and from C functions that were loaded with cffi.

Include `ffi` in your own, and your declarations can use DLPack's types:

>>> import cffi
>>> from dlpack_bridge import abi
>>> mine = cffi.FFI()
>>> mine.include(abi.ffi)
>>> mine.cdef("int scale(const DLTensor *x, float factor);")
"""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._model.cdef import ffi
from dlpack_bridge._model.streams import handle_of
from dlpack_bridge._native import Tensor, dltensor
from dlpack_bridge.devices._backends import backend_for

__all__ = ["adopt", "dltensor", "ffi"]


def adopt(managed: Any, /, *, stream: object = None) -> Tensor:
    """Take over a `DLManagedTensorVersioned *` that C returned.

    Its deleter runs once: when the `Tensor` and its exports have gone, or at once if it is invalid.

    Parameters
    ----------
    managed
        A cffi pointer or an address.
    stream
        For a device tensor, the stream on which C produced it.

    Examples
    --------
    >>> values, shape = ffi.new("float[]", [1, 2]), ffi.new("int64_t[]", [2])
    >>> fields = {"data": values, "device": (1, 0), "ndim": 1, "dtype": (2, 32, 1), "shape": shape}
    >>> managed = ffi.new("DLManagedTensorVersioned *", {"version": (1, 0), "dl_tensor": fields})
    >>> numpy.asarray(adopt(managed)).tolist()
    [1.0, 2.0]
    """
    if type(managed) is not int:
        if not isinstance(managed, ffi.CData) or not _is_managed(ffi.typeof(managed)):
            raise TypeError(f"expected a DLManagedTensorVersioned * or an address, not {managed!r}")
        managed = int(ffi.cast("uintptr_t", managed))
    tensor = _native.from_managed(managed)
    backend = backend_for(tensor.device.type)
    return backend.adopt(tensor, backend.checked_stream(handle_of(stream), tensor.device))


def _is_managed(ctype: Any) -> bool:
    return bool(ctype.cname.removeprefix("struct ") in ("DLManagedTensorVersioned *", "void *"))
