"""Sharded checkpoints, by their index or their folder."""

import json
import os

import numpy as np
import pytest

import dlpack_bridge as db

posix = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and named pipes")
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
TENSORS = {"a": np.arange(6.0).reshape(2, 3).T, "权重": np.arange(4), "c": np.ones(64, "f4")}
WEIGHT_MAP = {"a": FIRST, "权重": SECOND, "c": FIRST}


def write(index, weight_map):
    index.write_text(json.dumps({"metadata": {"total_size": 336}, "weight_map": weight_map}))


@pytest.fixture
def index(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for shard in (FIRST, SECOND):
        tensors = {name: x for name, x in TENSORS.items() if WEIGHT_MAP[name] == shard}
        db.save(folder / shard, tensors, metadata={"epoch": "7"})
    write(index := folder / "model.safetensors.index.json", WEIGHT_MAP)
    return index


def assert_whole(path, **options):
    loaded = db.load(path, **options)
    assert list(loaded) == list(TENSORS)
    assert all(np.array_equal(loaded[name], TENSORS[name]) for name in TENSORS)
    assert loaded["a"].strides == (1, 3)
    assert db.load_metadata(path) == {"epoch": "7"}


def assert_refused(path, error, message):
    for read in (db.load, db.load_metadata):
        with pytest.raises(error, match=message):
            read(path)


def test_all_shards_load(index, monkeypatch):
    monkeypatch.chdir(index.parent)
    for path in (index, index.parent, os.fsencode(index), index.name, "."):
        assert_whole(path)
    assert_whole(index, mmap=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_index_as_editors_save_it(encoding, newline, index):
    text = json.dumps({"weight_map": WEIGHT_MAP}, indent="\t", ensure_ascii=False)
    index.write_text(f"\n{text}\n\n", encoding, newline=newline)
    assert_whole(index)


def test_shards_in_a_subfolder_and_one_shard_spelt_in_two_ways(index):
    (index.parent / "more").mkdir()
    (index.parent / SECOND).rename(index.parent / "more" / SECOND)
    for separator in "/\\":
        write(index, WEIGHT_MAP | {"权重": f"more{separator}{SECOND}", "c": f"./{FIRST}"})
        assert_whole(index)


def test_an_index_may_list_a_tensor_by_its_key(index):
    db.save(index.parent / FIRST, {"z": np.array([1j])})
    write(index, {"z::stored": FIRST})
    assert list(db.load(index)) == ["z"]


def test_nothing_in_a_shard_is_left_out(index):
    write(index, {"a": FIRST, "权重": SECOND})
    assert db.load(index).keys() == TENSORS.keys()


@posix
def test_a_hugging_face_cache(index, tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "abc", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, file in enumerate(list(index.parent.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    (tmp_path / "latest").symlink_to(snapshot)
    for path in (snapshot, snapshot / index.name, tmp_path / "latest"):
        assert_whole(path)


@pytest.mark.parametrize(
    "shard",
    ["../out", "..\\out", "more/../../out", "{out}", "C:out", "", ".", "a\0"],
    ids=ascii,
)
def test_a_shards_name_cannot_lead_out_of_the_folder(shard, index, tmp_path):
    db.save(outside := tmp_path / "out", {"x": np.ones(1)})
    (index.parent / "more").mkdir()
    write(index, {"x": shard.format(out=outside)})
    assert_refused(index, db.InvalidTensorError, "'x': its shard .* inside the index's folder")


@posix
def test_nor_through_a_link_to_a_folder(index, tmp_path):
    db.save(tmp_path / "out", {"x": np.ones(1)})
    (index.parent / "up").symlink_to(tmp_path)
    write(index, {"x": "up/out"})
    assert_refused(index, db.InvalidTensorError, "inside the index's folder")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "not valid JSON"),
        (b'{"weight_map": {"a": ', "not valid JSON"),
        (b'{"\xff": 1}', "must be saved as UTF-8"),
        ('{"weight_map": {}}'.encode("utf-16"), "must be saved as UTF-8"),
        (rb'{"weight_map": {"a": "\ud800"}}', "tensor 'a': its shard is"),
        (rb'{"weight_map": {"a": "\ud800/x"}}', "tensor 'a': its shard is"),
        (b'{"weight_map": {"a": "%s"}}' % (b"x/" * 1_000_000), "at most 4096 characters"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"weight_map": {"a": "x", "a": "y"}}', "the key 'a' appears twice"),
        (b"[]", "the index is .*; it must be a JSON object"),
        (b'{"model_type": "bert"}', "'weight_map' is missing"),
        (b'{"weight_map": {"a": ["x"]}}', "tensor 'a': its shard is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_index(content, fault, index):
    index.write_bytes(content)
    assert_refused(index, db.InvalidTensorError, f"index.json: .*{fault}")


def test_an_index_past_the_limit(index):
    os.truncate(index, 100_000_001)
    assert_refused(index, db.InvalidTensorError, "100000001 bytes, and the limit is 100000000")
    index.unlink()


def test_a_missing_shard_is_found_before_any_is_read(index):
    (index.parent / FIRST).write_bytes(b"")
    (index.parent / SECOND).unlink()
    assert_refused(index, FileNotFoundError, f"lists tensor '权重' in a shard .*missing.*{SECOND}")


def test_a_missing_tensor(index):
    write(index, WEIGHT_MAP | {"c": SECOND})
    assert_refused(index, db.InvalidTensorError, f"{SECOND}: tensor 'c': .*index.json lists it")


def test_a_name_in_two_shards(index):
    db.save(index.parent / SECOND, {"权重": np.ones(1), "a": np.ones(1)})
    assert_refused(index, db.InvalidTensorError, f"{SECOND}: tensor 'a': .*two shards.*{FIRST}")


def test_a_shard_must_be_safetensors(index):
    os.truncate(index.parent / SECOND, 20)
    assert_refused(index, db.InvalidTensorError, f"{SECOND}: the file is truncated")
    write(index, {"a": index.name})
    assert_refused(index, db.InvalidTensorError, "looks like JSON")


@posix
def test_a_shard_must_be_a_regular_file(index):
    os.mkfifo(index.parent / "pipe")
    write(index, {"a": "pipe"})
    assert_refused(index, OSError, "regular file")


def test_shards_that_disagree_on_metadata(index):
    db.save(index.parent / SECOND, {"权重": np.ones(1)}, metadata={"epoch": "8", "note": "x"})
    with pytest.warns(db.BridgeWarning, match=r"disagree on the metadata \['epoch'\]"):
        assert db.load_metadata(index) == {"note": "x"}


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors"],
        ["model.safetensors", "optimizer.safetensors"],
        ["adapter_model.safetensors", "._adapter_model.safetensors"],
        ["model-00001-of-00001.safetensors"],
    ],
)
def test_a_folder_with_one_checkpoint_and_no_index(names, tmp_path):
    for name in names:
        db.save(tmp_path / name, TENSORS if name == names[0] else {}, metadata={"epoch": "7"})
    assert_whole(tmp_path)


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        ([], "has no .*safetensors file"),
        (["a.safetensors", "b.safetensors"], "several checkpoints.*'a.safetensors', 'b.safe"),
        ([FIRST], f"the shard {FIRST}, but no index"),
        ([FIRST, SECOND], "but no index"),
    ],
)
def test_a_folder_that_leaves_a_doubt(names, fault, tmp_path):
    for name in names:
        db.save(tmp_path / name, {})
    assert_refused(tmp_path, IsADirectoryError, f"{fault}.*name the file to load")


def test_a_folder_with_an_index_and_a_single_file(index):
    db.save(index.parent / "model.safetensors", TENSORS, metadata={"epoch": "7"})
    assert_refused(index.parent, IsADirectoryError, "both model.safetensors and model.safe")
    assert_whole(index)
    write(index, dict.fromkeys(TENSORS, "model.safetensors"))
    assert_whole(index.parent)


def test_a_saved_file_is_no_index_whatever_its_name(index):
    db.save(index, TENSORS, metadata={"epoch": "7"})
    assert_whole(index)
