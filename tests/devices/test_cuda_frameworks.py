"""The frameworks do the work on a GPU, and our driver calls only order it. In the simulator."""

import ctypes
import types
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from tests.devices import frameworks
from tests.devices.frameworks import TORCH_POOL
from tests.devices.mocks import A, B, framework, on_gpu
from tests.devices.simulator import LEGACY, PRIMARY

VALUES = np.arange(12, dtype="i4").reshape(3, 4)
NAMES = ["torch", "cupy", "jax"]
PAIRS = [(source, target) for source in NAMES for target in NAMES if source != target]
ORDERING = ("record", "wait", "call back")


@pytest.fixture
def on(cuda):
    """Each works on a stream of its own. A kernel that reads wrong values fails the test."""
    made = {name: getattr(frameworks, name)(cuda) for name in NAMES}
    made["torch"].streams[0] = TORCH_POOL[0]
    made["cupy"].use(made["cupy"].module.Stream())
    yield made
    cuda.finish()
    assert [each.wrong_values for each in made.values()] == [[], [], []]


def only_orders(cuda):
    return all(call.startswith(ORDERING) for call in cuda.calls())


def logs(on):
    return {name: each.log for name, each in on.items() if each.log}


@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if "jax" in pair])
def test_the_target_makes_the_one_protective_copy(cuda, on, source, target):
    on[target].consume(db.convert(on[source].produce(VALUES), target), VALUES)
    assert logs(on) == {target: ["copy on 0"]}
    assert only_orders(cuda)


def test_an_eager_wrap_gets_the_callees_own_copy(cuda):
    """Under their real names, `wrap` would look for the frameworks' autograd."""
    on = {"caller": frameworks.jax(cuda, "caller"), "callee": frameworks.torch(cuda, "callee")}

    def function(x):
        on["callee"].consume(x, VALUES)
        return x.astype("i2", "C")

    on["caller"].consume(db.wrap(function, "callee")(on["caller"].produce(VALUES)), VALUES)
    assert logs(on) == {"callee": ["copy on 0", "cast on 0"], "caller": ["copy on 0"]}
    assert only_orders(cuda)
    cuda.finish()
    assert [each.wrong_values for each in on.values()] == [[], []]


def test_the_source_is_released_once_its_copy_has_run(cuda, on):
    source = on["jax"].produce(VALUES)
    copy = db.convert(source, "torch")
    del source
    assert on["jax"].live_bytes == VALUES.nbytes
    cuda.finish(TORCH_POOL[0])
    assert on["jax"].live_bytes == 0
    on["torch"].consume(copy, VALUES)


@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if pair[0] != "jax"])
def test_the_source_may_be_written_straight_after_its_copy(cuda, on, source, target):
    array = on[source].produce(VALUES)
    copy = db.convert(array, target, copy=True)
    on[source].write(array, -1)
    on[target].consume(copy, VALUES)
    assert only_orders(cuda)


@pytest.mark.parametrize("to", ["cupy", "jax", "silent", "interface", "capsule"])
def test_a_tensor_is_ordered_after_what_its_owner_wrote_since_the_import(cuda, on, to):
    framework("silent", current_stream=lambda _, device: None, wrap=lambda _, x: x, alignment=4)
    array = on["torch"].produce(0 * VALUES)
    tensor = db.from_dlpack(array)
    on["torch"].write(array, VALUES)
    if to in on:
        on[to].consume(db.convert(tensor, to), VALUES)
    elif to == "interface":
        on["torch"].check(array.region, VALUES, tensor.__cuda_array_interface__["stream"])
    else:
        db.convert(tensor, to) if to == "silent" else tensor.__dlpack__(stream=B)
        on["torch"].check(array.region, VALUES, B)
    cuda.finish()


