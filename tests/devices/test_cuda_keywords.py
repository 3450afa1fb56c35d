"""Casts, fresh memory and a tensor as the target, against the stand-in for the CUDA driver."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._adapters.source import Source
from dlpack_bridge.conformance import inspect
from tests.devices.mocks import A, B, GpuArray, framework, on_gpu, working_on


def gpu_array(values):
    """The stand-in's device memory is host memory."""
    code = {"i": 0, "u": 1, "f": 2}[values.dtype.kind]
    made = GpuArray(device=(2, 0), dtype=(code, 8 * values.itemsize, 1), shape=values.shape)
    made.values = made.memory[: values.nbytes].view(values.dtype).reshape(values.shape)
    made.values[...] = values
    return made


def downloaded(tensor):
    return db.convert(tensor, "numpy", device="cpu").tolist()


def transfers(cuda):
    return [call.rpartition(" ")[0] for call in cuda.calls() if call.startswith(("up", "down"))]


@pytest.fixture
def owners_casts():
    """Registers a framework that casts its own tensors, and lists the dtypes that it cast to."""
    casts = []

    def cast(x, dtype):
        casts.append(str(dtype))
        return gpu_array(x.values.astype(str(dtype)))

    operations = Operations(
        cast=cast, extremes=lambda x: gpu_array(np.array([x.values.min(), x.values.max()]))
    )
    methods = {"_as_source": lambda self, cls: Source(operations=operations), **working_on(A)}
    framework("owner", packages=("gpu_arrays",), **methods)
    return casts


def test_the_owner_casts_and_only_two_values_are_downloaded(cuda, owners_casts):
    x = gpu_array(np.arange(-50, 50))
    assert db.explain(x, db.Tensor, dtype="int8").action == "copy"
    assert (owners_casts, transfers(cuda)) == ([], [])
    with db.track_copies() as copies:
        result = db.convert(x, db.Tensor, dtype="int8", stream=B)
    assert (owners_casts, transfers(cuda)) == (["int8"], ["download 16"])
    assert [copy.nbytes for copy in copies] == [16, 100]
    assert (str(result.device), downloaded(result)) == ("cuda:0", [*range(-50, 50)])


def test_the_targets_stream_waits_for_the_owners_cast(cuda, owners_casts):
    framework("target")
    db.convert(gpu_array(np.arange(3, dtype="i1")), "target", dtype="int32")
    calls = cuda.calls()
    last_event = [call for call in calls if call.startswith("record")][-1].split()
    assert (owners_casts, last_event[2]) == (["int32"], "a000")
    assert f"wait b000 {last_event[1]}" in calls
    assert not any(call.startswith("download") for call in calls)


def test_extremes_that_leave_a_doubt_are_settled_by_all_the_values(cuda, owners_casts):
    result = db.convert(gpu_array(np.array([1, np.inf, 3])), db.Tensor, dtype="float32")
    assert transfers(cuda) == ["download 16", "download 24"]
    assert downloaded(result) == [1, np.inf, 3]
    with pytest.raises(db.DTypeError, match=r"1e\+300 at index \(1, 0\)"):
        db.convert(gpu_array(np.array([[np.nan], [1e300]])), db.Tensor, dtype="float32")
    assert owners_casts == ["float32"]


def test_a_cast_on_its_way_to_the_host_is_made_there(cuda, owners_casts):
    result = db.convert(gpu_array(np.arange(4)), "numpy", device="cpu", dtype="float32")
    assert (result.dtype, result.tolist()) == ("f", [0, 1, 2, 3])
    assert (owners_casts, transfers(cuda)) == ([], ["download 32"])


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
