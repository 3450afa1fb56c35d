"""Tensors on a real OpenCL device."""

import pickle

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import missing, need


@pytest.fixture(scope="module")
def queue():
    cl = need("pyopencl")
    try:
        devices = cl.get_platforms()[0].get_devices()
    except cl.Error:
        devices = []
    return cl.CommandQueue(cl.Context(devices[:1] or missing("an OpenCL device, such as PoCL")))


@pytest.mark.parametrize(
    ("make", "strides"),
    [(lambda x: x, (6, 1)), (lambda x: x.T, (1, 6)), (lambda x: x[1:, ::2], (3, 1))],
    ids=["contiguous", "transposed", "gapped"],
)
def test_a_device_tensor_is_saved_and_compared_but_not_pickled(make, strides, queue, path):
    host = np.arange(24, dtype="f4").reshape(4, 6)
    on_device = make(need("pyopencl.array").to_device(queue, host))
    db.save(path, {"x": on_device})
    loaded = db.load(path)["x"]
    assert (str(loaded.device), loaded.strides) == ("cpu", strides)
    assert np.array_equal(loaded, make(host))
    db.save(path, {"x": on_device}, order="C")
    assert np.array_equal(need("safetensors.numpy").load_file(path)["x"], make(host))
    db.testing.assert_close(on_device, make(host), check_layout=True)
    with pytest.raises(AssertionError, match="difference 1"):
        db.testing.assert_close(on_device, make(host + 1))
    with pytest.raises(db.DeviceError, match="is on opencl:0"):
        pickle.dumps(db.from_dlpack(on_device))
