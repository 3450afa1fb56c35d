"""convert_tree, assert_close and wrap agree on every container: eagerly, and under compilers."""

import collections
import dataclasses
import functools
import sys
import types

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.testing import assert_close
from tests.support import need, run_child
from tests.trees.containers import KINDS

torch, jax = need("torch"), need("jax")
jnp = jax.numpy

A, B = np.array([1, 2], "f4"), np.array([10, 20], "f4")
TYPES = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}
ARRAY = {"numpy": np.array, "torch": torch.tensor, "jax": jnp.array}
# These must stay in the graph. Any other kind may break it.
IN_THE_GRAPH = {"dict", "list", "tuple", "nested", "named tuple", "PyTorch node"}
if "2.6" <= torch.__version__ < "2.14":
    IN_THE_GRAPH.add("OrderedDict")

every_kind = pytest.mark.parametrize("name", KINDS)


def made(name, framework):
    return KINDS[name].make(ARRAY[framework](A), ARRAY[framework](B))


def check(name, container, framework, a=A, b=B):
    """It is of the kind's own type, has lost nothing, and holds these values in `framework`."""
    kind = KINDS[name]
    assert type(container) is type(kind.make(A, B))
    assert kind.scale(container) == 3
    for found, expected in zip(kind.read(container), (a, b), strict=True):
        assert isinstance(found, TYPES[framework])
        assert found.tolist() == expected.tolist()


def reader(name, framework):
    """A function whose result depends on all that its argument holds."""
    kind, cls = KINDS[name], type(KINDS[name].make(A, B))

    def read(container):
        a, b = kind.read(container)
        assert type(container) is cls
        assert isinstance(a, TYPES[framework])
        assert isinstance(b, TYPES[framework])
        return a * kind.scale(container) + b

    return read


def maker(name):
    return lambda a, b: KINDS[name].make(a + 1, b + 1)


# Eagerly


@every_kind
@pytest.mark.parametrize(("source", "target"), [("numpy", "torch"), ("torch", "jax")])
def test_convert_tree(name, source, target):
    given = made(name, source)
    check(name, db.convert_tree(given, target), target)
    check(name, given, source)


@every_kind
def test_assert_close(name):
    given, make = made(name, "torch"), KINDS[name].make
    assert_close(given, make(A, B))
    assert_close(db.convert_tree(given, "jax"), given)
    for other in make(A + 1, B), make(A, B + 1):
        with pytest.raises(AssertionError, match="2 of 2 values"):
            assert_close(given, other)


@every_kind
@pytest.mark.parametrize(
    ("caller", "callee"), [("numpy", "torch"), ("torch", "jax"), ("jax", "numpy")]
)
def test_wrap(name, caller, callee):
    given = made(name, caller)
    found = db.wrap(reader(name, callee), callee)(given)
    assert isinstance(found, TYPES[caller])
    assert found.tolist() == (3 * A + B).tolist()
    check(name, given, caller)
    check(name, db.wrap(maker(name), callee)(*KINDS[name].read(given)), caller, A + 1, B + 1)


@every_kind
def test_wrap_under_autograd(name):
    kind, a = KINDS[name], torch.tensor(A, requires_grad=True)
    result = db.wrap(lambda container: container, "jax")(kind.make(a, torch.tensor(B)))
    check(name, result, "torch")
    db.wrap(reader(name, "jax"), "jax")(result).sum().backward()
    assert a.grad.tolist() == [3, 3]


@every_kind
def test_an_error_names_the_same_path(name):
    given = KINDS[name].make(A, np.ma.masked_array(B, [True, False]))
    paths = set()
    for call, before in [
        (lambda: db.convert_tree(given, "torch"), "at obj"),
        (lambda: assert_close(given, made(name, "numpy")), "assert_close() actual"),
        (lambda: db.wrap(len, "torch")(given), "len() argument 0"),
        (lambda: db.wrap(lambda x: given, "numpy")(torch.ones(1)), "<lambda>() result"),
    ]:
        with pytest.raises(db.BridgeError, match="mask") as caught:
            call()
        assert str(caught.value).startswith(before)
        paths.add(str(caught.value).removeprefix(before).partition(": ")[0])
    (path,) = paths
    assert isinstance(eval(f"given{path}"), np.ma.MaskedArray)


# Under jax.jit


@every_kind
def test_convert_tree_under_jit(name):
    def run(a, b):
        result = db.convert_tree(KINDS[name].make(a, b), "jax", dtype="float16")
        return reader(name, "jax")(result)

    assert_close(jax.jit(run)(A, B), (3 * A + B).astype("f2"))


@every_kind
def test_wrap_under_jit(name):
    read, make = db.wrap(reader(name, "torch"), "torch"), db.wrap(maker(name), "torch")

    def run(a, b):
        return read(KINDS[name].make(a, b)), reader(name, "jax")(make(a, b))

    assert_close(jax.jit(run)(A, B), (3 * A + B, 3 * (A + 1) + B + 1))


# Under torch.compile


