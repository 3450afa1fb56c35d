"""A tensor's bytes in the order in which they are stored, a little at a time."""

from collections.abc import Iterator, Sequence

from dlpack_bridge import _native
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._model.layout import row_major, slabs
from dlpack_bridge._model.views import span_of, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.format import Form

_SLAB_BITS = 8 * 1024 * 1024  # small enough to be written while it is still in the cache
_REASON = "it is stored in another layout or encoding"


def _copy_of_slab(tensor: Tensor, shape: Sequence[int], offset: int, form: Form) -> Tensor:
    strides = tensor.strides[-len(shape) :]
    shift, odd_bits = divmod(offset * _native.element_bits(tensor.dtype), 8)
    if not odd_bits:
        slab = view(tensor, geometry=(shape, strides), shift=shift)
        return span_of(copy_on_host(slab, row_major(shape), dtype=form.dtype, reason=_REASON))
    # No view can start inside a byte, so this slab is copied as the second of two.
    both = view(tensor, geometry=((2, *shape), (offset, *strides)))
    copy = span_of(copy_on_host(both, row_major(both.shape), dtype=form.dtype, reason=_REASON))
    return view(copy, geometry=((copy.size // 2,), None), shift=copy.size // 2)


def stored_bytes(tensor: Tensor, form: Form) -> Iterator[Tensor]:
    """`form` has the tensor's shape, and may pack its dtype. The tensor is not empty."""
    tensor = _native.from_dlpack(tensor, device="cpu")
    bits = _native.element_bits(form.dtype)
    # A last byte that is only partly this tensor's goes through a copy, which clears the rest.
    if (tensor.dtype, tensor.strides) == (form.dtype, form.strides) and tensor.size * bits % 8 == 0:
        yield span_of(tensor)
        return
    order = _native.dim_order((form.shape, form.strides))
    axes = [axis for axis in order if form.shape[axis] > 1]
    if not axes or form.shape[axes[-1]] * bits % 8:  # slabs would end inside bytes
        yield span_of(copy_on_host(tensor, form.strides, dtype=form.dtype, reason=_REASON))
        return
    shape, strides = [form.shape[axis] for axis in axes], [tensor.strides[axis] for axis in axes]
    in_order = view(tensor, geometry=(shape, strides))
    for slab_shape, offset in slabs(shape, strides, 8 * max(1, _SLAB_BITS // bits // 8)):
        yield _copy_of_slab(in_order, slab_shape, offset, form)
