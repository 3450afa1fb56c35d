"""What only dlb::tensor has: its terms, overloads, and a life without the GIL."""

import gc
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.kernels import building
from tests.support import aligned, assert_memory_is_flat, need


def block():
    return np.arange(48, dtype="f").reshape(2, 3, 8)[::-1, :, ::2]


def matrix():
    return np.arange(1, 7, dtype="f").reshape(2, 3)


@pytest.mark.parametrize(
    ("kernel", "strides", "alignment"),
    [
        ("in_c_order", (48, 16, 4), 4),
        ("in_f_order", (4, 8, 24), 4096),
        ("channels_last", (48, 4, 12), 4),
    ],
)
def test_the_terms_hold_for_inputs_and_for_fresh_memory(binder, kernel, strides, alignment):
    for array in getattr(binder, kernel)(block()):
        assert (array.strides, array.ctypes.data % alignment) == (strides, 0)
        np.testing.assert_array_equal(array, block())


def test_a_shape_and_a_device_are_only_checked(binder):
    with pytest.raises(db.LayoutError, match=r"found shape \(2, 2, 4\), needed \(any, 3, any\)"):
        binder.in_c_order(block()[:, 1:])
    with pytest.raises(db.DeviceError, match="found device cpu:0, needed cuda"):
        binder.on_cuda(matrix())


def test_a_bool_is_0_or_1(binder):
    raw = np.array([0, 1, 2, 255], "u1")
    assert (binder.count_true(raw.view(bool)), raw.tolist()) == (3, [0, 1, 2, 255])


def test_fresh_memory_with_no_like_is_a_tensor(binder):
    made = binder.fresh(5)
    assert (type(made), made.shape, made.dtype, made.readonly) == (db.Tensor, (5,), "int16", False)
    with pytest.raises(db.InvalidTensorError, match="cannot be negative"):
        binder.fresh(-1)
    with pytest.raises(MemoryError):
        binder.fresh(2**61)


def test_a_result_that_the_callers_framework_cannot_hold(binder):
    assert binder.fresh_float64(matrix()).dtype == "float64"
    with pytest.raises(db.DTypeError, match="jax would narrow float64"):
        binder.fresh_float64(need("jax").numpy.ones((2, 3)))


def test_tensors_in_containers(binder):
    x = matrix()
    assert (binder.or_none(None), binder.sizes([x, x[:1]])) == (None, 9)
    assert binder.or_none(x) is x


def test_overloads_go_by_dtype_and_by_rank(binder):
    assert [binder.width(aligned(np.ones(2, dtype), 1)) for dtype in "BfD"] == [1, 4, 16]
    assert [binder.rank(x) for x in (matrix(), matrix()[0])] == [2, 1]
    with pytest.raises(TypeError, match=r"(?s)dtype=uint8.*dtype=float32.*dtype=complex128"):
        binder.width(np.ones(2, "i2"))
    with pytest.raises(db.DeviceError, match="found device cuda:0"):
        binder.width(Forged(device=(2, 0)))


def test_a_capsule_that_an_overload_rejects_serves_the_next(binder):
    assert binder.width(db.to_dlpack(np.ones(2, "D"))) == 16
    assert binder.rank(db.to_dlpack(matrix())) == 2
    assert binder.first_if(db.to_dlpack(matrix()), np.ones(1, "i8")) == 1
    capsule = db.to_dlpack(matrix())
    with pytest.raises(TypeError):
        binder.first_if(capsule, np.ones(1, "i2"))
    assert binder.first_if(capsule, np.ones(1, "i4")) == -1
    with pytest.raises(db.InvalidTensorError, match="already consumed"):
        binder.first_if(capsule, np.ones(1, "i4"))


def test_a_rejected_overload_copies_and_keeps_nothing(binder):
    forged = Forged(shape=(2, 3), byte_offset=1)
    with db.track_copies() as copies, pytest.raises(TypeError):
        binder.first_if(forged, np.ones(1, "i2"))
    assert (len(copies), forged.deleter_calls) == (0, len(forged.requests))
    assert len(forged.requests) > 1


