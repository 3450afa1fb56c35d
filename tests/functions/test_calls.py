"""Calls without gradients: any two frameworks, trees, contracts and mistakes."""

import collections
import dataclasses
import inspect
import types

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.natives import OTHERS, assert_holds, framework, make
from tests.support import need, read_only, run_child

NAMES = ("numpy", "torch", "jax", *OTHERS)
VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("callee", NAMES)
@pytest.mark.parametrize("caller", NAMES)
def test_every_two_frameworks(caller, callee):
    layout = "contiguous"
    x, values = make(caller, layout)
    own, own_values = make(callee, layout, "int32")

    def f(tree, *, label):
        assert type(tree[0]) is type(own)
        assert_holds(callee, tree[0], values)
        return {label: (tree[0], own)}

    found = db.wrap(f, callee)([x], label="both")["both"]
    assert [type(each) for each in found] == [type(x)] * 2
    assert_holds(caller, found[0], values)
    assert_holds(caller, found[1], own_values)


def test_opencl_on_either_side():
    cl = need("pyopencl")
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    on_device = need("pyopencl.array").to_device(queue, VALUES)
    assert db.wrap(lambda x: x * 2, on_device)(VALUES).tolist() == (VALUES * 2).tolist()
    found = db.wrap(np.negative, "numpy", device="cpu")(on_device)
    assert found.get().tolist() == (-VALUES).tolist()


def test_strides_and_memory_survive_both_ways():
    x = need("torch").tensor(VALUES).T
    y = db.wrap(lambda x: x[::2], "numpy")(x)
    assert (y.data_ptr(), y.stride()) == (x.data_ptr(), (2, 3))


def test_a_function_of_tensors_and_a_caller_without_a_framework():
    f = db.wrap(lambda x: x if isinstance(x, db.Tensor) else None, db.Tensor)
    assert f(VALUES).ctypes.data == VALUES.ctypes.data
    g = db.wrap(np.negative, "numpy")
    for x in db.from_dlpack(VALUES), VALUES.__dlpack__():
        assert (type(y := g(x)), y.tolist()) == (db.Tensor, (-VALUES).tolist())
    assert g(need("pandas").Series(VALUES[0])).tolist() == (-VALUES[0]).tolist()
    strict = need("array_api_strict")
    assert type(g(strict.asarray(VALUES))) is type(strict.asarray(0))


def test_the_first_tensor_decides():
    torch = need("torch")
    f = db.wrap(lambda *terms: sum(terms), "numpy")
    x = torch.tensor(VALUES)
    assert type(f(1, x, VALUES)) is type(f(np.float32(1), x)) is torch.Tensor
    assert type(f(VALUES, x)) is np.ndarray
    assert f(1, 2) == 3
    assert db.wrap(torch.neg, "torch")(np.float32(2)).tolist() == -2


def test_what_is_no_tensor_passes_as_it_is():
    @dataclasses.dataclass
    class Batch:
        x: object
        log: list

    def f(batch, pair, words, again):
        batch.log.append(type(batch.x).__name__)
        assert (words is text, pair.x is batch.x is again["x"]) == (True, True)
        return Batch(batch.x + 1, batch.log), collections.OrderedDict(pair=pair), marker

    torch, log, marker = need("torch"), [], object()
    x, text, Pair = torch.tensor(VALUES), np.array(["a"]), collections.namedtuple("Pair", "x n")
    given = Batch(x, log)
    batch, mapping, found = db.wrap(f, "numpy")(given, Pair(x, 2), text, {"x": x})
    assert (log, given.x is x, found is marker) == (["ndarray"], True, True)
    assert torch.equal(batch.x, x + 1)
    assert (type(mapping), type(mapping["pair"]), mapping["pair"].n) == (
        collections.OrderedDict,
        Pair,
        2,
    )


def test_in_its_own_framework_it_is_the_function_itself():
    torch, jax = need("torch"), need("jax")
    x = torch.tensor(VALUES, requires_grad=True)
    assert db.wrap(lambda x: x, "torch")(x) is x
    db.wrap(lambda x, w: (x * w).sum(), "torch", inputs=db.Spec("F"))(x, VALUES).backward()
    assert x.grad.tolist() == VALUES.tolist()
    assert jax.jacfwd(db.wrap(jax.numpy.sin, "jax"))(jax.numpy.zeros(())) == 1


