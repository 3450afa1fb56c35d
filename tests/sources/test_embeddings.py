"""Columns whose rows are lists, arrays or tensors, as the real libraries hand them over."""

import gc
import io
import pickle

import numpy as np
import pytest

import dlpack_bridge as db
from tests.sources.producers import Array, DeviceArray, Stream
from tests.support import need

pd, pl, pa, pq = map(need, ("pandas", "polars", "pyarrow", "pyarrow.parquet"))
na, datasets, ray = map(need, ("nanoarrow", "datasets", "ray.data.extensions"))

EMBEDDINGS = np.random.default_rng(0).random((5, 8), "float32")
IMAGES = np.arange(12, dtype="float32").reshape(3, 2, 2)
READERS = {"pandas": pd.read_parquet, "polars": pl.read_parquet, "pyarrow": pq.read_table}


def parquet(table, **keywords):
    pq.write_table(table, file := io.BytesIO(), **keywords)
    return io.BytesIO(file.getvalue())


def assert_gives(x, expected, **keywords):
    np.testing.assert_array_equal(db.convert(x, "numpy", **keywords), expected, strict=True)


def dataset():
    kinds = {"image": datasets.Array2D((2, 2), "float32"), "label": datasets.ClassLabel(3)}
    return datasets.Dataset.from_dict(
        {"image": IMAGES, "label": [2, 0, 1]}, datasets.Features(kinds)
    )


@pytest.mark.parametrize("library", READERS)
def test_a_column_of_embeddings_from_parquet_is_shared(library):
    column = READERS[library](parquet(pa.table({"e": list(EMBEDDINGS)})))["e"]
    assert db.explain(column, "numpy").action == "share"
    shared = db.convert(column, "numpy", copy=False)
    assert (shared.flags.writeable, db.overlaps(column, shared)) == (False, True)
    assert db.convert(column, "torch").tolist() == db.convert(column, "jax").tolist()
    assert_gives(column, EMBEDDINGS.astype("float16"), dtype="float16")
    del column
    gc.collect()
    np.testing.assert_array_equal(shared, EMBEDDINGS, strict=True)


@pytest.mark.parametrize("library", READERS)
def test_a_column_has_a_dtype_and_is_narrowed_only_on_request(library):
    column = READERS[library](parquet(pa.table({"e": [[0.5, 1], [2, 3]]})))["e"]
    with pytest.raises(db.DTypeError, match="narrow=True"):
        db.convert(column, "jax")
    assert db.convert(column, "jax", narrow=True).tolist() == [[0.5, 1], [2, 3]]


def variable(rows):
    """Ray's type for tensors of any shape."""
    return need(
        "ray.data._internal.tensor_extensions.arrow"
    ).ArrowVariableShapedTensorArray.from_numpy(rows)


TENSOR_COLUMNS = {
    "Ray, pandas": lambda: ray.TensorArray(IMAGES),
    "Ray, a series": lambda: pd.Series(ray.TensorArray(IMAGES)),
    "Ray, Arrow": lambda: ray.ArrowTensorArray.from_numpy(IMAGES),
    "Ray, a shape for each row": lambda: variable(list(IMAGES)),
    "datasets, Arrow": lambda: dataset().data["image"],
    "datasets, pandas": lambda: dataset().to_pandas()["image"],
    "Arrow": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES),
}


@pytest.mark.parametrize("name", TENSOR_COLUMNS)
def test_extension_types_give_their_shape(name):
    column = TENSOR_COLUMNS[name]()
    assert_gives(column, IMAGES)
    assert_gives(column, IMAGES, copy=False)
    assert_gives(db.convert_tree([column], "torch")[0], IMAGES)
    if isinstance(column, pa.Array | pa.ChunkedArray):
        table = pa.table({"x": column})
        assert_gives(table["x"].slice(1), IMAGES[1:])
        assert_gives(Stream(table["x"].slice(1)), IMAGES[1:])
        assert_gives(pl.read_parquet(parquet(table, row_group_size=2))["x"], IMAGES)
        assert_gives(table.to_pandas(types_mapper=pd.ArrowDtype)["x"], IMAGES)
        assert_gives(table.to_reader(), IMAGES[:, None])