def test_a_kernel_that_throws_lets_go_of_its_tensors(binder):
    forged = Forged(shape=(2, 3))
    with pytest.raises(RuntimeError, match="the kernel failed"):
        binder.fail(forged)
    assert (len(forged.requests), forged.deleter_calls) == (1, 1)


def test_a_kernel_runs_and_allocates_without_the_gil(binder):
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda a: binder.axpy_without_gil(a, matrix(), matrix()), range(99))
        )
    for a, result in enumerate(results):
        np.testing.assert_array_equal(result, (a + 1) * matrix())
    with pytest.raises(db.LayoutError, match="found 1 dimensions"):
        binder.axpy_without_gil(1, matrix()[0], matrix())


@pytest.mark.parametrize("drop", ["drop_without_gil", "drop_on_threads"])
def test_a_tensor_keeps_its_source_until_it_is_dropped_anywhere(binder, drop):
    array, forged = np.full(99, 7, "f"), Forged()
    alive = weakref.ref(array)
    binder.keep(array)
    binder.keep(forged)
    del array
    gc.collect()
    assert (binder.first_kept(), alive() is None, forged.deleter_calls) == (7, False, 0)
    getattr(binder, drop)()
    time.sleep(0.01)  # the main thread frees what native threads let go of
    assert (alive(), forged.deleter_calls) == (None, 1)


def test_memory_is_flat_on_every_way_out(binder):
    def misuse():
        for call, arguments in (
            (binder.fail, [np.ones((99, 99), ">f")]),
            (binder.first_if, [db.to_dlpack(matrix()), np.ones(1, "i2")]),
            (binder.axpy, [1, matrix(), matrix()[0], matrix()]),
            (binder.axpy, [1, matrix(), matrix(), aligned(matrix(), 2)]),
            (binder.axpy, [1, (x := matrix()), x, x[::-1]]),
        ):
            with pytest.raises((RuntimeError, TypeError, db.LayoutError)):
                call(*arguments)
        binder.keep(binder.axpy_new(1, matrix(), matrix()))
        binder.drop_without_gil()

    assert_memory_is_flat(misuse)


def test_a_tensor_may_outlive_the_interpreter(binder):
    building.run_with(binder, "door.keep(np.ones(3))")


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("dlb::tensor<float, dlb::ndim<2>>{}(0, 0) = 1", None),
        ("dlb::tensor<const void> x = dlb::tensor<float, dlb::c_order>{}", None),
        ("dlb::tensor<const float, dlb::ndim<2>>{}(0, 0) = 1", "read-only"),
        ("dlb::tensor<float, dlb::ndim<2>>{}(0)", "one index for each axis"),
        ("dlb::tensor<float, dlb::ndim<2>, dlb::shape<3>>::empty({3})", "contradict"),
        ("dlb::tensor<float, dlb::c_order> x = dlb::tensor<float>{}", "conver"),
        ("dlb::tensor<float> x = dlb::tensor<const float>{}", "conver"),
    ],
)
def test_the_compiler_holds_a_kernel_to_its_types(code, complaint):
    source = f"#include <dlpack_bridge/tensor.hpp>\nvoid kernel() {{ {code}; }}\n"
    flags = [building.LIMITED_API, "-pedantic-errors", "-fsyntax-only", "-xc++", "-"]
    command = [*building.compiler_for("a.cpp"), *flags]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert (done.returncode != 0, (complaint or "") in done.stderr) == (bool(complaint), True)


def test_jax_gets_a_result_without_a_copy_unless_the_kernel_keeps_it(binder):
    jnp = need("jax.numpy")
    x = jnp.ones((2, 3))
    with db.track_copies() as copies:
        assert binder.axpy_new(2, x, x).tolist() == [[3] * 3] * 2
    assert not copies
    results = [binder.kept_result(x * value) for value in range(3)]
    assert [result[0, 0] for result in results] == [0, 1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a storage's owners are not counted")
def test_a_kept_argument_survives_a_move_of_its_storage(binder):
    x = need("torch").full((1000,), 7.0)
    binder.keep(x)
    x.resize_(100_000).zero_()
    others = [x.new_zeros(1000) for _ in range(20)]  # one would take the place of freed memory
    assert (binder.first_kept(), len(others)) == (7, 20)
    binder.drop_without_gil()
