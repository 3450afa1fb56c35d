"""Tensors to and from C functions that were loaded with cffi.

Include `ffi` in your own, and your declarations can use DLPack's types:

>>> mine = cffi.FFI()
>>> mine.include(abi.ffi)
>>> mine.cdef("int scale(const DLTensor *x, float factor);")
"""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._model.cdef import ffi
from dlpack_bridge._native import Tensor, dltensor
from dlpack_bridge.devices._backends import backend_for

__all__ = ["adopt", "dltensor", "ffi"]


def adopt(managed: Any, /, *, stream: object = None) -> Tensor:
    """Take over a `DLManagedTensorVersioned *` that C returned, as a cffi pointer or an address.

    Its deleter runs once: when the `Tensor` and its exports have gone, or at once if the tensor
    is invalid. For a device tensor, `stream` is the one on which C produced it.
    """
    if type(managed) is not int:
        if not isinstance(managed, ffi.CData) or not _is_managed(ffi.typeof(managed)):
            raise TypeError(f"expected a DLManagedTensorVersioned * or an address, not {managed!r}")
        managed = int(ffi.cast("uintptr_t", managed))
    tensor = _native.from_managed(managed)
    backend = backend_for(tensor.device.type)
    backend.check_stream(stream, tensor.device)
    return backend.adopt(tensor, stream)


def _is_managed(ctype: Any) -> bool:
    return bool(ctype.cname.removeprefix("struct ") in ("DLManagedTensorVersioned *", "void *"))
