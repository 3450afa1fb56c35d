"""OpenCL on a real device: PoCL, in CI."""

import gc
import threading
import time

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.support import aligned, missing, need, read_only, run_child

cl, cl_array = need("pyopencl"), need("pyopencl.array")

FILL = """
__kernel void fill(__global char *base, long offset, long row, long column) {
    long i = get_global_id(0), j = get_global_id(1);
    *(__global float *)(base + offset + i * row + j * column) = 1 + 10 * i + j;
}
"""
FILLED = [[1, 2, 3], [11, 12, 13]]


@pytest.fixture(scope="module")
def queue():
    try:
        devices = [
            d for p in cl.get_platforms() for d in p.get_devices() if d.type & cl.device_type.CPU
        ]
    except cl.Error:
        devices = []
    return cl.CommandQueue(cl.Context(devices[:1] or missing("an OpenCL CPU device, such as PoCL")))


@pytest.fixture(scope="module")
def fill(queue):
    kernel = cl.Program(queue.context, FILL).build().fill

    def run(array, **keywords):
        numbers = map(np.int64, (array.offset, *array.strides))
        return kernel(queue, array.shape, None, array.base_data, *numbers, **keywords)

    return run


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_kernel_writes_through_a_strided_view(queue, fill, framework):
    module = need(framework)
    base = module.zeros((5, 8), dtype=module.float32)
    view = base[3::-2, 1:7:2] if framework == "numpy" else base[1::2, 1:7:2]
    assert db.explain(view, "opencl", stream=queue).action == "share"
    fill(db.convert(view, "opencl", stream=queue, copy=False)).wait()
    assert (view.tolist(), float(base.sum())) == (FILLED, 42)


def test_an_array_imports_as_an_opaque_tensor_and_comes_back(queue):
    values = np.arange(40, dtype="f").reshape(5, 8)
    array = cl_array.to_device(queue, values)[3:0:-2, 1::3]
    tensor = db.from_dlpack(array)
    assert (tensor.is_opaque, str(tensor.device), tensor.strides) == (True, "opencl:0", (-16, 3))
    assert (tensor.data_ptr, tensor.byte_offset) == (array.base_data.int_ptr, 100)
    assert (tensor.is_non_overlapping, tensor.is_dense) == (True, False)
    del array
    assert (
        np.asarray(db.from_dlpack(tensor, device="cpu")).tolist() == values[3:0:-2, 1::3].tolist()
    )
    assert (
        db.convert(db.require(tensor, "C"), "opencl").get().tolist()
        == values[3:0:-2, 1::3].tolist()
    )
    with pytest.raises(db.DeviceError, match='device="cpu"'):
        db.convert(tensor, "numpy")


def test_buffers_and_empty_arrays(queue):
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    tensor = db.from_dlpack(cl.Buffer(queue.context, flags, hostbuf=b"abc"))
    assert (tensor.readonly, bytes(db.from_dlpack(tensor, device="cpu"))) == (True, b"abc")
    empty = db.convert(np.zeros((0, 3), "f"), "opencl", stream=queue)
    assert db.convert(empty, "numpy", device="cpu").shape == (0, 3)


def test_an_empty_array_needs_no_queue(queue):
    empty = cl_array.Array(queue.context, (0, 3), "f")
    for keywords in {}, {"copy": True}, {"dtype": "int8"}:
        result = db.convert(empty, "opencl", **keywords)
        assert (result.shape, result.context) == ((0, 3), queue.context)


def test_pending_events_are_respected(queue, fill):
    array, other = cl_array.zeros(queue, (2, 3), "f"), cl.CommandQueue(queue.context)
    queue.finish()
    gate = cl.UserEvent(queue.context)
    try:
        fill(array, wait_for=[gate])
        db.from_dlpack(array).__dlpack__(stream=other)
        seen = np.zeros((2, 3), "f")
        read = cl.enqueue_copy(other, seen, array.base_data, is_blocking=False)
        other.flush()
        time.sleep(0.2)
        assert read.command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    read.wait()
    assert seen.tolist() == FILLED


@pytest.mark.parametrize("how", ["export", "download"])
def test_the_host_waits_for_pending_events(queue, fill, how):
    array, other = cl_array.zeros(queue, (2, 3), "f"), cl.CommandQueue(queue.context)
    fill(array[:, :1]).wait()  # which compiles it
    fill(array, wait_for=[gate := cl.UserEvent(queue.context)])
    opening = threading.Timer(0.2, gate.set_status, [cl.command_execution_status.COMPLETE])
    opening.start()
    if how == "export":
        db.to_dlpack(array)
        seen = array.get(other)
    else:
        seen = db.convert(array, "numpy", device="cpu", stream=other)
    opening.join()
    assert seen.tolist() == FILLED


