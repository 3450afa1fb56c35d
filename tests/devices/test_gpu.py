"""CuPy, PyTorch and JAX on a real GPU. The other test_gpu files use its helpers."""

import contextlib
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.devices._cuda import finished
from tests.support import run_child

pytestmark = pytest.mark.gpu

FRAMEWORKS = ["cupy", "torch", "jax"]
VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
SLOW_CYCLES = 400_000_000  # a fifth of a second
cupy, torch, jax = map(pytest.importorskip, FRAMEWORKS)


def make(framework, values=VALUES):
    if framework == "torch":
        return torch.from_numpy(values).cuda()
    return cupy.asarray(values) if framework == "cupy" else jax.numpy.asarray(values)


def address(x):
    if isinstance(x, cupy.ndarray):
        return x.data.ptr
    return x.data_ptr() if isinstance(x, torch.Tensor) else x.unsafe_buffer_pointer()


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["float32", "bool", "uint8", "float16", "complex64"])
def test_every_direction_shares(source, to, dtype):
    values = VALUES.astype(dtype)
    x = make(source, values)
    result = db.convert(x, to, copy=False, assume_no_writes=True)
    assert (address(result), (result * result).tolist()) == (address(x), (values * values).tolist())
    copy = db.convert(x, to, copy=True)
    assert (address(copy) != address(x), copy.tolist()) == (True, values.tolist())
    guarded = (source == "jax") != (to == "jax")  # one side could change what the other holds
    assert db.explain(x, to).action == ("copy" if guarded else "share")
    assert (address(db.convert(x, to)) != address(x)) == guarded


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("source", ["torch", "jax"])
def test_bfloat16(source, to):
    x = make("torch").bfloat16() if source == "torch" else make("jax").astype("bfloat16")
    result = db.convert(x, to, assume_no_writes=True)
    assert (address(result), "bfloat16" in str(result.dtype)) == (address(x), True)
    assert db.convert(result, "numpy", device="cpu").tolist() == VALUES.tolist()


VIEWS = {
    "permuted": lambda a: a.swapaxes(0, 2),
    "stepped": lambda a: a[:, :, ::2],
    "sparse": lambda a: a[:, :1, :1],
    "offset": lambda a: a.reshape(-1)[1:],
    "reversed": lambda a: a[:, ::-1],
    "scalar": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("source", ["cupy", "torch"])
@pytest.mark.parametrize("name", VIEWS)
def test_layouts(name, source, to):
    if (name, source) == ("reversed", "torch"):
        x, expected = make(source).cfloat().conj().imag, -0 * VALUES  # a pending negation instead
    else:
        x, expected = VIEWS[name](make(source)), VIEWS[name](VALUES)
    result = db.convert(x, to)
    assert (result + 1).tolist() == (expected + 1).tolist()
    if expected.size:
        assert (address(result) == address(x)) == (db.explain(x, to).action == "share")
    assert db.convert(x, "numpy", device="cpu").tolist() == expected.tolist()


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["float32", "uint8", "complex64"])
def test_with_no_target_the_owner_does_the_relayout(source, dtype):
    values = VALUES.astype(dtype)
    tensor = db.require(make(source, values), "channels_last")
    assert (tensor.strides, tensor.is_copy, str(tensor.device)) == ((12, 1, 3), True, "cuda:0")
    assert cupy.from_dlpack(tensor).tolist() == values.tolist()
    assert torch.from_dlpack(db.require(db.to_dlpack(tensor), "C")).tolist() == values.tolist()


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("step", [1, 2])
def test_misaligned_device_memory_is_copied(to, step):
    raw = make("cupy", np.frombuffer(b"." + VALUES.tobytes(), np.uint8))
    odd = db.from_pointer(raw.data.ptr + 1, (12,), "float32", strides=(step,), device="cuda")
    assert (db.convert(odd, to) + 0).tolist() == list(range(0, 12 * step, step))


