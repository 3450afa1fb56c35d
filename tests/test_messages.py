"""A newcomer's mistakes get an error that names the fix."""

import dataclasses
import re

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need, read_only, run_child

X = np.ones((2, 3), "float32")


@dataclasses.dataclass
class Batch:
    x: object


@pytest.mark.parametrize(
    ("call", "error", "fix"),
    [
        (lambda: db.convert("numpy", X), TypeError, "the tensor is the first argument"),
        (lambda: db.explain(np, X), TypeError, "the tensor is the first argument"),
        (lambda: db.require("C", X), TypeError, "the tensor is the first argument"),
        (lambda: db.convert({"x": X}, "numpy"), TypeError, "convert_tree"),
        (lambda: db.convert(Batch(X), "numpy"), TypeError, "convert_tree"),
        (lambda: db.convert(X, "float32"), ValueError, "pass a dtype as dtype="),
        (lambda: db.convert(X, "cuda"), ValueError, "pass a device as device="),
        (lambda: db.convert(X, "numpy", device="gpu"), ValueError, 'GPU is "cuda"'),
        (lambda: db.convert(X, "numpy", device="cuda"), db.DeviceError, 'device="cpu" instead'),
        (lambda: db.require(X, db.Spec("C")), TypeError, "spec.require(x)"),
        (lambda: db.Spec((3, None)), TypeError, "shape="),
        (lambda: db.require(X, dtype="int8"), db.DTypeError, "cast it first"),
        (lambda: db.copyto(read_only(X), X), db.ReadOnlyError, "pass a writable tensor"),
        (lambda: db.accepts(db.Spec("C")), TypeError, "@accepts(x=Spec("),
        (lambda: db.save(X, "x.safetensors"), TypeError, "the path comes first"),
    ],
)
def test_with_numpy_alone(call, error, fix):
    with pytest.raises(error, match=re.escape(fix)):
        call()


def test_with_pytorchs_objects():
    torch = need("torch")
    with pytest.raises(TypeError, match="pass a dtype as dtype="):
        db.convert(X, torch.float32)
    with pytest.raises(TypeError, match="pass a device as device="):
        db.convert(X, torch.device("cpu"))
    with pytest.raises(TypeError, match="state_dict"):
        db.convert(torch.nn.Linear(1, 1), "numpy")


def test_a_function_that_is_wrapped_as_another_frameworks():
    torch = need("torch")
    with pytest.raises(TypeError, match="written for numpy"):
        db.wrap(torch.sin, "numpy")(torch.ones(2))


def test_a_cast_that_needs_ml_dtypes():
    printed = run_child("""
        import sys
        sys.modules["ml_dtypes"] = None
        try:
            db.convert(np.ones(2), db.Tensor, dtype="bfloat16")
        except db.DTypeError as error:
            print(error)
    """)
    assert printed.endswith("pip install ml_dtypes; or use the framework's own cast")
