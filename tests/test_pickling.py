import copy
import ctypes
import multiprocessing
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlpack_bridge as db
from tests.storage.samples import DTYPES, bit_patterns, is_dense, noise, views
from tests.support import element_strides, need, read_only, run_child

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


def out_of_band(tensor):
    buffers = []
    return pickle.dumps(tensor, 5, buffer_callback=buffers.append), buffers


@settings(max_examples=300)
@given(array=views(), protocol=st.sampled_from(PROTOCOLS))
def test_any_view_round_trips(array, protocol):
    loaded = pickle.loads(pickle.dumps(db.from_dlpack(array), protocol))
    np.testing.assert_array_equal(np.asarray(loaded), array, strict=True)
    assert loaded.readonly == (not array.flags.writeable)
    assert not np.shares_memory(loaded, array)
    if is_dense(array):
        assert loaded.strides == element_strides(array)


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
def test_every_dtype_round_trips(dtype):
    geometries = [((3, 5), (1, 3)), ((3, 3), (-7, 2)), ((4,), (-1,)), ((), ()), ((0,), (9,))]
    for geometry in [*geometries, ((2, 3), (0, 1)), ((3, 2), (2, 0)), ((0, 2), (0, 2))]:
        tensor = noise(dtype, *geometry)
        for protocol in (4, 5):
            loaded = pickle.loads(pickle.dumps(tensor, protocol))
            assert (loaded.dtype, loaded.shape) == (dtype, tensor.shape)
            assert bit_patterns(loaded) == bit_patterns(tensor)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x[1:].transpose(2, 0, 1),
        lambda x: x[::-1, :, ::-1],
        lambda x: np.broadcast_to(x[0], (7, 30, 40)),
        lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel(), 3),
    ],
    ids=["contiguous", "permuted", "reversed", "broadcast", "overlapping"],
)
def test_memory_without_gaps_travels_out_of_band_as_it_is(make):
    array = make(np.arange(24_000.0).reshape(20, 30, 40))
    stream, buffers = out_of_band(db.from_dlpack(array))
    loaded = pickle.loads(stream, buffers=buffers)
    assert len(stream) < 200
    assert (loaded.data_ptr, loaded.strides) == (array.ctypes.data, element_strides(array))
    assert np.array_equal(loaded, array)


def test_what_lies_in_the_gaps_stays_behind():
    memory = np.frombuffer(b"a.b.c.", np.uint8)
    for array in (memory[::2], np.broadcast_to(memory[::2], (2, 3))):
        (buffer,) = out_of_band(db.from_dlpack(array))[1]
        assert set(bytes(buffer)) == set(b"abc")
    columns = db.from_dlpack(np.zeros((6, 4), order="F")[::2])
    assert pickle.loads(pickle.dumps(columns)).strides == (1, 3)


def test_read_only_memory_stays_read_only_and_exported():
    stream, (buffer,) = out_of_band(db.from_dlpack(np.arange(4)))
    assert pickle.loads(stream, buffers=[bytes(buffer)]).readonly
    memory = bytearray(buffer)
    loaded = pickle.loads(stream, buffers=[memory])
    assert not loaded.readonly
    with pytest.raises(BufferError):
        memory.clear()
    stream, (buffer,) = out_of_band(db.from_dlpack(read_only(np.arange(4))))
    assert pickle.loads(stream, buffers=[bytearray(buffer)]).readonly


def test_a_wrong_buffer_is_refused():
    stream, _ = out_of_band(db.from_dlpack(np.zeros(4, "f4")))
    for size in (0, 15, 17):
        with pytest.raises(db.InvalidTensorError, match=f"needs 16 bytes, .* has {size};"):
            pickle.loads(stream, buffers=[bytes(size)])
    with pytest.raises(db.InvalidTensorError, match="not contiguous"):
        pickle.loads(stream, buffers=[memoryview(bytes(32))[::2]])


def test_another_byte_order_is_refused():
    stream = pickle.dumps(db.from_dlpack(np.zeros(4)), 0)
    with pytest.raises(db.InvalidTensorError, match="is big-endian"):
        pickle.loads(stream.replace(b"little", b"big"))


