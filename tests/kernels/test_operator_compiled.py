"""A declared kernel under `torch.compile` and `torch.export`."""

import sys

import pytest

import dlpack_bridge as db
from tests.kernels import building
from tests.kernels.test_operator import WEIGHTS, X, leaf, torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", sys.prefix)  # the Inductor of conda's 2.5 reads it
    torch.compiler.reset()


def test_inductor_with_dynamic_shapes(wrapped):
    affine, weighted, add_to = wrapped.affine, wrapped.weighted, wrapped.add_to

    def ours(x, weights, total):
        y, sums = weighted(affine(x.T.sin(), 2, b=x.shape[0]).T, weights)
        add_to(y.detach(), total)
        inner = (x.detach() + 1).T.contiguous()
        add_to(x.detach().T, inner)
        return (weighted(y)[0] * sums[:, None] + inner.T).sum()

    def native(x, weights, total):
        y = (2 * x.sin() + x.shape[0]) * weights
        total += y.detach()
        return (y * y.sum(-1, keepdim=True) + 2 * x.detach() + 1).sum()

    compiled = torch.compile(ours, dynamic=True, fullgraph=True)
    for count, shape in enumerate([(4, 3), (5, 7)]):
        x, weights, found = torch.rand(shape), torch.rand(shape[1]), []
        for function in compiled, native:
            args = leaf(x), leaf(weights), torch.ones(shape)
            with torch._dynamo.config.patch(error_on_recompile=bool(count)):
                result = function(*args)
            found.append((result, torch.autograd.grad(result, args[:2]), args[2]))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_inductor_supplies_the_layout(wrapped):
    orders = {"c_order": (0, 1, 2, 3), "f_order": (3, 2, 1, 0), "channels_last": (0, 2, 3, 1)}
    functions = [getattr(wrapped, name) for name in orders]

    def run(base):
        x = (base + 1).permute(1, 3, 0, 2)
        return [(y * 2, seen) for y, seen in (function(x) for function in functions)]

    base, compiled = torch.arange(120.0).reshape(5, 2, 4, 3), torch.compile(run, fullgraph=True)
    x = (base + 1).permute(1, 3, 0, 2)
    for (y, seen), order in zip(compiled(base), orders.values(), strict=True):
        assert y.equal(2 * x)
        assert seen.ravel().equal(x.permute(order).ravel())
    with db.track_copies() as copies:
        compiled(base)
    assert len(copies) <= 1  # for the alignment of f_order


def test_numbers_and_transforms_in_a_graph(wrapped):
    affine = wrapped.affine
    scaled = torch.compile(affine, dynamic=True, fullgraph=True, backend="aot_eager")
    for a in 2.5, -1.0, 3, 4:
        assert scaled(X, a, 1).equal(a * X + 1)
    slopes = torch.func.vmap(torch.func.grad(lambda x: (affine(x, 2, 1) * x).sum()))
    assert torch.compile(slopes, fullgraph=True, backend="aot_eager")(X).equal(4 * X + 1)


def test_a_state_and_writes_to_views_in_a_graph(wrapped):
    accumulate, add_to = wrapped.accumulate, wrapped.add_to

    def step(x, totals):
        y = accumulate(x, totals[1:])
        add_to(totals[1:], totals[:-1])
        return y.relu_().sum()

    found = []
    for function in step, torch.compile(step, fullgraph=True, backend="aot_eager"):
        x, totals = leaf(X), torch.zeros(3, 3)
        function(x, totals).backward()
        found.append((x.grad, totals))
    expected = torch.full_like(X, 3), torch.stack([X[0], X[0] + X[1], X[1]])
    torch.testing.assert_close(found, [expected] * 2)


def test_a_wrong_argument_is_named(wrapped):
    product = wrapped.product

    def wrong(x):
        return product(x, x.half())

    with pytest.raises(Exception, match=r"product\(\) argument 'y': found dtype float16"):
        torch.compile(wrong, fullgraph=True, backend="eager")(X)
    with pytest.raises(db.DTypeError, match="argument 'y'"):
        torch.compile(wrong, backend="eager")(X)


def test_forward_mode_is_never_zero(wrapped):
    affine, forward_ad = wrapped.affine, torch.autograd.forward_ad
    compiled = torch.compile(lambda x: affine(x, 2, 1), backend="aot_eager")
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(compiled(forward_ad.make_dual(X, X))).tangent.equal(2 * X)


@pytest.mark.parametrize("strict", [False, True])
def test_export(wrapped, strict):
    weighted = wrapped.weighted

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(WEIGHTS.clone())

        def forward(self, x):
            return weighted(x.T, self.weights)[1]

    shapes = ({1: torch.export.Dim("rows")},)
    program = torch.export.export(
        Model(), (torch.ones(3, 4),), dynamic_shapes=shapes, strict=strict
    )
    assert weighted.operator() in [node.target for node in program.graph.nodes]
    x = leaf(X.T)
    sums = program.module()(x)
    torch.testing.assert_close(sums, X @ WEIGHTS)
    assert torch.autograd.grad(sums.sum(), x)[0].equal(WEIGHTS[:, None].expand(3, 2))


IN_ANOTHER_PROCESS = """
import os, pathlib
folder = pathlib.Path({folder!r})
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
import torch

def vjp(dy, y, x, a, b):
    return affine(dy, a * later(), 0), None, None

affine = db.wrap(door.affine, returns=lambda x, a, b: x, vjp=vjp)
later = lambda: {factor}  # no digest can see this

class Model(torch.nn.Module):
    def forward(self, x):
        return affine(x, 2, 1)

x = torch.ones(2, requires_grad=True)
if not (saved := folder / "model.pt2").exists():
    torch.export.save(torch.export.export(Model(), (x.detach(),)), saved)
loaded = torch.export.load(saved).module()
print(loaded(x).tolist())
for model in Model(), loaded:
    y = torch.compile(model, fullgraph=True)(x)
    print(torch.autograd.grad(y, x, torch.ones(2))[0].tolist())
"""


def test_another_process_loads_an_export_and_gets_no_cached_gradient(kernels, tmp_path):
    for factor in 1, 3:
        code = IN_ANOTHER_PROCESS.format(folder=str(tmp_path), factor=factor)
        printed = building.run_with(kernels, code).splitlines()
        assert printed == ["[3.0, 3.0]", *[str([2.0 * factor] * 2)] * 2]


def test_a_changed_vjp_changes_the_operators_name(kernels):
    def name_for(source):
        scope = {"__name__": "script"}
        exec(source, scope)
        wrapper = db.wrap(kernels.doubled, returns=abs, vjp=scope["vjp"])
        return wrapper.operator().name().split("::doubled_")[1].split("_")[0]

    source = "K = 2\ndef by(dy, k=1): return dy * K * k\nvjp = lambda dy, y, x: by(dy)"
    changes = ("K = 2", "K = 3"), ("k=1", "k=2"), ("K * k", "K / k"), ("x: by(dy)", "x: by(y)")
    names = [name_for(source), *(name_for(source.replace(*change)) for change in changes)]
    assert len({*names}) == len(names)
    assert name_for(f"\n\n{source}") == names[0]