def test_accepts_keeps_autograd():
    leaf = make("torch").requires_grad_()
    result = db.accepts(x=db.Spec("F", device="cuda"))(lambda x: x)(leaf)
    (result * result).sum().backward()
    assert (result.stride(), leaf.grad.tolist()) == ((1, 2, 6), (2 * VALUES).tolist())


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_host_to_device(to):
    result = db.convert(VALUES.T[::-1], to, device="cuda:0")
    assert (result + 1).tolist() == (VALUES.T[::-1] + 1).tolist()
    assert db.from_dlpack(result).device == (2, 0)


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("source", FRAMEWORKS)
def test_a_checked_cast_stays_on_the_device(source, to):
    result = db.convert(make(source), to, dtype="int8")
    assert (db.DType(result.dtype), db.from_dlpack(result).device) == ("int8", (2, 0))
    assert result.tolist() == VALUES.tolist()
    with pytest.raises(db.DTypeError, match=r"130.0 at index \(1, 0, 1\)"):
        db.convert(make(source, VALUES * 10), to, dtype="int8")


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_tensor_as_the_target_gives_its_device(name):
    like = make(name)
    for result in db.convert(VALUES, like), db.empty(VALUES.shape, like=like):
        assert (type(result), result.dtype) == (type(like), like.dtype)
        assert db.from_dlpack(result).device == (2, 0)
    assert db.convert(VALUES, name, device=like.device).tolist() == VALUES.tolist()
    assert db.convert(like, VALUES).tolist() == VALUES.tolist()


def written_late(side=None):
    """A tensor of zeros that a side stream will fill with ones, long after this returns."""
    torch.cuda.synchronize()  # the allocator may reuse memory that an earlier fill has yet to reach
    x, side = torch.zeros(1 << 20, device="cuda"), side or torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
        x.fill_(1)
    return x, side


def total_on_another_stream(framework, tensor):
    if framework == "jax":
        return float(db.convert(tensor, "jax").sum())
    with cupy.cuda.Stream(non_blocking=True) if framework == "cupy" else torch.cuda.Stream():
        return float(db.convert(tensor, framework).sum())


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("waits", [True, False])
def test_the_event_wait_prevents_a_race(to, waits):
    totals = set()
    # One attempt can hide the race: it loads a kernel, or its streams share a hardware queue.
    for _ in range(4):
        x, side = written_late()
        with torch.cuda.stream(side):
            tensor = db.from_dlpack(x)
        tensor = tensor if waits else finished(tensor)
        totals.add(total_on_another_stream(to, tensor))
    assert totals == {x.numel()} if waits else 0 in totals


@pytest.mark.parametrize("to", ["cupy", "jax", "numpy"])
def test_convert_orders_work_without_blocking_the_host(to):
    consumer = cupy.cuda.Stream(non_blocking=True) if to == "cupy" else contextlib.nullcontext()
    for _ in range(2):  # the first loads kernels, which waits for the device
        x, side = written_late()
        with torch.cuda.stream(side), consumer:
            result = db.convert(x, to, device="cpu" if to == "numpy" else None)
            has_waited = side.query()
            assert float(result.sum()) == x.numel()
    assert has_waited == (to == "numpy")


@pytest.mark.parametrize("to", ["torch", "jax"])
def test_convert_waits_for_cupys_stream(to):
    for _ in range(2):  # the first loads kernels, which would hide a race
        with cupy.cuda.Stream(non_blocking=True) as side:
            x, _ = written_late(torch.cuda.ExternalStream(side.ptr))
            array = db.convert(db.from_dlpack(x, stream=-1), "cupy", stream=-1)
            assert total_on_another_stream(to, array) == x.numel()


@pytest.mark.parametrize("stream", [1, 2, "handle"])
def test_a_relayout_on_a_named_stream_waits(stream):
    named = torch.cuda.Stream()
    x, side = written_late()
    with torch.cuda.stream(side):
        stream = named.cuda_stream if stream == "handle" else stream
        tensor = db.require(x.view(1024, 1024), "F", stream=stream)
    assert total_on_another_stream("cupy", tensor) == x.numel()


def test_graph_capture():
    x, graph = make("torch"), torch.cuda.CUDAGraph()
    earlier = db.from_dlpack(make("cupy"))
    with torch.cuda.graph(graph):
        inside = db.from_dlpack(x)
        result = db.convert(
            db.require(inside, "F", stream=torch.cuda.current_stream().cuda_stream), "torch"
        )
        result = result + db.convert(earlier, "torch") + db.convert(db.require(x, "F"), "torch")
        with pytest.raises(db.DeviceError, match="capturing"):
            inside.__dlpack__(stream=1)
    x.mul_(2)
    graph.replay()
    assert result.tolist() == (5 * VALUES).tolist()


