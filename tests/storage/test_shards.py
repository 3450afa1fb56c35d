"""Sharded checkpoints, by their index or their folder."""

import json
import os
import re

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import run_child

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


@pytest.mark.parametrize("mmap", [True, False])
def test_of_a_tensor_in_two_shards_the_indexed_one_is_loaded(mmap, index):
    for shard, stale in (FIRST, "权重"), (SECOND, "a"):
        tensors = {stale: np.array([1j]), **db.load(index.parent / shard)}
        db.save(index.parent / shard, tensors, metadata={"epoch": "7"})
    assert_whole(index, mmap=mmap)
    assert db.load(index, dtype={"complex128": "int8"}).keys() == TENSORS.keys()  # none is cast


def test_a_tensor_in_two_shards_must_be_in_the_index(index):
    db.save(index.parent / SECOND, {"权重": np.ones(1), "c": np.zeros(1)})
    write(index, {"a": FIRST, "权重": SECOND})
    fault = f"{SECOND}: tensor 'c': .*two shards.*{FIRST}; list it in the index"
    assert_refused(index, db.InvalidTensorError, fault)
    write(index, WEIGHT_MAP | {"c": SECOND})
    assert db.load(index)["c"].tolist() == [0]


@posix
def test_there_may_be_more_shards_than_file_descriptors(tmp_path):
    for number in range(100):
        db.save(tmp_path / str(number), {str(number): np.full(64, number)})
    write(index := tmp_path / "index.json", {str(number): str(number) for number in range(100)})
    code = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        for mmap in False, True:
            print(sum(x[-1] for x in db.load({str(index)!r}, "numpy", mmap=mmap).values()))
    """
    assert run_child(code).split() == ["4950", "4950"]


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


DIFFUSION = "diffusion_pytorch_model"
SHARDS = {  # by their index, with {} for the number
    "model.safetensors.index.json": "model-0000{}-of-00002.safetensors",
    "model.safetensors.index.fp16.json": "model.fp16-0000{}-of-00002.safetensors",
    "model.safetensors.index.bf16.json": "model.bf16-0000{}-of-00002.safetensors",
    "unet.safetensors.index.fp16.json": "unet.fp16-0000{}-of-00002.safetensors",
    f"{DIFFUSION}.safetensors.index.json": DIFFUSION + "-0000{}-of-00002.safetensors",
    f"{DIFFUSION}.safetensors.index.fp16.json": DIFFUSION + ".fp16-0000{}-of-00002.safetensors",
    f"{DIFFUSION}.safetensors.fp16.index.json": DIFFUSION + "-0000{}-of-00002.fp16.safetensors",
}


def write_checkpoints(folder, names):
    """The tensors of each hold its place in `names`."""
    for place, name in enumerate(names):
        if name in SHARDS:
            weight_map = {"a": SHARDS[name].format(1), "b": SHARDS[name].format(2)}
            write(folder / name, weight_map)
            for key, shard in weight_map.items():
                db.save(folder / shard, {key: np.array(place)})
        else:
            db.save(folder / name, dict.fromkeys("ab", np.array(place)))


def values(path):
    return {name: x.item() for name, x in db.load(path).items()}


@pytest.mark.parametrize(
    "names",
    [
        *([index] for index in SHARDS),
        ["model.fp16.safetensors"],
        ["model.fp16.safetensors", "optimizer.safetensors"],
        ["model.safetensors.index.fp16.json", "optimizer.safetensors"],
        ["model.safetensors", "model.fp16.safetensors", "model.safetensors.index.bf16.json"],
        ["model.safetensors.index.json", "model.safetensors.index.fp16.json"],
        ["model.safetensors.index.json", "model.fp16.safetensors", "consolidated.safetensors"],
        [f"{DIFFUSION}.safetensors", f"{DIFFUSION}.non_ema.safetensors"],
        [f"{DIFFUSION}.safetensors", f"{DIFFUSION}.safetensors.index.fp16.json"],
        [f"{DIFFUSION}.safetensors.index.json", f"{DIFFUSION}.safetensors.fp16.index.json"],
    ],
    ids=" ".join,
)
def test_a_folder_stands_for_its_default_or_its_only_variant(names, tmp_path):
    write_checkpoints(tmp_path, names)
    assert values(tmp_path) == {"a": 0, "b": 0}


@pytest.mark.parametrize(
    "names",
    [
        ["model.bf16.safetensors", "model.fp16.safetensors"],
        ["model.safetensors.index.bf16.json", "model.safetensors.index.fp16.json"],
        ["model.fp16.safetensors", "model.safetensors.index.bf16.json"],
        ["model.fp16.safetensors", "model.safetensors.index.fp16.json"],
        ["unet.safetensors", "unet.safetensors.index.fp16.json"],
        ["v1.5.safetensors", "v1.safetensors"],
    ],
    ids=" ".join,
)
def test_of_several_variants_one_must_be_named(names, tmp_path):
    write_checkpoints(tmp_path, names)
    assert_refused(tmp_path, IsADirectoryError, re.escape(f"{names}; name the file to load"))
    for place, name in enumerate(names):
        assert values(tmp_path / name) == {"a": place, "b": place}


def test_the_shards_of_a_variant_need_their_index(tmp_path):
    write_checkpoints(tmp_path, [name := "model.safetensors.index.fp16.json"])
    (tmp_path / name).unlink()
    assert_refused(tmp_path, IsADirectoryError, "the shard model.fp16-00001.*but no index")
