"""A call under `torch.compile` gives what it gives eagerly, and leaves nothing behind."""

import collections
import dataclasses
import gc
import sys
import types
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.sides import VALUES, jax, jnp, torch
from tests.functions.test_options import sine_and_cosine
from tests.support import need, quick_inductor, run_child, since

BACKENDS = pytest.mark.parametrize("backend", ["eager", "aot_eager"])
X = torch.tensor(VALUES)
WRITTEN = {"out": db.Spec(writable=True)}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **keywords):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | keywords)


@dataclasses.dataclass
class Image:
    pixels: object

    def __post_init__(self):
        self.pixels = self.pixels / 255


@pytest.mark.parametrize(
    ("function", "argument", "read"),
    [
        (lambda image: image.pixels, Image, lambda y: y),
        (Image, lambda x: x, lambda image: image.pixels),
        (lambda x: types.SimpleNamespace(y=x * 2), lambda x: x, lambda names: names.y),
        (lambda batch: batch["x"] * 2, lambda x: collections.UserDict(x=x), lambda y: y),
    ],
    ids=["__post_init__ in", "__post_init__ out", "namespace", "UserDict"],
)
def test_containers_are_as_eagerly(function, argument, read):
    f = db.wrap(function, "jax")

    def outer(x):
        return read(f(argument(x))) + 1

    torch.testing.assert_close(compiled(outer, fullgraph=False)(X), outer(X))


def test_a_jax_array_in_a_namespace_changes_between_calls():
    f = db.wrap(lambda x, state: x * state.scale, "jax")
    run, state = compiled(lambda x, state: f(x, state), fullgraph=False), types.SimpleNamespace()
    for scale in 1.0, 2.0, 3.0:
        state.scale = jnp.asarray(scale)
        assert torch.equal(run(X, state), X * scale)


def fill(x, out):
    db.convert(out, "numpy")[...] = db.convert(x, "numpy") * 2


@BACKENDS
@pytest.mark.parametrize("callee", ["numpy", "paddle"])
@pytest.mark.parametrize("has_result", [False, True])
def test_a_write_works_only_if_it_is_declared(backend, callee, has_result):
    need(callee)
    torch.compiler.reset()

    def function(x, out):
        fill(x, out)
        return x if has_result else None

    def step(**keywords):
        f = db.wrap(function, callee, returns=lambda x, out: x if has_result else None, **keywords)

        def outer(x, out):
            f(x + 1, out[1:].T)
            return out + 1

        return compiled(outer, backend)

    out = torch.zeros(4, 2)
    with pytest.raises(Exception, match=r"Spec\(writable=True\)"):
        step()(X, out)
    assert not out.any()
    found = step(inputs=WRITTEN)(X, out)
    assert torch.equal(out[1:].T, 2 * X + 2)
    assert torch.equal(found, out + 1)


def test_a_write_to_a_tensor_with_a_gradient_is_refused():
    f = db.wrap(fill, "numpy", inputs=WRITTEN, returns=lambda x, out: None)
    with pytest.raises(Exception, match="have the function return its result"):
        compiled(lambda x: f(x.detach(), x * 2))(X.clone().requires_grad_())


def test_writes_under_inductor():
    code = """
        import torch
        def fill(x, out):
            out[...] = x * 2
        def step(**keywords):
            f = db.wrap(fill, "numpy", returns=lambda x, out: None, **keywords)
            return torch.compile(lambda x, out: f(x, out), fullgraph=True, options=OPTIONS)
        x, out = torch.ones(2), torch.zeros(2)
        try:
            step()(x, out)
        except Exception as error:
            print("Spec(writable=True)" in str([error, *getattr(error, "__notes__", ())]))
        step(inputs={"out": db.Spec(writable=True)})(x, out)
        print(out.tolist())
    """
    code = code.replace("OPTIONS", str(quick_inductor()))
    assert run_child(code, env={"CONDA_PREFIX": sys.prefix}).split("\n") == [
        "True",
        "[2.0, 2.0]",
    ]


