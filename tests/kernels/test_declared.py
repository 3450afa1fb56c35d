"""A kernel that dlb::def has declared, called as it is and through `wrap`, with no compiler."""

import copy
import inspect
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.kernels import building, declared
from tests.kernels.declared import example
from tests.support import assert_memory_is_flat, need


def matrix(dtype="f"):
    return np.arange(1, 7, dtype=dtype).reshape(2, 3)


def test_it_is_an_ordinary_function(binder):
    affine, y = binder.declared.affine, np.zeros((3, 2), "f")
    assert affine(matrix().T, 2, 1, y) is None
    np.testing.assert_array_equal(y, 2 * matrix().T + 1)
    affine(y=y, b=0.5, x=y, a=np.float32(2))
    np.testing.assert_array_equal(y, 4 * matrix().T + 2.5)
    assert str(inspect.signature(binder.declared.weighted)) == "(x, weights, y, sums=None)"
    assert (affine.__name__, affine.__doc__.count("affine(x: Tensor[dtype=")) == ("affine", 3)
    assert affine.__doc__.endswith("Writes a * x + b to y.")


def test_its_exception_is_translated_as_its_binder_does(binder, kernels):
    x = matrix()
    for module, kind in (binder.declared, IndexError), (kernels, RuntimeError):
        with pytest.raises(kind, match=r"the kernel failed: x{300}!"):
            module.misbehave(x, "throw", x)
        with pytest.raises((RuntimeError, SystemError)):
            module.misbehave(x, "throw an int", x)
        with pytest.raises(db.DTypeError, match="needed int8"):
            module.misbehave(x, "cast", x)
    with pytest.raises(KeyError, match="of the binder"):
        binder.declared.refuse(x)


def test_overloads_must_have_the_same_parameters(binder):
    with pytest.raises(
        TypeError,
        match=r"overloads of affine .* \(x: an input, a: a scalar, .*\) and \(x: an input\)",
    ):
        binder.declare_again("affine")
    with pytest.raises(TypeError, match="already has a __name__"):
        binder.declare_again("__name__")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_overloads_go_by_dtype(wrapped, name, dtype):
    x = need(name).asarray(matrix(dtype))
    y = wrapped.affine(x.T, 2, b=1)
    assert (type(y), y.dtype, y.tolist()) == (type(x), x.dtype, (2 * x.T + 1).tolist())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            (matrix("i2"), 1, 1, matrix()),
            db.DTypeError,
            "'x': found dtype int16, needed float32 or float64 or int32",
        ),
        (
            (matrix(), 1, 1, matrix("d")),
            db.DTypeError,
            "'y': found dtype float64, needed float32 to go with 'x'",
        ),
        ((matrix(), "1", 1, matrix()), TypeError, "'a': found str, needed float"),
        ((matrix(), 1, matrix(), matrix()), TypeError, r"'b': found a tensor of shape \(2, 3\)"),
        ((matrix("i4"), 1.5, 1, matrix("i4")), TypeError, "'a': found float, needed int"),
        (
            (matrix("i4"), 2**31, 1, matrix("i4")),
            ValueError,
            "'a': found 2147483648, needed an int that fits in int32",
        ),
        ((None, 1, 1, matrix()), TypeError, "'x': found None"),
        ((matrix(), None, 1, matrix()), TypeError, "'a': found NoneType"),
        (("text", 1, 1, matrix()), TypeError, "argument 'x'"),
        ((Forged(device=(2, 0)), 1, 1, matrix()), db.DeviceError, "'x': found device cuda:0"),
        ((matrix(), 1, 1, matrix().T), db.LayoutError, "'y': .* lost"),
        ((matrix(), 1, 1), TypeError, "lacks the argument 'y'"),
        ((matrix(), 1, 1, matrix(), 1), TypeError, "takes 4 arguments, and got 5"),
    ],
)
def test_an_error_names_the_argument_and_what_was_found(kernels, arguments, error, message):
    with pytest.raises(error, match=f"^affine.*{message}"):
        kernels.affine(*arguments)


def test_the_wrong_rank_of_one_of_four_arguments(kernels):
    with pytest.raises(db.LayoutError, match=r"axpy\(\) argument 'y': .* shape \(1, 2, 3\)"):
        kernels.axpy(1, matrix(), matrix()[None], matrix())


def test_scalars(wrapped):
    torch, x = need("torch"), matrix()
    found = wrapped.scalars(x, np.True_, -128, 2**32 - 256, torch.tensor(0.5), "é!")
    assert found.tolist() == [1, -128, 2**32 - 256, 0.5, 3, ord("!"), -1]
    for at, bad in (1, 1), (2, 128), (2, -129), (3, -1), (3, 2**32), (3, 2**70), (5, 1), (6, 2**63):
        args = [x, False, 0, 0, 0, "", 0]
        args[at] = bad
        with pytest.raises(
            (TypeError, ValueError), match=[*inspect.signature(wrapped.scalars).parameters][at]
        ):
            wrapped.scalars(*args)
    for first in x, torch.ones(1):
        with pytest.raises(db.BridgeError, match=r"argument 'real': .*requires grad"):
            wrapped.scalars(first, False, 0, 0, torch.ones((), requires_grad=True), "")


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_an_input_that_partly_overlaps_an_output_is_copied(kernels, name):
    values = need(name).arange(8.0, dtype=need(name).float32)
    with db.track_copies() as copies:
        kernels.affine(values, 1, 1, values)
        kernels.doubled(values[::2], values[1::2])
    assert (values.tolist(), len(copies)) == ([1, 2, 3, 6, 5, 10, 7, 14], 0)
    with db.track_copies() as copies:
        kernels.affine(values[:-1], 1, 0, values[1:])
    assert (values.tolist(), len(copies)) == ([1, 1, 2, 3, 6, 5, 10, 7], 1)
    with pytest.raises(db.LayoutError, match="'seen': it shares memory with argument 'y'"):
        kernels.c_order(values[:2], values[2:4], values[3:5])


