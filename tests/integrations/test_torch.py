import ctypes
import gc
import itertools
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.integrations.torch import enforce
from tests.integrations.carriers import CARRIERS
from tests.support import need, quick_inductor, run_child

torch = need("torch")
Tensor = torch.Tensor
if not hasattr(torch.Tag, "needs_contiguous_strides"):
    pytest.skip("tests/releases tests enforce without the tag", allow_module_level=True)
TAG = [torch.Tag.needs_contiguous_strides]
_serial = itertools.count()


def custom_op(function, **options):
    name = f"bridge_test::{function.__name__}{next(_serial)}"
    return torch.library.custom_op(name, function, **{"mutates_args": (), **options})


def memory(x):
    """What a C kernel sees: the elements that follow the pointer, whatever the strides."""
    return np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))


def make_square(**options):
    def square(x: Tensor) -> Tensor:
        return torch.from_numpy(memory(x) ** 2).view(x.shape)

    op = custom_op(square, **options)
    op.register_fake(lambda x: torch.empty_like(x))
    op.register_autograd(
        lambda context, gradient: 2 * context.saved_tensors[0] * gradient,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


def make_channel_sum():
    def channel_sum(image: Tensor) -> Tensor:
        n, c, h, w = image.shape
        return torch.from_numpy(memory(image).reshape(n, h, w, c).sum(-1))

    op = enforce(image=db.Spec("channels_last", dtype="float32"))(custom_op(channel_sum))
    op.register_fake(lambda image: image.new_empty(image.shape[0], *image.shape[2:]))
    op.register_autograd(
        lambda context, gradient: gradient[:, None].expand(context.shape),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
    )
    return op


def make_fill():
    def fill(out: Tensor) -> None:
        memory(out)[:] += np.arange(out.numel())

    return custom_op(fill, mutates_args=["out"], tags=TAG)


def values(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


VIEWS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[:, 1:, ::2],
    "broadcast": lambda x: x[:1].expand(5, -1, -1),
    "negated": lambda x: torch._neg_view(x.mT),
}


def test_the_tag_alone_does_nothing_in_eager_mode():
    x = values(3, 4).T
    assert not torch.equal(make_square(tags=TAG)(x), x * x)


@pytest.mark.parametrize("view", VIEWS)
def test_the_tag_is_enforced_and_gradients_flow(view):
    square = enforce(make_square(tags=TAG))
    ours, theirs = values(2, 3, 4).requires_grad_(), values(2, 3, 4).requires_grad_()
    result, expected = square(VIEWS[view](ours)), VIEWS[view](theirs) ** 2
    weights = values(*expected.shape)
    result.backward(weights)
    expected.backward(weights)
    assert torch.equal(result, expected)
    assert torch.equal(ours.grad, theirs.grad)


def test_every_way_of_calling_is_covered():
    square, x = enforce(make_square(tags=TAG)), values(4, 3, 2).permute(2, 1, 0)
    assert torch.equal(getattr(torch.ops.bridge_test, square._name)(x=x), x * x)
    with torch.inference_mode():
        assert torch.equal(square(x), x * x)
    assert torch.equal(square(torch.nn.Parameter(x)), x * x)
    assert torch.equal(torch.vmap(square)(x), x * x)
    assert square(x.to("meta")).stride() == (12, 4, 1)


def test_a_complying_tensor_is_not_copied():
    seen = []

    def look(xs: list[Tensor], bias: Tensor | None = None, scale: float = 1.0) -> Tensor:
        seen[:] = [(x.data_ptr(), x.stride()) for x in (*xs, bias) if x is not None]
        return torch.tensor(scale)

    op, x = enforce(custom_op(look, tags=TAG)), values(3, 4)
    row = x.as_strided((1, 4), (1, 1))
    assert op([x, row], scale=2.0) == 2
    assert seen == [(x.data_ptr(), (4, 1))] * 2
    op([x.T, torch.zeros(0, 2).T], x.T)
    assert [strides for _, strides in seen] == [(3, 1), (1, 1), (3, 1)]


def test_specs_are_checked_and_combine_with_the_tag():
    def pair(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return torch.tensor([*a.stride(), *b.stride(), *c.stride()])

    op = enforce(
        custom_op(pair, tags=TAG),
        a=db.Spec("F", shape=("n", None)),
        b=db.Spec(dtype="float32", shape=("n", None)),
    )
    x = values(3, 2).T
    assert op(x.contiguous(), x, x).tolist() == [1, 2, 3, 1, 3, 1]
    with pytest.raises(db.DTypeError, match=r"pair\d+\(\) argument 'b'.*float64.*float32"):
        op(x, x.double(), x)
    with pytest.raises(db.LayoutError, match=r"argument 'b': found n=3.*needed n=2"):
        op(x, x.T, x)
    with pytest.raises(db.BridgeError, match=r"argument 'c'.*to_dense"):
        op(x, x, x.contiguous().to_mkldnn())
    enforce(op, a=db.Spec("C", copy=False))
    with pytest.raises(db.CopyRequiredError, match="argument 'a'"):
        op(x, x, x)
    assert op(x.contiguous(), x.double(), x).tolist() == [3, 1] * 3


def test_writes_to_a_copy_are_written_back():
    fill, base = enforce(make_fill()), torch.ones(4, 6)
    fill(base[:, ::2].T)
    assert torch.equal(base[:, ::2].T, values(3, 4) + 1)
    assert torch.equal(base[:, 1::2], torch.ones(4, 3))
    with pytest.raises(db.LayoutError, match=r"argument 'out'.*overlaps itself"):
        fill(torch.ones(3).expand(2, 3))
    enforce(fill, out=db.Spec(writable=True))
    with pytest.raises(db.LayoutError, match="writes to a copy would be lost"):
        fill(base.T)


def test_an_exclusive_argument_may_only_be_the_same_view():
    def double(x: Tensor, out: Tensor) -> None:
        torch.mul(x, 2, out=out)

    op = enforce(
        custom_op(double, mutates_args=["out"]), out=db.Spec(writable=True, exclusive=True)
    )
    x = values(4)
    with pytest.raises(db.LayoutError, match=r"'out'.*shares memory with argument 'x'"):
        op(x[:-1], x[1:])
    op(x, x)
    assert x.tolist() == [0, 2, 4, 6]


def test_an_input_that_partly_overlaps_a_writable_argument_is_copied():
    def double(x: Tensor, out: Tensor) -> None:
        for at in range(len(x)):
            memory(out)[at] = 2 * memory(x)[at]

    op = enforce(custom_op(double, mutates_args=["out"], tags=TAG), out=db.Spec(writable=True))
    x = values(4) + 1
    op(x[:-1], x[1:])
    assert x.tolist() == [1, 2, 4, 6]


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, :2]])
def test_partial_strides_hold_in_the_real_and_the_fake_kernel(view):
    seen = []

    def note(x: Tensor) -> Tensor:
        seen.append(x.stride())
        return x.clone()

    op = enforce(custom_op(note), x=db.Spec(strides=(..., 1)))
    op.register_fake(note)
    x = view(values(3, 4))
    assert torch.equal(op(x), x)
    op(view(torch.empty(3, 4, device="meta")))
    assert seen == [x.stride() if x.stride(1) == 1 else (3, 1)] * 2