def test_a_write_by_pandas_to_a_column_of_tensors_leaves_the_result_alone():
    series = pd.Series(ray.TensorArray(IMAGES.copy()))
    result = db.convert(series, "numpy")
    series.iloc[:1] = series.iloc[1:2].array
    assert db.convert(series, "numpy")[0].tolist() == IMAGES[1].tolist()
    assert result.tolist() == IMAGES.tolist()


def test_the_columns_of_a_dataset_are_sequences():
    assert_gives(dataset()["label"], np.array([2, 0, 1]))
    assert_gives(dataset().select([2, 0])["image"], IMAGES[[2, 0]], dtype="float32")
    for form in "numpy", "torch":
        assert_gives(dataset().with_format(form)["image"], IMAGES)


def test_a_row_that_is_flattened_in_another_order_is_put_back():
    stored = np.arange(24.0).reshape(4, 2, 3)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3], permutation=[1, 0])
    column = kind.wrap_array(pa.FixedSizeListArray.from_arrays(stored.ravel(), 6))
    expected, chunks = stored.transpose(0, 2, 1), pa.chunked_array([column[2:], column[:2]])
    for x in Array(column), pl.Series(column):
        assert_gives(x, expected, copy=False)
    assert_gives(chunks, expected[[2, 3, 0, 1]].astype("int8"), dtype="int8")
    assert_gives(
        pa.table([chunks, column], ["a", "b"]), np.stack([expected[[2, 3, 0, 1]], expected], 1)
    )
    with pytest.raises(db.DTypeError, match=r"at index \(0, 0, 0\) does not fit bool"):
        db.convert(chunks, "numpy", dtype="bool")


ROWS = [[1, 2], [3, 4], [1, 2]]
ENCODED = {
    "dictionary": (lambda: pa.array([7, 5, 7]).dictionary_encode(), [7, 5, 7]),
    "dictionary of lists": (lambda: pa.DictionaryArray.from_arrays([0, 1, 0], ROWS[:2]), ROWS),
    "runs": (lambda: pa.RunEndEncodedArray.from_arrays([1, 3, 4], [0, 7, 5])[1:], [7, 7, 5]),
    "list views": (lambda: pa.ListViewArray.from_arrays([0, 2, 0], [2] * 3, [1, 2, 3, 4]), ROWS),
    "categories": (lambda: pd.Series([7, 5, 7], dtype="category"), [7, 5, 7]),
    "sparse": (lambda: pd.Series([0, 7, 0], dtype="Sparse[int]"), [0, 7, 0]),
    "objects": (lambda: pd.Series([7, 5], dtype=object), [7, 5]),
    "Python's lists": (lambda: pd.Series(ROWS), ROWS),
    "arrays that lie apart": (lambda: pd.Series([*map(np.array, ROWS)][::-1]), ROWS[::-1]),
    "torch tensors": (lambda: pd.Series([*need("torch").tensor(ROWS)]), ROWS),
    "levels": (lambda: pd.MultiIndex.from_tuples(ROWS), ROWS),
    "Polars objects": (lambda: pl.Series([*map(np.array, ROWS)], dtype=pl.Object), ROWS),
    "struct": (lambda: pa.array([{"a": a, "b": b} for a, b in ROWS]), ROWS),
    "Polars struct": (lambda: pl.Series([{"a": a, "b": b} for a, b in ROWS]), ROWS),
}


@pytest.mark.parametrize("name", ENCODED)
def test_numbers_in_any_other_form_are_copied_out(name):
    make, expected = ENCODED[name]
    assert_gives(make(), np.array(expected))
    assert db.explain(make(), "numpy").action == "copy"
    assert db.from_dlpack(make()).is_copy
    with pytest.raises(db.CopyRequiredError):
        db.convert(make(), "numpy", copy=False)


def test_a_table_of_one_encoded_column_is_a_copy_too():
    table = pa.table({"a": pa.array([7, 5, 7]).dictionary_encode()})
    assert_gives(table, np.array([[7], [5], [7]]))
    assert db.explain(table, "numpy").action == "copy"


