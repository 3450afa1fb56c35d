"""A decorated function means what the bare one does, under all that PyTorch can do to it."""

import warnings

import pytest

import dlpack_bridge as db
from tests.frameworks.cases import cases
from tests.support import need, release

torch = need("torch")
forward_ad = need("torch.autograd.forward_ad")
make_fx = need("torch.fx.experimental.proxy_tensor").make_fx
pytestmark = pytest.mark.filterwarnings(
    "error::dlpack_bridge.BridgeWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class Tagged(torch.Tensor):
    pass


class Shedding(torch.Tensor):
    """Operations on it give plain tensors, as with torchvision's images."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def eager(f, x):
    return f(x)


def reverse(f, x):
    return torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0]


def second_order(f, x):
    (first,) = torch.autograd.grad(f(x.requires_grad_()).sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def forward(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x + 1))).tangent


def func_grad(f, x):
    return torch.func.grad(lambda x: f(x).sum())(x)


def func_jvp(f, x):
    return torch.func.jvp(f, (x,), (x + 1,))[1]


def vmap(f, x):
    return torch.vmap(f)(torch.stack([x, x + 1, x - 2]))


def vmap_of_grad_on_the_last_axis(f, x):
    return torch.vmap(torch.func.grad(lambda x: f(x).sum()), -1)(torch.stack([x, x + 1], -1))


def functionalize(f, x):
    return torch.func.functionalize(f)(x)


def jit_trace(f, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return torch.jit.trace(f, x, check_trace=False)(x + 5)


def fx_real(f, x):
    return make_fx(f)(x)(x + 5)


def fx_before_dispatch(f, x):
    return make_fx(f, pre_dispatch=True)(x)(x + 5)


def fx_symbolic(f, x):
    return make_fx(f, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x)(x + 5)


def compiled(f, x):
    torch.compiler.reset()
    return reverse(torch.compile(f, fullgraph=True, backend="aot_eager"), x)


def compiled_for_any_shape(f, x):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, dynamic=True, backend="eager")(x)


def exported(f, x, strict=False):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: f(x)})()
    return torch.export.export(module, (x,), strict=strict).module()(x + 5)


def exported_strictly(f, x):
    return exported(f, x, strict=True)


TRANSFORMS = {
    **dict.fromkeys([eager, reverse, second_order, forward, func_grad, func_jvp], 60),
    **dict.fromkeys([vmap, vmap_of_grad_on_the_last_axis, functionalize, jit_trace], 40),
    **dict.fromkeys([fx_real, fx_before_dispatch, fx_symbolic], 15),
    **dict.fromkeys([compiled, compiled_for_any_shape, exported, exported_strictly], 10),
}


def through_a_view(case, function):
    return lambda base: function(case.view(base))


def weighted_cube(x):
    return x * x * x * (1 + torch.arange(x.numel()).reshape(x.shape))


@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda transform: transform.__name__)
def test_results_and_gradients_are_the_bare_functions(transform):
    for case in cases(TRANSFORMS[transform], transform.__name__):
        found, expected = (
            transform(through_a_view(case, f), torch.tensor(case.base))
            for f in (case.decorated(weighted_cube), weighted_cube)
        )
        assert found.tolist() == expected.tolist(), case


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged, Shedding, torch.nn.Parameter])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_argument_keeps_its_class_attributes_and_place(kind, device, requires_grad):
    for case in cases(40, 1):
        view = case.view(torch.tensor(case.base, device=device))
        x = torch.Tensor._make_subclass(kind, view, requires_grad)
        x.note = "kept"
        with torch.no_grad():
            found = case.decorated(lambda x: x)(x)
        assert (type(found), found.note, found.device) == (kind, "kept", x.device), case
        assert (found.requires_grad, found.dtype, found.shape) == (requires_grad, x.dtype, x.shape)
        assert device == "meta" or found.tolist() == x.tolist()
        case.assert_laid_out(found.shape, found.stride())


@pytest.mark.parametrize("transform", [vmap, func_grad, jit_trace, fx_real, fx_symbolic, exported])
def test_an_order_is_met_under_a_transform(transform):
    for case in cases(10, 2):
        seen = []

        def look(x, seen=seen):
            seen.append(([*map(int, x.shape)], [*map(int, x.stride())]))
            return x + 1

        transform(through_a_view(case, case.decorated(look)), torch.tensor(case.base))
        case.assert_laid_out(*seen[0])


@db.accepts(x=db.Spec("C", dtype="float32", shape=("n", 3)), y=db.Spec(shape=("n",)))
def flat(x, y=None):
    return x.view(-1)


def test_a_compiled_function_gets_its_order_and_its_checks():
    torch.compiler.reset()
    run = torch.compile(flat, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 2, 5:
        x = torch.rand(3, rows).T
        assert run(x, y=torch.ones(rows)).tolist() == x.flatten().tolist()
    for arguments, words in [
        ((torch.ones(2, 3).double(),), "found dtype float64"),
        ((torch.ones(2, 3, 1),), "found 3 dimensions"),
        ((torch.ones(2, 4),), "found shape"),
        ((torch.ones(2, 3), torch.ones(4)), "as before"),
    ]:
        torch.compiler.reset()
        with pytest.raises(Exception, match=words if release("torch") >= (2, 13) else None):
            run(*arguments)
        torch.compiler.reset()
        with pytest.raises(db.BridgeError, match=r"flat\(\) argument"):
            torch.compile(flat, backend="eager")(*arguments)


def test_many_decorated_functions_can_be_compiled():
    torch.compiler.reset()
    for number in range(12):
        f = db.accepts(x=db.Spec(shape=(number,)))(lambda x: x + 1)
        assert (
            torch.compile(f, fullgraph=True, backend="eager")(torch.zeros(number)).sum() == number
        )


def test_a_compiled_function_still_takes_what_is_no_torch_tensor():
    f = db.accepts(x=db.Spec("C"), y=db.Spec("C"))(lambda x, y: x.view(-1) + y.size)
    assert torch.compile(f, backend="eager")(torch.zeros(2, 2).T, b"abc").tolist() == [3] * 4


def test_a_trace_mends_inputs_that_its_example_did_not_need_mended():
    traced = torch.jit.trace(lambda x: flat(x), torch.ones(3, 3))
    x = torch.rand(3, 3).T
    assert traced(x).tolist() == x.flatten().tolist()


@pytest.mark.parametrize("transform", [vmap, func_grad, fx_symbolic, exported])
def test_terms_are_checked_on_a_tracer(transform):
    for terms, error in [
        ({"dtype": "int8"}, db.DTypeError),
        ({"shape": (2, 4)}, db.LayoutError),
        ({"shape": ("n", "n")}, db.LayoutError),
        ({"shape": (..., None, None, None)}, db.LayoutError),
        ({"device": "cuda"}, db.DeviceError),
        ({"order": "F", "writable": True}, db.LayoutError),
        ({"order": "F", "copy": False}, db.CopyRequiredError),
    ]:
        with pytest.raises(error, match="argument 'x'"):
            transform(db.accepts(x=db.Spec(**terms))(lambda x: x * 2), torch.ones(2, 3))


def test_a_large_alignment_keeps_the_gradient():
    leaf = torch.rand(5, requires_grad=True)
    found = db.accepts(x=db.Spec(align=4096))(lambda x: x)(leaf[1:])
    assert found.data_ptr() % 4096 == 0
    (found * 2).sum().backward()
    assert leaf.grad.tolist() == [0, 2, 2, 2, 2]


def test_a_write_through_a_view_reaches_the_caller_and_autograd():
    @db.accepts(out=db.Spec("F", writable=True))
    def double(out):
        out.mul_(2)

    leaf = torch.ones(3, 1, requires_grad=True)
    out = leaf + 0
    double(out)
    out.sum().backward()
    assert out.tolist() == leaf.grad.tolist() == [[2]] * 3