def test_memory_that_is_dropped_during_a_capture():
    x, graph = make("torch"), torch.cuda.CUDAGraph()
    held = [db.from_dlpack(VALUES, device="cuda"), db.devices.cuda.map_host(VALUES.copy())]
    with torch.cuda.graph(graph):
        held.clear()
        result = x + 1
    graph.replay()
    assert result.tolist() == (VALUES + 1).tolist()


def test_a_transfer_is_refused_before_it_spoils_a_capture():
    x, graph = make("torch"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(db.DeviceError, match="capturing"):
            db.convert(VALUES, "torch", device="cuda")
        with pytest.raises(db.DeviceError, match="capturing"):
            db.convert(x, "numpy", device="cpu")
        result = x + 1
    graph.replay()
    assert result.tolist() == (VALUES + 1).tolist()


def test_warp_on_the_same_stream_does_not_spoil_a_capture():
    warp = pytest.importorskip("warp")
    x, graph, side = (
        warp.array(VALUES, device="cuda:0"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    db.convert(x, "torch")  # the first call probes both frameworks
    with warp.ScopedStream(warp.stream_from_torch(side)), torch.cuda.graph(graph, stream=side):
        result = db.convert(x, "torch") + 1
    graph.replay()
    assert result.tolist() == (VALUES + 1).tolist()


def test_our_own_upload_outlives_the_kernel_that_reads_it():
    for _ in range(2):  # the first loads kernels, which would hide a race
        with torch.cuda.stream(torch.cuda.Stream()):
            x = db.convert(db.from_dlpack(VALUES, device="cuda"), "torch")
            torch.cuda._sleep(SLOW_CYCLES)
            result = x + 1
            del x
            db.from_dlpack(0 * VALUES, device="cuda")
            assert result.tolist() == (VALUES + 1).tolist()


def test_a_thread_with_no_context():
    x, side = written_late()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        capsule = x.__dlpack__(stream=-1)
        db.from_dlpack(make("torch"))  # so that the pool has an event
        tensor = first.submit(db.from_dlpack, capsule, stream=side.cuda_stream).result()
        assert second.submit(total_on_another_stream, "cupy", tensor).result() == x.numel()


def test_pinned_memory():
    pinned = torch.from_numpy(VALUES).pin_memory()
    for source in pinned, db.from_pointer(pinned.data_ptr(), (24,), "float32", device="cuda_host"):
        assert db.convert(source, "numpy", copy=False).ctypes.data == pinned.data_ptr()
        assert db.convert(source, "cupy", device="cuda").sum() == VALUES.sum()
        assert db.convert(db.devices.cuda.map_host(source), "cupy").sum() == VALUES.sum()


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_managed_memory(to):
    managed = cupy.ndarray(VALUES.shape, "f", cupy.cuda.malloc_managed(VALUES.nbytes))
    managed.set(VALUES)
    assert db.from_dlpack(managed).device.type == 13
    result = db.convert(managed, to, copy=False)
    assert (address(result), (result + 1).tolist()) == (address(managed), (VALUES + 1).tolist())
    assert db.convert(managed, "numpy", device="cpu").tolist() == VALUES.tolist()


@pytest.mark.parametrize("to", ["cupy", "torch"])
def test_a_kernel_writes_to_mapped_host_memory(to):
    host = VALUES.copy()
    mapped = db.convert(db.devices.cuda.map_host(host[:, 1:, ::2]), to, copy=False)
    mapped += 100
    del mapped
    assert host[:, 1:, ::2].tolist() == (VALUES[:, 1:, ::2] + 100).tolist()
    assert host.sum() == VALUES.sum() + 800


def test_the_same_host_memory_can_be_mapped_twice():
    host = VALUES.copy()
    first, second = db.devices.cuda.map_host(host), db.devices.cuda.map_host(host[1])
    del first
    assert db.convert(second, "cupy").sum() == host[1].sum()


def test_the_cuda_array_interface_both_ways():
    def only_interface(x):
        return types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__, owner=x)

    x, side = written_late()
    with torch.cuda.stream(side):
        tensor = db.from_dlpack(x)
    with cupy.cuda.Stream(non_blocking=True):
        seen = cupy.asarray(only_interface(tensor))
        assert (seen.data.ptr, float(seen.sum())) == (x.data_ptr(), x.numel())
    for source in make("cupy").T, make("torch").permute(2, 1, 0):
        back = db.convert(only_interface(source), "torch")
        assert (back.data_ptr(), back.tolist()) == (address(source), VALUES.T.tolist())


def test_our_own_device_memory_is_given_back():
    host = np.zeros(64 << 20, np.uint8)
    before = torch.cuda.mem_get_info()[0]
    for _ in range(20):
        db.from_dlpack(host, device="cuda")
    assert before - torch.cuda.mem_get_info()[0] < host.nbytes


def test_jax_with_no_cpu_backend():
    code = """
        import jax, torch
        x = jax.numpy.arange(6.0).reshape(2, 3)
        assert db.convert(x, x) is x
        assert db.convert(x, "numpy", device="cpu").tolist() == x.tolist()
        assert db.convert(np.asarray(x), x).tolist() == x.tolist()
        print(db.convert(db.convert(x, "torch").T, "jax").tolist())
    """
    assert run_child(code, env={"JAX_PLATFORMS": "cuda"}).endswith(
        "[[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]]"
    )


def test_errors():
    with pytest.raises(db.DeviceError, match='device="cpu"'):
        db.convert(make("torch"), "numpy")
    with pytest.raises(db.DeviceError, match='device="cuda:0"'):
        db.convert(VALUES, "cupy")
    with pytest.raises(db.DeviceError, match=r"no CUDA device 99|cuda:99"):
        db.from_dlpack(VALUES, device="cuda:99")
    with pytest.raises(ValueError, match="stream"):
        db.from_dlpack(make("cupy"), stream=3)
    on_host = types.SimpleNamespace(__cuda_array_interface__=VALUES.__array_interface__)
    with pytest.raises(db.DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
        db.from_dlpack(on_host)


@pytest.mark.parametrize("callee", FRAMEWORKS)
@pytest.mark.parametrize("caller", FRAMEWORKS)
def test_a_wrapped_function_stays_on_the_device(caller, callee):
    with db.track_copies() as copies:
        result = db.wrap(lambda x: 2 * x, callee, assume_no_writes=True)(make(caller))
    assert (type(result), db.from_dlpack(result).device) == (type(make(caller)), (2, 0))
    assert result.tolist() == (2 * VALUES).tolist()
    assert len(copies) <= 1  # the result, where one side is immutable


@pytest.mark.parametrize("promise", [False, True])
def test_a_slow_torch_function_under_jit_is_waited_for(promise):
    devices = set()

    def slow(x):
        devices.add(x.device.type)
        torch.cuda._sleep(SLOW_CYCLES)
        return x.sin()

    f = db.wrap(slow, "torch", returns=lambda x: x, assume_no_writes=promise)
    step = jax.jit(jax.value_and_grad(lambda x: f(2 * x).sum()))
    for values in VALUES, VALUES + 1:  # the first loads kernels, which would hide a race
        total, gradient = step(make("jax", values))
        np.testing.assert_allclose(total, np.sin(2 * values).sum(), atol=1e-4)
        np.testing.assert_allclose(gradient, 2 * np.cos(2 * values), atol=1e-5)
    assert devices == {"cuda"}


def test_dropout_under_jit_gets_the_gradient_of_its_own_pass():
    f = db.wrap(torch.nn.functional.dropout, "torch").with_key(jax.random.key(0))
    gradient, kept = jax.jit(jax.grad(lambda x: ((y := f(x)).sum(), y), has_aux=True))(
        jax.numpy.ones(999)
    )
    assert gradient.tolist() == kept.tolist()


def test_a_jax_function_from_a_side_stream_of_torch():
    f = db.wrap(jax.jit(lambda x: x * x), "jax")
    for _ in range(2):
        x, side = written_late()
        with torch.cuda.stream(side):
            f(x.requires_grad_()).sum().backward()
            assert (x.grad.device.type, float(x.grad.sum())) == ("cuda", 2 * x.numel())