def assert_compiles_faithfully(name, function, arguments, fullgraph):
    """It gives what it gives eagerly. Only `fullgraph=True` may make it raise instead."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=fullgraph)
    try:
        return compiled(*arguments)
    except torch._dynamo.exc.Unsupported:
        if not fullgraph or name in IN_THE_GRAPH:
            raise
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")(*arguments)


@every_kind
@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_argument_of_wrap_under_compile(name, fullgraph):
    read, given = db.wrap(reader(name, "jax"), "jax"), made(name, "torch")
    found = assert_compiles_faithfully(name, lambda c: read(c) + 1, [given], fullgraph)
    assert found.tolist() == (3 * A + B + 1).tolist()
    check(name, given, "torch")


@every_kind
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_result_of_wrap_under_compile(name, fullgraph):
    make, given = db.wrap(maker(name), "jax"), [torch.tensor(A), torch.tensor(B)]
    found = assert_compiles_faithfully(name, lambda a, b: make(a + 1, b), given, fullgraph)
    check(name, found, "torch", A + 2, B + 1)


@dataclasses.dataclass
class Record:
    x: object


class Row(collections.namedtuple("Row", "x")):
    pass


@pytest.mark.parametrize("cls", [collections.OrderedDict, types.SimpleNamespace, Record, Row])
def test_an_attribute_that_appears_between_compiled_calls_is_seen(cls):
    def scaled(box):
        return (box["x"] if isinstance(box, dict) else box.x) * getattr(box, "scale", 1)

    torch.compiler.reset()
    wrapped = db.wrap(scaled, "jax")
    compiled = torch.compile(lambda box: wrapped(box) + 1, backend="aot_eager")
    for attributes in {}, {"scale": 3}, {"label": 3}, {"scale": 5}, {}:
        box = cls(x=torch.tensor(A))
        vars(box).update(attributes)
        assert compiled(box).tolist() == (A * attributes.get("scale", 1) + 1).tolist()


@every_kind
def test_convert_tree_and_assert_close_under_compile(name):
    def run(container):
        assert_close(container, expected)
        return db.convert_tree(container, "torch", dtype="float64")

    expected = made(name, "numpy")
    found = assert_compiles_faithfully(name, run, [made(name, "torch")], fullgraph=False)
    check(name, found, "torch")
    assert {x.dtype for x in KINDS[name].read(found)} == {torch.float64}


# Limits


def nested(depth, leaf):
    return functools.reduce(lambda inner, _: [inner], range(depth), leaf)


def innermost(tree):
    depth = 0
    while isinstance(tree, list):
        tree, depth = tree[0], depth + 1
    return tree, depth


def through_convert_tree(depth):
    return innermost(db.convert_tree(nested(depth, A), "torch"))


def through_assert_close(depth):
    assert_close(nested(depth, A), nested(depth, torch.tensor(A)))
    with pytest.raises(AssertionError, match="2 of 2"):
        assert_close(nested(depth, A), nested(depth, B))
    return A, depth


def through_an_argument(depth):
    return db.wrap(innermost, "numpy")(nested(depth, torch.tensor(A)))


def through_a_keyword_with_a_spec(depth):
    return db.wrap(innermost, "numpy", inputs=db.Spec("C"))(tree=nested(depth, torch.tensor(A)))


def through_a_result(depth):
    return innermost(db.wrap(lambda x: nested(depth, x), "numpy")(torch.tensor(A)))


def through_jit(depth):
    def run(x):
        leaf, depths[0] = innermost(db.wrap(lambda tree: tree, "torch")(nested(depth, x)))
        return leaf

    depths = [None]
    return jax.jit(run)(A), depths[0]


def through_compile(depth):
    torch.compiler.reset()
    # As a result, because Dynamo itself overflows its stack on so deep a tree in `*args`.
    function = db.wrap(lambda x: nested(depth, x), "jax")
    return innermost(torch.compile(function, backend="aot_eager")(torch.tensor(A)))


@pytest.mark.parametrize(
    "through",
    [
        through_convert_tree,
        through_assert_close,
        through_an_argument,
        through_a_keyword_with_a_spec,
        through_a_result,
        through_jit,
        through_compile,
    ],
)
def test_one_limit_of_depth(through):
    limit = max(1000, sys.getrecursionlimit())
    for depth in 600, limit:
        leaf, found = through(depth)
        assert (leaf.tolist(), found) == (A.tolist(), depth)
    with pytest.raises(ValueError, match=f"more than {limit} containers deep"):
        through(limit + 1)


@pytest.mark.parametrize(
    "call",
    [
        "db.convert_tree(tree(x), 'numpy')",
        "db.testing.assert_close(tree(x), tree(x.numpy())) or tree(x)",
        "db.wrap(lambda t: t, 'numpy', inputs=db.Spec('C'))(tree(x))",
        "db.wrap(tree, 'jax')(x.requires_grad_())",
        "tree(jax.jit(lambda x: leaf(db.wrap(lambda t: t, 'torch')(tree(x))))(x.numpy()))",
        "torch.compile(db.wrap(lambda t: t, 'jax'), backend='aot_eager')(tree(x))",
    ],
    ids=["convert_tree", "assert_close", "argument", "result", "jit", "compile"],
)
def test_each_container_is_met_once(call):
    code = f"""
        import functools, jax, torch

        def tree(x):
            return functools.reduce(lambda inner, _: [inner, inner], range(30), x)

        def leaf(tree):
            for _ in range(29):
                assert tree[0] is tree[1]
                tree = tree[0]
            assert tree[0].shape == tree[1].shape
            return tree[1]

        x = torch.ones(2)
        print(leaf({call}).tolist())
    """
    assert run_child(code, timeout=120) == "[1.0, 1.0]"