def test_optional_tensors_and_several_results(wrapped):
    y, sums = wrapped.weighted(matrix(), np.array([1, 0, 2], "f"))
    assert (y.tolist(), sums.tolist()) == ([[1, 0, 6], [4, 0, 12]], [7, 16])
    y, sums = wrapped.weighted(matrix())
    assert (y.tolist(), sums) == (matrix().tolist(), None)
    with pytest.raises(db.LayoutError, match="argument 'weights': found width=2"):
        wrapped.weighted(matrix(), np.ones(2, "f"))


def test_an_argument_that_is_changed_in_place(wrapped):
    total = matrix()
    assert wrapped.add_to(matrix(), total) is None
    assert wrapped.accumulate(matrix(), total).tolist() == total.tolist() == (3 * matrix()).tolist()


def test_the_callers_framework_allocates_the_results(wrapped):
    torch = need("torch")
    y = wrapped.affine(torch.ones(3), 1, 1)
    assert y.untyped_storage().resizable()
    assert wrapped.product(torch.ones(3), np.full(3, 2, "f")).equal(y)
    assert type(wrapped.product(np.ones(3, "f"), y)) is np.ndarray
    assert wrapped.affine([1.0, 2.0], 2, 1).tolist() == [3, 5]
    assert type(wrapped.affine(db.to_dlpack(matrix()), 2, 1)) is db.Tensor


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({}, TypeError, "affine writes y, so wrap needs returns"),
        ({"returns": lambda *args: ()}, TypeError, "must give 1 examples, and gave 0"),
        ({"returns": lambda *args: None}, TypeError, "result 'y', as returns gives it: found None"),
        ({"returns": lambda *args: 3}, AttributeError, "result 'y'"),
        ({"returns": lambda *args: example((2, 3), "int8")}, db.DTypeError, "result 'y'.*int8"),
        ({"returns": lambda *args: example((-2, 3))}, db.InvalidTensorError, "result 'y'"),
        ({"returns": lambda *args: example((2,))}, RuntimeError, "the sizes differ"),
        (
            {"returns": print, "inputs": {"z": db.Spec()}},
            TypeError,
            "no tensor named z; it has x, y",
        ),
        ({"returns": print, "inputs": {"y": db.Spec(writable=True)}}, TypeError, "has no results"),
        ({"returns": print, "device": "cpu"}, TypeError, "takes no device"),
    ],
)
def test_a_mistake_in_wrap(kernels, keywords, error, message):
    with pytest.raises(error, match=message):
        db.wrap(kernels.affine, **keywords)(matrix(), 1, 1)


def test_a_wrong_argument_is_blamed_and_not_returns(kernels):
    weighted = db.wrap(kernels.weighted, returns=lambda x, weights: (x, x[..., weights[0, 0, 0]]))
    with pytest.raises(TypeError, match="argument 'x': found None"):
        weighted(None)
    with pytest.raises(db.LayoutError, match="argument 'weights': found 2 dimensions"):
        weighted(matrix(), matrix())


def test_with_a_framework_it_is_wrapped_as_any_function(kernels):
    y = need("torch").zeros(2, 3)
    db.wrap(kernels.affine, "numpy", inputs={"y": db.Spec(writable=True)})(y + 1, 2, 1, y)
    assert y.tolist() == [[3] * 3] * 2


def test_copies_and_pickles(kernels, wrapped, monkeypatch):
    monkeypatch.setitem(sys.modules, kernels.__name__, kernels)
    assert pickle.loads(pickle.dumps(kernels.affine)) is kernels.affine
    pickled = need("cloudpickle").dumps(wrapped.affine)
    for affine in copy.deepcopy(wrapped.affine), pickle.loads(pickled):
        x = need("torch").ones(2, requires_grad=True)
        affine(x, 3, 1).sum().backward()
        assert x.grad.tolist() == [3, 3]
    assert copy.deepcopy(wrapped.affine).operator() is wrapped.affine.operator()


def test_on_threads(wrapped):
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda a: wrapped.via_scratch(a * matrix()), range(200))]
    assert all(np.array_equal(y, -a * matrix()) for a, y in enumerate(results))


def test_memory_is_flat_on_every_way_out(kernels, wrapped):
    def misuse():
        x = matrix()
        wrapped.weighted(x.T, x[:, 0])
        kernels.affine(x.ravel()[1:], np.float32(1), 1, x.ravel()[:-1])
        for call, arguments in (
            (wrapped.misbehave, [x, "throw"]),
            (wrapped.product, [x, x.astype("d")]),
            (kernels.affine, [x.T, 1, 1, x.T]),
        ):
            with pytest.raises((RuntimeError, db.BridgeError)):
                call(*arguments)

    assert_memory_is_flat(misuse)


def test_numpy_alone_loads_no_other_framework():
    code = """
affine = db.wrap(door.affine, returns=lambda x, a, b: x)
print(affine(np.ones(1), 2, 1), {"torch", "jax"} & {*sys.modules})
"""
    assert building.run_with(declared.kernels(), code) == "[3.] set()"
