"""Devices that only their producer can drive."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged, inspect
from tests.support import read_only


@pytest.mark.parametrize("device", [(4, 1), (7, 0), (8, 0), (15, 2)])
def test_a_handle_passes_through_unchanged(device):
    producer = Forged(device=device, data=0xBAD, byte_offset=40, strides=(-3, 1))
    seen = inspect(db.to_dlpack(producer))
    assert (seen.device, seen.data, seen.byte_offset, seen.strides) == (device, 0xBAD, 40, (-3, 1))
    assert producer.deleter_calls == len(producer.requests) == 1


def test_rocm_stream_requests_go_to_the_producer():
    producer = Forged(device=(10, 0))
    tensor = db.from_dlpack(producer)
    for stream in 0xB000, -1, None:
        assert inspect(tensor.__dlpack__(stream=stream)).data == producer.data
    assert [request["stream"] for request in producer.requests] == [0, 0xB000, 0]
    for reserved in 1, 2:
        with pytest.raises(ValueError, match="not valid on rocm"):
            tensor.__dlpack__(stream=reserved)


class OnMetal(Forged):
    """As MLX on Apple silicon, whose memory the host can use too. `lends` is how it offers it."""

    def __init__(self, lends):
        super().__init__(device=(8, 0))
        self.values, self.lends = np.ones((2, 3), "f"), lends

    def __dlpack__(self, *, dl_device=None, copy=None, **keywords):
        if dl_device != (1, 0):
            return self.capsule()
        if copy is False and self.lends == "only a copy":
            raise BufferError("the memory is private to the GPU")
        values = self.values.copy() if copy else self.values
        return db.to_dlpack(read_only(values) if self.lends == "read-only" else values)


@pytest.mark.parametrize("keywords", [{}, {"copy": False}, {"device": "cpu"}])
@pytest.mark.parametrize("lends", ["writable", "read-only"])
def test_unified_memory_is_shared_with_the_host(lends, keywords):
    producer = OnMetal(lends)
    assert db.explain(producer, "numpy", **keywords).action == "share"
    result = db.convert(producer, "numpy", **keywords)
    assert result.ctypes.data == producer.values.ctypes.data
    assert result.flags.writeable == (lends == "writable")
    assert db.from_dlpack(producer).device == (8, 0)
    assert db.from_dlpack(producer, device="cpu", copy=False).data_ptr == result.ctypes.data
    assert db.convert(producer, "numpy", copy=True).ctypes.data != result.ctypes.data


def test_copies_are_asked_of_the_producer():
    private = OnMetal("only a copy")
    with pytest.raises(db.DeviceError, match="metal"):
        db.convert(private, "numpy")
    assert db.convert(private, "numpy", device="cpu").tolist() == [[1] * 3] * 2
    deaf = Forged(device=(8, 0))
    with pytest.raises(db.DeviceError, match="asked the producer for a copy on cpu"):
        db.from_dlpack(deaf, device="cpu")
    with pytest.raises(db.DeviceError, match="ignored copy=True"):
        db.from_dlpack(deaf, copy=True)
    with pytest.raises(db.DeviceError, match="only its producer"):
        db.from_dlpack(deaf.capsule(), device="cpu")


def test_a_copy_on_the_same_device_names_no_device():
    """PyTorch takes any `dl_device` on XPU for a move, and then cannot find the device."""

    class OnXpu(Forged):
        def __dlpack__(self, *, dl_device=None, copy=None, **keywords):
            if dl_device:
                raise RuntimeError("Can't get ATen device for XPU without XPU data")
            return (Forged(device=(14, 0)) if copy else self).capsule()

    producer = OnXpu(device=(14, 0))
    copy = db.from_dlpack(producer, copy=True)
    assert (copy.device, copy.is_copy, copy.data_ptr != producer.data) == ((14, 0), True, True)
