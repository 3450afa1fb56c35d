"""On a real GPU: whose allocator a result comes from, and when a source is let go."""

import gc
import time

import numpy as np
import pytest

import dlpack_bridge as db
from tests.devices.test_gpu import FRAMEWORKS, SLOW_CYCLES, VALUES, address, cupy, jax, make, torch

pytestmark = pytest.mark.gpu

# Large enough to stand out in an allocator's statistics.
LARGE = np.arange(1 << 22, dtype=np.float32).reshape(2048, 2048)
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def bytes_in_use():
    """By each allocator, once the queued work has run and the deferred releases are made."""
    torch.cuda.synchronize()
    for _ in range(2):
        time.sleep(0.02)  # the driver and JAX let go on threads of their own
        gc.collect()  # which also makes JAX drop its references
    return {
        "cupy": cupy.get_default_memory_pool().used_bytes(),
        "torch": torch.cuda.memory_allocated(),
        "jax": jax.devices()[0].memory_stats()["bytes_in_use"],
    }


def holders_since(before):
    """The frameworks that hold another large tensor by now."""
    now = bytes_in_use()
    return [name for name in FRAMEWORKS if now[name] - before[name] > LARGE.nbytes // 4]


def allocations():
    return {
        "torch": torch.cuda.memory_stats()["allocation.all.allocated"],
        "jax": jax.devices()[0].memory_stats()["num_allocs"],
    }


def on_host(x):
    """By the framework's own download."""
    if isinstance(x, torch.Tensor):
        return x.cpu().numpy()
    return x.get() if isinstance(x, cupy.ndarray) else np.asarray(x)


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.parametrize("how", ["empty", "upload"])
def test_new_memory_is_the_targets_and_goes_back_to_it(how, name):
    before = bytes_in_use()
    if how == "empty":
        result = db.empty(LARGE.shape, "float32", like=name, device="cuda")
    else:
        result = db.convert(LARGE, name, device="cuda")
    assert holders_since(before) == [name]
    assert tuple(result.shape) == LARGE.shape
    del result
    assert holders_since(before) == []


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize("option", [{"copy": True}, {"dtype": "int32"}], ids=["copy", "cast"])
def test_the_target_makes_a_copy_which_does_not_hold_the_source(option, source, to):
    before = bytes_in_use()
    result = db.convert(make(source, LARGE), to, **option)
    assert holders_since(before) == [to]
    np.testing.assert_array_equal(on_host(result), LARGE)


def test_from_jax_pytorch_makes_the_one_copy():
    x = make("jax", LARGE).block_until_ready()
    db.convert(x, "torch")  # the first call probes both frameworks
    before = allocations()
    result = db.convert(x, "torch")
    assert allocations() == {"torch": before["torch"] + 1, "jax": before["jax"]}
    np.testing.assert_array_equal(on_host(result + 1), LARGE + 1)


def test_a_wrapped_pytorch_function_gets_pytorchs_own_memory():
    x, holders = make("jax", LARGE).block_until_ready(), []

    def total(x):
        holders.append(holders_since(before))
        return x[0, :4].sum()

    before = bytes_in_use()
    assert float(db.wrap(total, "torch")(x)) == 6
    assert holders[-1] == ["torch"]


def test_a_jax_source_is_held_until_the_copy_has_run_and_no_longer():
    db.convert(make("jax", LARGE), "torch")  # the first call may wait for the device
    before = bytes_in_use()
    x = make("jax", LARGE).block_until_ready()
    torch.cuda._sleep(2 * SLOW_CYCLES)
    result = db.convert(x, "torch")
    del x
    gc.collect()
    held = jax.devices()[0].memory_stats()["bytes_in_use"] - before["jax"]
    assert not torch.cuda.current_stream().query()
    assert held > LARGE.nbytes // 2
    assert holders_since(before) == ["torch"]
    np.testing.assert_array_equal(on_host(result), LARGE)


def test_a_jax_source_can_be_donated_once_the_copy_has_run():
    x = make("jax", LARGE).block_until_ready()
    donated = address(x)
    torch.cuda._sleep(SLOW_CYCLES)
    result = db.convert(x, "torch")
    bytes_in_use()
    assert address(jax.jit(lambda x: x + 1, donate_argnums=0)(x).block_until_ready()) == donated
    np.testing.assert_array_equal(on_host(result), LARGE)


def test_dropping_an_upload_does_not_wait():
    result = db.convert(LARGE, "torch", device="cuda:0")
    torch.cuda._sleep(SLOW_CYCLES)
    del result
    assert not torch.cuda.current_stream().query()


AWKWARD = {
    "transposed": lambda a: a.T,
    "stepped": lambda a: a[:, ::2],
    "misaligned": lambda a: a.reshape(-1)[1:],
}


@pytest.mark.parametrize("source", ["cupy", "torch"])
@pytest.mark.parametrize("name", AWKWARD)
def test_jax_gets_its_own_memory_whatever_the_layout(name, source):
    before = bytes_in_use()
    result = db.convert(AWKWARD[name](make(source, LARGE)), "jax")
    assert holders_since(before) == ["jax"]
    np.testing.assert_array_equal(result + 1, AWKWARD[name](LARGE) + 1)


LAYOUTS = {
    "row-major": lambda a: a,
    "permuted": lambda a: a.swapaxes(0, 2),
    "stepped": lambda a: a[:, 1:, ::2],
    "reversed": lambda a: a[:, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[:1], (5, 3, 4)),
    "scalar": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:0],
}
DTYPES = ["bool", "uint8", "uint16", "int32", "float16", "complex64"]
# Each layout and each dtype once, as CuPy and JAX compile for every pair of them.
CASES = [*((name, "float32") for name in LAYOUTS), *(("permuted", dtype) for dtype in DTYPES)]


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize(("layout", "dtype"), CASES)
def test_an_upload(layout, dtype, to):
    values = LAYOUTS[layout](VALUES.astype(dtype))
    result = db.convert(values, to, device="cuda")
    assert db.from_dlpack(result).device == (2, 0)
    assert_same(on_host(result), values)


