"""Whether two tensors share memory, against listing every bit of both."""

import itertools
import random

import numpy as np
import pytest

import dlpack_bridge as db

MEMORY = np.zeros(4096, "u1")
BITS = {"uint8": 8, "int16": 16, "float32": 32, "complex128": 128, "int4": 4, "float6_e2m3fn": 6}


def drawn(draw):
    """A tensor, and the bits that it holds."""
    dtype, rank, start = draw.choice([*BITS]), draw.randint(0, 3), 2048 + draw.randint(-12, 12)
    shape = [draw.choice([0, *[1, 2, 3, 4] * 6]) for _ in range(rank)]
    strides = [draw.randint(-9, 9) for _ in shape]
    firsts = (
        8 * start + BITS[dtype] * np.dot(index, strides).astype(int)
        for index in itertools.product(*map(range, shape))
    )
    tensor = db.from_pointer(
        MEMORY.ctypes.data + start, shape, dtype, strides=strides, owner=MEMORY
    )
    return tensor, {first + bit for first in firsts for bit in range(BITS[dtype])}


def test_the_answer_is_exact():
    draw, answers = random.Random(0), []
    for _ in range(4000):
        (a, bits_of_a), (b, bits_of_b) = drawn(draw), drawn(draw)
        answers.append(db.overlaps(a, b))
        assert answers[-1] == db.overlaps(b, a) == bool(bits_of_a & bits_of_b), (a, b)
    assert 1000 < sum(answers) < 3000


def test_large_interleaved_views_are_told_apart():
    image = np.empty((2000, 2000, 3), "u1")
    assert not db.overlaps(image[..., 0], image[..., 1])
    assert not db.overlaps(image[:, :1000], image[::-1, 1000:])
    assert not db.overlaps(image[::2, ::2], image[1::2, 1::2].T)
    assert db.overlaps(image[::7, ::5], image[3::11, 2::13])


def test_past_the_budget_the_answer_is_yes():
    draw = random.Random(0)
    strides = [draw.randrange(2**50, 2**51) for _ in range(40)]
    a = db.from_pointer(4096, [2] * 40, "uint8", strides=strides)
    b = db.from_pointer(4096 + sum(strides) // 2, (), "uint8")
    assert db.overlaps(a, b)


def test_a_source_that_is_imported_by_a_copy_has_its_own_memory():
    records = np.zeros(4, [("a", "u1"), ("b", ">i4"), ("c", "f4")])
    assert db.overlaps(records["b"], records.view("u1"))
    assert db.overlaps(records["c"], records["c"])
    assert not db.overlaps(records["b"], records["c"])


def test_so_has_a_list_of_such_sources():
    swapped, plain = np.zeros(2, ">i4"), np.zeros(2)
    rows = [swapped, [1, 2], plain]
    assert [db.overlaps(rows, x) for x in (swapped, plain, MEMORY)] == [True, True, False]


def test_nothing_is_consumed_and_devices_are_apart():
    capsule = db.to_dlpack(MEMORY)
    assert db.overlaps(capsule, MEMORY)
    assert db.from_dlpack(capsule).size == MEMORY.size
    handle = db.from_pointer(MEMORY.ctypes.data, (4,), "uint8", device="vulkan")
    assert not db.overlaps(handle, MEMORY)
    with pytest.raises(TypeError, match="found dict"):
        db.overlaps({}, MEMORY)
