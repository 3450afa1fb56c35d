"""What each real framework is asked to do on a device, run on its CPU."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._adapters.registry import BUILT_IN
from dlpack_bridge._convert import framework_casts
from dlpack_bridge._model.device import CPU
from tests.support import aligned, need

COPYING = ["torch", "jax", "tensorflow", "paddle", "warp"]
CASTING = COPYING[:-1]
VALUES = np.arange(24).reshape(2, 3, 4)
DTYPES = ["float32", "float64", "int16", "uint8", "bool"]


def worker_of(name):
    need(name)
    return BUILT_IN[name]._worker


def check(made, expected, source=None):
    tensor = db.from_dlpack(made)
    np.testing.assert_array_equal(np.asarray(tensor), expected, strict=True)
    assert tensor.layout.is_contiguous
    assert source is None or not np.shares_memory(np.asarray(tensor), source)


@pytest.mark.parametrize("name", COPYING)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axes", [None, [2, 0, 1]], ids=str)
def test_a_copy_is_new_and_row_major(name, dtype, axes):
    worker, source = worker_of(name), aligned(VALUES.astype(dtype))
    with worker.scope(CPU, None):
        made = worker.copy(worker.take(db.from_dlpack(source)), axes, None)
    check(made, source.transpose(axes) if axes else source, source)


@pytest.mark.parametrize("name", ["torch", "paddle", "warp"])
def test_a_view_keeps_its_strides_when_it_is_copied(name):
    worker, source = worker_of(name), VALUES.astype("f")[:, 1:, ::2]
    x = db.convert(source, name)
    own = x if (plain := worker.plain(x)) is None else plain
    with worker.scope(CPU, None):
        made = worker.copy(own, None, None)
        back = worker.permuted(worker.copy(own, [2, 1, 0], None), [2, 1, 0])
    check(made, source, source)
    assert db.from_dlpack(x).strides == (12, 4, 2)
    assert db.from_dlpack(back).layout.is_f_contiguous
    np.testing.assert_array_equal(db.from_dlpack(back), source)


@pytest.mark.parametrize("name", CASTING)
@pytest.mark.parametrize("axes", [None, [2, 0, 1]], ids=str)
def test_a_cast_from_64_bits(name, axes):
    worker, source = worker_of(name), aligned(VALUES / 4)
    with worker.scope(CPU, None):
        made = worker.copy(worker.take(db.from_dlpack(source)), axes, db.DType("float32"))
    check(made, (source.transpose(axes) if axes else source).astype("f"))


@pytest.mark.parametrize("name", CASTING)
@pytest.mark.parametrize(
    ("values", "source", "dtype", "fits"),
    [
        ([1, -np.inf, np.nan, 6e4], "float32", "float16", True),
        ([1, -np.inf, np.nan, 7e4], "float32", "float16", False),
        ([1, np.nan, 2], "float32", "int32", False),
        ([1, np.inf, 2], "float32", "int32", False),
        ([0, 1, 1], "float32", "bool", True),
        ([0, 0.5, 1], "float32", "bool", False),
        ([0, 255], "int64", "uint8", True),
        ([-1, 255], "int64", "uint8", False),
    ],
    ids=str,
)
def test_the_extremes_say_whether_a_cast_fits(name, values, source, dtype, fits):
    worker = worker_of(name)
    with worker.scope(CPU, None):
        x = worker.take(db.from_dlpack(aligned(np.array(values, source))))
        operations = db._native.dispatch_entry(x).source.operations
        assert framework_casts._surely_fit(x, db.DType(source), db.DType(dtype), operations) == fits


@pytest.mark.parametrize("name", [*COPYING, "onnxruntime"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_transfers_and_fresh_memory(name, dtype):
    worker, source = worker_of(name), aligned(VALUES.astype(dtype))
    with worker.scope(CPU, None):
        uploaded = worker.upload(db.from_dlpack(source), CPU)
        check(worker.download(uploaded), source)
        fresh = db.from_dlpack(worker.empty((2, 5), db.DType(dtype), CPU))
    assert (fresh.shape, fresh.strides, fresh.dtype) == ((2, 5), (5, 1), dtype)


def test_jax_works_on_constants_inside_a_trace():
    worker, source, made = worker_of("jax"), aligned(VALUES.astype("f")), []

    @need("jax").jit
    def traced():
        with worker.scope(CPU, None):
            made.extend(
                worker.copy(worker.take(db.from_dlpack(source)), axes, None)
                for axes in (None, [0, 2, 1])
            )

    traced()
    check(made[0], source, source), check(made[1], source.transpose(0, 2, 1), source)
