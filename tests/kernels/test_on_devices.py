"""`stream()` and `empty` on CUDA: against the stand-in driver, and on a GPU."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.devices.mocks import A, B, GpuArray, framework, on_gpu, working_on
from tests.support import need

CUDA, LEGACY_STREAM = 2, 1
ITS_OWN = {"packages": ("gpu_arrays",), **working_on(A)}


def gpu_array(**spec):
    return GpuArray(device=(CUDA, 0), **spec)


def test_the_stream_is_the_owners_and_needs_no_event(door, cuda):
    framework("gpu_arrays", **ITS_OWN)
    x = gpu_array()
    assert door.describe(x) == (x.data, CUDA, A)
    assert cuda.calls() == []


def test_an_unknown_owner_is_asked_for_the_legacy_stream(door, cuda):
    x = on_gpu()
    assert door.describe(x)[2] == x.requests[-1]["stream"] == LEGACY_STREAM
    assert cuda.calls() == []


def test_the_stream_waits_for_a_tensor_and_for_a_capsule(door, cuda):
    tensor = db.from_dlpack(on_gpu(), stream=B)
    cuda.calls()
    assert door.describe(tensor)[2] == LEGACY_STREAM
    assert cuda.calls() == ["wait 1 e1", "call back 1"]
    assert door.describe(on_gpu().__dlpack__())[2] == LEGACY_STREAM
    assert cuda.calls() == ["sync device"]


def test_a_misaligned_input_is_copied_on_the_stream(binder, cuda):
    framework("gpu_arrays", **ITS_OWN)
    address, _, stream = binder.on_cuda(gpu_array(shape=(4,), byte_offset=2))
    assert (address % 4, stream) == (0, A)
    assert "copy 16 a000" in cuda.calls()


def test_empty_uses_the_frameworks_allocator(door, cuda):
    made = []

    def allocate(shape, strides):
        made.append(gpu_array(shape=shape, strides=strides))
        return made[-1]

    def as_target(self, target):
        return target._replace(allocator=lambda dtype, device: allocate)

    framework("gpu_arrays", **ITS_OWN, _as_target=as_target)
    assert [door.empty_like(gpu_array(shape=(2, 3)))] == made
    assert cuda.calls() == []


def test_empty_uses_the_drivers_allocator_if_the_framework_has_none(door, cuda):
    framework("gpu_arrays", **ITS_OWN)
    result = door.empty_like(gpu_array(shape=(2, 3)))
    assert (tuple(result.shape), tuple(result.device)) == ((2, 3), (CUDA, 0))
    assert cuda.calls()[:2] == ["allocate 24", "record e1 a000"]


def test_a_later_consumer_waits_for_the_kernel(door, cuda):
    result = door.empty_like(on_gpu(shape=(2, 3)))
    assert (type(result), result.shape, result.device) == (db.Tensor, (2, 3), (CUDA, 0))
    result.__dlpack__(stream=B)
    calls = [call for call in cuda.calls() if call != "call back 1"]  # which releases the input
    assert calls == ["allocate 24", "record e1 1", "wait b000 e1"]


def test_a_declared_kernel_gets_the_stream_and_the_allocator_of_its_caller(wrapped, cuda):
    def as_target(self, target):
        allocate = lambda shape, strides: gpu_array(shape=shape, strides=strides, dtype=(0, 32, 1))  # noqa: E731
        return target._replace(allocator=lambda dtype, device: allocate)

    framework("gpu_arrays", **ITS_OWN, _as_target=as_target)
    report = wrapped.where(gpu_array())
    assert report.memory.view("int32")[:4].tolist() == [CUDA, 0, A, A]
    assert cuda.calls() == []


def test_a_declared_kernel_has_one_device_and_one_stream(kernels, cuda):
    framework("gpu_arrays", **ITS_OWN)
    with pytest.raises(db.DeviceError, match="argument 'report': it is on another stream"):
        kernels.where(gpu_array(), None, on_gpu(dtype=(0, 32, 1)))
    with pytest.raises(db.DeviceError, match="argument 'report': it is on another device"):
        kernels.where(Forged(device=(10, 0)), None, Forged(device=(10, 1), dtype=(0, 32, 1)))


def test_a_slice_on_a_device_is_ready_on_the_kernels_stream(binder, cuda):
    x = on_gpu(shape=(2, 3))
    result = binder.slice(x, 0, 1, 2, 1)
    assert (result.shape, result.device, result.data_ptr) == ((1, 3), (CUDA, 0), x.data + 12)
    result.__dlpack__(stream=B)
    assert "wait b000 e1" in cuda.calls()


def test_a_device_that_we_cannot_drive_passes_through(door):
    x = Forged(device=(10, 0))
    assert door.describe(x) == (x.data, 10, 0)
    with pytest.raises(db.DeviceError, match="cannot allocate on rocm:0"):
        door.empty_like(x)


@pytest.mark.gpu
def test_pytorch_on_a_gpu(door):
    torch = need("torch")
    x, side = torch.ones(2, 3, device="cuda"), torch.cuda.Stream()
    assert door.describe(x) == (x.data_ptr(), CUDA, LEGACY_STREAM)
    with torch.cuda.stream(side):
        assert door.describe(x)[2] == side.cuda_stream
        before = torch.cuda.memory_allocated()
        made = door.empty_like(x.T)
        assert torch.cuda.memory_allocated() > before
        assert (made.shape, made.device, made.fill_(2).sum().item()) == ((3, 2), x.device, 12)


@pytest.mark.gpu
def test_cupy_on_a_gpu(door):
    cupy = need("cupy")
    x, pool = cupy.ones((2, 3), "f"), cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True) as side:
        assert door.describe(x) == (x.data.ptr, CUDA, side.ptr)
        before = pool.used_bytes()
        made = door.empty_like(x.T)
        assert (type(made), made.shape, pool.used_bytes() > before) == (cupy.ndarray, (3, 2), True)


@pytest.mark.gpu
def test_jax_on_a_gpu(door):
    x = need("jax").numpy.ones((2, 3))
    made = door.empty_like(x)
    assert door.describe(x)[1:] == (CUDA, LEGACY_STREAM)
    assert (np.shape(made), made.devices()) == ((2, 3), x.devices())
