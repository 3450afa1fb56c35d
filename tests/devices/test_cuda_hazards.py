"""Single hazards, each as the shortest program that meets it in the simulator."""

import gc
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._adapters import registry
from dlpack_bridge._adapters.jax import Private as JaxNames
from tests.devices.arrays import region_of
from tests.devices.mocks import A, B, exported_by_table, framework, imported_by_table, on_gpu
from tests.devices.simulated import World
from tests.support import need, since

VALUES = np.arange(6, dtype="i4").reshape(2, 3)
OURS = pytest.mark.parametrize(
    ("make", "release"),
    [
        (lambda: db.from_dlpack(VALUES, device="cuda"), "free"),
        (lambda: db.devices.cuda.map_host(VALUES.copy()), "unregister"),
    ],
    ids=["uploaded", "mapped"],
)


@pytest.fixture
def world(cuda):
    """It fails a test in which a kernel read wrong values, as `cuda` does one with a race."""
    yield (world := World(cuda, A, B))
    cuda.finish()
    assert world.wrong_values == []


def read_by_consumer(world, capsule):
    world.consume(region_of(capsule), world.theirs, VALUES)
    world.cuda.finish(world.theirs)


def test_a_bare_capsule_waits_for_the_device(cuda, world):
    read_by_consumer(world, db.convert(world.produce(VALUES).capsule(), "naming"))
    assert cuda.calls() == ["sync device"]


@pytest.mark.parametrize("takes", ["capsule", "tensor"])
def test_the_host_waits_for_an_adapter_that_names_no_stream(cuda, world, takes):
    attributes = {"name": "plain", "module": "numpy", "packages": ["none"], "devices": ["cuda"]}
    wrap = lambda _, x: x.__dlpack__() if takes == "tensor" else x  # noqa: E731
    db.register(type("Plain", (db.Adapter,), {**attributes, "takes": takes, "wrap": wrap}))
    read_by_consumer(world, db.convert(world.produce(VALUES), "plain"))
    assert cuda.calls() == ["record e1 a000", "sync e1"]


@pytest.mark.parametrize("name", ["tensorflow", "onnxruntime", "tvm_ffi"])
def test_the_host_waits_for_a_framework_that_names_no_stream(cuda, world, name):
    """These are builds for the CPU, so the framework's own import is left out."""
    need(name)

    class OnGpu(type(registry.BUILT_IN[name])):
        _wrap_check = _worker = None

        def _as_target(self, target):
            target = super()._as_target(target)
            return target._replace(wrap=lambda x: x, check_support=lambda tensor, stream: None)

    db.register(OnGpu)
    taken = db.convert(array := world.produce(VALUES), name)
    assert cuda.calls()[:2] == ["record e1 a000", "sync e1"]
    world.consume(array.region, B, VALUES), cuda.finish(B)
    del taken


def test_a_target_that_keeps_the_tensor_may_ask_after_its_stream_has_gone(cuda, world):
    framework("keeping", takes="tensor", wrap=lambda _, x: x, current_stream=lambda _, device: A)
    tensor = db.convert(world.produce(VALUES), "keeping")
    cuda.destroy_stream(A)
    read_by_consumer(world, tensor.__dlpack__(stream=B))


def test_each_thread_has_its_own_default_stream(cuda, world):
    world.stream = world.theirs = 2
    tensor = db.from_dlpack(world.produce(VALUES))
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: read_by_consumer(world, db.convert(tensor, "naming"))).result()


def test_what_came_through_our_table_waits_for_the_device_once(cuda):
    tensor = imported_by_table(exported_by_table(db.from_dlpack(on_gpu(), stream=A)))
    cuda.calls()
    for stream in A, B, A:
        tensor.__dlpack__(stream=stream)
    assert cuda.calls() == ["sync device"]


@OURS
def test_our_memory_outlives_a_queued_kernel(cuda, world, make, release):
    capsule = db.convert(make(), "naming")
    world.consume(region_of(capsule), B, VALUES)
    cuda.calls()
    del capsule
    assert cuda.calls() == ["sync device", release]


