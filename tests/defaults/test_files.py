"""With default keywords, a file is right for every reader, and stays right once it is loaded."""

import errno
import json
import os
import pickle
import stat
import sys
import traceback

import numpy as np
import pytest

import dlpack_bridge as db
from tests.storage.samples import join
from tests.support import element_strides, need, run_child

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")
both_ways = pytest.mark.parametrize("mmap", [True, False])
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
# A sanitizer would keep every freed buffer.
NO_QUARANTINE = {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=0"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors.safetensors"


def test_a_channels_last_model_is_the_same_to_safetensors_and_keeps_its_layout(path):
    torch = need("torch")

    def model():
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Conv2d(8, 4, 1)
        return torch.nn.Sequential(*layers).eval()

    saved, fresh, image = (
        model().to(memory_format=torch.channels_last),
        model(),
        torch.rand(2, 3, 9, 9),
    )
    db.save(path, weights := saved.state_dict(keep_vars=True))
    need("safetensors.torch").load_model(fresh, path, strict=True)
    torch.testing.assert_close(fresh(image), saved(image))
    loaded = {name: db.convert(x, "torch", copy=False) for name, x in db.load(path).items()}
    assert not loaded["0.weight"].is_contiguous()
    torch.testing.assert_close(loaded, dict(weights), rtol=0, atol=0, check_stride=True)


@both_ways
@pytest.mark.parametrize(
    ("make", "strides"),
    [
        (lambda x: x.reshape(1500, 1000).T, (1, 1000)),
        (lambda x: x.reshape(500_000, 3).T, (1, 3)),
        (lambda x: x.reshape(3, 500_000).T, (1, 500_000)),
        (lambda x: x.reshape(30_000, 50).T, (1, 50)),
        (lambda x: x.reshape(3, 100, 100, 50).transpose(0, 3, 1, 2), (500_000, 1, 5000, 50)),
        (lambda x: x.reshape(5, 6, 10_000, 5).T, (1, 5, 50_000, 300_000)),
        (lambda x: x.reshape(1500, 1000)[::-1, ::2], (500, 1)),
        (lambda x: x.reshape(1500, 1000).T[::-2], (1, 500)),
        (lambda x: x.reshape(2, 1, 750_000)[:, :, ::-1], (750_000, 750_000, 1)),
        (lambda x: x.reshape(3, 100, 100, 50).transpose(0, 3, 1, 2)[:, 1:], (490000, 1, 4900, 49)),
        (lambda x: np.lib.stride_tricks.sliding_window_view(x[:200_000], 5), (5, 1)),
        (lambda x: np.broadcast_to(x[:1000], (700, 1000)), (1, 700)),
    ],
)
def test_a_large_view_is_stored_row_major_and_loads_in_its_dim_order(make, strides, mmap, path):
    array = make(np.arange(1_500_000, dtype="i4"))
    db.save(path, {"before": np.ones(16), "x": array, "after": np.arange(3, dtype="u1")})
    ordinary, loaded = need("safetensors.numpy").load_file(path), db.load(path, mmap=mmap)
    assert ordinary.keys() == loaded.keys() == {"before", "x", "after"}
    for found in (ordinary, loaded):
        assert np.array_equal(found["x"], array)
        assert found["after"].tolist() == [0, 1, 2]
    assert loaded["x"].strides == strides


def test_tensors_of_odd_sizes_bring_no_other_key(path):
    sizes = {"u1": 70_001, "i1": 70_001, "f4": 30_522, "i4": 30_522, "f8": 1}
    db.save(path, tensors := {dtype: np.ones(size, dtype) for dtype, size in sizes.items()})
    assert need("safetensors.numpy").load_file(path).keys() == tensors.keys()


def test_only_a_dtype_that_safetensors_lacks_has_another_key(path):
    square = np.arange(9).reshape(3, 3).T
    db.save(path, tensors := {"real": square, "complex": square * 1j})
    assert need("safetensors.numpy").load_file(path).keys() == {"real", "complex::stored"}
    for name, tensor in db.load(path).items():
        assert np.array_equal(tensor, tensors[name])
        assert tensor.strides == element_strides(tensors[name])


def test_tied_tensors_are_each_found_by_name_and_load_apart(path):
    weight = np.arange(6.0).reshape(2, 3)
    db.save(path, tensors := {"embedding": weight, "head": weight, "transposed": weight.T})
    ordinary, loaded = need("safetensors.numpy").load_file(path), db.load(path)
    for name, array in tensors.items():
        assert np.array_equal(ordinary[name], array)
        assert np.array_equal(loaded[name], array)
    assert not np.shares_memory(loaded["embedding"], loaded["head"])


@linux
def test_a_broadcast_larger_than_the_disk_is_refused_at_once(path):
    code = f"""
        import resource
        db.save
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))  # in case it is not
        try:
            db.save({str(path)!r}, {{"x": np.broadcast_to(np.ones(1, "u1"), 2**60)}})
        except OSError as error:
            print(error)
    """
    message = run_child(code)
    assert message.startswith(f"[Errno {errno.ENOSPC}] The tensors need {2**60} bytes")
    assert not os.listdir(path.parent)


@linux
@pytest.mark.parametrize("shape", [(4096, 4096), (4, 2**22), (2**22, 4)])
def test_a_transposed_tensor_is_saved_and_loaded_without_a_second_copy(shape, path):
    code = f"""
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024

        array, path = np.ones({shape}, "f4").T, {str(path)!r}
        db.save(path, {{"imports": array[:2, :2]}}), db.load(path)
        before = peak()
        db.save(path, {{"x": array}})
        saved = peak()
        db.load(path)
        print(saved - before, peak() - saved - array.nbytes // 2**20)
    """
    saving, loading = map(int, run_child(code, env=NO_QUARANTINE).split())
    assert saving < 16
    assert loading < 16
    path.unlink()


@linux
def test_sources_that_need_a_copy_are_copied_one_at_a_time(path):
    code = f"""
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024

        swapped, path = np.arange(2**21, dtype=">i4").reshape(2048, 1024).T, {str(path)!r}
        db.save(path, {{"imports": swapped[:2, :2]}})
        before = peak()
        db.save(path, dict.fromkeys("abcdefghijkl", swapped))
        print(peak() - before, sum(np.array_equal(x, swapped) for x in db.load(path).values()))
    """
    growth, equal = map(int, run_child(code, env=NO_QUARANTINE).split())
    assert growth < 32
    assert equal == 12
    path.unlink()


def test_gradients_and_traces_do_not_stop_a_save(path):
    torch, forward = need("torch"), need("torch.autograd.forward_ad")
    x = torch.arange(6.0).reshape(2, 3).T

    def check(tensor):
        db.save(path, {"x": tensor})
        assert db.load(path)["x"].tolist() == [[0, 3], [1, 4], [2, 5]]
        return tensor + 1

    check(x.clone().requires_grad_() * 1)
    with forward.dual_level():
        check(forward.make_dual(x, torch.ones_like(x)))
    torch.jit.trace(check, x, check_trace=False)


@pytest.mark.parametrize("change", ["shutil.copyfile(other, path)", "os.truncate(path, 0)"])
def test_loaded_values_outlast_a_change_to_the_file(change, path):
    code = f"""
        import os, shutil
        path, other = {str(path)!r}, {str(path.with_name("other"))!r}
        db.save(path, {{"x": np.ones(100_000)}})
        db.save(other, {{"x": np.zeros(100_000)}})
        loaded = db.load(path)["x"]
        {change}
        print(np.asarray(loaded).sum())
    """
    assert run_child(code) == "100000.0"


def test_a_file_that_is_overwritten_during_the_load_is_refused(path, monkeypatch):
    def overwrite_then_parse(*arguments, parse=json.loads, **keywords):
        path.write_bytes(other.read_bytes())
        return parse(*arguments, **keywords)

    db.save(path, {"x": np.ones(100_000)})
    os.utime(path, (0, 0))  # the clock may not tick before the next write
    db.save(other := path.with_name("other"), {"y": np.zeros(100_000)})
    monkeypatch.setattr(json, "loads", overwrite_then_parse)
    with pytest.raises(db.InvalidTensorError, match="changed while it was being read"):
        db.load(path)


def test_every_loaded_tensor_is_aligned_whoever_wrote_it(path):
    tensors = {str(size): np.ones(size, "u1") for size in (1, 3, 70_001, 1_100_001, 1_100_003)}
    for save in (db.save, lambda path, x: need("safetensors.numpy").save_file(x, path)):
        save(path, tensors)
        assert [tensor.data_ptr % 64 for tensor in db.load(path).values()] == [0] * len(tensors)


@posix
def test_a_durable_save_into_a_folder_that_cannot_be_read_changes_nothing(path):
    db.save(path, {"old": np.ones(1)})
    path.parent.chmod(0o333)
    code = f"""
        import os
        os.chdir({str(path.parent)!r})
        db.save("imports", {{"x": np.ones(1)}})
        if os.geteuid() == 0:  # root may read any folder
            os.setuid(4321)
        db.save("not durable", {{"new": np.ones(1)}})
        try:
            db.save({path.name!r}, {{"new": np.ones(1)}}, durable=True)
        except PermissionError as error:
            print(error)
    """
    message = run_child(code)
    path.parent.chmod(0o700)
    assert f"durable=True must read the folder, to sync it: {path.name!r}" in message
    assert list(db.load(path)) == ["old"]
    assert set(os.listdir(path.parent)) == {path.name, "imports", "not durable"}


def fail_to_sync_folders(monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)


@posix
def test_a_durable_save_succeeds_on_a_file_system_that_never_syncs_folders(path, monkeypatch):
    fail_to_sync_folders(monkeypatch, errno.EINVAL)
    db.save(path, {"new": np.ones(1)}, durable=True)
    assert list(db.load(path)) == ["new"]


@posix
def test_a_disk_that_fails_after_the_rename_says_that_the_file_was_replaced(path, monkeypatch):
    fail_to_sync_folders(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="the file was replaced, but may not be on the disk"):
        db.save(path, {"new": np.ones(1)}, durable=True)
    assert list(db.load(path)) == ["new"]


# It clears a terminal, in seven bits and in eight, and reverses the text that follows.
ESCAPE = "\x1b[2J\x9b2J\u202e"
SHARD, INDEX = f"{ESCAPE}.safetensors", f"{ESCAPE}.safetensors.index.json"


def file_of(*names, dtype="U8", **metadata):
    entry = {"dtype": dtype, "shape": [0], "data_offsets": [0, 0]}
    return join({"__metadata__": metadata, **dict.fromkeys(names, entry)})


def file_with_record(*names, dtype):
    record = {"name": "x", "dtype": dtype, "padded": False, "shape": [1], "strides": [1]}
    manifest = {"version": 1, "tensors": {ESCAPE: record}, "fillers": []}
    return file_of(*names, dlpack_bridge=json.dumps(manifest))


def index_of(**weight_map):
    return json.dumps({"weight_map": weight_map}).encode()


FOLDERS = {
    "a corrupt shard": {INDEX: index_of(x=SHARD), SHARD: b""},
    "a corrupt index": {INDEX: b"{"},
    "a missing shard": {INDEX: index_of(x=SHARD)},
    "a shard outside": {INDEX: index_of(x=f"../{SHARD}")},
    "a missing tensor": {INDEX: index_of(**{ESCAPE: SHARD}), SHARD: file_of()},
    "two homes": {
        INDEX: index_of(x=SHARD, y="b"),
        SHARD: file_of("x", "z"),
        "b": file_of("y", "z"),
    },
    "a rival": {INDEX: index_of(x="a"), "a": file_of("x"), "model.safetensors": b""},
    "no index": {f"{ESCAPE}-1-of-2.safetensors": b""},
    "two checkpoints": {SHARD: b"", "b.safetensors": b""},
    "an entry's dtype": {"a.safetensors": file_of(ESCAPE, dtype=ESCAPE)},
    "a record's dtype": {"a.safetensors": file_with_record(dtype=ESCAPE)},
    "an edited file": {SHARD: file_with_record(ESCAPE, dtype="int4")},
    "metadata": {"a.safetensors": file_of(**{ESCAPE: [ESCAPE]})},
    "disputed metadata": {
        INDEX: index_of(x="a", y="b"),
        "a": file_of("x", **{ESCAPE: "1"}),
        "b": file_of("y", **{ESCAPE: "2"}),
    },
}


@posix
@pytest.mark.parametrize("case", FOLDERS)
def test_text_from_a_file_is_escaped_in_messages(case, tmp_path):
    for name, content in FOLDERS[case].items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises((db.InvalidTensorError, OSError, db.BridgeWarning)) as caught:
        db.load(tmp_path), db.load_metadata(tmp_path)
    shown = "".join(traceback.format_exception(caught.value))
    assert r"\x1b[2J\x9b2J\u202e" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_pickle_does_not_expand_a_broadcast_with_gaps(protocol):
    array = np.broadcast_to(np.arange(12).reshape(3, 1, 4)[::-1, :, ::2], (3, 10_000, 2))
    stream = pickle.dumps(db.from_dlpack(array), protocol)
    assert len(stream) < 300
    assert np.array_equal(pickle.loads(stream), array)


@pytest.mark.parametrize("protocol", [4, 5])
def test_an_in_band_pickle_shares_nothing(protocol):
    array = np.zeros(100_000)
    stream = bytearray(pickle.dumps(db.from_dlpack(array), protocol))
    first, second = pickle.loads(stream), pickle.loads(stream)
    array[:], np.asarray(second)[:], stream[:] = 1, 2, b"\3" * len(stream)
    assert not np.any(first)
