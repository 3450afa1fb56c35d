"""With order="C", any reader finds every tensor under its name, and nothing else."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings

import dlpack_bridge as db
from tests.storage.samples import DTYPES, bit_patterns, noise, split, views
from tests.support import element_strides, need, run_child


def entries(path):
    header, data = split(path)
    del header["__metadata__"]
    return {
        key: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for key, entry in header.items()
    }


def nibbles(raw):
    raw = np.frombuffer(raw, "u1")
    return np.stack([raw & 15, raw >> 4], axis=-1).ravel()


@settings(max_examples=300)
@given(array=views())
def test_any_view_is_written_row_major_under_its_name(array, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "plain.safetensors"
    db.save(path, {"x": array, "tied": array}, order="C")
    found = {key: entry[1:] for key, entry in entries(path).items()}
    assert found == dict.fromkeys(["x", "tied"], (list(array.shape), array.tobytes()))
    loaded = db.load(path, mmap=False)["x"]
    assert np.asarray(loaded).flags.c_contiguous
    np.testing.assert_array_equal(np.asarray(loaded), array, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.reshape(1500, 1000).T,
        lambda x: x.reshape(750_000, 2).T[::-1],
        lambda x: x.reshape(3, 1, 100, 100, 50).transpose(0, 4, 1, 2, 3)[:, 1:],
        lambda x: np.broadcast_to(x[:1000, None], (2, 1000, 700)),
    ],
)
def test_large_views(make, path):
    array = make(np.arange(1_500_000, dtype="i4"))
    db.save(path, {"x": array}, order="C")
    assert entries(path) == {"x": ("I32", list(array.shape), array.tobytes())}


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
def test_every_dtype_is_plain_or_refused(dtype, path):
    lane = str(dtype).removesuffix(f"x{dtype.lanes}").rstrip("_") if dtype.lanes > 1 else str(dtype)
    lacking = ("int1", "int2", "int4", "complex32", "complex128", "e3m4", "e4m3", "b11fnuz")
    tensors = {"columns": noise(dtype, (3, 4), (1, 3)), "gapped": noise(dtype, (3, 2), (-7, 2))}
    if lane.endswith(lacking) or lane.startswith(("opaque", "float6_")):
        with pytest.raises(db.DTypeError, match=r"tensor 'columns': .* has no dtype .*leave out"):
            db.save(path, tensors, order="C")
        assert not path.exists()
        return
    db.save(path, tensors, order="C")
    assert entries(path).keys() == tensors.keys()
    width = dtype.bits * dtype.lanes
    for name, (_, shape, raw) in entries(path).items():
        patterns = bit_patterns(tensors[name])
        assert int.from_bytes(raw, "little") == sum(p << n * width for n, p in enumerate(patterns))
        assert np.prod(shape) == tensors[name].size * dtype.lanes
        loaded = db.load(path, mmap=False)[name]
        assert loaded.strides == element_strides(np.empty(loaded.shape))


@pytest.mark.parametrize("shape", [(2501, 2002), (3, 2_200_002)])
def test_a_large_transposed_packed_tensor(shape, path):
    raw = np.random.default_rng(0).bytes(shape[0] * shape[1] // 2)
    owner = np.frombuffer(raw, "u1")
    strides = (1, shape[0])
    tensor = db.from_pointer(
        owner.ctypes.data, shape, "float4_e2m1fn", strides=strides, owner=owner
    )
    db.save(path, {"x": tensor}, order="C")
    code, stored_shape, stored = entries(path)["x"]
    assert (code, stored_shape) == ("F4", list(shape))
    assert np.array_equal(nibbles(stored), nibbles(raw).reshape(shape[::-1]).T.ravel())


def test_pytorch_reads_pairs_padded_values_and_vectors(path):
    torch, ml_dtypes = need("torch"), need("ml_dtypes")
    raw = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    padded = np.array([[1, 3], [2, 4]], "u1").view(ml_dtypes.float4_e2m1fn).T
    memory = np.arange(6, dtype="f4")
    vectors = db.from_pointer(memory.ctypes.data, (2,), "float32x3", owner=memory)
    tensors = {"pairs": raw.view(torch.float4_e2m1fn_x2).T, "padded": padded, "vectors": vectors}
    db.save(path, tensors, order="C")
    found = need("safetensors.torch").load_file(path)
    assert torch.equal(found["pairs"].view(torch.uint8), raw.T)
    assert found["padded"].view(torch.uint8).tolist() == [[0x21], [0x43]]
    assert found["vectors"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert db.convert(db.load(path)["padded"], "numpy").tolist() == padded.tolist()


def test_there_is_no_filler_and_elements_are_aligned(path):
    sizes = {"u1": 70_001, "f2": 40_001, "f8": 9_001, "i4": 3, "f4": 64}
    tensors = {dtype: np.arange(size).astype(dtype) for dtype, size in sizes.items()}
    db.save(path, tensors, order="C")
    assert {key: raw for key, (*_, raw) in entries(path).items()} == {
        name: array.tobytes() for name, array in tensors.items()
    }
    for name, tensor in db.load(path, mmap=True).items():
        assert tensor.data_ptr % tensors[name].itemsize == 0
        assert np.array_equal(tensor, tensors[name])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_bounded(path):
    code = f"""
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024

        memory = np.ones((4096, 4096), "f4")
        packed = db.from_pointer(
            memory.ctypes.data, (8192, 8192), "float4_e2m1fn", strides=(1, 8192), owner=memory
        )
        tensors = {{"t": memory.T, "b": np.broadcast_to(memory[0], (4096, 4096)), "p": packed}}
        db.save({str(path)!r}, {{"imports": memory[:2].T}}, order="C")
        before = peak()
        db.save({str(path)!r}, tensors, order="C")
        print(peak() - before)
    """
    # A sanitizer would keep every freed slab.
    options = "detect_leaks=0:quarantine_size_mb=0"
    assert int(run_child(code, env={"ASAN_OPTIONS": options})) < 16
    assert path.stat().st_size > 160 * 2**20
    path.unlink()


@pytest.mark.parametrize(
    ("order", "error"),
    [("F", ValueError), ("c", ValueError), ((0, 1), ValueError), (True, TypeError)],
)
def test_a_bad_order(order, error, path):
    with pytest.raises(error, match=r'order must be "C".* or None.*; found'):
        db.save(path, {}, order=order)


@pytest.mark.parametrize(
    ("name", "dtype", "error", "message"),
    [
        ("x", "float4_e2m1fn", db.DTypeError, r"'x': .*even last extent.*\(2, 3\)"),
        ("__metadata__", "int8", ValueError, "reserves the name '__metadata__'"),
    ],
)
def test_what_cannot_be_plain_is_refused_before_anything_is_lost(name, dtype, error, message, path):
    capsule = np.arange(3).__dlpack__()
    with pytest.raises(error, match=message):
        db.save(path, {"first": capsule, name: noise(db.DType(dtype), (2, 3))}, order="C")
    assert not path.exists()
    assert np.asarray(db.from_dlpack(capsule)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("order", [None, "C"])
@pytest.mark.parametrize("metadata", [{}, {"epoch": "7"}, {"format": "pt"}, {"format": "mine"}])
def test_a_format_is_named_but_only_the_callers_is_given_back(metadata, order, path):
    db.save(path, {"x": np.ones(2)}, metadata=metadata, order=order)
    assert split(path)[0]["__metadata__"]["format"] == metadata.get("format", "pt")
    assert db.load_metadata(path) == metadata
