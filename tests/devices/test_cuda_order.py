"""The order of CUDA driver calls, and that none leaks, against a stand-in for the driver."""

import ctypes
import enum
import gc
import itertools
import sys
import types
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._adapters.source import Source
from dlpack_bridge.conformance import Forged, inspect
from tests.devices.mocks import (
    A,
    B,
    GpuArray,
    OnStreamB,
    exported_by_table,
    framework,
    on_gpu,
    working_on,
)
from tests.devices.simulator import FOREIGN, PRIMARY
from tests.support import need, read_only

VERSIONED = {"max_version": (1, 3)}


def test_one_event_on_import_and_one_wait_for_each_consumer(cuda):
    producer = on_gpu()
    tensor = db.from_dlpack(producer, stream=A)
    assert [request["stream"] for request in producer.requests] == [A]
    assert cuda.calls() == ["record e1 a000"]
    for stream, handle in (B, "b000"), (A, "a000"), (None, "1"), (1, "1"), (2, "2"):
        assert inspect(tensor.__dlpack__(stream=stream)).data == producer.data
        assert [call for call in cuda.calls() if call != "call back 1"] == [f"wait {handle} e1"]
        cuda.finish()
    tensor.__dlpack__(stream=-1)
    del tensor
    assert (cuda.functions, producer.deleter_calls) == ([], 1)


@pytest.mark.parametrize(("stream", "context"), [(A, []), (1, ["cuCtxGetCurrent"])])
def test_a_hand_off_on_one_stream_makes_the_fewest_calls(cuda, stream, context):
    def functions_of(call, *arguments):
        call(*arguments)  # which fills the pool
        cuda.calls(), call(*arguments)
        return [*cuda.functions]

    framework("owner", packages=("gpu_arrays",), **working_on(stream))
    framework("target", **working_on(stream))
    producer = GpuArray(device=(2, 0))
    cuda.cuCtxPushCurrent(PRIMARY)  # as a framework leaves it
    assert functions_of(db.convert, producer, "target") == []
    # A Tensor may go to anyone later, and its stream may be gone by then.
    asking = [*context, "cuStreamIsCapturing"]
    assert functions_of(db.from_dlpack, producer) == [*asking, "cuEventRecord"]
    tensor = db.from_dlpack(producer)
    assert functions_of(db.convert, tensor, "target") == [*asking, "cuStreamWaitEvent"]
    cuda.cuCtxPopCurrent()


def test_events_come_from_a_bounded_pool(cuda):
    producer = on_gpu()
    for _ in range(3):
        tensors = [db.from_dlpack(producer, stream=A) for _ in range(50)]
        del tensors
    assert cuda.events_made == 50
    tensors = [db.from_dlpack(producer, stream=A) for _ in range(1100)]
    del tensors
    assert len(cuda.events) == 1024


def test_the_default_stream_is_passed_explicitly_and_is_that_of_the_device(cuda):
    producer = on_gpu(device=(13, 1))
    cuda.cuCtxPushCurrent(PRIMARY)
    db.from_dlpack(producer)
    assert (producer.requests[0]["stream"], cuda.cuCtxPopCurrent()) == (1, PRIMARY)
    assert (cuda.calls(), cuda.events[1].context) == (["record e1 1"], PRIMARY + 1)


def test_an_event_shares_its_streams_context(cuda):
    foreign = cuda.create_stream(0xF000, FOREIGN)
    for stream in A, foreign, A:
        db.from_dlpack(on_gpu(), stream=stream)
    assert cuda.calls() == ["record e1 a000", "record e2 f000", "destroy e2", "record e1 a000"]


def test_an_old_producer_still_gets_the_stream(cuda):
    forged, streams = on_gpu(), []
    old = types.SimpleNamespace(
        __dlpack__=lambda stream: (streams.append(stream), forged.capsule())[1],
        __dlpack_device__=lambda: (2, 0),
    )
    db.from_dlpack(old, stream=A)
    assert streams == [A]


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum])
def test_a_device_type_may_be_any_enum(cuda, base):
    kinds, producer = base("DeviceType", {"CPU": 1, "CUDA": 2}), on_gpu()
    producer.__dlpack_device__ = lambda: (kinds.CUDA, 0)
    tensor = db.from_dlpack(producer, stream=A, device=(kinds.CUDA, 0))
    assert [request["stream"] for request in producer.requests] == [A]
    assert cuda.calls() == ["record e1 a000"]
    assert inspect(tensor.__dlpack__(dl_device=(kinds.CPU, 0))).device == (1, 0)


def test_a_copy_of_managed_memory_is_not_passed_off_as_managed(cuda):
    with pytest.raises(db.DeviceError, match="copy would be on cuda:0"):
        db.from_dlpack(on_gpu(device=(13, 0)), device="cuda_managed", copy=True)
    assert "allocate 24" not in cuda.calls()


