"""An extension with a CUDA kernel: built by nvcc, used as far as the host can, and run on a GPU."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.devices.mocks import on_gpu
from tests.kernels import building
from tests.kernels.conftest import SOURCES
from tests.support import need, since

DTYPES = ["float32", "float16", "bfloat16"]
MAX_VIEW_NDIM = 8
SLOW_CYCLES = 400_000_000  # a fifth of a second

# The shape of an array, and the view of it that the kernel gets.
MATRICES = {
    "row-major": ((37, 19), lambda x: x),
    "transposed": ((37, 19), lambda x: x.T),
    "sliced": ((37, 19), lambda x: x[1::2, 2::3]),
    "empty": ((0, 3), lambda x: x),
}
LAYOUTS = {
    **MATRICES,
    "scalar": ((), lambda x: x),
    "vector": ((300,), lambda x: x[5::2]),
    "permuted": ((3, 4, 5, 6), lambda x: x.swapaxes(0, 2)[:, 1:, :, ::2]),
    "most axes": ((2, 3) * (MAX_VIEW_NDIM // 2), lambda x: x.swapaxes(1, -2)[..., ::2]),
}
CASES = [
    *(("matrix", layout) for layout in MATRICES),
    *((terms, layout) for terms in ("any_rank", "any_device") for layout in LAYOUTS),
]


@pytest.fixture(scope="module")
def extension(folder):
    flags = [*building.NVCC_WARNINGS, building.LIMITED_API]
    return building.load(building.build(SOURCES / "cuda_kernel.cu", folder, *flags))


def integers(place, dtype, shape, seed):
    """Small enough that bfloat16 holds them, and their differences, exactly."""
    values = np.random.default_rng(seed).integers(-100, 100, shape).astype("f")
    if place != "cupy":
        torch = need("torch")
        device = "cuda" if place == "torch" else "cpu"
        return torch.tensor(values, dtype=getattr(torch, dtype), device=device)
    if dtype == "bfloat16":
        since("cupy", 14)
        dtype = need("ml_dtypes").bfloat16
    return need("cupy").asarray(values.astype(dtype))


def assert_subtracts(function, place, dtype, layout):
    shape, view = LAYOUTS[layout]
    x = view(integers(place, dtype, shape, seed=1))
    y = integers(place, dtype, tuple(x.shape), seed=2)  # row-major, whatever x is
    result = function(x, y)
    assert type(result) is type(x)
    assert (result.shape, result.dtype, result.device) == (x.shape, x.dtype, x.device)
    assert result.tolist() == (x - y).tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_view_that_a_kernel_gets_is_right_on_the_host(extension, dtype, layout):
    function = getattr(extension, f"any_device_{dtype}")
    assert_subtracts(function, "torch on the host", dtype, layout)


@pytest.mark.parametrize("terms", ["matrix", "any_rank"])
def test_a_host_tensor_is_refused(extension, terms):
    x = np.ones((2, 3), "float16")
    with pytest.raises(db.DeviceError, match="found device cpu:0, needed cuda"):
        getattr(extension, f"{terms}_float16")(x, x)


def test_the_two_half_types_are_told_apart(extension):
    x = np.ones((2, 3), "float16")
    with pytest.raises(db.DTypeError, match="found dtype float16, needed bfloat16"):
        extension.any_device_bfloat16(x, x)


@pytest.mark.parametrize("terms", ["any_rank", "any_device"])
def test_a_view_of_too_many_axes_is_refused(extension, cuda, terms):
    x = on_gpu(shape=(1,) * (MAX_VIEW_NDIM + 1))
    with pytest.raises(db.LayoutError, match="found 9 dimensions, needed at most 8 for the view"):
        getattr(extension, f"{terms}_float32")(x, x)


@pytest.mark.gpu
@pytest.mark.parametrize(("terms", "layout"), CASES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_the_kernel_agrees_with_the_framework(extension, framework, dtype, terms, layout):
    assert_subtracts(getattr(extension, f"{terms}_{dtype}"), framework, dtype, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("terms", ["matrix", "any_rank"])
def test_the_kernel_takes_negative_and_zero_strides(extension, terms):
    x = integers("cupy", "float32", (37, 19), seed=1)[::-1, ::-2]
    y = need("cupy").broadcast_to(x[0], x.shape)
    assert getattr(extension, f"{terms}_float32")(x, y).tolist() == (x - y).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("terms", ["matrix", "any_rank"])
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_the_kernel_runs_on_the_side_stream(extension, framework, terms):
    torch, function = need("torch"), getattr(extension, f"{terms}_float32")
    x, y = (integers(framework, "float32", (37, 19), seed) for seed in (1, 2))
    torch.cuda.synchronize()
    if framework == "torch":
        side = torch.cuda.Stream()
        current = torch.cuda.stream(side)
    else:
        current = need("cupy").cuda.Stream(non_blocking=True)
        side = torch.cuda.ExternalStream(current.ptr)

    def subtract_after_a_late_write():
        """A kernel on any other stream would read x before the write."""
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW_CYCLES)
        x[...] += 1
        result = function(x, y)
        was_pending = not side.query()
        assert result.tolist() == (x - y).tolist()
        return was_pending

    with current:
        subtract_after_a_late_write()  # it loads the kernels, which waits for the device
        assert subtract_after_a_late_write()


@pytest.fixture(scope="module")
def subtract(extension):
    return db.wrap(extension.subtract, returns=lambda x, y: x, vjp=lambda d, *_: (d, -d))


def test_the_declared_kernel_traces_for_cuda(subtract):
    export, x = need("jax.export"), np.ones(3, "f")
    text = export.export(need("jax").jit(subtract), platforms=["cuda"])(x, x).mlir_module()
    assert "@dlpack_bridge.cuda_kernel.subtract(" in text
    with pytest.raises(db.DeviceError, match="argument 'x': found device cpu:0, needed cuda"):
        subtract(x, x)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_the_operator_runs_on_pytorchs_stream(subtract, backend):
    torch = need("torch")
    x, y = (integers("torch", "float32", (37, 19), seed).requires_grad_() for seed in (1, 2))

    def loss(x, y):
        return (subtract((x + 1).T, y.T) * y.T).sum()

    function = torch.compile(loss, fullgraph=True, dynamic=True) if backend else loss
    function(x, y).backward()  # it compiles, and loads the kernels
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)  # a kernel on any other stream would run too early
        late = 2 * x
        slopes = torch.autograd.grad(function(late, y), (late, y))
        torch.testing.assert_close(slopes, (y, 2 * x + 1 - 2 * y))


@pytest.mark.gpu
def test_the_custom_call_runs_on_xlas_stream(subtract):
    jax = need("jax")
    x = jax.numpy.ones((2048, 2048))

    def loss(subtract, x):
        """The products are slow, so a kernel on any other stream would run too early."""
        last, _ = jax.lax.scan(lambda y, _: (subtract((y @ x).T / 1024, x), None), x, length=4)
        return last.mean()

    step = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
    db.testing.assert_close(step(subtract, x), step(jax.numpy.subtract, x))
    assert subtract(x, 3 * x).mean() == -2