def test_a_mutated_argument_is_let_go_without_the_cycle_collector():
    fill, out = enforce(make_fill()), torch.ones(4, 6).T
    fill(out.clone())  # the first call imports modules, whose frames may linger
    alive = weakref.ref(out)
    gc.disable()
    try:
        fill(out)
        del out
        assert alive() is None
    finally:
        gc.enable()


@pytest.fixture
def library():
    with torch.library._scoped_library(f"bridge_test_{next(_serial)}", "DEF") as library:
        yield library


def define(library, schema, kernel, key="CPU"):
    """An operator as C++ defines one: a schema and a kernel for each dispatch key."""
    name = library.define(schema, tags=TAG)
    library.impl(name, kernel, key)
    return getattr(getattr(torch.ops, library.ns), name)


def test_operators_defined_by_schema(library):
    def ramp_(x):
        memory(x)[:] = np.arange(x.numel())
        return x

    x = torch.zeros(4, 3).T
    assert enforce(define(library, "ramp_(Tensor(a!) x) -> Tensor(a!)", ramp_))(x) is x
    assert torch.equal(x, values(3, 4))

    def keyword(x, *, out):
        memory(out)[:] = memory(x)
        return out, torch.zeros(1)

    schema = "keyword(Tensor x, *, Tensor(a!) out) -> (Tensor(a!), Tensor)"
    out = torch.zeros(4, 3).T
    assert enforce(define(library, schema, keyword).default)(x, out=out)[0] is out
    assert torch.equal(out, x)

    flat = enforce(define(library, "flat(Tensor(a) x) -> Tensor(a)", lambda x: x.view(-1)))
    assert flat(x.T).data_ptr() == x.data_ptr()
    with pytest.raises(db.LayoutError, match="returns a view"):
        flat(x)