def test_a_wrapped_tensor_is_ordered_by_the_framework_that_wraps_it(cuda):
    framework("owner", packages=("gpu_arrays",), **working_on(A))
    holder = type("Holder", (), {"__module__": "holders", "inner": GpuArray(device=(2, 0))})
    methods = {"owns": lambda self, cls: cls is holder, "unwrap": lambda self, x: x.inner}
    framework("holders", packages=("holders",), **methods)
    db.from_dlpack(holder())
    assert [request["stream"] for request in holder.inner.requests] == [B]


def test_views_reimports_and_the_table_wait_too(cuda):
    tensor = db.from_dlpack(on_gpu(shape=(1, 3), strides=(9, 1)), stream=A)
    cuda.calls()
    db.require(tensor, "C").__dlpack__(stream=B)
    db.from_dlpack(tensor, stream=B)
    db.to_dlpack(tensor, stream=B)
    assert set(cuda.calls()) == {"wait b000 e1"}
    db.abi.adopt(exported_by_table(tensor))
    assert cuda.calls() == ["wait 1 e1"]


@pytest.mark.parametrize(
    "unordered",
    [
        lambda forged: db.from_dlpack(forged, stream=-1),
        lambda forged: db.from_dlpack(forged.capsule()),
        lambda forged: db.from_pointer(forged.data, (2,), "int8", device="cuda:0"),
    ],
)
def test_with_no_known_stream_the_device_is_waited_for_once(cuda, unordered):
    tensor = unordered(on_gpu())
    tensor.__dlpack__(stream=-1)
    assert cuda.calls() == []
    tensor.__dlpack__(stream=A)
    tensor.__dlpack__(stream=B)
    assert cuda.calls() == ["sync device"]


def test_a_capsule_with_its_stream_needs_no_device_wait(cuda):
    db.from_dlpack(on_gpu().capsule(), stream=A).__dlpack__(stream=B)
    assert cuda.calls() == ["record e1 a000", "wait b000 e1"]


def test_convert_uses_the_targets_stream(cuda):
    db.register(OnStreamB)
    producer = on_gpu(device=(13, 0))
    assert db.convert(producer, "on_stream_b").device == (2, 0)
    db.convert(producer, "on_stream_b", stream=A)
    assert [request["stream"] for request in producer.requests] == [B, A]
    assert cuda.calls() == []
    db.convert(db.from_dlpack(producer, stream=A), "on_stream_b")
    assert cuda.calls() == ["record e1 a000", "wait b000 e1", "call back b000"]


def refuse(self, x):
    raise RuntimeError("not today")


def refuse_dtype(self, tensor):
    raise db.DTypeError("not today")


OWNERS = {
    "same stream": working_on(B),
    "other stream": working_on(A),
    "unknown stream": working_on(None),
    "immutable": {**working_on(None), "immutable": True},
    "refusing": {"unwrap": refuse},
}
TARGETS = {
    "capsule": {},
    "default stream": working_on(None),
    "asking": {
        **working_on(None),
        "takes": "tensor",
        "wrap": lambda self, tensor: inspect(tensor.__dlpack__(stream=B, **VERSIONED)),
    },
    "other dtypes": {"dtypes": ("int8",)},
    "other ranks": {"ranks": (5, 5)},
    "checking": {"check": refuse_dtype},
    "failing": {"wrap": refuse},
}


@pytest.mark.parametrize("owner", OWNERS)
def test_a_keyword_that_asks_nothing_changes_no_driver_call(cuda, owner):
    def outcome(spec, **keywords):
        producer = GpuArray(**{"device": (2, 0), **spec})
        try:
            seen = db.convert(producer, "target", copy=False, **keywords)
            result = seen.data and seen.data - producer.data, seen.device, seen.flags
        except db.BridgeError as error:
            result = type(error), str(error).partition("0x")[0]
        gc.collect(0), cuda.finish()
        assert producer.deleter_calls == len(producer.requests)
        return result, {request["stream"] for request in producer.requests}, cuda.calls()

    specs = {}, {"data_shift": 1}, {"device": (13, 0)}, {"shape": (0,)}, {"ndim": -1}
    framework("owner", packages=("gpu_arrays",), **OWNERS[owner])
    for target, spec in itertools.product(TARGETS, specs):
        framework("target", alignment=1, **TARGETS[target])
        first = outcome(spec)
        assert outcome(spec) == first, (target, spec)
        device = spec.get("device", (2, 0))
        assert outcome(spec, device=device, assume_no_writes=0) == first, (target, spec)