def test_it_has_the_functions_name_and_binds_as_a_method():
    def scaled(self, x, factor=2):
        """Some words."""
        return x * factor * self.sign

    class Model:
        sign, apply = -1, db.wrap(scaled, "numpy")

    assert (Model.apply.__name__, Model.apply.__doc__) == ("scaled", "Some words.")
    assert inspect.signature(Model.apply) == inspect.signature(scaled)
    assert Model().apply(need("torch").ones(1)).tolist() == [-2]


def test_gradients_of_other_frameworks_are_refused():
    f = db.wrap(np.sin, "numpy")
    tf = need("tensorflow")
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(VALUES))
        with pytest.raises(db.BridgeError, match=r"sin\(\) argument 0: .*tf\.stop_gradient"):
            f(x)
        assert f(tf.stop_gradient(x)).shape == x.shape
    with pytest.raises(db.BridgeError, match="symbolic tensor"):
        tf.function(f)(x)
    with pytest.raises(db.BridgeError, match="requires grad"):
        f(need("paddle").to_tensor(VALUES, stop_gradient=False))
    with pytest.raises(db.BridgeError, match="requires grad"):
        f(framework("warp").api.array(VALUES, requires_grad=True))
    with pytest.raises(db.BridgeError, match=r"argument 1: .*requires grad"):
        db.wrap(np.add, "numpy")(VALUES, need("paddle").to_tensor(VALUES, stop_gradient=False))
    mx = need("mlx.core")
    with pytest.raises(db.BridgeError, match="gradients cross only between torch and jax"):
        mx.grad(lambda x: (f(x) + x).sum())(mx.array(VALUES))


def test_an_error_names_the_argument_or_the_result():
    torch = need("torch")
    with pytest.raises(db.BridgeError, match=r"len\(\) argument 0\['a'\]\[1\]: .*to_dense"):
        db.wrap(len, "numpy")({"a": [torch.ones(1), torch.ones(1).to_sparse()]})
    with pytest.raises(db.BridgeError, match=r"result\['y'\]: .*to_dense"):
        db.wrap(lambda x: {"y": x.to_sparse()}, "torch")(VALUES)


@pytest.mark.parametrize("caller", ["numpy", "torch", "jax", "jit"])
@pytest.mark.parametrize("callee", ["numpy", "torch"])
def test_inputs(caller, callee):
    def f(a, /, tree, *rest, free=None, **others):
        given = [a, tree["x"], *rest, free, *others.values()]
        seen[:] = [db.from_dlpack(x).strides for x in given]
        return a

    def call(inputs):
        wrapped = db.wrap(f, callee, inputs=inputs, returns=lambda a, *_, **__: a)

        def outer(x):
            return wrapped(x, {"x": x + 1}, x + 2, free=x + 3, more=x + 4)

        x = db.convert(VALUES, "jax" if caller == "jit" else caller)
        found = need("jax").jit(outer)(x) if caller == "jit" else outer(x)
        assert found.tolist() == VALUES.tolist()
        return "".join("C" if strides == (3, 1) else "F" for strides in seen)

    seen, columns = [], db.Spec("F")
    assert call(columns) == "FFFFF"
    assert call({"a": columns, "others": columns}) == "FCCCF"
    assert call({"tree": columns, "rest": columns, "free": columns}) == "CFFFC"
    with pytest.raises(Exception, match=r"f\(\) argument 'tree': .*n=3"):
        call({"a": db.Spec(shape=("n", 3)), "tree": db.Spec(shape=(2, "n"))})


def test_a_modules_parameters_are_those_of_forward():
    f = db.wrap(need("torch").nn.Identity(), "torch", inputs={"input": db.Spec("F")})
    assert f(VALUES).flags.f_contiguous