def test_the_host_waits_for_the_copy_of_a_source_that_may_change_on_any_stream(cuda, on):
    array = on["cupy"].produce(VALUES)
    unknown = types.SimpleNamespace(
        __dlpack__=lambda **keywords: array.__dlpack__(**keywords), __dlpack_device__=lambda: (2, 0)
    )
    copy = db.convert(unknown, "torch", copy=True)
    on["cupy"].write(array, -1)
    on["torch"].consume(copy, VALUES)
    assert "sync device" not in cuda.calls()


def test_jax_copies_again_what_only_the_owner_could_read(cuda, on):
    stepped = on["torch"].produce(VALUES).view(lambda x: x[:, ::2])
    assert len(db.explain(stepped, "jax").reasons) > 1
    on["jax"].consume(db.convert(stepped, "jax"), VALUES[:, ::2])
    assert logs(on) == {"torch": ["copy on 0"], "jax": ["copy on 0"]}


@pytest.mark.parametrize(("source", "target"), [("torch", "cupy"), ("cupy", "torch")])
@pytest.mark.parametrize("stream_is_current", [True, False])
def test_shared_memory_outlives_the_consumers_kernels(cuda, on, source, target, stream_is_current):
    array = on[source].produce(VALUES)
    block, shared = weakref.ref(array.base), db.convert(array, target)
    on[target].consume(shared, VALUES)
    if not stream_is_current:  # CuPy's is destroyed here, unless we keep it
        on["torch"].streams[0] = LEGACY
        on["cupy"].use(on["cupy"].module.Stream.null)
    del array, shared
    assert (logs(on), only_orders(cuda)) == ({}, True)
    assert block()
    cuda.finish()
    assert not block()


@pytest.mark.parametrize("through_dlpack", [False, True])
def test_it_does_so_too_on_a_named_stream_that_is_a_frameworks_current_one(on, through_dlpack):
    array, stream = on["cupy"].produce(VALUES), TORCH_POOL[0]
    if through_dlpack:
        capsule = db.from_dlpack(array).__dlpack__(stream=stream, max_version=(1, 3))
        shared = on["torch"].from_dlpack(capsule)
    else:
        shared = db.convert(array, "torch", stream=stream)
    on["torch"].consume(shared, VALUES)


def test_the_host_waits_once_a_gibibyte_is_held(cuda, on):
    size, waits = 400 << 20, []
    for at in range(6):
        cuda.launch(TORCH_POOL[0], "a slow kernel")
        claimed = db.from_pointer(2**40 + at * size, (size,), "uint8", device="cuda")
        db.convert(db.from_dlpack(db.to_dlpack(claimed, stream=-1), stream=A), "torch")
        waits.append("sync 71000" in cuda.calls())
    assert waits == [False, False, False, True, False, False]


def test_a_captured_copy_leaves_nothing_on_its_stream(cuda, on):
    tensor = db.from_dlpack(on["jax"].produce(VALUES))
    cuda.finish(), cuda.begin_capture(handle := on["cupy"].streams[0])
    db.convert(tensor, "cupy")
    cuda.end_capture(handle), on["cupy"].use(on["cupy"].module.Stream.null)
    del tensor
    db.from_dlpack(on_gpu(), stream=A)
    assert (cuda.has_stream(handle), on["jax"].live_bytes) == (False, 0)


def test_a_copy_on_a_named_stream_leaves_cupys_current_one(on):
    current = on["cupy"].current
    copy = db.convert(on["torch"].produce(VALUES), "cupy", copy=True, stream=B)
    assert (copy.base.handle, on["cupy"].current) == (B, current)