@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("kind", ["pageable", "pinned", "labelled as pinned"])
def test_an_upload_has_read_its_source_when_it_returns(kind, to):
    host = torch.from_numpy(LARGE.copy())
    source = host = host if kind == "pageable" else host.pin_memory()
    if kind == "labelled as pinned":
        source = db.from_pointer(host.data_ptr(), LARGE.shape, "float32", device="cuda_host")
    torch.cuda._sleep(SLOW_CYCLES // 4)
    result = db.convert(source, to, device="cuda")
    host.zero_()
    assert_same(on_host(result), LARGE)


@pytest.mark.parametrize("to", FRAMEWORKS)
def test_an_upload_from_jax_on_the_host(to):
    result = db.convert(jax.device_put(VALUES, jax.devices("cpu")[0]), to, device="cuda")
    assert db.from_dlpack(result).device == (2, 0)
    assert_same(on_host(result), VALUES)


def view_in(source, layout, values):
    x = make(source, values)
    if layout == "broadcast":
        module = {"cupy": cupy, "torch": torch, "jax": jax.numpy}[source]
        return module.broadcast_to(x[:1], (5, 3, 4))
    return x.flip(1) if (source, layout) == ("torch", "reversed") else LAYOUTS[layout](x)


@pytest.mark.parametrize("source", FRAMEWORKS)
@pytest.mark.parametrize(("layout", "dtype"), CASES)
def test_a_download(layout, dtype, source):
    values = VALUES.astype(dtype)
    x, expected = view_in(source, layout, values), LAYOUTS[layout](values)
    for to in "numpy", "torch", "jax":
        result = db.convert(x, to, device="cpu")
        assert db.from_dlpack(result).device == (1, 0), to
        assert_same(np.asarray(result), expected)


@pytest.mark.parametrize("source", FRAMEWORKS)
def test_a_download_is_the_callers_to_change(source):
    x = make(source)
    db.convert(x, "numpy", device="cpu").fill(-1)
    assert_same(on_host(x), VALUES)
    assert_same(db.convert(x, "numpy", device="cpu"), VALUES)


@pytest.mark.parametrize("name", ["cupy", "torch"])
@pytest.mark.parametrize("dtype", ["int64", "float64", "complex128"])
def test_wide_dtypes_go_up_and_come_down(dtype, name):
    values = (VALUES.astype("int64") + 2**40).astype(dtype)
    x = db.convert(values, name, device="cuda")
    assert_same(on_host(x), values)
    assert_same(db.convert(x, "numpy", device="cpu"), values)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_bfloat16_goes_up_and_comes_down(name):
    values = VALUES.astype(jax.numpy.bfloat16)
    x = db.convert(values, name, device="cuda")
    assert torch.from_dlpack(x).tolist() == VALUES.tolist()
    assert db.convert(x, "torch", device="cpu").tolist() == VALUES.tolist()


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_cast_of_a_mask_downloads_only_its_finite_extremes(name):
    mask = np.triu(np.full((512, 512), -np.inf, "float32"), 1)
    x = make(name, mask)
    with db.track_copies() as copies:
        result = db.convert(x, name, dtype="float16")
    assert_same(on_host(result), mask.astype("float16"))
    assert [copy.nbytes for copy in copies if copy.nbytes > 64] == [mask.nbytes // 2]
    mask[3, 2] = 1e6
    with pytest.raises(db.DTypeError, match=r"at index \(3, 2\)"):
        db.convert(make(name, mask), name, dtype="float16")


def working_on_gpu(name, number):
    if name == "jax":
        return jax.default_device(jax.devices()[number])
    return cupy.cuda.Device(number) if name == "cupy" else torch.cuda.device(number)


@two_gpus
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_cuda_is_the_targets_current_gpu(name):
    for number in 0, 1, 0:
        with working_on_gpu(name, number):
            results = db.convert(VALUES, name, device="cuda"), db.empty(3, like=name, device="cuda")
        assert [x.__dlpack_device__()[1] for x in results] == [number, number]


@two_gpus
def test_cupy_casts_on_the_arrays_own_gpu():
    with cupy.cuda.Device(1):
        x = make("cupy")
    result = db.convert(x, "cupy", dtype="int8")
    assert result.device.id == 1
    assert cupy.cuda.Device().id == 0
    assert_same(on_host(result), VALUES.astype("int8"))


@two_gpus
@pytest.mark.parametrize("to", FRAMEWORKS)
@pytest.mark.parametrize("source", FRAMEWORKS)
def test_a_move_between_gpus_is_one_copy(source, to):
    x = make(source)
    with db.track_copies() as copies:
        result = db.convert(x, to, device="cuda:1")
    assert result.__dlpack_device__()[1] == 1
    assert len(copies) == 1
    assert_same(on_host(result), VALUES)
