"""A declared kernel as an operator of PyTorch. The oracle is the same function in PyTorch."""

from functools import partial

import numpy as np
import pytest

import dlpack_bridge as db
from tests.kernels.declared import calls_made
from tests.support import need

torch = need("torch")
func, forward_ad = torch.func, torch.autograd.forward_ad
X = torch.arange(1.0, 7.0).reshape(2, 3) / 4
WEIGHTS = torch.tensor([1.0, -2.0, 0.5])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def leaf(x):
    return x.clone().requires_grad_()


def loss(affine, product, x):
    return product(affine(x.t(), 2, 1), x.t()).sum()


def native_loss(x):
    return loss(lambda x, a, b: a * x + b, torch.mul, x)


def by_autograd(f, create_graph=False):
    def gradient(x):
        x = x if x.requires_grad else leaf(x)
        return torch.autograd.grad(f(x), x, create_graph=create_graph)[0]

    return gradient


def by_duals(f):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x + 1))).tangent

    return tangent


def in_context(context):
    def transform(f):
        def run(x):
            with context():
                return f(leaf(x)).detach()

        return run

    return transform


def traced(trace):
    return lambda f: lambda x: by_autograd(trace(lambda x: f(x), x + 1))(x)


def make_fx(f, x, **keywords):
    return need("torch.fx.experimental.proxy_tensor").make_fx(f, **keywords)(x)


class Subclass(torch.Tensor):
    pass


TRANSFORMS = {
    "none": lambda f: f,
    "autograd": by_autograd,
    "second order": lambda f: by_autograd(lambda x: by_autograd(f, True)(x).square().sum()),
    "duals": by_duals,
    "grad": func.grad,
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x + 1,)),
    "linearize": lambda f: lambda x: func.linearize(f, x)[1](x + 1),
    "hessian": func.hessian,
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(f)),
    "vmap": lambda f: func.vmap(f, 1),
    "vmap of vmap of grad": lambda f: func.vmap(func.vmap(func.grad(f))),
    "vmap of nothing": lambda f: lambda x: func.vmap(f)(x[:0]),
    "vmap of functionalize": lambda f: func.vmap(func.functionalize(f)),
    "autograd of vmap": lambda f: by_autograd(lambda x: func.vmap(f)(x).sum()),
    "functionalize": func.functionalize,
    "checkpoint": lambda f: by_autograd(
        lambda x: need("torch.utils.checkpoint").checkpoint(f, x, use_reentrant=False)
    ),
    "no_grad": in_context(torch.no_grad),
    "inference_mode": in_context(torch.inference_mode),
    "a function mode": in_context(lambda: torch.device("meta")),
    "a dispatch mode": in_context(
        lambda: need("torch.utils.flop_counter").FlopCounterMode(display=False)
    ),
    "a subclass": lambda f: lambda x: by_autograd(f)(x.as_subclass(Subclass)),
    "jit.trace": traced(torch.jit.trace),
    "make_fx": traced(make_fx),
    "make_fx with symbols": traced(partial(make_fx, tracing_mode="symbolic")),
    "meta": lambda f: lambda x: by_autograd(f)(x.to("meta")).shape,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(wrapped, name):
    found = TRANSFORMS[name](partial(loss, wrapped.affine, wrapped.product))(X)
    torch.testing.assert_close(found, TRANSFORMS[name](native_loss)(X))