def test_the_targets_stream_waits_for_the_owners(cuda):
    framework("owner", packages=("gpu_arrays",), **working_on(A))
    framework("target")
    producer = GpuArray(device=(2, 0))
    assert db.convert(producer, "target").data == producer.data
    assert cuda.calls() == ["record e1 a000", "wait b000 e1", "call back b000"]


class TableArray(GpuArray):
    __module__ = "gpu_arrays"
    __dlpack_c_exchange_api__ = vars(Forged.with_table())["__dlpack_c_exchange_api__"]


@pytest.mark.parametrize(("own", "asked"), [(A, []), (None, [B])])
def test_a_table_serves_an_owner_that_names_its_stream(cuda, own, asked):
    def as_source(self, cls):
        return Source(table=cls.__dlpack_c_exchange_api__)

    framework("owner", packages=("gpu_arrays",), _as_source=as_source, **working_on(own))
    framework("target")
    producer = TableArray(device=(2, 0))
    for _ in range(2):
        assert db.convert(producer, "target").data == producer.data
        assert cuda.calls() == (["record e1 a000", "wait b000 e1", "call back b000"] if own else [])
        cuda.finish()
    assert [request["stream"] for request in producer.requests] == 2 * asked


def test_a_capture_stays_on_its_stream(cuda):
    outside = db.from_dlpack(on_gpu(), stream=B)
    cuda.calls()
    cuda.begin_capture(A)
    inside = db.from_dlpack(on_gpu(), stream=A)
    inside.__dlpack__(stream=A)
    for refused in (
        lambda: inside.__dlpack__(stream=B),
        lambda: outside.__dlpack__(stream=A),
        lambda: db.from_dlpack(on_gpu().capsule()).__dlpack__(stream=A),
        lambda: db.from_dlpack(inside, device="cpu", stream=A),
        lambda: db.from_dlpack(np.ones(2), device="cuda", stream=A),
    ):
        with pytest.raises(db.DeviceError, match="capturing"):
            refused()
    cuda.finish(B)
    outside.__dlpack__(stream=A)
    assert cuda.calls() == []


def test_moving_between_host_and_device(cuda):
    array = np.arange(24.0).reshape(4, 6).T[::-2]
    tensor = db.from_dlpack(array, device="cuda:1", stream=A)
    assert (str(tensor.device), tensor.is_copy, tensor.strides) == ("cuda:1", True, (1, 3))
    assert cuda.calls() == ["allocate 96", "upload 96 a000", "sync a000"]
    assert np.from_dlpack(tensor, device="cpu").tolist() == array.tolist()
    assert cuda.calls() == ["download 96 1", "sync 1"]
    assert inspect(tensor.__dlpack__(dl_device=(1, 0), **VERSIONED)).flags == 2
    for forbidden in (array, "cuda"), (tensor, "cpu"), (tensor, "cuda:0"):
        with pytest.raises(db.CopyRequiredError):
            db.from_dlpack(forbidden[0], device=forbidden[1], copy=False)
    other = db.from_dlpack(tensor, device="cuda:0")
    assert db.convert(other, "numpy", device="cpu").tolist() == array.tolist()


def test_a_download_waits_for_the_event(cuda):
    producer = on_gpu(dtype=(1, 8, 1), shape=(3,), strides=(-2,), data_shift=8)
    tensor = db.from_dlpack(producer, stream=A)
    assert db.convert(tensor, "numpy", device="cpu").tolist() == producer.memory[8:3:-2].tolist()
    assert cuda.calls() == ["record e1 a000", "wait 1 e1", "download 5 1", "sync 1"]


def test_a_copy_runs_on_the_consumers_stream_and_holds_its_source(cuda):
    producer = on_gpu()
    capsule = db.from_dlpack(producer, stream=A).__dlpack__(stream=B, copy=True, **VERSIONED)
    assert cuda.calls()[1:5] == ["wait b000 e1", "allocate 24", "copy 24 b000", "call back b000"]
    assert (inspect(capsule).flags, producer.deleter_calls) == (2, 0)
    cuda.finish(B)
    assert ctypes.string_at(inspect(capsule).data, 24) == producer.memory[:24].tobytes()
    assert producer.deleter_calls == 1


def test_managed_memory_is_relabelled_without_a_copy(cuda):
    producer = on_gpu(device=(13, 0))
    assert db.from_dlpack(producer, device="cuda:0", copy=False).data_ptr == producer.data


def cuda_array(**fields):
    defaults = {"shape": (2, 3), "typestr": "<f4", "data": (0x7000, False), "version": 3}
    return types.SimpleNamespace(__cuda_array_interface__={**defaults, **fields})


