"""A call gives the same result and copies whether its tensor is imported or stays where it is.

Each framework has a plain tensor, which is imported, and one with state that an import would lose.
The oracle for values and layouts is NumPy.
"""

import contextlib
import random

import numpy as np
import pytest

import dlpack_bridge as db
from tests.exchange.agreement import draw_keywords
from tests.support import need


def draw_view(rng):
    """A base array, and the permutation and slices that make a view of it."""
    shape = [rng.choice([1, 2, 3, 4]) for _ in range(rng.choice([1, 2, 2, 3, 3]))]
    base = (np.arange(np.prod(shape)) % 7).astype(rng.choice(["f4", "f2"])).reshape(shape)
    axes = rng.sample(range(base.ndim), base.ndim)
    return base, axes, tuple(slice(None, None, rng.choice([1, 1, 2])) for _ in shape)


@contextlib.contextmanager
def torch_pair(base, axes, index):
    torch = need("torch")
    yield [torch.tensor(base, requires_grad=on).permute(axes)[index] for on in (False, True)]


@contextlib.contextmanager
def dual_pair(base, axes, index):
    torch, forward_ad = need("torch"), need("torch.autograd.forward_ad")
    plain, primal = (torch.tensor(base).permute(axes)[index] for _ in range(2))
    with forward_ad.dual_level():
        yield plain, forward_ad.make_dual(primal, primal + 1)


@contextlib.contextmanager
def masked_pair(base, axes, index):
    yield [x.transpose(axes)[index] for x in (base, np.ma.array(base, mask=False))]


@contextlib.contextmanager
def paddle_pair(base, axes, index):
    paddle, base = need("paddle"), base.astype("f4")  # it has few kernels for float16
    yield [paddle.to_tensor(base, stop_gradient=on).transpose(axes)[index] for on in (True, False)]


@contextlib.contextmanager
def tensorflow_pair(base, axes, index):
    tf = need("tensorflow")
    plain, watched = (tf.constant(base.transpose(axes)[index]) for _ in range(2))
    with tf.GradientTape() as tape:
        tape.watch(watched)
        yield plain, watched


def memory_of(x):
    return db.convert(np.asarray(x) if isinstance(x, np.ndarray) else x, db.Tensor, detach=True)


def outcome(call, x, expected, keywords):
    with db.track_copies() as copies:
        try:
            result = call(x)
        except db.BridgeError as error:
            return type(error)
    found, order = np.asarray(memory_of(result)), keywords["order"]
    assert found.tolist() == expected.tolist()
    assert found.dtype == (keywords.get("dtype") or np.asarray(memory_of(x)).dtype)
    assert type(result) is type(x)
    if order not in (None, "dense"):
        axes = {"C": range(found.ndim), "F": range(found.ndim)[::-1]}.get(order, order)
        assert found.transpose(axes).flags.c_contiguous
    is_shared = np.shares_memory(found, np.asarray(memory_of(x)))
    assert is_shared == (not copies)
    return is_shared, [copy.nbytes for copy in copies]


def by_convert(keywords):
    def call(x):
        foretold = db.explain(x, x, **keywords).action
        with db.track_copies() as copies:
            try:
                result = db.convert(x, x, **keywords)
            except db.BridgeError:
                assert foretold == "refuse"
                raise
        assert foretold == ("copy" if copies else "share")
        return result

    return call


def by_accepts(keywords):
    del keywords["dtype"], keywords["assume_no_writes"]
    return db.accepts(x=db.Spec(**keywords))(lambda x: x)


@pytest.mark.parametrize("door", [by_convert, by_accepts])
@pytest.mark.parametrize("pair", [torch_pair, dual_pair, masked_pair, paddle_pair, tensorflow_pair])
def test_imported_or_not(pair, door):
    kinds = set()
    for seed in range(150):
        rng = random.Random(seed)
        base, axes, index = draw_view(rng)
        keywords = {"copy": rng.choice([None, None, False, True]), **draw_keywords(rng, base.ndim)}
        call, expected = door(keywords), base.transpose(axes)[index]
        with pair(base, axes, index) as tensors:
            imported, kept = (outcome(call, x, expected, keywords) for x in tensors)
        assert imported == kept, f"seed {seed}: {expected.shape}, {expected.strides}, {keywords}"
        kinds.add(imported if isinstance(imported, type) else imported[0])
    assert {True, False} <= kinds


TERMS = [
    {"writable": True},
    {"order": "C", "writable": True},
    {"order": "dense", "copy": False},
    {"order": "F"},
    {"order": "dense"},
    {"strides": (..., 1)},
    {"strides": (..., 2), "copy": False},
    {"shape": ("n", "n", ...)},
    {"shape": (..., 2), "dtype": "float32"},
]


@pytest.mark.parametrize("terms", TERMS, ids=str)
def test_a_tensor_without_memory_gets_the_verdict_of_one_with_it(terms):
    torch = need("torch")
    make_fx = need("torch.fx.experimental.proxy_tensor").make_fx
    checked = db.accepts(x=db.Spec(**terms))(lambda x: x)

    def verdict(x):
        try:
            result = checked(x)
        except db.BridgeError as error:
            return type(error), str(error).partition("n=")[0]  # a named extent may be a symbol
        return [int(s) for s, n in zip(result.stride(), result.shape, strict=True) if n > 1]

    def under_a_symbolic_trace(function, x):
        make_fx(lambda x: function(x), tracing_mode="symbolic")(x)

    for seed in range(30):
        rng = random.Random(seed)
        base, axes, index = draw_view(rng)
        expands, verdicts = rng.random() < 0.3, []

        def look(base, axes=axes, index=index, expands=expands, verdicts=verdicts):
            x = base.permute(axes)[index]
            verdicts.append(verdict(x.expand(2, *x.shape) if expands else x))

        look(torch.tensor(base))
        look(torch.tensor(base, device="meta"))
        under_a_symbolic_trace(look, torch.tensor(base))
        assert verdicts == [verdicts[0]] * 3, f"seed {seed}"


@pytest.mark.parametrize(("step", "is_refused"), [(1, False), (2, True)])
def test_strides_that_depend_on_data_are_checked(step, is_refused):
    torch = need("torch")
    checked = db.accepts(x=db.Spec(strides=(None, 1), copy=False))(lambda x: x)
    shapes = need("torch.fx.experimental.symbolic_shapes").ShapeEnv()
    with need("torch._subclasses").FakeTensorMode(shape_env=shapes):
        count = shapes.create_unbacked_symint()
        torch._check(count > 1)
        x = torch.empty_strided((3, count), (count * step, step))
        with pytest.raises(db.CopyRequiredError) if is_refused else contextlib.nullcontext():
            assert checked(x) is x


def test_an_order_that_is_met_changes_nothing():
    column = need("torch").ones(3, 1, requires_grad=True)
    assert db.convert(column, "torch", order="F") is column


def test_a_framework_copies_what_it_cannot_rearrange():
    x = need("warp").ones((2, 3), requires_grad=True, device="cpu")
    copy = db.convert(x, "warp", order="C", copy=True)
    assert (copy.requires_grad, copy.ptr != x.ptr) == (True, True)
