"""Contracts under `torch.compile`, for `accepts` and for a PyTorch function in `wrap`."""

import sys

import pytest

import dlpack_bridge as db
from tests.support import need, quick_inductor, run_child, since

torch = need("torch")
BACKENDS = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


@pytest.fixture(params=["accepts", "wrap"])
def under(request):
    torch.compiler.reset()
    if request.param == "accepts":
        return lambda function, **specs: db.accepts(**specs)(function)
    return lambda function, **specs: db.wrap(function, "torch", inputs=specs)


def in_memory(x):
    return x.as_strided((x.numel(),), (1,)) + 0


@BACKENDS
def test_a_broadcast_is_not_writable(under, backend):
    function = under(lambda out: out + 1, out=db.Spec(writable=True))
    with pytest.raises(db.LayoutError, match="argument 'out'"):
        torch.compile(function, backend=backend)(torch.ones(3).expand(2, 3))


@pytest.mark.parametrize("transposed", [False, True])
def test_one_graph_serves_all_sizes(under, transposed):
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    specs = {"x": db.Spec("C", dtype="float32", shape=("n", None)), "y": db.Spec(shape=("n",))}
    function = under(lambda x, y, scale: in_memory(x) * y.sum() * scale, **specs)
    run = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for rows, columns in (2, 3), (5, 4), (7, 9):
        x = torch.rand(columns, rows).T if transposed else torch.rand(rows, columns)
        torch.testing.assert_close(run(x, torch.ones(rows), columns), x.flatten() * rows * columns)
    assert len(graphs) == 1


@BACKENDS
def test_a_changed_spec_gets_a_new_graph(under, backend):
    run = torch.compile(lambda f, x: f(x), backend=backend, fullgraph=True)
    x = torch.rand(2, 3)
    for order, expected in ("C", x), ("F", x.T), ("C", x):
        assert torch.equal(run(under(in_memory, x=db.Spec(order)), x), expected.flatten())


def test_a_changed_spec_is_not_served_from_the_disk_caches(tmp_path):
    code = """
        import torch
        def in_memory(x):
            return x.as_strided((6,), (1,)) + 0
        function = db.accepts(x=db.Spec(ORDER))(in_memory)
        x = torch.arange(12.0).reshape(2, 6)[:, ::2]
        print(torch.compile(function, fullgraph=True, options=OPTIONS)(x).int().tolist())
    """
    code = code.replace("OPTIONS", str(quick_inductor() | {"fx_graph_cache": True}))
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "CONDA_PREFIX": sys.prefix}
    assert run_child(code.replace("ORDER", "'C'"), env=env) == "[0, 2, 4, 6, 8, 10]"
    assert run_child(code.replace("ORDER", "'F'"), env=env) == "[0, 6, 2, 8, 4, 10]"


@BACKENDS
def test_an_argument_that_complies_is_the_callers_own(under, backend):
    def add(x, *, out):
        return out.add_(in_memory(x) * out.scale)

    function = under(add, x=db.Spec("C"), out=db.Spec("C", writable=True))
    x, out = torch.rand(3, 2).T, torch.ones(6)
    out.scale = 2
    assert torch.compile(function, backend=backend, fullgraph=True)(x, out=out) is out
    torch.testing.assert_close(out, 1 + 2 * x.flatten())


class Tagged(torch.Tensor):
    pass


def test_each_copy_keeps_its_own_class(under):
    since("torch", 2, 9)  # an older compiler takes no subclass

    def look(x, y):
        return in_memory(x), in_memory(y), isinstance(x, Tagged), isinstance(y, Tagged)

    x = torch.rand(3, 2).T
    function = under(look, x=db.Spec("C"), y=db.Spec("C"))
    found = torch.compile(function, backend="eager", fullgraph=True)(x.as_subclass(Tagged), x + 0)
    assert found[0].tolist() == found[1].tolist() == x.flatten().tolist()
    assert found[2:] == (True, False)


@BACKENDS
def test_a_refusal_can_be_caught_in_the_compiled_code(under, backend):
    since("torch", 2, 9)
    function = under(lambda x: x + 1, x=db.Spec(dtype="float32"))

    def attempt(x):
        try:
            return function(x)
        except db.DTypeError:
            return x - 1

    run = torch.compile(attempt, backend=backend, fullgraph=True)
    assert run(torch.zeros(1).double()).item() == -1
    assert run(torch.zeros(1)).item() == 1


def test_in_a_checkpoint_and_under_vmap(under):
    checkpoint = need("torch.utils.checkpoint").checkpoint
    function = under(lambda x: x.view(-1) ** 2, x=db.Spec("C", shape=(3, 2)))

    def outer(x):
        again = checkpoint(lambda x: function(x.T), x, use_reentrant=False)
        return again + torch.vmap(lambda x: function(x.T))(torch.stack([x, x])).sum(0)

    x = torch.rand(2, 3, requires_grad=True)
    found = torch.compile(outer, backend="aot_eager", fullgraph=True)(x)
    found.sum().backward()
    torch.testing.assert_close((found, x.grad), (3 * x.T.flatten() ** 2, 6 * x))


def test_many_calls_that_break_the_graph_are_all_checked(under):
    """Dynamo gives up on a function after a few compilations, and then tries those it calls."""
    for size in range(1, 20):
        function = under(lambda x, y: in_memory(x), x=db.Spec("C", shape=(size, 2)), y=db.Spec())
        run, x = torch.compile(function, backend="eager"), torch.rand(2, size).T
        assert torch.equal(run(x, db.from_dlpack(x)), x.flatten())
        assert torch.equal(run(x, x), x.flatten())
        with pytest.raises(db.LayoutError, match="argument 'x'"):
            run(torch.zeros(size, 3), x)


def test_a_copy_is_reported_at_the_callers_line_once_the_compiler_is_loaded(under):
    with db.track_copies() as copies:
        under(lambda x: x, x=db.Spec("C"))(torch.zeros(2, 3).T)
    assert [copy.filename for copy in copies] == [__file__]
