"""A PyTorch device written in Python, which stands for MPS, ROCm, XPU and the like.

Its tensors are plain `torch.Tensor`s, which DLPack calls `ext_dev`. Their memory is the host's, but
their addresses have a bit set that no process can map, so code that follows one crashes. Each
operator runs on CPU views of its operands.

As for every device that is added to PyTorch 2.13, `__dlpack_device__` raises a `ValueError`, though
`__dlpack__` works. That is left as it is, since users meet it.

Importing this module registers the device for good, so import it only in a child process.
"""

import contextlib
import ctypes
import dataclasses

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend(rename="toy")  # autograd needs a name

DEVICE = torch.device("toy", 0)
EXT_DEV = 12
UNMAPPED = 1 << 60

aten = torch.ops.aten


@dataclasses.dataclass
class Usage:
    """What the device did: the size of each allocation, and the bytes that crossed each way."""

    allocations: list = dataclasses.field(default_factory=list)
    uploaded: int = 0
    downloaded: int = 0


_usages = []


@contextlib.contextmanager
def counting():
    _usages.append(usage := Usage())
    try:
        yield usage
    finally:
        _usages.pop()


class _TensorHead(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (("data", ctypes.c_uint64), ("device_type", ctypes.c_int32))


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _allocate(shape, strides, dtype):
    """A new tensor. Python cannot give PyTorch an allocator, but can give it a capsule."""
    host = torch.empty_strided(shape, strides, dtype=dtype)
    storage = host.untyped_storage()
    storage.fill_(0xA5)  # so that a copy that was never made does not find the right values
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage))
    head = _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.device_type = EXT_DEV
    if storage.nbytes():
        head.data |= UNMAPPED
        for usage in _usages:
            usage.allocations.append(storage.nbytes())
    memory = torch.from_dlpack(capsule).untyped_storage()
    return _set(torch._C._acc.create_empty_tensor((0,), dtype), memory, 0, shape, strides)


def _on_cpu_kernel(operator):
    """The CPU's kernel for an operator that changes only a tensor's description."""
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    return lambda *args, **kwargs: operator.redispatch(keys, *args, **kwargs)


_set = _on_cpu_kernel(aten.set_.source_Storage_storage_offset)


def _host_view(tensor):
    if tensor.device.type == "cpu":
        return tensor
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    if tensor.numel() and not address & UNMAPPED:
        raise RuntimeError(f"{address:#x} is not an address on {DEVICE}")
    memory = torch._C._construct_storage_from_data_pointer(
        address & ~UNMAPPED, torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def _device_copy(host):
    tensor = _allocate(host.shape, host.stride(), host.dtype)
    _host_view(tensor).copy_(host)
    return tensor


def _empty(size, *, dtype=None, memory_format=None, **_):
    meta = torch.empty(size, dtype=dtype, memory_format=memory_format, device="meta")
    return _allocate(size, meta.stride(), meta.dtype)


def _empty_strided(size, stride, *, dtype=None, **_):
    return _allocate(size, stride, dtype or torch.get_default_dtype())


def _resize(tensor, size, *, memory_format=None):
    if tensor.shape == tuple(size):
        return tensor
    if tensor.numel():
        raise NotImplementedError(f"{DEVICE} resizes only empty tensors")
    return _adopt(tensor, _empty(size, dtype=tensor.dtype, memory_format=memory_format))


def _adopt(tensor, other):
    return _set(tensor, other.untyped_storage(), 0, other.shape, other.stride())


def _copy_from(source, destination, non_blocking=False):
    _host_view(destination).copy_(_host_view(source))
    for usage in _usages:
        if source.device.type == "cpu":
            usage.uploaded += destination.nbytes
        elif destination.device.type == "cpu":
            usage.downloaded += destination.nbytes
    return destination


def _item(tensor):
    for usage in _usages:
        usage.downloaded += tensor.itemsize
    return _host_view(tensor).item()


def _fallback(operator, *args, **kwargs):
    """Run any other operator on the CPU, in the device's memory."""
    for operand in tree_leaves((args, kwargs)):
        # As on a real device, only a scalar or an index may come from the host.
        on_host = isinstance(operand, torch.Tensor) and operand.device.type == "cpu"
        if on_host and operand.ndim and "index" not in operator.name():
            raise RuntimeError(f"{operator} got tensors on both cpu and {DEVICE}")
    operands = {}

    def to_host(tensor):
        # An empty tensor may be an output, which the CPU's kernel will resize.
        view = _host_view(tensor) if tensor.numel() else torch.empty_like(tensor, device="cpu")
        operands[id(view)] = tensor
        return view

    def to_device(result):
        if (operand := operands.get(id(result))) is None:
            return _device_copy(result)
        return operand if operand.shape == result.shape else _adopt(operand, _device_copy(result))

    args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    return tree_map_only(torch.Tensor, to_device, operator(*args, **kwargs))


_KERNELS = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten.resize_.default: _resize,
    aten._copy_from.default: _copy_from,
    aten._local_scalar_dense.default: _item,
}
for _operator in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
):
    _KERNELS[_operator] = _on_cpu_kernel(_operator)

# A library's kernels last only as long as it does.
_aten, _every = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _operator, _kernel in _KERNELS.items():
    _aten.impl(_operator, _kernel, "PrivateUse1")
_every.fallback(_fallback, "PrivateUse1")