def test_gradcheck_to_second_order(wrapped):
    args = leaf(X.double().T), leaf(X.double().T + 1)
    assert torch.autograd.gradcheck(wrapped.product, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(wrapped.product, args, check_fwd_over_rev=True)


def test_opcheck(wrapped):
    for wrapper, args in (
        (wrapped.affine, (leaf(X.T), 2, 1.5)),
        (wrapped.weighted, (leaf(X), leaf(WEIGHTS))),
        (wrapped.weighted, (X, None)),
        (wrapped.channels_last, (X[None],)),
        (wrapped.add_to, (X, X.clone())),
        (wrapped.scalars, (X, True, 1, 2, 0.5, "text", None)),
    ):
        assert {*torch.library.opcheck(wrapper.operator(), args).values()} == {"SUCCESS"}


@pytest.mark.parametrize("derive", [by_autograd, by_duals, func.grad, func.jacfwd])
def test_with_no_vjp_a_derivative_is_an_error(wrapped, derive):
    with pytest.raises(db.BridgeError, match=r"doubled\(\) is a kernel with no gradient"):
        derive(lambda x: wrapped.doubled(x).sum())(X)
    with pytest.raises(db.BridgeError, match=r"add_to\(\) argument 'x': it has a gradient"):
        derive(lambda x: wrapped.add_to(x, torch.zeros(2, 3)))(X)
    assert wrapped.doubled(leaf(X)).equal(2 * X)


def test_the_operator_itself_has_forward_mode(wrapped):
    tangent = by_duals(lambda x: wrapped.affine.operator()(x, 2, 1))(X)
    assert tangent.equal(2 * (X + 1))


def test_optional_tensors_and_several_results(wrapped):
    def native(x, weights=None):
        return (x, None) if weights is None else (x * weights, (x * weights).sum(-1))

    for given in (X,), (X, WEIGHTS):
        found = []
        for function in wrapped.weighted, native:
            args = [*map(leaf, given)]
            results = function(*args)
            last = results[len(args) - 1].square().sum()
            found.append((results, torch.autograd.grad(last, args)))
        torch.testing.assert_close(*found)
    assert func.vmap(lambda x: wrapped.weighted(x)[0])(X).equal(X)


def test_the_tensor_with_a_gradient_decides_the_framework(wrapped):
    weights = leaf(WEIGHTS)
    wrapped.weighted(X.numpy()[::-1], weights)[1].sum().backward()
    assert weights.grad.equal(X.sum(0))


@pytest.mark.parametrize(
    ("name", "axes", "calls"),
    [
        ("product", (0, 0), 1),
        ("product", (0, None), 2),
        ("weighted", (0, None), 1),
        ("weighted", (0, 0), 2),
    ],
)
def test_vmap_makes_one_call_only_where_that_is_right(wrapped, name, axes, calls):
    args = [x if axis == 0 else x[0] for x, axis in zip((X, X + 1), axes, strict=True)]
    calls_made()
    found = func.vmap(getattr(wrapped, name), axes)(*args)
    assert (found if name == "product" else found[0]).equal(args[0] * args[1])
    assert calls_made() == calls


def test_a_change_in_place(wrapped):
    x, total = leaf(X), X.clone()
    saved = (x * total).sum()
    wrapped.accumulate(x, total).sum().backward()
    torch.testing.assert_close((total, x.grad), (2 * X, torch.full_like(X, 3)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()
    with pytest.raises(db.ReadOnlyError, match="argument 'total': it has a gradient"):
        wrapped.accumulate(X, x)
    with pytest.raises(db.ReadOnlyError, match="vmap"):
        func.vmap(wrapped.accumulate, (0, None))(X, total[0])
    state = np.zeros((2, 3), "f")
    wrapped.accumulate(x, state)
    with torch.no_grad():
        wrapped.add_to(X, x)
    assert (state.tolist(), x.tolist()) == (X.tolist(), (2 * X).tolist())


def test_autograd_saves_a_result_or_a_state_only_if_the_vjp_reads_it(wrapped, kernels):
    x, total = leaf(X), torch.zeros(2, 3)
    (wrapped.accumulate(x, total).relu_() + wrapped.accumulate(x, total)).sum().backward()
    assert x.grad.equal(torch.full_like(X, 6))
    for vjp in (
        lambda dy, y, x: (dy * y / x,),
        lambda dy, y, x: [dy * y / x for _ in "a"],
        lambda *given: (given[0] * given[1] / given[2],),
        lambda dy, y, x: (dy * locals()["y"] / x,),
    ):
        doubled = db.wrap(kernels.doubled, returns=lambda x: x, vjp=vjp)
        assert by_autograd(lambda x, doubled=doubled: doubled(x).sum())(X).equal(X / X * 2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            doubled(x).relu_().sum().backward()


def test_a_vjp_gets_a_state_as_it_was_before_the_call(kernels):
    accumulate = db.wrap(
        kernels.accumulate,
        inputs={"total": db.Spec(writable=True)},
        returns=lambda x, total: x,
        vjp=lambda dy, y, x, total: (dy * total, None),
    )
    for derive in by_autograd, func.grad:
        total = X + 1
        assert derive(lambda x, total=total: accumulate(x, total).sum())(X).equal(X + 1)
        assert total.equal(2 * X + 1)


def test_a_meta_tensor_beside_a_real_one(wrapped):
    with pytest.raises(db.DeviceError, match="both on and off the meta device"):
        wrapped.product(X, X.to("meta"))


def test_a_wrong_vjp_is_named(kernels):
    for vjp, message in (
        (lambda dy, *_: dy, "must return a tuple"),
        (lambda dy, *_: (dy[0], None, None), r"argument 'x': found a gradient of shape \(3,\)"),
    ):
        affine = db.wrap(kernels.affine, returns=lambda x, a, b: x, vjp=vjp)
        with pytest.raises(db.BridgeError, match=message):
            affine(leaf(X), 1, 1).sum().backward()


def test_a_wrong_argument_is_refused_when_it_is_traced(wrapped):
    for function, error, message in (
        (lambda x: wrapped.product(x, x.half()), db.DTypeError, "'y': found dtype float16"),
        (lambda x: wrapped.axpy(1, x[0], x), db.LayoutError, "'x': found 1 dimensions"),
        (lambda x: wrapped.weighted(x, x[:, 0]), db.LayoutError, "'weights': found width"),
        (lambda x: wrapped.add_to(x.T, x.T), db.LayoutError, "'total': .* would be lost"),
    ):
        with pytest.raises(error, match=message):
            make_fx(function, X, tracing_mode="symbolic")
