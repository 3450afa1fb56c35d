"""A drawn function, container and stack of transforms, beside the function written natively.

DLPACK_BRIDGE_SEEDS=1000:3000 draws other cases.
"""

import collections
import dataclasses
import functools
import os
import random
import types

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.layers import LAYERS, functional, state_in_jax
from tests.functions.sides import Jax, Torch, jax, jnp, torch
from tests.support import need

SEEDS = range(*map(int, os.environ.get("DLPACK_BRIDGE_SEEDS", "0:70").split(":")))
X, W = np.float32([0.3, -0.7, 1.1, 0.5]), np.float32([0.9, 0.4, -0.6, 1.2])
Pair = collections.namedtuple("Pair", "x w")


@dataclasses.dataclass
class Record:
    x: object
    w: object


def by_key(box):
    return box["x"], box["w"]


def by_name(box):
    return box.x, box.w


# How to make it, how to read it, and how to change it, if that can be done.
CONTAINERS = {
    "tuple": (lambda x, w: (x, w), tuple, None),
    "named tuple": (Pair, tuple, None),
    "list": (lambda x, w: [x, w], lambda box: box[:2], lambda box, y: box.append(y)),
    "dict": (lambda x, w: {"x": x, "w": w}, by_key, lambda box, y: box.update(y=y)),
    "UserDict": (lambda x, w: collections.UserDict(x=x, w=w), by_key, lambda b, y: b.update(y=y)),
    "dataclass": (Record, by_name, lambda box, y: setattr(box, "w", y)),
    "namespace": (
        lambda x, w: types.SimpleNamespace(x=x, w=w),
        by_name,
        lambda box, y: setattr(box, "y", y),
    ),
    "nested": (
        lambda x, w: {"x": [Record(x, w)], "w": "text"},
        lambda box: by_name(box["x"][0]),
        lambda box, y: box["x"].append(y),
    ),
}


def total(box):
    """Of every tensor in it, so that a change to it shows."""
    if isinstance(box, str):
        return 0
    if hasattr(box, "shape"):
        return box
    if isinstance(box, list | tuple):
        return sum(map(total, box))
    return total([*(box if hasattr(box, "values") else vars(box)).values()])


def by_autograd(f):
    def gradient(x):
        leaf = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad((f(leaf) ** 2).sum(), leaf, create_graph=x.requires_grad)[0]

    return gradient


def by_duals(f):
    def tangent(x):
        forward = torch.autograd.forward_ad
        with forward.dual_level():
            return forward.unpack_dual(f(forward.make_dual(x, x.cos()))).tangent

    return tangent


def shared_transforms(side):
    xp = side.xp
    return {
        "grad": lambda f: side.grad(lambda x: (f(x) ** 2).sum()),
        "jvp": lambda f: lambda x: side.jvp(f, (x,), (xp.cos(x),))[1],
        "jacfwd": lambda f: lambda x: side.jacfwd(f)(x)[0],
        "jacrev": lambda f: lambda x: side.jacrev(f)(x)[1],
        "vmap": lambda f: lambda x: side.vmap(f)(xp.stack([x, x * x])).sum(0),
    }


# Each turns a function from 4 values to 4 into another.
TRANSFORMS = {
    "jax": shared_transforms(Jax())
    | {
        "jit": jax.jit,
        "checkpoint": jax.checkpoint,
        "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c) / 2, None), x, length=2)[0],
        "cond": lambda f: lambda x: jax.lax.cond(x[0] < 100, f, jnp.sin, x),
    },
    "torch": shared_transforms(Torch())
    | {
        "autograd": by_autograd,
        "duals": by_duals,
        "checkpoint": lambda f: functools.partial(
            need("torch.utils.checkpoint").checkpoint, f, use_reentrant=False
        ),
        "compile": lambda f: torch.compile(f, backend="aot_eager"),
    },
}
# The stacks under which the function runs once, as it does when it is called directly.
ONCE = {
    "jax": [[], ["grad"], ["jvp"], ["jacfwd"], ["jacrev"]],
    "torch": [[], ["autograd"]],
}


