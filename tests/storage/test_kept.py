"""What users have stored must open in every release. Add files to kept/, and never change one."""

import pickle
from pathlib import Path

import pytest

import dlpack_bridge as db
from tests.storage.samples import bit_patterns

KEPT = Path(__file__).parent / "kept"
V1 = {
    "plain": ("int16", (2, 3), (3, 1), [0, 1, 2, 3, 4, 5]),
    "square": ("int32", (2, 2), (1, 2), [0, 2, 1, 3]),
    "图像": ("bfloat16", (1, 2, 2, 3), (12, 1, 6, 2), [0, 2, 4, 6, 8, 10, 1, 3, 5, 7, 9, 11]),
    "column": ("uint8", (3, 1), (1, 3), [1, 2, 3]),
    "complex": ("complex128", (1,), (1,), [2 << 64 | 1]),
    "packed": ("int4", (3,), (1,), [1, 2, 3]),
    "padded": (db.DType("float4_e2m1fn", padded=True), (2,), (1,), [1, 2]),
    "pairs": ("float4_e2m1fn_x2", (2, 2), (1, 2), [0x21, 0x65, 0x43, 0x87]),
    "scalar": ("bool", (), (), [1]),
    "empty": ("float32", (0, 2), (7, 9), []),
}
VECTORS = ("uint8x2", (2, 2), (1, 2), [0x0100, 0x0504, 0x0302, 0x0706])


def check(tensors, expected):
    assert list(tensors) == list(expected)
    for name, (dtype, shape, strides, patterns) in expected.items():
        tensor = tensors[name]
        assert (tensor.dtype, tensor.shape, tensor.strides) == (db.DType(dtype), shape, strides)
        assert bit_patterns(tensor) == patterns


@pytest.mark.parametrize("mmap", [True, False])
def test_a_version_1_file_opens(mmap):
    check(db.load(KEPT / "v1.safetensors", mmap=mmap), V1)
    assert db.load_metadata(KEPT / "v1.safetensors") == {"note": "kept"}


@pytest.mark.parametrize("mmap", [True, False])
def test_a_plain_file_with_an_added_format_opens(mmap):
    expected = {
        "square": ("int32", (2, 2), (2, 1), [0, 2, 1, 3]),
        "pairs": ("float4_e2m1fn_x2", (2, 2), (2, 1), [0x21, 0x65, 0x43, 0x87]),
    }
    check(db.load(KEPT / "v1-plain.safetensors", mmap=mmap), expected)
    assert db.load_metadata(KEPT / "v1-plain.safetensors") == {"note": "kept"}


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_version_1_pickle_opens(protocol):
    tensors = pickle.loads((KEPT / f"v1-protocol{protocol}.pickle").read_bytes())
    check(tensors, {**V1, "reversed": ("uint8", (3,), (-1,), [3, 2, 1])})
    assert [name for name, tensor in tensors.items() if tensor.readonly] == ["reversed"]


@pytest.mark.parametrize("mmap", [True, False])
def test_a_file_from_0_2_with_every_kind_of_key_opens(mmap):
    expected = {
        "large": ("uint8", (65537,), (1,), [7] * 65537),
        "square": V1["square"],
        "square::stored": ("int32", (1,), (1,), [5]),
        "__metadata__": ("uint8", (1,), (1,), [6]),
        "vectors": VECTORS,
        "nibbles": ("float4_e2m1fn", (2, 3), (1, 2), [1, 3, 5, 2, 4, 6]),
        "even": ("float4_e2m1fn", (2, 2), (2, 1), [1, 2, 3, 4]),
    }
    check(db.load(KEPT / "v1-keys.safetensors", mmap=mmap), expected)
    assert db.load_metadata(KEPT / "v1-keys.safetensors") == {"note": "kept"}


@pytest.mark.parametrize("mmap", [True, False])
def test_a_file_with_layouts_opens(mmap):
    check(db.load(KEPT / "v1-layouts.safetensors", mmap=mmap), V1)
    assert db.load_metadata(KEPT / "v1-layouts.safetensors") == {"note": "kept"}


def test_an_out_of_band_pickle_from_0_2_opens():
    stream, buffers = pickle.loads((KEPT / "v1-out-of-band.pickle").read_bytes())
    expected = {
        "broadcast": ("int16", (2, 2), (0, 1), [0, 1, 0, 1]),
        "windows": ("int16", (3, 2), (1, 1), [0, 1, 1, 2, 2, 3]),
        "vectors": VECTORS,
    }
    check(pickle.loads(stream, buffers=buffers), expected)