def test_a_contract_that_cannot_be_enforced_is_refused(library):
    with pytest.raises(TypeError, match=r"found function.*accepts"):
        enforce(values)
    with pytest.raises(TypeError, match="has the overloads"):
        enforce(torch.ops.aten.add)
    with pytest.raises(TypeError, match="CompositeImplicitAutograd"):
        enforce(define(library, "f(Tensor x) -> Tensor", torch.sin, "CompositeImplicitAutograd"))
    square = make_square()
    with pytest.raises(ValueError, match="nothing to enforce"):
        enforce(square)
    with pytest.raises(TypeError, match=r"no tensor parameter 'y'; it has \['x'\]"):
        enforce(square, y=db.Spec("C"))
    with pytest.raises(TypeError, match="needs a Spec for x, found 'C'"):
        enforce(square, x="C")


@pytest.mark.parametrize("how", ["tag", "spec"])
def test_fake_and_real_kernels_agree(how):
    op = enforce(make_square(tags=TAG)) if how == "tag" else enforce(make_square(), x=db.Spec("C"))
    x = values(2, 3, 4).permute(2, 0, 1).requires_grad_()
    assert set(torch.library.opcheck(op, (x,)).values()) == {"SUCCESS"}


def check_compiled(backend, dynamic, options=None):
    square, channel_sum, fill = enforce(make_square(tags=TAG)), make_channel_sum(), make_fill()
    enforce(fill)

    def ours(x, out):
        fill(out)
        return channel_sum(square((x + 1).permute(0, 3, 1, 2))) * 2

    compiled = torch.compile(
        ours, backend=backend, fullgraph=True, dynamic=dynamic, options=options
    )
    for height in (3, 6) if dynamic else (3,):
        x, out = values(2, height, 4, 5).requires_grad_(), torch.zeros(4, 3).T
        result = compiled(x, out)
        result.sum().backward()
        assert torch.equal(result, ((x + 1) ** 2).sum(-1) * 2)
        assert torch.equal(x.grad, 4 * (x + 1))
        assert torch.equal(out, values(3, 4))


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(dynamic):
    check_compiled("aot_eager", dynamic)


def test_under_inductor():
    check_compiled("inductor", False, quick_inductor() | {"fx_graph_cache": False})


def test_importing_the_integrations_imports_no_framework():
    printed = run_child("""
        import sys
        modules = [getattr(db.integrations, name) for name in db.integrations.__all__]
        print([module.__all__ for module in modules])
        print({"torch", "executorch", "onnxruntime", "onnx"} & sys.modules.keys())
    """)
    assert printed == "[['Method', 'Program', 'load'], ['run'], ['enforce']]\nset()"


@pytest.mark.parametrize("carrier", CARRIERS)
def test_an_operator_takes_what_a_gradient_or_a_trace_follows(carrier):
    square, fill, x = enforce(make_square(tags=TAG)), enforce(make_fill()), values(2, 3).T

    def both(x):
        out = torch.zeros(2, 3).T
        fill(out)
        return square(x).detach(), out

    squared, filled = carrier(both, x)
    assert torch.equal(squared, x**2)
    assert torch.equal(filled, values(3, 2))