@dataclasses.dataclass
class Case:
    """`function` and `native` take a container. `refusal` is what a rule says of a trace."""

    function: object
    native: object
    refusal: str | None = None
    check: object = lambda ran_once: None  # of the user's objects, afterwards
    key: object = None
    draws: int = 0  # from PyTorch's global generator, in one run


def pure(callee, caller, container):
    def write(xp):
        def f(box):
            x, w = container[1](box)
            return xp.tanh(x * w) + xp.sin(x).sum() * w

        return f

    return Case(write(callee.xp), write(caller.xp))


def caching(callee, caller, container):
    table = functools.cache(lambda: callee.xp.arange(4.0) / 4)

    def check(ran_once):
        assert type(table()) is type(callee.array(X))
        assert table().tolist() == [0, 0.25, 0.5, 0.75]

    def write(xp, table):
        return lambda box: xp.sin(container[1](box)[0] * (1 + table()))

    native = write(caller.xp, lambda: caller.xp.arange(4.0) / 4)
    return Case(write(callee.xp, table), native, check=check)


def changing_a_container(callee, caller, container):
    def write(xp):
        def f(box):
            x, w = container[1](box)
            if container[2]:
                container[2](box, xp.sin(x * w))
            return x * x

        return f

    refusal = "Return the container" if container[2] else None
    return Case(write(callee.xp), write(caller.xp), refusal)


def with_numpys_noise(callee, caller, container):
    def write(side):
        generator = np.random.default_rng(0)
        return lambda box: container[1](box)[0] ** 2 * side.array(generator.random(4, np.float32))

    return Case(write(callee), write(caller), "generator of its own")


def writing_an_argument(callee, caller, container):
    def f(box):
        x, w = container[1](box)
        return x.mul_(2).sin() * w.add_(1)

    def native(box):
        x, w = container[1](box)
        return jnp.sin(2 * x) * (w + 1)

    return Case(f, native)


def dropout(callee, caller, container, key=None):
    def f(box):
        return torch.nn.functional.dropout(container[1](box)[0].exp(), 0.25)

    if key is None:
        with torch.random.fork_rng():
            mask = torch.nn.functional.dropout(torch.ones(4), 0.25)
    else:
        mask = db.wrap(f, "torch").with_key(key)(container[0](0 * X, W))
    mask = np.asarray(mask)
    refusal = None if key is not None else "with_key"
    native = lambda box: jnp.exp(container[1](box)[0]) * mask  # noqa: E731
    return Case(f, native, refusal, key=key, draws=int(key is None))


def keyed_dropout(*arguments):
    return dropout(*arguments, jax.random.key(7))


def counting(callee, caller, container):
    count = torch.zeros(())

    def check(ran_once):
        assert count == int(ran_once)

    def f(box):
        return container[1](box)[0] ** 2 * count.add_(1)

    return Case(f, lambda box: container[1](box)[0] ** 2, "not its argument", check)


def accumulating(callee, caller, container):
    state = types.SimpleNamespace(total=torch.ones(4))

    def check(ran_once):
        assert type(state.total) is torch.Tensor
        # Outside `jit` the first run is a real one, and the second is refused.
        allowed = [1 + X] if ran_once else [1 + X, 1 + 0 * X]
        assert any(np.allclose(state.total.detach(), each) for each in allowed)

    def f(box):
        state.total = state.total + container[1](box)[0]
        return state.total**2

    return Case(f, lambda box: (1 + container[1](box)[0]) ** 2, "earlier run", check)


