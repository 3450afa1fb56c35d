"""Inputs that go wrong with the frameworks' own imports, and each target's limits."""

import gc
import mmap
import pickle
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from dlpack_bridge.conformance._values import is_available
from tests.frameworks.natives import OTHERS, assert_holds, framework, make
from tests.support import aligned, need, read_only, run_child, since

SHARING = [name for name in OTHERS if name != "mlx"]


def assert_copied(x, name, expected, reason):
    assert db.explain(x, name).action == "copy"
    with pytest.raises(db.CopyRequiredError, match=reason):
        db.convert(x, name, copy=False)
    assert_holds(name, db.convert(x, name), expected)


@pytest.mark.parametrize("name", ["tensorflow", "onnxruntime"])
def test_a_column_major_matrix_is_copied(name):
    framework(name)
    matrix = aligned(np.arange(6.0).reshape(2, 3)).T
    assert_copied(matrix, name, matrix, "only contiguous layouts")


@pytest.mark.parametrize("name", ["paddle", "pyarrow", "mlx"])
def test_a_copy_keeps_the_dim_order(name):
    framework(name)
    source = np.arange(24, dtype="f").reshape(2, 3, 4).transpose(2, 0, 1)[::-1]
    result = db.convert(source, name)
    assert db.from_dlpack(result).strides == (1, 12, 4)
    assert_holds(name, result, source)


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize(
    ("shape", "strides"), [((1,), (3,)), ((1024, 1), (1, 1024)), ((1, 77), (77, 1))]
)
def test_unused_strides_are_no_reason_to_copy(name, shape, strides):
    target = framework(name)
    memory = aligned(np.arange(1024, dtype="f"))
    source = np.ndarray(shape, "f", memory, 0, [4 * stride for stride in strides])
    result = db.convert(source, name, copy=False)
    assert target.address(result) == memory.ctypes.data
    assert_holds(name, result, source)
    if name in ("paddle", "warp", "pyarrow", "tvm_ffi"):  # the others keep no strides
        unit = 4 if name in ("warp", "pyarrow") else 1
        expected = (1,) if shape == (1,) else strides
        assert tuple(stride // unit for stride in result.strides) == expected


@pytest.mark.parametrize("name", OTHERS)
def test_a_record_field_is_copied(name):
    framework(name)
    records = np.array([(1, 1.5), (2, 2.5), (3, 3.5)], "u1,f4")
    assert_copied(records["f1"], name, np.float32([1.5, 2.5, 3.5]), "not multiples")


def test_an_offset_view_does_not_abort_tensorflow():
    need("tensorflow"), need("torch")
    printed = run_child("""
        import torch
        source = torch.arange(9.0)[1:]
        y = db.convert(source, "tensorflow")
        print((y + y).numpy().tolist())
        try:
            db.convert(source, "tensorflow", copy=False)
        except db.CopyRequiredError as error:
            print(error)
    """)
    assert printed.startswith(f"{[2.0 * n for n in range(1, 9)]}\ntensorflow needs 64-byte")


@pytest.mark.parametrize("name", ["warp", "paddle", "pyarrow", "onnxruntime", "tvm_ffi"])
@pytest.mark.parametrize("version", ["legacy", (1, 3)])
def test_a_byte_offset_is_folded_in(name, version):
    target = framework(name)
    forged = Forged(version=version, shape=(4,), byte_offset=8)
    result = db.convert(forged.capsule(), name, copy=False)
    assert target.address(result) == forged.address + 8
    assert_holds(name, result, forged.memory[8:24].view("f"))


@pytest.mark.parametrize("name", ["paddle", "warp", "onnxruntime", "tvm_ffi"])
def test_read_only_memory_is_copied_for_a_target_that_would_write(name):
    target = framework(name)
    source = read_only(np.ones(4, "f"))
    assert_copied(source, name, source, "assume_no_writes")
    target.overwrite(db.convert(source, name))
    assert source.tolist() == [1] * 4
    assert target.address(db.convert(source, name, assume_no_writes=True)) == source.ctypes.data


def test_arrow_keeps_the_read_only_flag():
    need("pyarrow")
    assert db.convert(np.ones(2), "pyarrow").is_mutable
    kept = db.convert(read_only(np.ones(2)), "pyarrow", copy=False)
    assert not kept.is_mutable
    assert db.from_dlpack(kept).readonly


def test_tensorflow_leaves_read_only_memory_alone():
    tf = need("tensorflow")
    source = read_only(aligned(np.ones(64, "f")))
    variable = tf.Variable(db.convert(source, tf))
    variable.assign_add(tf.ones(64))
    # An op may reuse an input that nobody holds.
    tf.function(tf.negative)(db.convert(source, tf, assume_no_writes=True))
    assert source.tolist() == [1] * 64


def test_jax_reaches_arrow_without_a_copy():
    x, values = make("jax")
    result = db.convert(x, need("pyarrow"), copy=False)
    assert result.to_numpy().ctypes.data == x.unsafe_buffer_pointer()
    assert_holds("pyarrow", result, values)


def test_mlx_keeps_float64():
    mx = need("mlx.core")
    result = db.convert(np.array([1e300]), mx)
    assert (result.dtype, result.tolist()) == (mx.float64, [1e300])
    assert db.convert(result, mx, copy=False) is result
    assert db.from_dlpack(db.convert(result, mx, copy=True)).data_ptr != db.inspect(result).data


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_mlx_always_copies(dtype):
    need("mlx.core")
    source = np.ones(3, dtype)
    assert_copied(source, "mlx", source, "its own copy")
    result = db.convert(source, "mlx")
    source[:] = 0
    assert result.tolist() == [1, 1, 1]


def test_uint16_is_refused_for_paddle():
    paddle = need("paddle")
    source = np.array([40000], np.uint16)
    assert pickle.loads(pickle.dumps(paddle.from_dlpack(source))).dtype == paddle.bfloat16
    with pytest.raises(db.DTypeError, match="paddle cannot represent uint16"):
        db.convert(source, paddle)


@pytest.mark.parametrize("name", OTHERS)
def test_the_most_dimensions(name):
    target = framework(name)
    most = {"paddle": 9, "warp": 4}.get(name, 64)
    if most > 32:
        since("numpy", 2)
    source = np.ones((1,) * most, "f")
    assert target.read(db.convert(source, name)).shape == source.shape
    if most < 64:
        with pytest.raises(db.LayoutError, match=f"to {most} dimensions, found {most + 1}"):
            db.convert(source[None], name)


@pytest.mark.parametrize(
    ("name", "shape", "strides"),
    [
        ("warp", (2**31,), (0,)),
        ("warp", (2,), (2**29,)),
        ("warp", (2**31, 0), (1, 1)),
        ("mlx", (2**31,), (0,)),
    ],
)
def test_sizes_past_32_bits_are_refused(name, shape, strides):
    framework(name)
    with pytest.raises(db.LayoutError, match=name):
        db.convert(Forged(shape=shape, strides=strides), name)


def test_warps_limit_applies_to_the_copy_that_it_would_get():
    need("warp")
    source = np.broadcast_to(np.ones((2, 1), "f"), (2, 2**29))
    assert db.explain(source, "warp").action == "refuse"
    for keywords in {}, {"copy": True}, {"device": "cpu"}, {"copy": False}:
        with pytest.raises(db.LayoutError, match="32 bits"):
            db.convert(source, "warp", **keywords)
    assert db.convert(source, "warp", assume_no_writes=True).strides == (4, 0)
    far_apart = np.ndarray((2,), "u1", mmap.mmap(-1, 2**31 + 1), 0, (2**31,))
    assert db.convert(far_apart, "warp", copy=True).numpy().tolist() == [0, 0]


UNUSED = {
    "one reversed row": lambda array: array[:1][::-1],
    "no columns, reversed": lambda array: array[::-1][:, :0],
    "no rows, flipped": lambda array: array[:0, ::-1],
    "no columns, far apart": lambda array: np.lib.stride_tricks.as_strided(
        array, (5, 0), (2**40, 8)
    ),
}


@pytest.mark.parametrize("name", ["torch", "jax", *OTHERS])
@pytest.mark.parametrize("layout", UNUSED)
def test_strides_that_are_never_used_trouble_no_dtype(name, layout):
    target, _ = framework(name), need("ml_dtypes")
    dtypes = "float32", "float64", "bfloat16", "float8_e4m3fn", "int4", "float4_e2m1fn"
    for dtype in filter(is_available, dtypes):
        source = UNUSED[layout](np.ones((5, 4), dtype))
        if target.represents(source.shape, dtype) and target.has(dtype):
            assert db.explain(source, name).action != "refuse"
            found = db.convert(db.convert(source, name), "numpy")
            np.testing.assert_array_equal(found, source, strict=True)


def test_mlx_gets_only_the_elements_of_a_sparse_view():
    mx = need("mlx.core")
    matrix = np.arange(2**20, dtype="f").reshape(2**10, 2**10)
    before = mx.get_active_memory()
    column = db.convert(matrix[:, 3], mx)
    assert mx.get_active_memory() - before < 4 * matrix[:, 3].nbytes
    assert column.tolist() == matrix[:, 3].tolist()
    broadcast = db.convert(np.broadcast_to(matrix[0], (2**20, 2**10)), mx)
    assert db.inspect(broadcast).strides == (0, 1)


@pytest.mark.parametrize("keywords", [{}, {"device": "cpu"}, {"assume_no_writes": 1}])
def test_an_mlx_array_is_its_own_conversion(keywords):
    mx = need("mlx.core")
    x = mx.arange(6.0)[::-2]
    assert db.convert(x, mx, copy=False, **keywords) is x
    assert db.explain(x, mx, copy=False, **keywords).action == "share"


@pytest.mark.parametrize("name", OTHERS)
def test_lanes_reach_only_the_target_that_reads_them(name):
    framework(name)
    forged = Forged(dtype=(2, 32, 2), shape=(3,))
    if name == "tvm_ffi":
        assert str(db.convert(forged, name).dtype) == "float32x2"
    else:
        with pytest.raises(db.DTypeError, match="float32x2"):
            db.convert(forged, name)


@pytest.mark.parametrize("name", SHARING)
def test_a_result_keeps_its_source_alive_and_no_longer(name):
    framework(name)
    source = aligned(np.arange(64, dtype="f"))
    alive = weakref.ref(source.base)
    result = db.convert(source, name, copy=False)
    del source
    gc.collect(0)
    assert alive() is not None
    assert_holds(name, result, np.arange(64, dtype="f"))
    del result
    assert alive() is None


@pytest.mark.parametrize("name", SHARING)
def test_converting_twice_leaks_nothing(name):
    framework(name)
    source = aligned(np.ones(4, "f"))
    alive = weakref.ref(source.base)
    results = [db.convert(source, name), db.convert(source, name)]
    del source, results
    assert alive() is None


def test_a_result_that_holds_another_can_be_freed():
    """With Paddle's own import, this hangs."""
    names = [framework(name).name for name in SHARING]
    printed = run_child(f"""
        import faulthandler, weakref
        from tests.support import aligned

        for name in {names}:
            source = aligned(np.ones((4, 4), "f"))
            alive = weakref.ref(source.base)
            result = db.convert(db.convert(db.convert(source, name), "numpy")[:], name)
            result = db.convert(result, name)
            faulthandler.dump_traceback_later(20, exit=True)
            del source, result
            faulthandler.cancel_dump_traceback_later()
            print(name, alive())
    """)
    assert printed.count(" None") == len(names), printed


def test_paddle_in_static_mode_and_on_another_thread():
    need("paddle")
    printed = run_child("""
        import concurrent.futures, paddle

        def both():
            return [db.convert(np.arange(4.0)[::step], paddle) for step in (1, 2)]

        results = concurrent.futures.ThreadPoolExecutor().submit(both).result()
        paddle.enable_static()
        results += both()
        assert not paddle.in_dynamic_mode()
        paddle.disable_static()
        print([(each + 1).tolist() for each in results])
    """)
    assert printed == str([[1.0, 2.0, 3.0, 4.0], [1.0, 3.0]] * 2)


@pytest.mark.parametrize("name", OTHERS)
def test_copy_true_gives_private_memory(name):
    target = framework(name)
    x, values = make(name)
    result = db.convert(x, target.api, copy=True)
    assert target.address(result) != target.address(x)
    assert_holds(name, result, values)


@pytest.mark.parametrize("name", ["tensorflow", "pyarrow"])
def test_an_unchangeable_tensor_is_not_wrapped_again(name):
    x, values = make(name)
    assert db.convert(x, name) is db.convert(x, name, device="cpu") is x
    copy = db.convert(x, name, copy=True)
    assert framework(name).address(copy) != framework(name).address(x)
    assert_holds(name, copy, values)


def test_the_stride_rule_holds_within_one_framework():
    pa = need("pyarrow")
    one = pa.Tensor.from_numpy(np.ndarray((1,), "f", bytearray(16), 0, (12,)))
    assert (one.strides, db.convert(one, "pyarrow").strides) == ((12,), (4,))
