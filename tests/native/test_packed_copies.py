"""Copies of sub-byte types, against NumPy's indexing of single bits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlpack_bridge as db
from dlpack_bridge import _core
from tests.layouts import NOISE, views

BITS = {"int1": 1, "int2": 2, "int4": 4, "float6_e2m3fn": 6, "int4x3": 12}
ENCODINGS = [(False, False), (False, True), (True, False)]  # whether each side is padded


def bits_of(memory):
    return np.unpackbits(memory, bitorder="little")


def placed(name, padded, shape, view, noise):
    """A tensor, its memory, and the position there of each bit of each element."""
    size = -(-BITS[name] // 8) * 8 if padded else BITS[name]
    elements = view(np.arange(np.prod(shape), dtype=np.int64).reshape(shape))
    first = int(elements.flat[0])
    lead = -(-first * size // 8) + 8  # a tensor's first element starts a byte
    memory = np.resize(noise, 2 * lead + int(np.prod(shape)) * size // 8).copy()
    tensor = db.from_pointer(
        memory.ctypes.data + lead,
        elements.shape,
        db.DType(name, padded=padded),
        strides=[stride // 8 for stride in elements.strides],
        owner=memory,
    )
    return tensor, memory, (8 * lead + (elements - first) * size)[..., None] + np.arange(size)


def check(name, encodings, source_place, destination_place):
    source, source_memory, read = placed(name, encodings[0], *source_place, NOISE)
    destination, memory, written = placed(name, encodings[1], *destination_place, NOISE[77:])
    expected = bits_of(memory)
    expected[written] = 0
    expected[written[..., : BITS[name]]] = bits_of(source_memory)[read[..., : BITS[name]]]
    _core.copy_into(destination, source)
    np.testing.assert_array_equal(bits_of(memory), expected)


def whole(array):
    return array


@pytest.mark.parametrize("encodings", ENCODINGS)
@pytest.mark.parametrize("name", BITS)
def test_long_runs_rows_and_transposes(name, encodings):
    for length in [*range(1, 20), 63, 64, 65, 8191, 8193, 100_003]:
        check(name, encodings, ((length,), whole), ((length,), whole))
    for rows, cols in [(128, 256), (131, 257), (3, 9001), (9001, 3)]:
        result = ((rows, cols), whole)
        check(name, encodings, ((cols, rows), np.transpose), result)
        check(name, encodings, ((rows, cols + 8), lambda array: array[:, 8:]), result)
        check(name, encodings, ((rows, cols + 1), lambda array: array[::-1, 1:]), result)
        repeated = ((cols,), lambda row, shape=result[0]: np.broadcast_to(row, shape))
        check(name, encodings, repeated, result)


shapes = st.lists(st.integers(1, 9) | st.integers(10, 200), min_size=1, max_size=5).filter(
    lambda shape: np.prod([extent + 1 for extent in shape]) < 30_000
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data(), shapes, st.sampled_from(list(BITS)), st.sampled_from(ENCODINGS))
def test_any_layout_to_any_layout(data, shape, name, encodings):
    check(name, encodings, data.draw(views(shape)), data.draw(views(shape)))


@pytest.mark.parametrize("count", [1, 5, 4097])
def test_the_bits_after_a_copy_are_zeros(count):
    memory = np.full(count // 2 + 1, 0xFF, np.uint8)
    source = db.from_pointer(memory.ctypes.data, [count], "int4", owner=memory)
    db.require(memory, copy=True)  # leaves ones in the memory that the next copy is given
    copy = db.require(source, copy=True)
    stored = np.asarray(db.from_pointer(copy.data_ptr, memory.shape, "uint8", owner=copy))
    assert stored.tolist() == [0xFF] * (count // 2) + [0x0F]
