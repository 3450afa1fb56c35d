"""Casts, fresh memory and a tensor as the target, where no framework does the work on the GPU."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import inspect
from tests.devices.mocks import GpuArray, framework, on_gpu


def downloaded(tensor):
    return db.convert(tensor, "numpy", device="cpu").tolist()


def transfers(cuda):
    return [call.rpartition(" ")[0] for call in cuda.calls() if call.startswith(("up", "down"))]


def test_a_tensor_with_no_owner_is_cast_by_way_of_the_host(cuda):
    values = np.arange(6).reshape(2, 3)
    tensor = db.from_dlpack(values, device="cuda:1")
    cuda.calls()
    with db.track_copies() as copies:
        result = db.convert(tensor, db.Tensor, dtype="int16", order="F")
    assert transfers(cuda) == ["download 48", "upload 12"]
    assert [copy.nbytes for copy in copies] == [48, 12, 12]
    assert (str(result.device), result.strides) == ("cuda:1", (1, 2))
    assert downloaded(result) == values.tolist()
    with pytest.raises(db.DTypeError, match=r"value 2 at index \(0, 2\)"):
        db.convert(tensor, db.Tensor, dtype="bool")
    cuda.calls()
    with pytest.raises(db.CopyRequiredError):
        db.convert(tensor, db.Tensor, dtype="int16", copy=False)
    assert transfers(cuda) == []


def test_host_values_are_cast_before_they_are_uploaded(cuda):
    framework("target", dtypes=("float32",))
    assert db.convert([0.5, 1.5], "target", device="cuda").device == (2, 0)
    assert transfers(cuda) == ["upload 8"]
    with pytest.raises(db.DTypeError, match=r"1e\+39"):
        db.convert(np.array([1e39]), "target", device="cuda", narrow=True)
    assert transfers(cuda) == []


def test_share_downloads(cuda):
    tensor = db.from_dlpack(np.arange(6).reshape(2, 3), device="cuda:1")
    shared = db.share({"x": tensor, "again": tensor}, dtype="int16", order="F")
    assert shared["x"] is shared["again"]
    assert (str(shared["x"].device), shared["x"].strides) == ("cpu", (1, 2))
    assert shared["x"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_tensor_as_the_target_gives_its_framework_and_device(cuda):
    framework("owner", packages=("gpu_arrays",))
    assert db.convert(np.ones(2), GpuArray(device=(2, 1))).device == (2, 1)
    like = db.from_dlpack(on_gpu(device=(2, 1)))
    result = db.convert(np.arange(2.0), like)
    assert (str(result.device), result.dtype, downloaded(result)) == ("cuda:1", "float64", [0, 1])
    assert db.convert(result, np.ones(1)).tolist() == [0, 1]
    assert db.convert(result, like, copy=False).data_ptr == result.data_ptr
    assert db.convert(result, like, device="cpu").tolist() == [0, 1]


def test_fresh_memory_is_allocated_on_the_device(cuda):
    framework("owner", packages=("gpu_arrays",), ranks=(0, 2))
    with db.track_copies() as copies:
        tensor = db.empty((2, 3), "int16", device="cuda:1", order="F")
        seen = db.empty(5, like=GpuArray(device=(2, 0)))
    assert (str(tensor.device), tensor.strides, tensor.readonly) == ("cuda:1", (1, 2), False)
    assert (seen.device, seen.shape, copies) == ((2, 0), (5,), [])
    assert [call for call in cuda.calls() if "alloc" in call or "load" in call] == [
        "allocate 12",
        "allocate 20",
    ]
    assert inspect(db.empty(0, like=tensor).__dlpack__()).device == (2, 1)
    cuda.calls()
    with pytest.raises(db.LayoutError):
        db.empty((1, 1, 1), like=GpuArray(device=(2, 0)))
    assert not any("alloc" in call for call in cuda.calls())
