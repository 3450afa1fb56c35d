"""What goes into a file comes out of it, for us and for the safetensors package."""

import ctypes
import gc
import os
import sys

import numpy as np
import pytest
from hypothesis import given, settings

import dlpack_bridge as db
from tests.storage.samples import DTYPES, bit_patterns, is_dense, noise, split, views
from tests.support import element_strides, need, run_child

both_ways = pytest.mark.parametrize("mmap", [True, False])


@settings(max_examples=300)
@given(array=views())
def test_any_view_round_trips_and_the_ordinary_reader_finds_it(array, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "view.safetensors"
    db.save(path, {"x": array})
    for mmap in (True, False):
        loaded = db.load(path, mmap=mmap)["x"]
        np.testing.assert_array_equal(np.asarray(loaded), array, strict=True)
        assert is_dense(np.asarray(loaded))
        if is_dense(array):
            assert loaded.strides == element_strides(array)
    ((key, ordinary),) = need("safetensors.numpy").load_file(path).items()
    assert key == "x"
    np.testing.assert_array_equal(ordinary, array, strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
def test_every_dtype_round_trips(dtype, path):
    tensors = {
        "rows": noise(dtype, (3, 4)),
        "odd": noise(dtype, (3, 5)),
        "columns": noise(dtype, (4, 3), (1, 4)),
        "gapped": noise(dtype, (3, 3), (-7, 2)),
        "scalar": noise(dtype, ()),
        "empty": noise(dtype, (2, 0), (5, 7)),
    }
    db.save(path, tensors)
    assert len(need("safetensors").deserialize(path.read_bytes())) == len(tensors)
    for mmap in (True, False):
        loaded = db.load(path, mmap=mmap)
        for name, tensor in tensors.items():
            assert (loaded[name].dtype, loaded[name].shape) == (dtype, tensor.shape)
            assert loaded[name].strides == ((3, 1) if name == "gapped" else tensor.strides)
            assert bit_patterns(loaded[name]) == bit_patterns(tensor)


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "uint4"])
@pytest.mark.parametrize("shape", [(2501, 2002), (3, 2_200_002), (1_100_001, 6), (51, 301, 302)])
def test_a_large_transposed_packed_tensor_round_trips(shape, dtype, path):
    memory = np.frombuffer(np.random.default_rng(0).bytes(np.prod(shape) // 2), "u1")
    strides = element_strides(np.empty(shape, "u1", order="F"))
    tensor = db.from_pointer(memory.ctypes.data, shape, dtype, strides=strides, owner=memory)
    db.save(path, {"x": tensor})
    loaded = db.load(path)["x"]
    assert loaded.strides == strides
    assert ctypes.string_at(loaded.data_ptr, loaded.nbytes) == memory.tobytes()


def test_a_view_stores_only_its_own_elements(path):
    db.save(path, {"x": np.arange(1000, dtype="i2")[10:13]})
    assert split(path)[1] == np.array([10, 11, 12], "i2").tobytes()
    nibbles = np.array([0x21, 0xF3], "u1")
    db.save(path, {"x": db.from_pointer(nibbles.ctypes.data, (3,), "uint4", owner=nibbles)})
    assert split(path)[1] == b"\x21\x03"


@both_ways
def test_names_order_and_metadata_stay_as_they_are(mmap, path):
    names = ["z", "权重", "وزن", "\u00e9", "e\u0301", "🙂", "", 'a"\\\n\0', "__metadata__"]
    names += ["__metadata__::stored", "__metadata__::stored_", "dlpack_bridge"]
    tensors = {name: np.full((2, n + 2), n, order="CF"[n % 2 == 0]) for n, name in enumerate(names)}
    metadata = {"format": "pt", "注": "é"}
    db.save(path, tensors, metadata=metadata)
    loaded = db.load(path, mmap=mmap)
    assert list(loaded) == names
    assert all(np.array_equal(loaded[name], tensors[name]) for name in names)
    assert db.load_metadata(path) == metadata
    assert "权重".encode() in path.read_bytes()
    with need("safetensors").safe_open(path, "numpy") as ordinary:
        assert metadata.items() <= ordinary.metadata().items()
        for name in set(names) & set(ordinary.keys()):
            assert np.array_equal(ordinary.get_tensor(name), tensors[name])


def test_a_file_may_hold_nothing(path):
    db.save(path, {})
    assert db.load(path) == db.load_metadata(path) == {}
    assert need("safetensors.numpy").load_file(path) == {}


@both_ways
def test_no_write_reaches_the_file_or_another_load(mmap, path):
    db.save(path, {"x": np.zeros(100_000)})
    before, other = path.read_bytes(), db.load(path, mmap=mmap)["x"]
    tensor = db.load(path, mmap=mmap)["x"]
    db.convert(tensor, "numpy", copy=False)[:] = 7
    assert np.all(np.asarray(tensor) == 7)
    assert not np.any(other)
    del tensor
    assert path.read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_is_mapped_for_as_long_as_a_tensor_lives(path):
    def mappings():
        with open("/proc/self/maps") as maps:
            return [line.split()[:2] for line in maps if str(path) in line]

    db.save(path, {"a": np.ones(64), "b": np.arange(64)})
    gc.collect()  # an earlier test may have left a mapping in a cycle
    descriptors = len(os.listdir("/proc/self/fd"))
    in_memory = db.load(path)
    assert not mappings()
    array = np.asarray(db.load(path, mmap=True)["b"])
    gc.collect()
    ((addresses, permissions),) = mappings()
    low, high = (int(address, 16) for address in addresses.split("-"))
    assert low <= array.ctypes.data < high
    assert permissions == "rw-p"
    assert np.array_equal(array, in_memory["b"])
    del array
    assert not mappings()
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_a_tensor_that_must_be_reordered_is_not_mapped(path):
    square = np.arange(64.0).reshape(8, 8)
    column = np.lib.stride_tricks.as_strided(square, (64, 1), (8, 512))
    tensors = {"rows": square, "column": column, "raw": square.T * 1j, "transposed": square.T}
    db.save(path, tensors)
    loaded = db.load(path, mmap=True)
    with open("/proc/self/maps") as maps:
        (addresses,) = (line.split()[0] for line in maps if str(path) in line)
    mapping = range(*(int(address, 16) for address in addresses.split("-")))
    assert [name for name, x in loaded.items() if x.data_ptr not in mapping] == ["transposed"]
    for name, array in tensors.items():
        assert np.array_equal(loaded[name], array)
        assert loaded[name].strides == element_strides(array)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and overcommit")
def test_a_file_larger_than_memory_can_be_mapped(path):
    size = 2**39
    text = b'{"x":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (size, size)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + size)
    assert np.asarray(db.load(path, mmap=True)["x"])[[0, -1]].tolist() == [0, 0]
    path.unlink()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot replace a mapped file")
def test_a_file_can_be_saved_over_while_it_is_mapped(path):
    code = f"""
        path = {str(path)!r}
        db.save(path, {{"x": np.arange(100_000)}})
        old = db.load(path, mmap=True)["x"]
        db.save(path, {{"y": np.asarray(old)[:3]}})
        print(np.asarray(old)[-1], np.asarray(db.load(path)["y"]))
    """
    assert run_child(code) == "99999 [0 1 2]"


AWKWARD = {
    "flags": np.ones(3, bool),
    "bias": np.arange(1001, dtype="f4"),
    "step": np.array(7, "i4"),
    "large": np.arange(50_257, dtype="f4"),
    "weight": np.ones((16, 16), "f2"),
    "spectrum": np.arange(3, dtype="c8"),
}


@both_ways
@pytest.mark.parametrize("framework", ["jax", "tensorflow", "torch"])
def test_frameworks_share_every_loaded_tensor(framework, mmap, path):
    need(framework)
    tensors = {**AWKWARD, "second large": np.arange(70_001, dtype="u1")}
    db.save(path, tensors)
    for name, tensor in db.load(path, mmap=mmap).items():
        shared = db.convert(tensor, framework, copy=False)
        assert db.from_dlpack(shared).data_ptr == tensor.data_ptr
        assert np.array_equal(shared, tensors[name])


def test_a_large_mapped_tensor_is_aligned_at_least_to_its_elements(path):
    dtypes = ["u1", "c16", "f2", "f8", "i4"]
    db.save(path, tensors := {dtype: np.ones(1_100_001, dtype) for dtype in dtypes})
    for name, tensor in db.load(path, mmap=True).items():
        assert tensor.data_ptr % tensors[name].itemsize == 0
        assert np.array_equal(tensor, tensors[name])


def test_torch_dtypes_mean_the_same_to_us_and_to_the_safetensors_package(path):
    torch, ordinary = need("torch"), need("safetensors.torch")
    names = ["bfloat16", "complex64", "uint16", "float4_e2m1fn_x2", "float8_e8m0fnu"]
    names += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
    raw = torch.arange(48, dtype=torch.uint8).reshape(3, 16)
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in names}
    db.save(path, tensors)
    they_read = ordinary.load_file(path)
    ordinary.save_file(tensors, other := path.with_name("theirs"), metadata={"format": "pt"})
    we_read = {name: db.convert(tensor, "torch") for name, tensor in db.load(other).items()}
    assert db.load_metadata(other) == {"format": "pt"}
    for name, tensor in tensors.items():
        for read in (they_read[name], we_read[name]):
            assert (read.dtype, read.shape) == (tensor.dtype, tensor.shape)
            assert torch.equal(read.view(torch.uint8), raw)


def test_every_kind_of_source_is_saved(path):
    torch, jnp = need("torch"), need("jax.numpy")
    image = torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last)
    sources = {
        "parameter": torch.nn.Parameter(image),
        "conjugate": torch.tensor([[1 + 2j, 3j], [4j, 5j]]).T.conj(),
        "jax": jnp.arange(3),
        "bytes": b"ab",
        "capsule": np.arange(2).__dlpack__(),
        "big-endian": np.arange(3, dtype=">i4"),
    }
    db.save(os.fsencode(path), sources)
    loaded = db.load(str(path))
    assert {name: np.asarray(tensor).tolist() for name, tensor in loaded.items()} == {
        "parameter": image.tolist(),
        "conjugate": [[1 - 2j, -4j], [-3j, -5j]],
        "jax": [0, 1, 2],
        "bytes": [97, 98],
        "capsule": [0, 1],
        "big-endian": [0, 1, 2],
    }
    assert loaded["parameter"].strides == image.stride()
    assert loaded["conjugate"].strides == (1, 2)
