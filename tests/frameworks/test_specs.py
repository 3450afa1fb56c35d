"""Kinds of dtype, and equal Specs, under the frameworks' compilers and in their calls."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need

FLOATING = db.Spec("C", dtype="real floating")
REFUSAL = "argument 'x': found dtype int32, needed any real floating dtype;"


@db.accepts(x=FLOATING)
def double(x):
    return x * 2


def check_takes_only_floats(function, ones):
    for dtype in "float32", "float16":
        assert np.asarray(function(ones(dtype))).tolist() == [[2, 2]] * 3
    with pytest.raises(db.DTypeError, match=REFUSAL):
        function(ones("int32"))


def torch_ones(dtype):
    torch = need("torch")
    return torch.ones(2, 3, dtype=getattr(torch, dtype)).T


@pytest.mark.parametrize("compiles", [False, True])
def test_a_kind_in_pytorch(compiles):
    function = need("torch").compile(double, backend="eager") if compiles else double
    check_takes_only_floats(function, torch_ones)


def test_a_kind_does_not_break_the_graph():
    compiled = need("torch").compile(lambda x: double(x), backend="eager", fullgraph=True)
    assert compiled(torch_ones("bfloat16")).is_contiguous()


@pytest.mark.parametrize("compiles", [False, True])
def test_a_kind_in_jax(compiles):
    jax = need("jax")
    function = jax.jit(double) if compiles else double
    check_takes_only_floats(function, lambda dtype: jax.numpy.ones((3, 2), dtype))
    assert function(jax.numpy.ones(2, "bfloat16")).dtype == "bfloat16"


def test_a_kind_in_the_inputs_of_wrap():
    check_takes_only_floats(db.wrap(lambda x: x * 2, "numpy", inputs={"x": FLOATING}), torch_ones)


def test_a_kind_on_an_operator():
    torch = need("torch")
    from dlpack_bridge.integrations.torch import enforce

    @enforce(x=FLOATING)
    @torch.library.custom_op("dlpack_bridge_kinds::double", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return (x.view(-1) * 2).view(x.shape)

    check_takes_only_floats(operator, torch_ones)


def test_a_frameworks_dtype_and_device_are_only_spellings():
    torch = need("torch")
    spec = db.Spec(dtype=[torch.int8, "real floating"], device=torch.device("cpu"))
    assert spec in {db.Spec(dtype=("real floating", "int8"), device="cpu")}


def test_equal_specs_share_a_trace_of_jax():
    jax, traces = need("jax"), []

    def traced(x, spec):
        traces.append(spec)
        return db.accepts(x=spec)(lambda x: x)(x)

    function = jax.jit(traced, static_argnums=1)
    for dtype in "float32", np.float32, "numeric":
        function(jax.numpy.ones(2), db.Spec(dtype=dtype))
    assert traces == [db.Spec(dtype="float32"), db.Spec(dtype="numeric")]


def test_specs_compare_under_torch_compile():
    torch = need("torch")

    @torch.compile(backend="eager", fullgraph=True)
    def scaled(x, spec):
        return x * (2 if spec == FLOATING else 3)

    assert scaled(torch.ones(()), db.Spec("C", dtype=["real floating", "float32"])) == 2
    assert scaled(torch.ones(()), db.Spec("C", dtype="numeric")) == 3