def test_the_cuda_array_interface_both_ways(cuda):
    tensor = db.from_dlpack(cuda_array(stream=A, strides=(4, 8), data=(0x7000, True)), stream=B)
    assert (str(tensor.device), tensor.strides, tensor.readonly) == ("cuda:1", (1, 2), True)
    assert tensor.__cuda_array_interface__ == {
        **cuda_array(stream=0x5001, strides=(4, 8), data=(0x7000, True)).__cuda_array_interface__
    }
    assert cuda.calls() == ["record e1 a000", "wait b000 e1", "wait 5001 e1"]
    cuda.managed_address = 0x7000
    ready = db.from_dlpack(cuda_array(stream=None))
    assert (ready.device.type, ready.__cuda_array_interface__["stream"]) == (13, None)
    db.from_dlpack(cuda_array(version=2), stream=B)
    assert cuda.calls() == ["sync device"]
    assert not hasattr(db.from_dlpack(b""), "__cuda_array_interface__")


@pytest.mark.parametrize(
    "fields",
    [
        *({"stream": stream} for stream in (-1, 0, 3, "1")),
        *({"mask": 1}, {"data": b"x"}, {"strides": (5, 5)}, {"typestr": ">f4"}),
    ],
)
def test_bad_cuda_array_interfaces(cuda, fields):
    with pytest.raises(db.BridgeError):
        db.from_dlpack(cuda_array(**fields))


def test_map_host(cuda):
    forged = Forged(shape=(3,), strides=(-2,), data_shift=64)
    mapped = db.devices.cuda.map_host(forged)
    assert (mapped.data_ptr, mapped.strides) == (forged.data + 2**48, (-2,))
    assert (cuda.calls(), forged.deleter_calls) == (["register 20", "map"], 0)
    del mapped
    assert (cuda.calls(), forged.deleter_calls) == (["sync device", "unregister"], 1)
    assert db.devices.cuda.map_host(read_only(np.ones(2))).readonly
    assert cuda.calls()[0] == "register 16 read-only"
    cuda.memory_is_pinned = True
    db.devices.cuda.map_host(Forged(device=(3, 0)))
    assert cuda.calls() == ["map", "map", "map", "sync device"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a storage's owners are not counted")
def test_a_mapping_keeps_its_bytes_when_pytorch_moves_their_storage(cuda):
    array = np.ones(8, "f")
    x, alive = need("torch").from_numpy(array), weakref.ref(array)
    mapped = db.devices.cuda.map_host(x)
    del array
    x.share_memory_()
    assert alive() is not None
    del mapped
    assert alive() is None


def test_views_share_a_mapping(cuda):
    array = np.zeros(8)
    mapped = [db.devices.cuda.map_host(view) for view in (array[:6], array[2:4])]
    with pytest.raises(db.DeviceError, match="already mapped"):
        db.devices.cuda.map_host(array[4:])
    del mapped[0]
    assert cuda.calls() == ["register 48", "map", "map", "sync device"]


@pytest.mark.parametrize(
    ("call", "attempt"),
    [
        (
            "cuEventRecord",
            lambda forged: db.from_dlpack(forged, device="cuda", stream=A, copy=True),
        ),
        ("cuMemcpyHtoDAsync", lambda forged: db.from_dlpack(np.ones(2), device="cuda")),
        ("cuMemHostGetDevicePointer", lambda forged: db.devices.cuda.map_host(np.ones(2))),
    ],
)
def test_a_driver_error_has_the_drivers_name_and_leaks_nothing(cuda, call, attempt):
    cuda.failing = call
    forged = on_gpu()
    with pytest.raises(db.DeviceError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        attempt(forged)
    assert forged.deleter_calls == len(forged.requests)


@pytest.mark.parametrize("stream", [-2, 3, 2**64, 1.0, "1", True])
def test_invalid_streams(cuda, stream):
    producer = on_gpu()
    for call in db.from_dlpack, db.to_dlpack, db.require:
        with pytest.raises(ValueError, match="stream"):
            call(producer, stream=stream)
    assert not producer.requests
    with pytest.raises(ValueError, match="stream"):
        db.from_dlpack(producer).__dlpack__(stream=stream)


def test_a_missing_device_is_named(cuda):
    with pytest.raises(db.DeviceError, match="no CUDA device 5"):
        db.from_dlpack(np.ones(2), device="cuda:5")


def test_without_a_driver_tensors_only_pass_through(no_driver):
    producer = on_gpu()
    assert inspect(db.from_dlpack(producer).__dlpack__(stream=A)).data == producer.data
    for attempt in (
        lambda: db.from_dlpack(np.ones(2), device="cuda"),
        lambda: db.from_dlpack(producer, device="cpu"),
        lambda: db.devices.cuda.map_host(np.ones(2)),
    ):
        with pytest.raises(db.DeviceError, match="no CUDA driver"):
            attempt()
