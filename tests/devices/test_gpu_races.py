"""On a real GPU: races that the frameworks' own calls lose, and the ways to name a stream."""

import gc

import pytest

import dlpack_bridge as db
from tests.devices.test_gpu import SLOW_CYCLES, VALUES, cupy, jax, make, torch, written_late

pytestmark = pytest.mark.gpu

COUNT = 1 << 20


def outcomes(race, *arguments):
    """One attempt can hide a race: it loads a kernel, or its streams share a hardware queue."""
    found = set()
    for _ in range(4):
        torch.cuda.synchronize()
        found.add(race(*arguments))
    return found


def total_of_a_dropped_cupy_array(share):
    cupy.get_default_memory_pool().free_all_blocks()  # so that the next array takes its place
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        x = share(cupy.ones(COUNT, "f"))
        torch.cuda._sleep(SLOW_CYCLES)
        total = x.sum()
        del x
        cupy.zeros(COUNT, "f")
        return float(total)


def test_a_shared_cupy_array_outlives_pytorchs_kernel():
    assert outcomes(total_of_a_dropped_cupy_array, lambda x: db.convert(x, "torch")) == {COUNT}


def test_the_direct_call_lets_cupy_reuse_the_array():
    assert outcomes(total_of_a_dropped_cupy_array, torch.from_dlpack) != {COUNT}


def total_of_a_dropped_jax_array(take):
    x = jax.numpy.ones(COUNT).block_until_ready()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        total = (take(x) + 1).sum()
        del x
        gc.collect()  # which makes JAX drop its references
        jax.block_until_ready([jax.numpy.zeros(COUNT) for _ in range(4)])
        return float(total)


@pytest.mark.parametrize("shares", [False, True])
def test_a_jax_array_outlives_pytorchs_kernel(shares):
    def take(x):
        return db.convert(x, "torch", assume_no_writes=shares)

    assert outcomes(total_of_a_dropped_jax_array, take) == {2 * COUNT}


def test_the_direct_call_lets_jax_reuse_the_array():
    assert outcomes(total_of_a_dropped_jax_array, torch.from_dlpack) != {2 * COUNT}


def total_in_jax_of_an_overwritten_source(source, take):
    x = cupy.ones((1024, 1024), "f") if source == "cupy" else torch.ones(1024, 1024, device="cuda")
    late, side = written_late()
    with torch.cuda.stream(side):
        busy = jax.numpy.from_dlpack(late) + 1  # JAX's next kernel is queued behind this one
    result = take(x)
    x[...] = 0
    busy.block_until_ready()
    return float(result.sum())


TO_JAX = {
    "copy": lambda x: db.convert(x, "jax"),
    "relayout": lambda x: db.convert(x.T, "jax"),
    "cast": lambda x: db.convert(x, "jax", dtype="complex64").real,
}


@pytest.mark.parametrize("source", ["cupy", "torch"])
@pytest.mark.parametrize("how", TO_JAX)
def test_a_source_may_be_written_right_after_it_goes_to_jax(how, source):
    assert outcomes(total_in_jax_of_an_overwritten_source, source, TO_JAX[how]) == {COUNT}


def test_the_direct_copy_to_jax_sees_a_later_write():
    def take(x):
        return jax.numpy.from_dlpack(x).copy()

    assert outcomes(total_in_jax_of_an_overwritten_source, "torch", take) != {COUNT}


def total_in_pytorch_of_an_overwritten_source(take):
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        x = cupy.ones(COUNT, "f")
        torch.cuda._sleep(SLOW_CYCLES)
        result = take(x)
        x.fill(0)
        return float(result.sum())


def test_a_source_may_be_written_right_after_a_copy_on_another_stream():
    def take(x):
        return db.convert(x, "torch", copy=True)

    assert outcomes(total_in_pytorch_of_an_overwritten_source, take) == {COUNT}


def test_the_direct_copy_to_pytorch_sees_a_later_write():
    def take(x):
        return torch.from_dlpack(x).clone()

    assert outcomes(total_in_pytorch_of_an_overwritten_source, take) != {COUNT}


STREAMS = {
    "torch's default": lambda: torch.cuda.default_stream(),
    "its handle": lambda: torch.cuda.default_stream().cuda_stream,
    "cupy's default": lambda: cupy.cuda.Stream.null,
    "one of torch's": lambda: torch.cuda.Stream(),
    "one of cupy's": lambda: cupy.cuda.Stream(non_blocking=True),
}


def as_torch_stream(stream):
    if isinstance(stream, torch.cuda.Stream):
        return stream
    handle = getattr(stream, "ptr", stream)
    return torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_object_or_zero_names_the_stream_that_waits(name, copy):
    stream = STREAMS[name]()
    for _ in range(2):  # the first loads kernels, which would hide a race
        x, side = written_late()
        with torch.cuda.stream(side):
            result = db.convert(x, "cupy", stream=stream, copy=copy)
        with torch.cuda.stream(as_torch_stream(stream)):
            # Unlike PyTorch's other imports, that of a bare capsule waits for nothing.
            seen = torch.from_dlpack(result.__dlpack__(stream=-1))
            assert float(seen.sum()) == x.numel()


def test_a_tensors_own_export_still_refuses_zero():
    with pytest.raises(ValueError, match="stream"):
        db.from_dlpack(make("torch")).__dlpack__(stream=0)


def test_a_copy_on_a_named_stream_leaves_cupys_current_one():
    x, current, named = make("cupy"), cupy.cuda.Stream(), cupy.cuda.Stream()
    current.use()
    try:
        result = db.convert(x, "cupy", copy=True, stream=named)
        assert cupy.cuda.get_current_stream() == current
    finally:
        cupy.cuda.Stream.null.use()
    named.synchronize()
    assert result.tolist() == VALUES.tolist()
