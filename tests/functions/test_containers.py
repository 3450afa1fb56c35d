"""A change to a container that is an argument, and who the caller is."""

import collections
import dataclasses
import types

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.sides import VALUES, jax, jnp, torch, ways
from tests.support import release, since

STAGES = {"jit": jax.jit, "vmap": jax.vmap}


def step(x, cache):
    cache["k"] = cache["k"] + x if "k" in cache else x * 1
    return cache["k"] * 1


@pytest.mark.parametrize("callee", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("caller", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_a_cache_grows(caller, callee, kind):
    f, x, cache = db.wrap(step, callee), db.convert(np.ones(1, "f"), caller), kind()
    assert [f(x, cache).tolist() for _ in range(3)] == [[1], [2], [3]]
    assert (type(cache["k"]), cache["k"].tolist()) == (type(x), [3])


@ways("autograd", "jax")
@pytest.mark.parametrize("returns", [None, lambda x, cache: x])
def test_a_gradient_flows_through_a_cache(way, returns):
    def loss(x):
        cache = {}
        for _ in range(3):
            way.wrap(step, returns=returns)(x, cache=cache)
        return (cache["k"] ** 2).sum()

    x = way.caller.array(VALUES)
    way.assert_same(way.caller.grad(loss)(x), 18 * x)


def test_every_kind_of_change():
    @dataclasses.dataclass
    class State:
        x: object
        rows: list
        steps: int = 0

    def f(state, queue, names):
        state.steps, state.x, state.note = 1, state.x + 1, "new"
        state.rows.append(state.rows.pop(0) * 2)
        queue.append(queue[0] * 3)
        del names.gone

    x, y = torch.ones(1), torch.zeros(1)
    state, queue = State(x, rows := [x, y]), collections.deque([x, y], 2)
    names = types.SimpleNamespace(kept=x, gone=y)
    db.wrap(f, "numpy")(state, queue, names)
    assert (state.steps, state.x.tolist(), state.note, x.tolist()) == (1, [2], "new", [1])
    assert state.rows is rows
    assert [each.tolist() for each in (*rows, *queue)] == [[0], [2], [0], [3]]
    assert ([*vars(names)], names.kept is x, queue.maxlen) == (["kept"], True, 2)


def test_a_tensor_of_a_third_framework_is_replaced_by_one_of_its_kind():
    cache = {"k": jnp.ones(1)}
    db.wrap(step, "numpy")(torch.ones(1), cache)
    assert isinstance(cache["k"], jax.Array)
    assert cache["k"].tolist() == [2]


@pytest.mark.parametrize("start", [{}, {"k": np.ones(3, "f")}], ids=["empty", "filled"])
@pytest.mark.parametrize("stage", ["jit", "vmap", "torch.func", "compile"])
def test_under_a_trace_it_must_be_returned(stage, start):
    callee, caller = ("torch", "jax") if stage in STAGES else ("jax", "torch")
    stages = STAGES | {
        "torch.func": lambda f: lambda x: torch.func.vjp(f, x)[0],
        "compile": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    }
    x, cache = db.convert_tree((VALUES, dict(start)), caller)
    f, before = db.wrap(step, callee), dict(cache)
    with pytest.raises(Exception, match=r"changed its argument 1.*Return the container"):
        stages[stage](lambda x: f(x, cache))(x)
    cured = db.wrap(lambda x, cache: (step(x, cache), cache)[1], callee)
    found = stages[stage](lambda x: cured(x, cured(x, cache))["k"])(x)
    assert found.tolist() == (2 * VALUES + start.get("k", 0)).tolist()
    assert [*map(id, cache.values())] == [*map(id, before.values())]


@pytest.mark.parametrize("callee", ["jax", "torch"])
@pytest.mark.parametrize("inputs", [None, db.Spec("F")])
def test_a_compiled_call_changes_it_as_an_eager_one_does(callee, inputs):
    if inputs and callee == "torch":
        since("torch", 2, 9)  # an older compiler passes on the error that says to return it
    torch.compiler.reset()
    f, x = db.wrap(step, callee, inputs=inputs if callee == "torch" else None), torch.ones(2, 2)
    compiled, cache = torch.compile(lambda x, cache: f(x, cache), backend="aot_eager"), {"k": 0 * x}
    assert [compiled(x, cache)[0, 0] for _ in range(3)] == [1, 2, 3]


def test_a_log_without_tensors_is_written_under_a_trace_too():
    log = []
    f = db.wrap(lambda x, log: log.append("ran") or x, "torch", returns=lambda x, log: x)
    jax.jit(lambda x: f(x, log))(VALUES).block_until_ready()
    assert log == ["ran"]


@ways("autograd", "autograd of jitted", "func", "jax", "jit")
def test_the_caller_is_the_one_whose_tensor_is_followed(way):
    state, x = {"w": way.callee.array(VALUES)}, way.caller.array(VALUES)
    f = way.wrap(lambda state, other, x: (state["w"] * other * x).sum())
    way.assert_same(way.caller.grad(lambda x: f(state, VALUES, x))(x), x * x)
    assert isinstance(f(state, VALUES, x), way.callee.type)


def test_a_tracer_outranks_a_modules_parameters():
    module = torch.nn.Linear(3, 1)
    f = db.wrap(lambda weights, x: torch.func.functional_call(module, weights, x).sum(), "torch")
    found = jax.jit(jax.grad(lambda x: f(dict(module.named_parameters()), x)))(VALUES)
    assert found.tolist() == module.weight.tolist() * 2


def test_the_followed_tensor_decides_under_vmap_and_the_compiler():
    f, w = db.wrap(lambda w, x: w * x, "jax"), jnp.asarray(VALUES[0])
    x = torch.tensor(VALUES, requires_grad=True)
    assert torch.vmap(lambda row: f(w, row))(x.detach()).tolist() == (VALUES[0] * VALUES).tolist()
    fullgraph = release("torch") >= (2, 9)
    torch.compile(lambda x: f(w, x), fullgraph=fullgraph, backend="aot_eager")(x).sum().backward()
    assert x.grad.tolist() == [VALUES[0].tolist()] * 2
    assert isinstance(torch.compile(lambda x: f(w, x), backend="aot_eager")(x.detach()), jax.Array)


@pytest.mark.parametrize("stage", ["eager", "jitted", "compiled"])
def test_wide_integers_name_the_keyword_that_wrap_has(stage):
    function = jax.jit(jnp.take) if stage == "jitted" else lambda x, rows: x[rows]

    def call(**keywords):
        f = db.wrap(function, "jax", **keywords)
        f = torch.compile(f, backend="aot_eager") if stage == "compiled" else f
        return f(torch.arange(3.0, requires_grad=True), torch.tensor([2]))

    with pytest.raises(db.DTypeError, match=r"argument 1: .*narrow=True") as caught:
        call()
    assert "dtype=" not in str(caught.value)
    assert call(narrow=True).tolist() == [2]