@OURS
@pytest.mark.parametrize("mode", ["GLOBAL", "THREAD_LOCAL", "RELAXED"])
@pytest.mark.parametrize("how_known", ["current", "blocking", "per-thread", "met"])
def test_a_drop_during_a_capture_is_put_off(cuda, world, make, release, mode, how_known):
    stream = {"current": B, "per-thread": 2}.get(how_known) or 0xCA00
    cuda.create_stream(0xCA00, is_blocking=how_known == "blocking")
    tensor = make()
    cuda.calls(), cuda.begin_capture(stream, mode)
    if how_known == "met":
        db.from_dlpack(on_gpu(), stream=stream)
    del tensor
    db.from_dlpack(on_gpu(), stream=A)
    assert cuda.calls() == ["record e1 a000"]
    cuda.end_capture(stream)
    db.from_dlpack(on_gpu(), stream=stream if how_known == "met" else A)
    assert cuda.calls()[1:] == ["sync device", release]


def test_a_capturing_stream_that_is_never_met_again_is_not_asked(cuda):
    tensor = db.from_dlpack(VALUES, device="cuda")
    cuda.begin_capture(A), db.from_dlpack(on_gpu(), stream=A)
    del tensor
    cuda.end_capture(A), cuda.destroy_stream(A), cuda.calls()
    db.empty(1, "int8", device="cuda")
    assert cuda.calls() == ["sync device", "free", "allocate 1", "sync device", "free"]


def test_our_memory_outlives_the_finalizers_of_its_cycle(cuda, world):
    class Reader:
        def __del__(self):
            read_by_consumer(world, db.convert(self.tensors[0], "naming"))
            read.append(True)

    read, tensors = [], [db.from_dlpack(VALUES, device="cuda")]
    reader = Reader()
    reader.tensors, reader.cycle = tensors, reader
    del reader, tensors
    gc.collect()
    assert read


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_copy_that_is_dropped_early_keeps_its_source_until_it_is_read(cuda, world, order):
    tensor = db.from_dlpack(world.produce(VALUES))
    world.stream = B  # which is now the owner's, though not the one that its allocator goes by
    copy = db.require(tensor, order, copy=True)
    del tensor, copy
    assert not any(call.startswith("sync") for call in cuda.calls())
    assert world.producer.live_bytes == VALUES.nbytes
    cuda.finish(B)
    assert world.producer.live_bytes == 0


def test_held_sources_do_not_pile_up_while_the_main_thread_is_blocked(cuda, world):
    """Only the main thread runs Python's pending calls."""

    def bytes_left_after_copies():
        capsules = [world.produce(VALUES).__dlpack__(stream=A) for _ in range(50)]
        time.sleep(0.05)  # by when the main thread is blocked
        while capsules:
            db.from_dlpack(db.from_dlpack(capsules.pop(), stream=A), copy=True, stream=B)
            cuda.finish()
        return world.producer.live_bytes

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(bytes_left_after_copies).result() <= VALUES.nbytes


def test_a_copy_on_its_sources_stream_holds_nothing_and_never_blocks(cuda, world):
    db.require(world.produce(VALUES), "F")
    assert not any(call.startswith("sync") for call in cuda.calls())


@pytest.mark.parametrize("promise", [False, True])
def test_a_callback_of_xla_is_ordered_both_ways(cuda, world, promise):
    """XLA works on B, the function's framework on A, and the function itself ends on a third."""
    need("jax")
    from dlpack_bridge._adapters.operations import TensorMeta
    from dlpack_bridge._wrap.applied import Applied
    from dlpack_bridge._wrap.arguments import Arguments
    from dlpack_bridge._wrap.callee import Callee
    from dlpack_bridge._wrap.crossing import Conversions, Crossing
    from dlpack_bridge._wrap.jax_callbacks import Callback

    def buffer_of(array):
        return types.SimpleNamespace(
            __dlpack__=lambda **_: array.capsule(), __dlpack_device__=lambda: (2, 0)
        )

    def function(array):
        copy, third = array.copy("C"), cuda.create_stream(0x3000)
        cuda.join(third, A)
        with world.producer.working_on(third):
            kept.append(result := db.from_dlpack(copy.copy("C")))
        kept.append(copy)
        return result

    kept, world.stream = [], B
    given, output = world.produce(VALUES), world.produce(0 * VALUES)
    world.stream = A
    callee = Callee("producer", "copy", may_write=not promise)
    program = Applied(function, callee, None, Arguments((VALUES,), {}).structure)
    crossing = Crossing(program, (), Conversions.to("producer", assume_no_writes=promise))
    callback = Callback(crossing, 1, [TensorMeta((2, 3), db.DType("int32"))])
    callback.on_device(types.SimpleNamespace(stream=B), buffer_of(given), buffer_of(output))
    assert not any(call.startswith(("sync", "down", "up")) for call in cuda.calls())
    cuda.launch(B, "XLA's reuse of the input", writes=[given.region.span])
    world.consume(output.region, B, VALUES), cuda.finish()


