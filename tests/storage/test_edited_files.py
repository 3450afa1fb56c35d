"""Our files, after another tool has changed the tensors and kept the metadata."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need

SQUARE = np.arange(9, dtype="f4").reshape(3, 3)
ODD = np.ones(70_001, "u1")
TENSORS = {
    "square": SQUARE.T,
    "other": (SQUARE + 1).T,
    "column": np.arange(3, dtype="f4")[None].T[:, ::2],
    "complex": np.array([1 + 2j]),
    "a": ODD,
    "b": ODD,
}


@pytest.fixture
def edit(path):
    """Saves TENSORS, and lets the safetensors package rewrite the file. Returns what it wrote."""
    ordinary, safe_open = need("safetensors.numpy"), need("safetensors").safe_open

    def rewrite(change, **more_metadata):
        db.save(path, TENSORS, metadata={"epoch": "7"})
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
        entries = change(ordinary.load_file(path))
        ordinary.save_file(entries, path, metadata=metadata | more_metadata)
        return entries

    return rewrite


def assert_same(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), array, strict=True)


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    "written",
    [
        {"square::stored": SQUARE.astype("f2")},
        {"square::stored": SQUARE.view("i4")},
        {"square::stored": SQUARE[:2]},
        {"square::stored": SQUARE.reshape(9)},
        {"model.square::stored": SQUARE},
        {"square": SQUARE.T.copy()},
        {"square::stored": SQUARE, "square": SQUARE * 2},
        {},
    ],
    ids=["cast", "same size", "cropped", "flattened", "renamed", "mended", "added", "pruned"],
)
def test_only_the_changed_tensor_loads_as_it_is_stored(written, mmap, edit, path):
    edit(lambda entries: without(entries, "square::stored") | written)
    with pytest.warns(db.BridgeWarning, match=r"another tool: .*\['square::stored'\]") as caught:
        loaded = db.load(path, mmap=mmap)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(loaded, without(TENSORS, "square") | written)
    assert loaded["other"].strides == (1, 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda entries: {key: array.astype("f2") for key, array in entries.items()},
        lambda entries: {f"model.{key}": array for key, array in entries.items()},
    ],
    ids=["cast", "renamed"],
)
def test_when_every_entry_has_changed_we_read_what_other_readers_do(change, edit, path):
    written = edit(change)
    assert any(key.endswith("b::filler") for key in written)
    with pytest.warns(db.BridgeWarning, match="as they are stored"):
        assert_same(db.load(path), written)


@pytest.mark.filterwarnings("error")
def test_changes_that_outdate_no_record_need_no_warning(edit, path):
    edit(lambda entries: without(entries, "b::filler") | {"a": SQUARE})
    assert_same(db.load(path), TENSORS | {"a": SQUARE})


@pytest.mark.filterwarnings("error")
def test_the_metadata_is_still_read(edit, path):
    edit(lambda entries: {})
    assert db.load_metadata(path) == {"epoch": "7"}
    edit(lambda entries: {}, format="mlx")
    assert db.load_metadata(path) == {"epoch": "7", "format": "mlx"}