@BACKENDS
def test_a_given_gradient(backend):
    sine, x = sine_and_cosine()[0], X.clone().requires_grad_()
    compiled(lambda x: sine(x * 2, scale=3), backend)(x).sum().backward()
    torch.testing.assert_close(x.grad, 6 * torch.cos(2 * X))


def test_an_exported_program_keeps_a_given_gradient():
    sine, x = sine_and_cosine()[0], X.clone().requires_grad_()

    class Model(torch.nn.Module):
        def forward(self, x):
            return sine(x)

    torch.export.export(Model(), (X * 0,), strict=False).module()(x).sum().backward()
    torch.testing.assert_close(x.grad, X.cos())


@pytest.mark.parametrize("kind", ["numpy", "jax", "jitted"])
def test_one_compilation_serves_every_size(kind):
    def returns(x):
        return {"sums": x[:, 0], "twice": x.new_empty(2 * x.shape[0], x.shape[1])}

    def vjp(seeds, result, x):
        return 2 * x * seeds["sums"][:, None] + sum(seeds["twice"].chunk(2))

    def function(x):
        xp = np if kind == "numpy" else jnp
        return {"sums": (x * x).sum(1), "twice": xp.concatenate([x, x])}

    if kind == "numpy":
        f = db.wrap(function, "numpy", returns=returns, vjp=vjp)
    else:
        f = db.wrap(jax.jit(function) if kind == "jitted" else function, "jax", returns=returns)
    backend = need("torch._dynamo.testing").CompileCounterWithBackend("aot_eager")
    run = compiled(lambda x: sum(y.sum() for y in f(x).values()), backend, dynamic=True)
    for size in range(4, 13):
        x = torch.rand(size, 3, requires_grad=True)
        (y := run(x)).backward()
        torch.testing.assert_close((y, x.grad), ((x * x + 2 * x).sum(), 2 * x + 2))
    assert backend.frame_count == 1


def test_a_batch_of_any_size():
    f = torch.vmap(db.wrap(np.sin, "numpy", returns=lambda x: x, batched=True))
    run = compiled(f, dynamic=True)
    for size in 4, 5, 6:
        torch.testing.assert_close(run(x := torch.rand(size, 3)), x.sin())


def test_an_exported_program_with_any_size_and_in_forward_mode():
    f, forward = db.wrap(jnp.sin, "jax", returns=lambda x: x), torch.autograd.forward_ad

    class Model(torch.nn.Module):
        def forward(self, x):
            return f(x)

    sizes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Model(), (torch.ones(4, 3),), dynamic_shapes=sizes, strict=False)
    with forward.dual_level():
        found = forward.unpack_dual(program.module()(forward.make_dual(X, X)))
    torch.testing.assert_close((*found,), (X.sin(), X.cos() * X))


@BACKENDS
def test_forward_mode_breaks_the_graph(backend):
    since("torch", 2, 9)
    f = db.wrap(jnp.sin, "jax")
    run = compiled(lambda x: torch.func.jvp(f, (x,), (x,))[1], backend, fullgraph=False)
    torch.testing.assert_close(run(X), X.cos() * X)


def test_calls_on_meta_tensors_leave_nothing():
    def count_after(calls):
        for _ in range(calls):
            f(torch.empty(2, device="meta"))
        gc.collect()
        return sum(type(x).__name__ == "Crossing" for x in gc.get_objects())

    f = db.wrap(lambda x: x + 1, "jax")
    assert count_after(1) == count_after(20)


@BACKENDS
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("box", [list, collections.namedtuple("Box", "w")._make])
def test_a_jax_array_is_freed_but_not_before_the_backward_pass(backend, jitted, box):
    since("torch", 2, 9)
    function = lambda x, box: x * x * box[0]  # noqa: E731
    f = db.wrap(jax.jit(function) if jitted else function, "jax")
    run = compiled(lambda x, box: f(x, box), backend)
    for scale in 2.0, 3.0:
        x, w = X.clone().requires_grad_(), jnp.full(3, scale)
        y, reference = run(x, box([w])), weakref.ref(w)
        del w
        gc.collect()
        y.sum().backward()
        assert torch.equal(x.grad, 2 * scale * X)
        del y
        gc.collect()
        assert reference() is None
