"""ONNX Runtime never reads freed memory, loses a write or misreads a bool, on any release."""

import gc
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.integrations.onnxruntime import run
from tests.integrations.carriers import CARRIERS, torch
from tests.integrations.test_onnxruntime import session_of
from tests.support import need, read_only, run_child

ort = need("onnxruntime")

NEGATE = "m (float[n] x) => (float[n] y) { y = Neg(x) }"
# The C library unmaps a block of this size when it is freed, so a stale read is a crash.
LARGE = f"""
        import gc, ml_dtypes
        from tests.integrations.test_onnxruntime import session_of
        n, negate = 40 << 20, session_of({NEGATE!r})
        def temporary(value, dtype="float32"):
            count = n // np.dtype(dtype).itemsize
            return db.convert(np.full(count, value, dtype), "onnxruntime")
        def ends(array):
            gc.collect()
            return array[[0, -1]].tolist()
"""


def test_a_temporary_lives_as_long_as_the_runtime_refers_to_it():
    printed = run_child(f"""{LARGE}
        def bound(session, x, y=None):
            binding = session.io_binding()
            binding.bind_ortvalue_input("x", x())
            binding.bind_ortvalue_output("y", y()) if y else binding.bind_output("y")
            gc.collect()
            session.run_with_iobinding(binding)
            return binding.get_outputs()[0].numpy()

        print(ends(bound(negate, lambda: temporary(1))))
        print(ends(bound(negate, lambda: temporary(2), lambda: temporary(0))))
        print(ends(temporary(3).numpy()))

        same = session_of("m (float[n] x) => (float[n] x, float[n] y) {{ y = Neg(x) }}")
        (returned,) = same.run_with_ort_values(["x"], {{"x": temporary(4)}})
        print(ends(returned.numpy()))

        widen = session_of("m (float8e4m3fn[n] x) => (float[n] y) {{ y = Cast<to=1>(x) }}")
        print(ends(bound(widen, lambda: temporary(5, ml_dtypes.float8_e4m3fn))))
    """)
    assert printed.splitlines() == [str([n, n]) for n in (-1.0, -2.0, 3.0, 4.0, 5.0)]


def test_an_imported_output_outlives_its_place_in_the_binding():
    printed = run_child(f"""{LARGE}
        binding = negate.io_binding()
        binding.bind_ortvalue_input("x", x := temporary(1))
        binding.bind_ortvalue_output("y", y := temporary(0))
        negate.run_with_iobinding(binding)
        result = db.convert(binding.get_outputs()[0], "numpy")
        binding.clear_binding_outputs()
        del y
        print(ends(result))
    """)
    assert printed == "[-1.0, -1.0]"


def test_a_bound_output_receives_the_writes():
    session, out = session_of(NEGATE), np.zeros(3, np.float32)
    binding = session.io_binding()
    assert db.explain(out, "onnxruntime").action == "share"
    with db.track_copies() as copies:
        binding.bind_ortvalue_input("x", db.convert(np.float32([1, 2, 3]), "onnxruntime"))
        binding.bind_ortvalue_output("y", db.convert(out, "onnxruntime"))
    session.run_with_iobinding(binding)
    assert out.tolist() == [-1, -2, -3]
    assert copies == []


@pytest.mark.parametrize(
    ("onnx_type", "dtype"),
    [("float", "float32"), ("bool", "bool"), ("float8e5m2", "float8_e5m2"), ("uint4", "uint4")],
)
def test_memory_is_freed_when_the_runtime_lets_go(onnx_type, dtype):
    session = session_of(f"m ({onnx_type}[n] x, float k) => (float y) {{ y = Neg(k) }}")
    binding = session.io_binding()

    def value_and_memory():
        memory = np.zeros(16, np.uint8)
        tensor = db.from_pointer(memory.ctypes.data, (4,), dtype, owner=memory)
        return db.convert(tensor, "onnxruntime"), weakref.ref(memory)

    value, memory = value_and_memory()
    del value
    assert memory() is None

    value, memory = value_and_memory()
    binding.bind_ortvalue_input("x", value)
    del value
    gc.collect()
    assert memory() is not None
    binding.clear_binding_inputs()
    gc.collect()
    assert memory() is None


def test_binding_in_a_loop_needs_no_collection_to_free_the_earlier_inputs():
    session, inputs = session_of(NEGATE), []
    binding = session.io_binding()
    gc.disable()
    try:
        for _ in range(5):
            inputs.append(weakref.ref(x := np.ones(3, np.float32)))
            binding.bind_ortvalue_input("x", db.convert(x, "onnxruntime"))
        assert [reference() is None for reference in inputs] == [True] * 4 + [False]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "make",
    [
        ort.OrtValue.ortvalue_from_numpy,
        lambda array: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, 1),
    ],
    ids=["plain", "typed"],
)
def test_a_value_over_a_read_only_array_is_read_only(make):
    array = np.ones(3, np.float32)
    value = make(read_only(array))
    tensor = db.from_dlpack(value)
    assert (tensor.readonly, tensor.data_ptr) == (True, array.ctypes.data)
    db.convert(value, "torch").zero_()
    with pytest.raises(db.ReadOnlyError):
        db.copyto(value, np.zeros(3, np.float32))
    with pytest.raises(db.ReadOnlyError):
        run(session_of(NEGATE), {"x": array * 2}, {"y": value})
    assert array.tolist() == [1, 1, 1]
    assert not db.from_dlpack(make(array)).readonly


def test_a_value_that_copied_a_read_only_array_is_writable():
    array = np.ones((2, 3), np.float32)
    value = ort.OrtValue.ortvalue_from_numpy(read_only(array).T)
    db.copyto(value, np.zeros((3, 2), np.float32))
    assert (value.numpy().sum(), array.sum()) == (0, 6)


def test_any_true_byte_is_true_and_a_destination_may_hold_anything():
    session = session_of("""
        m (bool[2] x) => (bool[2] y, int32[2] n) {
            y = Not(x)
            n = Cast<to=6>(x)
        }""")
    x = np.array([255, 0], "u1").view(bool)
    for out in np.full(2, 7, "u1"), np.full(4, 7, "u1")[::2]:
        results = run(session, {"x": x}, {"y": out.view(bool), "n": None})
        assert (out.tolist(), results["n"].tolist()) == ([0, 1], [1, 0])
    assert x.view("u1").tolist() == [255, 0]
    with pytest.raises(db.CopyRequiredError, match=r"input 'x'.*other than 1"):
        run(session, {"x": x}, copy=False)
    out = np.full(2, 7, "u1")
    run(session, {"x": np.array([True, False])}, {"y": out.view(bool)}, copy=False)
    assert out.tolist() == [0, 1]


@pytest.mark.parametrize("carrier", CARRIERS)
def test_only_the_values_of_an_input_are_read(carrier):
    session = session_of(NEGATE)
    results = carrier(lambda x: run(session, {"x": x}), torch.tensor([1.0, 2.0]))
    assert results["y"].tolist() == [-1, -2]


@pytest.mark.parametrize("part", [slice(None), slice(0, 2), slice(None, None, 2)], ids=str)
def test_autograd_notices_a_write_to_any_part_of_a_storage(part):
    weight, out = torch.ones(4, requires_grad=True), torch.zeros(4)
    loss = (weight * out).sum()
    run(session_of(NEGATE), {"x": torch.ones_like(out[part])}, {"y": out[part]})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
