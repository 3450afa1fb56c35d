"""Contracts on a function's arguments."""

import asyncio
import inspect

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import element_strides, need


def through(spec, x):
    return db.accepts(x=spec)(lambda x: x)(x)


@db.accepts(image=db.Spec("C", shape=("n", 3)), out=db.Spec("C", shape=("n",), writable=True))
def brightness(image, /, scale: float = 1, *, out=None) -> object:
    """Sum the channels."""
    assert image.flags.c_contiguous
    return np.multiply(image.sum(1), scale, out=out)


def test_arguments_are_conformed():
    image, out = np.arange(6.0).reshape(3, 2).T, np.zeros(2)
    assert brightness(image, 2, out=out) is out
    assert out.tolist() == [12, 18]
    assert brightness(image, out=None).tolist() == brightness(image).tolist() == [6, 9]


def test_the_signature_is_kept():
    assert (
        str(inspect.signature(brightness)) == "(image, /, scale: float = 1, *, out=None) -> object"
    )
    assert (brightness.__name__, brightness.__doc__) == ("brightness", "Sum the channels.")


def test_errors_name_the_argument():
    with pytest.raises(db.LayoutError, match=r"brightness\(\) argument 'out': found n=3.*n=2"):
        brightness(np.zeros((2, 3)), out=np.zeros(3))
    with pytest.raises(TypeError, match=r"argument 'image'.*found dict"):
        brightness({})
    with pytest.raises(TypeError, match="no single parameter named y"):
        db.accepts(y=db.Spec())(lambda x: x)
    with pytest.raises(TypeError, match="needs a Spec for x"):
        db.accepts(x="C")


def test_methods_and_coroutines():
    class Model:
        @db.accepts(x=db.Spec("F"))
        async def run(self, x):
            return element_strides(x)

    assert inspect.iscoroutinefunction(Model.run)
    assert asyncio.run(Model().run(np.zeros((2, 3)))) == (1, 2)


def test_each_argument_stays_in_its_framework():
    array = np.zeros((4, 1))
    assert through(db.Spec("C"), array) is array
    column = through(db.Spec("F", writable=True), array)
    assert (element_strides(column), column.ctypes.data) == ((1, 4), array.ctypes.data)
    assert through(db.Spec("C"), np.arange(2, dtype=">i4")).dtype.isnative
    assert isinstance(through(db.Spec("C"), b"ab"), db.Tensor)


def test_jax_arguments():
    jnp = need("jax.numpy")
    array = jnp.arange(6.0).reshape(2, 3)
    assert through(db.Spec("C"), array) is array
    with pytest.raises(db.LayoutError, match="jax cannot hold"):
        through(db.Spec(strides=(8, 1)), array)
    with pytest.raises(db.ReadOnlyError):
        through(db.Spec(writable=True), array)


@pytest.mark.parametrize(("shape", "strides"), [((2, 3), (1, 2)), ((3, 1), (1, 3))])
def test_gradients_flow(shape, strides):
    torch = need("torch")
    leaf, weights = torch.rand(shape, requires_grad=True), torch.rand(shape)
    assert through(db.Spec("C"), leaf) is leaf
    result = through(db.Spec("F"), leaf)
    assert (result.stride(), result.tolist()) == (strides, leaf.tolist())
    assert (result.data_ptr() == leaf.data_ptr()) == (1 in shape)
    (result * weights).sum().backward()
    assert torch.equal(leaf.grad, weights)


def test_gradients_flow_through_a_pending_conjugation():
    torch = need("torch")
    leaf = torch.tensor([1 + 2j], requires_grad=True)
    result = through(db.Spec("C"), leaf.conj())
    assert (result.is_conj(), result.tolist()) == (False, [1 - 2j])
    result.imag.sum().backward()
    assert leaf.grad.tolist() == [-1j]


def test_a_decorated_function_can_be_sent_to_a_worker():
    cloudpickle = pytest.importorskip("cloudpickle")
    decorated = db.accepts(x=db.Spec("F", dtype="float64"))(lambda x: x.flags.f_contiguous)
    assert cloudpickle.loads(cloudpickle.dumps(decorated))(np.zeros((2, 3)))


@pytest.fixture(params=["accepts", "wrap"])
def under(request):
    """The two bind a Spec to a parameter by one rule."""
    if request.param == "accepts":
        return lambda function, **specs: db.accepts(**specs)(function)
    return lambda function, **specs: db.wrap(function, "numpy", inputs=specs)


def test_a_spec_for_args_or_kwargs_holds_for_each(under):
    def orders(a, /, *rest, free=None, **others):
        given = [a, *rest, free, *others.values()]
        return "".join("F" if x.flags.f_contiguous else "C" for x in given)

    x, columns = np.zeros((2, 3)), db.Spec("F", shape=("n", 3))
    assert under(orders, rest=columns)(x, x, x, free=x, more=x) == "CFFCC"
    assert under(orders, others=columns)(x, x, free=x, a=x, rest=x) == "CCCFF"
    assert under(orders, a=columns)(x, free=x, a=x) == "FCC"
    with pytest.raises(db.LayoutError, match="argument 2: found n=1"):
        under(orders, rest=columns)(x, x, x[:1])


def test_a_name_may_be_one_of_kwargs_unless_it_could_come_by_position(under):
    x = np.zeros((2, 3))
    assert under(lambda **named: named["x"], x=db.Spec("F"))(x=x).flags.f_contiguous
    with pytest.raises(TypeError, match="parameter named x"):
        under(lambda *args, **named: None, x=db.Spec("F"))


def test_exclusive_holds_against_a_tensor_in_a_container(under):
    function = under(lambda parts, out: None, out=db.Spec(writable=True, exclusive=True))
    values = np.zeros(4)
    function({"x": [values[:2]]}, values[2:])
    with pytest.raises(db.LayoutError, match=r"'out': it shares memory with argument 'parts'"):
        function({"x": [values[:3]]}, values[2:])


def test_autograd_is_told_of_a_write_in_the_callers_own_framework():
    torch, written = need("torch"), db.Spec(writable=True)
    for function in db.accepts(out=written)(lambda out: 0), db.wrap(len, "torch", inputs=written):
        out = torch.zeros(2)
        function(out)
        assert out._version == 1


def test_none_passes(under):
    function = under(lambda x, y=None: [x is None, y is None], x=db.Spec("C"), y=db.Spec("C"))
    assert function(np.zeros(1), None) == [False, True]
    assert function(None, y=np.zeros((2, 2)).T) == [True, False]