def test_jax_gets_the_stream_that_it_names(cuda, world, monkeypatch):
    """Only jaxlib's importer and its device are stood in for."""
    need("jax")
    adapter = type(registry.BUILT_IN["jax"])
    importer = JaxNames.from_capsule or JaxNames.old_from_capsule
    gpu = types.SimpleNamespace(get_stream_for_external_ready_events=lambda: B)

    def to_array(capsule, device, stream):
        return (capsule, stream) if device is gpu else importer(capsule, device, stream)

    monkeypatch.setattr(JaxNames, "from_capsule", to_array)
    db.register(
        type(
            "OnGpu",
            (adapter,),
            {"_devices": {**adapter()._devices, (2, 0): gpu}, "_gpus_seen": 1, "_wrap_check": None},
        )
    )
    capsule, stream = db.convert(world.produce(VALUES), "jax", copy=False)
    assert (stream, cuda.calls()) == (B, ["record e1 a000", "wait b000 e1"])
    read_by_consumer(world, capsule)


def test_warp_with_no_gpu_refuses(no_driver):
    if need("warp").get_cuda_device_count():
        pytest.skip("this Warp has a GPU")
    plan = db.explain(on_gpu(), "warp")
    assert (plan.action, plan.reasons) == ("refuse", ("this Warp sees 0 GPUs, so not cuda:0",))
    with pytest.raises(db.DeviceError, match="0 GPUs"):
        db.convert(on_gpu(), "warp")


def test_a_capture_on_the_default_stream_of_another_thread(cuda):
    cuda.begin_capture(2)
    tensor = db.from_dlpack(on_gpu(), stream=2)
    tensor.__dlpack__(stream=2)
    with ThreadPoolExecutor(1) as other, pytest.raises(db.DeviceError, match="capturing"):
        other.submit(tensor.__dlpack__, stream=2).result()


def test_threads_share_the_pool_and_a_tensor(cuda):
    def work(stream):
        for _ in range(200):
            db.from_dlpack(db.to_dlpack(shared, stream=stream), stream=stream).__dlpack__(stream=2)
            db.from_dlpack(VALUES, device="cuda", stream=stream)

    shared = db.from_dlpack(on_gpu(), stream=A, copy=True)
    with ThreadPoolExecutor(4) as threads:
        [*threads.map(work, [A, B, 1, 2])]
    assert len(cuda.events) <= 16


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow", "paddle", "onnxruntime"])
def test_a_framework_that_sees_no_gpu_refuses(no_driver, name):
    need(name)
    if name == "onnxruntime":
        since(name, 1, 21)  # 1.20 takes only host memory, whatever its build
    if registry.BUILT_IN[name]._gpus_seen:
        pytest.skip(f"this {name} has a GPU")
    assert db.explain(on_gpu(), name).action == "refuse"
    with pytest.raises(db.DeviceError, match="sees 0 GPUs, so not cuda:0"):
        db.convert(on_gpu(), name)


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_a_dtype_that_crosses_through_numpy_is_refused_on_a_gpu(no_driver, name):
    need(name)
    db.register(type("OnGpu", (type(registry.BUILT_IN[name]),), {"_gpus_seen": 1}))
    x = db.from_pointer(64, [2], db.DType("int4", padded=True), device="cuda")
    with pytest.raises(db.DTypeError, match=f"{name} takes int4 only from the host"):
        db.convert(x, name, copy=False)