def test_an_argument_that_is_written():
    def fill(x, out):
        out[...] = x

    torch, jax = need("torch"), need("jax")
    written = {"out": db.Spec(writable=True, exclusive=True)}
    f, out = db.wrap(fill, "numpy", inputs=written), torch.zeros(3, 2).T
    f(torch.tensor(VALUES), out)
    assert (out.tolist(), out._version) == (VALUES.tolist(), 1)
    with pytest.raises(db.LayoutError, match=r"argument 'out': it shares memory with argument 'x'"):
        f(out[:, 1:], out[:, :2])
    for run in f, jax.jit(f):
        with pytest.raises(db.ReadOnlyError, match="argument 'out'"):
            run(jax.numpy.ones(2), jax.numpy.zeros(2))
    g = db.wrap(fill, "torch", inputs=written)
    with pytest.raises(db.ReadOnlyError, match="argument 'out'"):
        g(VALUES, read_only(VALUES.copy()))
    with pytest.raises(db.LayoutError, match=r"negative strides.*writes to a copy would be lost"):
        g(VALUES, VALUES.copy()[::-1])


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (("jax", abs), {}, TypeError, "a function and then its framework"),
        ((abs,), {}, TypeError, "needs the framework"),
        ((abs, "jax"), {"vjp": VALUES}, TypeError, "vjp is a function"),
        ((abs, "jacks"), {}, ValueError, "unknown target 'jacks'"),
        ((abs, "jax"), {"returns": VALUES}, TypeError, "such as lambda x: x"),
        ((abs, "jax"), {"inputs": "C"}, TypeError, "a Spec, or a dict"),
        ((abs, "jax"), {"inputs": {"x": "C"}}, TypeError, "needs a Spec for x"),
        ((abs, "jax"), {"inputs": {"y": db.Spec()}}, TypeError, "no parameter named y"),
        ((max, "jax"), {"inputs": {"y": db.Spec()}}, TypeError, "does not name its parameters"),
    ],
)
def test_mistakes(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        db.wrap(*arguments, **keywords)


@pytest.mark.parametrize("first_call", [False, True])
def test_a_wrapper_uses_the_adapter_that_is_registered_now(first_call):
    code = f"""
        class First(db.Adapter):
            name, module = "boxes", "numpy"

            def owns(self, cls):
                return False

            def wrap(self, tensor):
                return type(self).__name__

        class Second(First):
            pass

        db.register(First)
        f = db.wrap(print, "boxes")
        if {first_call}:
            f(np.ones(2))
        db.register(Second)
        f(np.ones(2))
    """
    assert run_child(code).split() == (["First", "Second"] if first_call else ["Second"])


def test_examples_that_share_containers_stand_for_results_that_do_not():
    @dataclasses.dataclass
    class Pair:
        a: object
        b: object

    def examples(x):
        return [Pair(x, x)] * 2, collections.UserDict(a=x, b=x)

    def f(x):
        return [Pair(x, x + 1), Pair(x + 2, x + 3)], collections.UserDict(a=x + 4, b=x + 5)

    def outer(x):
        pairs, mapping = db.wrap(f, "numpy", returns=examples)(x)
        assert type(mapping) is collections.UserDict
        return [pairs[0].a, pairs[0].b, pairs[1].a, pairs[1].b, mapping["a"], mapping["b"]]

    assert [int(x[0]) for x in need("jax").jit(outer)(VALUES[0])] == [0, 1, 2, 3, 4, 5]


def test_a_named_tuple_with_a_shape_and_a_dtype_is_an_example():
    example = collections.namedtuple("Example", "shape dtype")((3, 2), "float32")
    f = db.wrap(np.transpose, "numpy", returns=lambda x: example)
    assert need("jax").jit(f)(VALUES).tolist() == VALUES.T.tolist()


def test_a_number_in_a_result_must_not_change_between_runs():
    f = db.wrap(lambda x: (x, types.SimpleNamespace(total=float(x))), "numpy")
    torch = need("torch")
    with pytest.raises(db.BridgeError, match=r"found 2\.0 in the place of 1\.0"):
        torch.vmap(lambda x: f(x)[0])(torch.tensor([1.0, 2.0]))