def layer(name, is_functional, callee, caller, container):
    make, apply, in_jax = LAYERS[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = make()
    before = state_in_jax(module)
    updates = name == "batch norm" and not is_functional

    def check(ran_once):
        for key, x in module.state_dict().items():
            assert (updates and ran_once) or np.array_equal(x, before[key])
        assert all(x.grad is None for x in module.parameters())
        assert {type(x) for x in [*vars(module).values()] if torch.is_tensor(x)} <= {torch.Tensor}

    def scaled(state, w):
        return {key: x * w[0] if "weight" in key else x for key, x in state.items()}

    def f(box):
        x, w = container[1](box)
        if not is_functional:
            return apply(module, x * w)
        state = {key: x.clone() for key, x in module.state_dict().items()}
        return functional(module, apply)(scaled(state, w), x * w)

    def native(box):
        x, w = container[1](box)
        return in_jax(scaled(before, w) if is_functional else before, x * w)

    return Case(f, native, "not its argument" if updates else None, check)


EITHER = [pure, caching, changing_a_container, with_numpys_noise]
OF_TORCH = [writing_an_argument, dropout, keyed_dropout, counting, accumulating]


def pytorch_allows(stack):
    """Whether PyTorch runs it on a function of its own. The innermost transform comes first."""
    functional = {"grad", "jvp", "jacfwd", "jacrev", "vmap"}
    for at, name in enumerate(stack):
        inside, outside = {*stack[:at]}, stack[at + 1 :]
        if name not in functional and functional & {*outside}:
            return False
        if name == "duals" and (inside - {"vmap", "grad", "jacrev"} or outside):
            return False
        if name == "checkpoint" and inside - {"vmap", "checkpoint"}:
            return False
        if name == "compile" and (inside - {"vmap", "checkpoint"} or outside not in ONCE["torch"]):
            return False
    return True


def draw(seed, caller):
    rng = random.Random(f"{caller.name} {seed}")
    kind = rng.choice(EITHER + OF_TORCH if caller.name == "jax" else EITHER)
    if caller.name == "jax" and rng.random() < 0.35:
        kind = functools.partial(layer, rng.choice(sorted(LAYERS)), rng.random() < 0.5)
    names, count = sorted(TRANSFORMS[caller.name]), rng.choice([0, 1, 1, 2, 2, 3, 3])
    stack = rng.choices(names, k=count)
    while caller.name == "torch" and not pytorch_allows(stack):
        stack = rng.choices(names, k=count)
    return kind, rng.choice(sorted(CONTAINERS)), stack


def outcome(function, container, caller, stack, sees_the_container):
    def f(x):
        box = container[0](x * 1, caller.xp.cos(x) * caller.array(W))
        y = function(box)
        return y + total(box) if sees_the_container else y

    for name in stack:
        f = TRANSFORMS[caller.name][name](f)
    return caller.read(f(caller.array(X)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("caller", [Jax(), Torch()], ids=["jax", "torch"])
def test_it_gives_the_native_result_or_the_error_of_a_rule(caller, seed):
    callee = Torch() if caller.name == "jax" else Jax()
    kind, name, stack = drawn = draw(seed, caller)
    print(drawn)
    if "compile" in stack:
        torch.compiler.reset()
    torch.manual_seed(seed)
    case, container = kind(callee, caller, CONTAINERS[name]), CONTAINERS[name]
    arguments = container, caller, stack, kind is changing_a_container
    expected = outcome(case.native, *arguments)
    wrapped = db.wrap(case.function, callee.name)
    wrapped = wrapped if case.key is None else wrapped.with_key(case.key)
    states = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    runs_once = stack in ONCE[caller.name]
    try:
        found = outcome(wrapped, *arguments)
    except Exception as error:
        if runs_once or not case.refusal or case.refusal not in str(error):
            raise
    else:
        # A lone `vmap` runs it once for each element, and PyTorch may break its graph.
        may_pass = caller.name == "torch" or (kind is with_numpys_noise and {*stack} == {"vmap"})
        assert runs_once or may_pass or not case.refusal
        if runs_once or kind is not with_numpys_noise:
            scale = 1 + np.abs(expected).max()
            np.testing.assert_allclose(found / scale, expected / scale, atol=2e-3, equal_nan=False)
    case.check(runs_once)
    now = torch.get_rng_state()
    torch.set_rng_state(states[0])
    for _ in range(case.draws * runs_once):
        torch.nn.functional.dropout(torch.ones(4), 0.25)
    assert torch.equal(now, torch.get_rng_state())
    assert np.array_equal(np.random.get_state()[1], states[1])
    assert random.getstate() == states[2]