def test_a_trip_through_tvm_ffi(queue, fill):
    tvm_ffi = need("tvm_ffi")
    base = np.zeros((5, 8), "f")
    array = db.convert(base[3::-2, 1:7:2], "opencl", stream=queue)
    identity = array.base_data.int_ptr, array.offset, array.strides
    for travelled in tvm_ffi.from_dlpack(db.from_dlpack(array)), db.convert(array, "tvm_ffi"):
        back = db.convert(travelled, "opencl", stream=queue)
        assert (back.base_data.int_ptr, back.offset, back.strides) == identity
    fill(back).wait()
    assert db.convert(travelled, "numpy", device="cpu").tolist() == FILLED


def test_shared_host_memory_lives_as_long_as_the_array(queue):
    forged = Forged()
    array = db.convert(forged, "opencl", stream=queue)
    gc.collect()
    assert forged.deleter_calls == 0
    del array
    assert forged.deleter_calls == 1


@pytest.mark.parametrize("spoil", [read_only, lambda array: aligned(array, 1)])
def test_what_cannot_be_shared_is_copied(queue, fill, spoil):
    source = spoil(np.ones((2, 3), "f"))
    assert db.explain(source, "opencl", stream=queue).action == "copy"
    array = db.convert(source, "opencl", stream=queue)
    assert array.get().tolist() == source.tolist()
    fill(array).wait()
    assert (array.get().tolist(), source.sum()) == (FILLED, 6)


def test_refusals(queue):
    with pytest.raises(db.DeviceError, match="queue as stream="):
        db.convert(np.ones(2), "opencl")
    with pytest.raises(db.DeviceError, match="unknown handle"):
        db.from_dlpack(Forged(device=(4, 0), data=0xBAD).capsule(), device="cpu")
    array = cl_array.zeros(queue, (4,), "f")
    with pytest.raises(db.DeviceError, match="different OpenCL contexts"):
        db.from_dlpack(array, stream=cl.CommandQueue(cl.Context([queue.device])))
    with pytest.raises(ValueError, match="CommandQueue"):
        db.from_dlpack(array, stream="default")
    with pytest.raises(db.InvalidTensorError, match="buffer of 16"):
        db.from_dlpack(cl_array.Array(queue, (5,), "f", data=array.base_data))


def test_an_array_as_the_target_brings_its_queue(queue):
    like = cl_array.zeros(queue, 1, "i2")
    result = db.convert([[1, 2], [3, 4]], like, dtype="float32", order="F")
    assert (result.queue, result.strides) == (queue, (4, 8))
    assert (result + 1).get().tolist() == [[2, 3], [4, 5]]
    fresh = db.empty((2, 3), like=like)
    assert (fresh.queue, fresh.dtype, fresh.shape) == (queue, "i2", (2, 3))
    assert fresh.fill(7).get().tolist() == [[7] * 3] * 2


def test_a_cast_is_checked_and_stays_on_the_device(queue):
    array = cl_array.to_device(queue, np.array([1, 2, 300]))
    result = db.convert(array, "opencl", dtype="int16")
    assert (result.context, result.dtype) == (queue.context, "i2")
    assert result.get(queue).tolist() == [1, 2, 300]
    with pytest.raises(db.DTypeError, match=r"300 at index \(2,\)"):
        db.convert(array, "opencl", dtype="int8")


def test_shared_host_memory_outlives_the_commands_that_use_it(queue):
    code = """
        import pyopencl as cl, time, weakref
        queue = cl.CommandQueue(cl.create_some_context(interactive=False))
        print(np.unique((db.convert(np.ones(10**7, "f4"), "opencl", stream=queue) * 2).get()))
        host, gate = np.ones(10**7, "f4"), cl.UserEvent(queue.context)
        cl.enqueue_barrier(queue, [gate])
        result, alive = db.convert(host, "opencl", stream=queue) * 2, weakref.ref(host)
        del host
        print(alive() is not None)
        gate.set_status(cl.command_execution_status.COMPLETE)
        print(np.unique(result.get()))
        del result
        for _ in range(1000):
            time.sleep(0.01 * (alive() is not None))
        print(alive())
    """
    assert run_child(code).split() == ["[2.]", "True", "[2.]", "None"]


def test_a_buffer_is_retained(queue):
    code = """
        import pyopencl as cl, pyopencl.array
        queue = cl.CommandQueue(cl.create_some_context(interactive=False))
        values = np.arange(10**6, dtype="f4")
        array = cl.array.to_device(queue, values)
        tensor = db.from_dlpack(array)
        array.base_data.release()
        db.convert(tensor, "opencl").base_data.release()
        print(np.array_equal(db.convert(tensor, "numpy", device="cpu"), values))
        again = db.convert(tensor, "opencl")
        del tensor, array
        print(np.array_equal(again.get(), values))
    """
    assert run_child(code).split() == ["True", "True"]


def test_a_pooled_buffer_stays_out_of_its_pool(queue):
    tools = need("pyopencl.tools")
    pool = tools.MemoryPool(tools.ImmediateAllocator(queue))
    array = db.convert(db.from_dlpack(cl_array.zeros(queue, 8, "f", allocator=pool)), "opencl")
    gc.collect()
    assert (pool.active_blocks, array.get().tolist()) == (1, [0] * 8)
