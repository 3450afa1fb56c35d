"""Our files, after another tool has changed the tensors and kept the metadata."""

import json

import numpy as np
import pytest

import dlpack_bridge as db
from tests.storage.samples import join
from tests.support import need

pytestmark = pytest.mark.filterwarnings("error")

SQUARE = np.arange(9, dtype="f4").reshape(3, 3)
TENSORS = {
    "square": SQUARE.T,
    "other": (SQUARE + 1).T,
    "column": np.arange(3, dtype="f4")[None].T[:, ::2],
    "complex": np.array([1 + 2j]),
}


@pytest.fixture
def edit(path):
    """Lets the safetensors package rewrite the file. Returns what it wrote."""
    ordinary, safe_open = need("safetensors.numpy"), need("safetensors").safe_open
    db.save(path, TENSORS, metadata={"epoch": "7"})

    def rewrite(change, **more_metadata):
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
        entries = change(ordinary.load_file(path))
        ordinary.save_file(entries, path, metadata=metadata | more_metadata)
        return entries

    return rewrite


@pytest.fixture
def edit_old(edit, path):
    """The same for a file in memory order, with filler, as releases 0.1 and 0.2 wrote them."""
    record = {"dtype": "float32", "padded": False, "shape": [3, 3], "strides": [1, 3]}
    records = {"square::stored": {"name": "square", **record}}
    manifest = {"version": 1, "tensors": records, "fillers": ["square::filler"]}
    header = {
        "__metadata__": {"dlpack_bridge": json.dumps(manifest)},
        "square::filler": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},
        "square::stored": {"dtype": "F32", "shape": [3, 3], "data_offsets": [4, 40]},
    }
    path.write_bytes(join(header, bytes(4) + SQUARE.tobytes()))
    return edit


def assert_same(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), array, strict=True)


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    ("written", "strides"),
    [
        ({"square": SQUARE.astype("f2")}, [(1, 3)]),
        ({"square": SQUARE * 2}, [(1, 3)]),
        ({"square": SQUARE[:2]}, [(3, 1)]),
        ({"square": SQUARE.reshape(9)}, [(1,)]),
        ({"model.square": SQUARE}, [(3, 1)]),
        ({}, []),
    ],
    ids=["cast", "replaced", "cropped", "flattened", "renamed", "pruned"],
)
def test_an_edited_tensor_has_the_values_that_the_tool_wrote(written, strides, mmap, edit, path):
    edit(lambda entries: without(entries, "square") | written)
    loaded = db.load(path, mmap=mmap)
    assert_same(loaded, without(TENSORS, "square") | written)
    assert [loaded[name].strides for name in written] == strides
    assert loaded["other"].strides == (1, 3)


def test_raw_bytes_may_be_pruned(edit, path):
    edit(lambda entries: without(entries, "complex::stored"))
    assert_same(db.load(path), without(TENSORS, "complex"))


@pytest.mark.parametrize(
    "change",
    [
        lambda entries: {key: array.astype("f2") for key, array in entries.items()},
        lambda entries: {f"model.{key}": array for key, array in entries.items()},
        lambda entries: entries | {"complex": SQUARE},
    ],
    ids=["cast", "renamed", "rivalled"],
)
def test_raw_bytes_that_have_lost_their_meaning_are_refused(change, edit, path):
    edit(change)
    with pytest.raises(db.InvalidTensorError, match=r"another tool .*complex::stored'\]"):
        db.load(path)
    assert db.load_metadata(path) == {"epoch": "7"}


@pytest.mark.parametrize("mmap", [True, False])
def test_an_old_file_that_was_cast_keeps_its_names_and_layouts(mmap, edit_old, path):
    edit_old(lambda entries: {key: array.astype("f2") for key, array in entries.items()})
    loaded = db.load(path, mmap=mmap)
    assert_same(loaded, {"square": SQUARE.T.astype("f2")})
    assert loaded["square"].strides == (1, 3)


def test_an_old_file_that_was_put_in_row_order(edit_old, path):
    written = edit_old(lambda entries: {"square": entries["square::stored"].T.copy()})
    assert_same(db.load(path), written)


@pytest.mark.parametrize(
    "written",
    [
        {"square::stored": SQUARE[:2]},
        {"model.square::stored": SQUARE},
        {"square::stored": SQUARE, "square": SQUARE * 2},
    ],
    ids=["cropped", "renamed", "rivalled"],
)
def test_axes_in_an_order_that_is_lost_are_refused(written, edit_old, path):
    edit_old(lambda entries: written)
    with pytest.raises(db.InvalidTensorError, match=r"another tool .*square::stored'\]"):
        db.load(path)


def test_the_metadata_is_still_read(edit, path):
    edit(lambda entries: {})
    assert db.load_metadata(path) == {"epoch": "7"}
    edit(lambda entries: {}, format="mlx")
    assert db.load_metadata(path) == {"epoch": "7", "format": "mlx"}