@pytest.mark.parametrize("device", ["rocm:0", "vulkan:1", "cuda_host:0"])
def test_the_device_never_changes_silently(device):
    memory = np.zeros(4, "f4")
    tensor = db.from_pointer(memory.ctypes.data, (4,), "float32", device=device, owner=memory)
    with pytest.raises(db.DeviceError, match=f'is on {device}; .*device="cpu"'):
        pickle.dumps(tensor)


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("step", [1, 2])
def test_any_cpu_device_pickles_as_cpu(step, protocol):
    memory = np.arange(6, dtype="f4")
    geometry = {"shape": (3,), "dtype": "float32", "strides": (step,), "owner": memory}
    first, second = (
        pickle.dumps(db.from_pointer(memory.ctypes.data, device=device, **geometry), protocol)
        for device in ("cpu", "cpu:1")
    )
    assert first == second
    assert np.array_equal(pickle.loads(second), memory[::step][:3])


def test_an_array_on_the_second_cpu_device_of_jax_pickles_and_saves(tmp_path):
    path = tmp_path / "tensors.safetensors"
    need("jax")
    code = f"""
        import pickle, jax
        x = jax.device_put(np.arange(6, dtype="f4").reshape(2, 3), jax.devices("cpu")[1])
        tensor = db.from_dlpack(x)
        assert tensor.device == (1, 1)
        results = [pickle.loads(pickle.dumps(tensor))]
        for order in (None, "C"):
            db.save({str(path)!r}, {{"array": x, "tensor": tensor}}, order=order)
            results += db.load({str(path)!r}, mmap=False).values()
        for result in results:
            print(result.device, np.asarray(result).tolist())
    """
    printed = run_child(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert printed.splitlines() == ["cpu [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]"] * 5


def test_deepcopy_has_its_own_memory():
    array = np.zeros((2, 3), order="F")
    duplicate = copy.deepcopy(db.from_dlpack(array))
    np.asarray(duplicate)[:] = 1
    assert duplicate.strides == (1, 2)
    assert not array.any()


def _row_major_bytes(tensor):
    dense = db.require(tensor, "C")
    return ctypes.string_at(dense.data_ptr, dense.nbytes)


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize("strides", [(3, 1), (1, 2), (-3, 1), (8, 2), (0, 1), (1, 1), (-1, 1)])
@pytest.mark.parametrize("dtype", ["float32", "int4"])
def test_deepcopy_gives_what_a_pickle_does_in_one_copy(dtype, strides, readonly):
    memory = np.arange(256, dtype="uint8")
    address = memory.ctypes.data + 64
    tensor = db.from_pointer(
        address, (2, 3), dtype, strides=strides, readonly=readonly, owner=memory
    )
    with db.track_copies() as copies:
        found = copy.deepcopy(tensor)
    assert len(copies) == 1
    expected = pickle.loads(pickle.dumps(tensor, 4))
    memory[:] = 0
    assert _row_major_bytes(found) == _row_major_bytes(expected)
    assert any(_row_major_bytes(found))
    assert repr(found) == repr(expected)
    assert found.is_copy == expected.is_copy


def _add_one_to_the_bits(tensor):
    bits = db.from_pointer(tensor.data_ptr, (tensor.size,), "uint16", owner=tensor)
    np.asarray(bits)[:] += 1
    return repr(tensor), tensor


def test_multiprocessing_carries_the_layout_both_ways():
    torch = need("torch")
    image = torch.rand(2, 3, 4, 5).to(torch.bfloat16, memory_format=torch.channels_last)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seen, returned = pool.apply_async(_add_one_to_the_bits, [db.from_dlpack(image)]).get(120)
    assert "bfloat16, shape=(2, 3, 4, 5), strides=(60, 1, 15, 3)" in seen
    returned = db.convert(returned, "torch", copy=False)
    assert returned.stride() == image.stride()
    assert torch.equal(returned.view(torch.int16), image.view(torch.int16) + 1)