def test_running_out_of_memory_is_a_memory_error(on, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    array = on["torch"].produce(VALUES)
    monkeypatch.setattr(on["torch"], "empty", fail)
    for source, keywords in (array, {"dtype": "int64"}), (VALUES, {"device": "cuda"}):
        with pytest.raises(MemoryError, match=r"2\.00 GiB"):
            db.convert(source, "torch", **keywords)


def test_shared_memory_goes_at_once_if_the_consumer_is_idle(cuda, on):
    shared = db.convert(on["cupy"].produce(VALUES), "torch")
    cuda.finish(), cuda.calls()
    del shared
    assert (on["cupy"].live_bytes, cuda.calls()) == (0, [])


def test_a_drop_on_a_capturing_stream_is_put_off(cuda, on):
    shared = db.convert(on["cupy"].produce(VALUES), "torch")
    on["torch"].consume(shared, VALUES)
    cuda.begin_capture(TORCH_POOL[0])
    on["torch"].streams[0] = LEGACY
    db.from_dlpack(on_gpu(), stream=TORCH_POOL[0])
    del shared
    db.from_dlpack(on_gpu(), stream=A)
    cuda.end_capture(TORCH_POOL[0])
    assert on["cupy"].live_bytes == VALUES.nbytes
    db.from_dlpack(on_gpu(), stream=A), cuda.finish()
    assert on["cupy"].live_bytes == 0


def test_a_stream_that_may_be_gone_is_not_touched(cuda, on):
    current = [A]
    framework(
        "third", current_stream=lambda _, device: current[0], wrap=lambda _, x: x, alignment=4
    )
    capsule = db.convert(on["torch"].produce(VALUES), "third")
    current[0] = B
    cuda.destroy_stream(A), cuda.calls()
    del capsule
    assert cuda.calls() == ["call back 1"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("change", [lambda x: x, lambda x: x.T, lambda x: x[::-1, ::2]])
def test_the_target_uploads(cuda, on, name, change):
    host = change(VALUES.copy())
    result = db.convert(host, name, device="cuda:1")
    host[:] = -1
    on[name].consume(result, change(VALUES))
    assert logs(on) == {name: [f"upload {host.nbytes} to 1"]}
    assert (result.gpu, on[name].live_bytes) == (1, host.nbytes)
    del result
    assert (on[name].live_bytes, cuda.calls()) == (0, [])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("imported", [False, True])
def test_the_owner_downloads(cuda, on, name, imported):
    array = on[name].produce(VALUES)
    result = db.convert(db.from_dlpack(array) if imported else array, "numpy", device="cpu")
    assert (result.tolist(), result.flags.writeable) == (VALUES.tolist(), True)
    assert logs(on) == {name: ["download 48"]}
    assert only_orders(cuda)


def test_gaps_do_not_cross_the_bus(on):
    column = on["torch"].produce(VALUES).view(lambda x: x[:, 1])
    assert db.convert(column, "numpy", device="cpu").tolist() == [1, 5, 9]
    assert logs(on) == {"torch": ["copy on 0", "download 12"]}


@pytest.mark.parametrize(("source", "target"), [*PAIRS, *zip(NAMES, NAMES, strict=True)])
def test_the_target_moves_it_between_gpus(cuda, on, source, target):
    result = db.convert(on[source].produce(VALUES), target, device="cuda:1")
    on[target].consume(result, VALUES)
    assert logs(on) == {target: [f"{'copy' if target == 'cupy' else 'move'} on 1"]}
    assert "sync device" not in cuda.calls()


@pytest.mark.parametrize("name", NAMES)
def test_cuda_is_the_targets_current_gpu_at_each_call(on, name, tmp_path):
    db.save(path := tmp_path / "x", {"x": VALUES})
    for on[name].gpu in 1, 0, 1:
        found = [
            db.convert(VALUES, name, device="cuda").gpu,
            db.convert_tree([VALUES], name, device="cuda", dtype="int16")[0].gpu,
            db.empty(3, like=name, device="cuda").gpu,
            db.load(path, name, device="cuda")["x"].gpu,
        ]
        assert found == 4 * [on[name].gpu]
        there = on[name].produce(VALUES, on[name].gpu)
        assert db.explain(there, name, device="cuda").action == "share"


def test_a_wrapped_function_follows_the_current_gpu(on):
    found = []
    function = db.wrap(lambda x: found.append(x.gpu), "cupy", device="cuda")
    for on["cupy"].gpu in 1, 0:
        function(VALUES)
    assert found == [1, 0]


def test_with_no_target_cuda_is_the_gpu_of_the_threads_context(cuda):
    cuda.cuCtxPushCurrent(PRIMARY + 1)
    assert db.from_dlpack(VALUES, device="cuda").device == (2, 1)
    cuda.cuCtxPopCurrent()
    assert db.from_dlpack(VALUES, device="cuda").device == (2, 0)


@pytest.mark.parametrize("name", NAMES)
def test_fresh_memory_comes_from_the_frameworks_allocator(cuda, on, name):
    made = db.empty((2, 3), "int32", like=name, device="cuda:1", order="F")
    assert (made.gpu, made.strides, on[name].live_bytes) == (1, (4, 8), 24)
    assert only_orders(cuda)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("planted", [[], [-np.inf], [np.nan, np.inf]], ids=str)
def test_a_cast_downloads_only_the_finite_extremes(on, name, planted):
    mask = np.linspace(-9, 9, 100, dtype="f4").round()
    mask[: len(planted)] = planted
    on[name].consume(db.convert(on[name].produce(mask), name, dtype="float16"), mask)
    downloads = [entry for entry in on[name].log if entry.startswith("download")]
    assert downloads == ["download 8"] * (2 if planted else 1)


def test_floats_that_are_all_0_or_1_become_bools_without_a_download(on):
    values = np.array([0, 1, 1, 0], "f4")
    on["torch"].consume(db.convert(on["torch"].produce(values), "torch", dtype="bool"), values)
    assert "download 16" not in on["torch"].log
    with pytest.raises(db.DTypeError, match=r"0\.5 at index \(1,\)"):
        db.convert(on["torch"].produce(values / 2), "torch", dtype="bool")


def test_a_misfit_beside_an_infinity_is_named_by_the_callers_index(on):
    transposed = on["torch"].produce(np.array([[np.inf, 7e4], [1, 2]], "f4")).transpose((1, 0))
    with pytest.raises(db.DTypeError, match=r"70000\.0 at index \(1, 0\)"):
        db.convert(transposed, "cupy", dtype="float16")


def test_the_owner_casts_for_a_target_that_cannot(cuda, on):
    framework("third", wrap=lambda _, x: db.from_dlpack(x, stream=B), alignment=2)
    with db.track_copies() as copies:
        result = db.convert(on["torch"].produce(VALUES), "third", dtype="int16", order="F")
    assert ([copy.nbytes for copy in copies], result.strides) == ([8, 24], (1, 3))
    assert on["torch"].log[-1] == "cast on 0"
    assert db.convert(result, "numpy", device="cpu").tolist() == VALUES.tolist()


def test_a_cast_on_its_way_to_the_host_is_made_there(on):
    result = db.convert(on["torch"].produce(VALUES), "numpy", device="cpu", dtype="float32")
    assert (result.dtype, result.tolist()) == ("f", VALUES.tolist())
    assert logs(on) == {"torch": ["download 48"]}


@pytest.mark.parametrize("to", ["cupy", db.Tensor])
def test_cupy_casts_on_the_arrays_own_gpu(on, to):
    result = db.convert(on["cupy"].produce(VALUES, gpu=1), to, dtype="int8")
    assert (db.from_dlpack(result).device, on["cupy"].log[-1]) == ((2, 1), "cast on 1")
    assert db.convert(result, "numpy", device="cpu").tolist() == VALUES.tolist()


def test_a_loaded_framework_rearranges_what_none_owns(cuda, on):
    capsule = on["jax"].produce(VALUES).capsule()
    tensor = db.require(capsule, "F")
    assert (tensor.strides, tensor.is_copy) == ((1, 3), True)
    assert db.convert(tensor, "numpy", device="cpu").tolist() == VALUES.tolist()


def test_a_dtype_that_the_framework_lacks_is_copied_as_integers(on):
    pairs = on["torch"].produce(VALUES)
    fields = {"strides": (1, 4), "device": "cuda", "owner": pairs}
    tensor = db.from_pointer(pairs.region.data, (4, 3), "int16x2", **fields)
    found = db.from_dlpack(db.require(tensor, "C"), device="cpu")
    assert (found.dtype, ctypes.string_at(found.data_ptr, 48)) == ("int16x2", VALUES.T.tobytes())


def test_warp_makes_no_call_for_a_target_on_its_stream(cuda, on):
    warp = frameworks.warp(cuda, TORCH_POOL[0])
    array = warp.produce(VALUES)
    db.convert(array, "torch"), cuda.calls()  # which loads the driver
    cuda.begin_capture(TORCH_POOL[0])
    legacy = cuda.stream(LEGACY).after
    on["torch"].consume(db.convert(array, "torch"), VALUES)
    cuda.end_capture(TORCH_POOL[0])
    assert (cuda.functions, cuda.stream(LEGACY).after) == ([], legacy)


@pytest.mark.parametrize("name", ["tensorflow", "onnxruntime"])
def test_an_export_that_has_finished_is_not_waited_for(cuda, on, name):
    owner = frameworks.Framework(cuda, name, A)
    frameworks.register_mock(owner, name, None)
    array = owner.produce(VALUES)
    cuda.finish(A)
    on["torch"].consume(db.convert(array, "torch", assume_no_writes=True), VALUES)
    assert cuda.calls() == ["call back 71000"]


class Protocol:
    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


def as_old_torch(handle):
    return type("Stream", (), {"__module__": "torch.cuda.streams", "cuda_stream": handle})()


@pytest.mark.parametrize("named", [int, Protocol, as_old_torch])
@pytest.mark.parametrize(("handle", "meant"), [(0, LEGACY), (B, B)])
def test_a_stream_may_be_an_object_or_0(cuda, on, named, handle, meant):
    stream, array = named(handle), on["torch"].produce(VALUES)
    for call in (
        lambda: db.from_dlpack(array, stream=stream),
        lambda: db.to_dlpack(array, stream=stream),
        lambda: db.require(array, stream=stream),
        lambda: db.Spec("C").require(array, stream=stream),
        lambda: db.convert(array, "cupy", stream=stream),
        lambda: db.convert_tree([array], "cupy", stream=stream),
    ):
        call()
        assert any(line.startswith(f"wait {meant:x} ") for line in cuda.calls())
    for source, keywords in (VALUES, {"device": "cuda"}), (array, {"copy": True}):
        result = db.convert(source, "torch", stream=stream, **keywords)
        assert result.base.handle == meant


@pytest.mark.parametrize("stream", [0, Protocol(B)])
def test_dlpack_itself_takes_neither(cuda, stream):
    with pytest.raises(ValueError, match="stream"):
        db.from_dlpack(on_gpu()).__dlpack__(stream=stream)


def test_a_stream_object_of_another_version_is_refused(cuda):
    with pytest.raises(ValueError, match="__cuda_stream__ must give"):
        db.from_dlpack(on_gpu(), stream=types.SimpleNamespace(__cuda_stream__=lambda: (1, B)))


def test_a_transfer_during_a_capture_is_refused_before_it_spoils_it(cuda, on):
    array = on["torch"].produce(VALUES)
    cuda.begin_capture(TORCH_POOL[0])
    for source, to, device in (array, "numpy", "cpu"), (VALUES, "torch", "cuda"):
        with pytest.raises(db.DeviceError, match="capturing"):
            db.convert(source, to, device=device)
    db.convert(array, "torch", order="F")
    cuda.end_capture(TORCH_POOL[0])
    assert logs(on) == {"torch": ["copy on 0"]}