def test_chunks_and_list_views_that_lie_end_to_end_are_shared():
    whole = db.convert(EMBEDDINGS, pa.Array)
    views = pa.ListViewArray.from_arrays(range(0, 40, 8), [8] * 5, whole.values)
    flat = pa.chunked_array([whole.values[:3], whole.values[3:]])
    for x in pa.chunked_array([whole[:2], whole[2:]]), views, flat:
        result = db.convert(x, "numpy")
        assert (result.ctypes.data, result.size) == (EMBEDDINGS.ctypes.data, 40)


def test_rows_with_no_items_and_columns_with_no_rows():
    for kind in pa.list_(pa.int8()), pa.list_(pa.int8(), 0):
        column = pa.array([[], []], kind)
        for x in column, Array(column), pl.Series(column), column.to_pandas():
            assert_gives(x, np.zeros((2, 0), "int8"))
    column = db.convert(EMBEDDINGS, pa.Array)[:0]
    for x in column, Array(column), pl.Series(column), Stream(pa.chunked_array([], column.type)):
        assert_gives(x, EMBEDDINGS[:0])
    assert_gives(pa.array([[], []]), np.zeros((2, 0)))


def test_a_host_column_with_only_the_device_protocol():
    assert_gives(DeviceArray(db.convert(EMBEDDINGS, pa.Array)), EMBEDDINGS, copy=False)
    assert_gives(DeviceArray(pa.record_batch({"a": [1], "b": [2.0]})), np.array([[1.0, 2]]))


@pytest.mark.parametrize("producer", [Array, DeviceArray, lambda x: Stream(pa.chunked_array([x]))])
def test_what_nanoarrow_shares_is_kept_until_the_result_goes(producer):
    gc.collect()
    before = pa.total_allocated_bytes()
    result = db.convert(producer(pa.array([[1.0] * 1000] * 3)[1:]), "numpy", copy=False)
    gc.collect()
    assert pa.total_allocated_bytes() - before >= 24000
    assert not result.flags.writeable
    del result
    assert pa.total_allocated_bytes() == before


METADATA = [
    None,
    "",
    "{}",
    "[",
    '{"shape": [3]}',
    '{"shape": [-2, -2]}',
    '{"shape": [2.0, 2]}',
    "4",
]
METADATA += ['{"shape": [2, 2], "permutation": [0, 0]}', pickle.dumps((2, 2))]


@pytest.mark.parametrize("metadata", METADATA)
def test_a_tensor_type_with_no_usable_metadata_is_refused(metadata):
    storage = db.convert(IMAGES.reshape(3, 4), pa.Array)
    entries = {"ARROW:extension:name": "arrow.fixed_shape_tensor"}
    entries |= {} if metadata is None else {"ARROW:extension:metadata": metadata}
    schema = na.c_schema(storage.type).modify(metadata=entries)
    column = na.c_array_from_buffers(schema, 3, [None], children=[na.c_array(storage.values)])
    with pytest.raises(db.InvalidTensorError, match=r"gives no shape .* pass the column's storage"):
        db.convert(column, "numpy")
    assert_gives(storage, IMAGES.reshape(3, 4))


def test_offsets_beyond_the_items_are_refused():
    offsets = np.array([0, 2, 4], "int32")
    column = pa.ListArray.from_arrays(offsets, [1, 2, 3, 4])
    offsets *= 10**6
    with pytest.raises(db.InvalidTensorError, match="fewer items"):
        db.convert(column, "numpy")
    with pytest.raises(db.BridgeError, match="length"):
        db.convert(Array(column), "numpy")


def test_rows_of_several_shapes_name_the_first_that_differs():
    rows = [np.ones((2, 3)), np.ones((2, 3)), np.ones((3, 2)), np.ones((1, 1))]
    column = ray.ArrowTensorArray.from_numpy(rows)
    missing = pd.Series([np.ones(2), np.nan, np.ones(3)])
    for x in column, Array(column), pl.Series(column), pd.Series(ray.TensorArray(rows)), rows:
        with pytest.raises(db.LayoutError, match="row 2 is the first that differs"):
            db.convert(x, "numpy")
    with pytest.raises(db.BridgeError, match=r"nan at index \(1,\), and no tensor holds a null"):
        db.convert(missing, "numpy")
