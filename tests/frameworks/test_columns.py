"""Arrow's and pandas' columns, and Pillow images, on every release that is supported."""

import io
import itertools

import numpy as np
import pytest

import dlpack_bridge as db
from tests.frameworks.calls import assert_refused, values
from tests.support import need


@pytest.fixture
def pa():
    return need("pyarrow")


@pytest.fixture
def pd():
    return need("pandas")


def test_an_arrow_array_is_shared_read_only(pa):
    array = pa.array([None, 1, 2, 3], pa.int16())[2:]
    for source in array, pa.chunked_array([array]), pa.chunked_array([array[:0], array]):
        tensor = db.from_dlpack(source, copy=False)
        assert (tensor.readonly, tensor.data_ptr) == (True, array.buffers()[1].address + 4)
        assert values(tensor) == [2, 3]
    assert db.from_dlpack(pa.chunked_array([], pa.float16())).shape == (0,)


def test_chunks_and_bits_need_a_copy(pa):
    for source, reason in [
        (pa.chunked_array([[1, 2], [3]]), "2 chunks"),
        (pa.array([False, True, False, True])[1:], "packs booleans"),
        (pa.chunked_array([[[True]], [[False]]], pa.list_(pa.bool_(), 1)), "2 chunks"),
    ]:
        assert values(source) == source.to_pylist()
        with pytest.raises(db.CopyRequiredError, match=reason):
            db.from_dlpack(source, copy=False)


def test_fixed_size_lists_get_axes_of_their_own(pa):
    rows = np.arange(24).reshape(4, 2, 3).tolist()
    array = pa.array(rows, pa.list_(pa.list_(pa.float32(), 3), 2))
    assert db.from_dlpack(array, copy=False).readonly
    assert values(array[1:3]) == rows[1:3]
    assert db.from_dlpack(array[:0]).shape == (0, 2, 3)


@pytest.mark.parametrize("permutation", [None, *itertools.permutations(range(3))], ids=str)
def test_a_tensor_column_follows_its_permutation(pa, permutation):
    """Logical axis i is stored axis permutation[i], says the Arrow format."""
    stored = np.arange(72.0).reshape(3, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    column = pa.ExtensionArray.from_storage(kind, storage)
    expected = [row.transpose(permutation or range(3)).tolist() for row in stored]
    assert db.from_dlpack(column, copy=False).data_ptr == stored.ctypes.data
    assert db.from_dlpack(column[1]).readonly
    assert (values(column[1:]), values(column[1])) == (expected[1:], expected[1])
    assert values(pa.chunked_array([column[:1], column[1:]])) == expected
    assert db.from_dlpack(column[0]).shape == column[0].to_tensor().shape


def test_nulls_are_refused_at_every_level(pa):
    pairs = pa.list_(pa.int8(), 2)
    storage = pa.array([[1, 2], None, [3, None]], pairs)
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int8(), [2]), storage)
    for source in [
        pa.array([1.0, None]),
        pa.array([True, None]),
        pa.chunked_array([[1], [None]], pa.int8()),
        *(storage[:2], storage[2:], tensors[:2], tensors[2:], tensors[1], tensors[2]),
    ]:
        assert_refused(source, "null.*mask would be lost")
    assert values(tensors[:1]) == [[1, 2]]


@pytest.mark.parametrize("kind", ["list_", "large_list", "list_view"])
def test_lists_of_one_length_are_a_tensor(pa, pd, kind):
    rows = [None, [[1]], *np.arange(12).reshape(3, 2, 2).tolist()]
    lists = getattr(pa, kind)
    column = pa.array(rows, lists(lists(pa.int8())))
    assert db.from_dlpack(column[2:], copy=False).dtype == "int8"
    assert values(column[2:]) == values(pa.array(rows[2:], column.type).to_pandas()) == rows[2:]
    assert values(column[2]) == rows[2]
    assert_refused(column[1:], "row 1 is the first that differs", db.LayoutError)


def test_a_table_leaves_out_the_index_of_its_frame(pa, pd):
    frame = pd.DataFrame({"a": [0.5, 1], "b": [2, 3]}, index=[9, 7])
    table = pa.Table.from_pandas(frame)
    for source in table, table.to_batches()[0], table.to_reader():
        assert db.convert(source, "numpy").tolist() == [[0.5, 2], [1, 3]]


@pytest.mark.parametrize(
    "shape", [(3,), (0,), (3, 2), (2, 3, 2), (0, 2), (2, 0), (2, 0, 3)], ids=str
)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
def test_an_arrow_array_as_the_target_goes_into_a_table(pa, shape, dtype):
    x = (np.arange(np.prod(shape)) % 3).astype(dtype).reshape(shape)
    for to in pa.Array, pa.ChunkedArray, pa.Int8Array, pa.array(["a"]):
        for source in x, x[::-1], np.asfortranarray(x):
            column = db.convert(source, to)
            column.validate(full=True)
            assert pa.table({"x": column})["x"].to_pylist() == source.tolist()
            np.testing.assert_array_equal(db.convert(column, "numpy"), source, strict=True)


def test_an_arrow_array_shares_what_is_row_major(pa):
    x = need("torch").arange(6).reshape(3, 2)
    column, address = db.convert(x, pa.Array, copy=False), x.data_ptr()
    assert db.convert_tree({"x": x}, pa.Array)["x"].equals(column)
    for source, words in (x.T, "layout"), (x > 0, "bool"):
        assert db.explain(source, pa.Array).action == "copy"
        with pytest.raises(db.CopyRequiredError, match=words):
            db.convert(source, pa.Array, copy=False)
    del x
    assert (column.values.buffers()[1].address, column[2].as_py()) == (address, [4, 5])


def test_what_no_arrow_array_holds(pa):
    long = np.broadcast_to(np.int8(0), (1, 2**31))
    for x, words in (np.float32(1), "1 to 32 dimensions"), (long, "2\\*\\*31"), ([1j], "complex"):
        with pytest.raises(db.BridgeError, match=words):
            db.convert(x, pa.Array)
    column = pa.array([1.0])
    for result in (
        db.convert(np.float32(1), column),
        db.empty(2, like=column),
        db.convert(column, "pyarrow"),
    ):
        assert type(result) is pa.Tensor


def test_other_arrow_types_are_refused(pa):
    for source in [
        pa.array(["a"]),
        pa.array([1], pa.timestamp("s")),
        pa.array(["a"]).dictionary_encode(),
    ]:
        assert_refused(source, "no dtype for Arrow's", db.DTypeError)


@pytest.mark.parametrize("dtype", ["int32", "Int32", "int32[pyarrow]", "float32", "Float32"])
def test_a_pandas_column_is_shared_read_only(pd, pa, dtype):
    column = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}, dtype=dtype)["b"]
    for source in column, column.array, pd.Index(column):
        first, second = (db.from_dlpack(source, copy=False) for _ in range(2))
        assert (first.readonly, first.data_ptr) == (True, second.data_ptr)
        assert str(first.dtype) == dtype.lower().partition("[")[0]
        assert values(source) == [4, 5, 6]
    column.iloc[0] = 7  # the column itself is still writable
    assert values(column[::-1]) == [6, 5, 7]


def test_pandas_nan_is_a_value_and_na_is_not(pd, pa):
    assert np.isnan(values(pd.Series([1.0, np.nan]))[1])
    assert values(pd.Series([True, False], dtype="boolean")) == [True, False]
    assert values(pd.RangeIndex(1, 6, 2)) == [1, 3, 5]
    for dtype in "Int8", "Float64", "boolean", "int8[pyarrow]":
        assert_refused(pd.Series([1, None], dtype=dtype), "mask would be lost")


def test_other_pandas_dtypes_are_refused(pd):
    for source in [
        pd.Series(["a", None]),
        pd.Series(["a"], dtype="category"),
        pd.date_range("2000", periods=2),
    ]:
        assert_refused(source, "no dtype for pandas'", db.DTypeError)


@pytest.mark.parametrize(
    ("mode", "pixel", "dtype"),
    [
        ("1", 1, "bool"),
        ("L", 200, "uint8"),
        ("P", 7, "uint8"),
        ("LA", (1, 2), "uint8"),
        ("RGB", (1, 2, 3), "uint8"),
        ("RGBA", (1, 2, 3, 4), "uint8"),
        ("I;16", 258, "uint16"),
        ("I;16B", 258, "uint16"),
        ("I", -70000, "int32"),
        ("F", 1.5, "float32"),
    ],
)
def test_a_pillow_image_is_copied(mode, pixel, dtype):
    image = need("PIL.Image").new(mode, (3, 2))
    image.putpixel((2, 0), pixel)
    expected = np.zeros((2, 3, *np.shape(pixel)), dtype)
    expected[0, 2] = pixel
    array = db.convert(image, "numpy")
    assert (array.shape, array.dtype, array.flags.writeable) == (expected.shape, dtype, True)
    assert array.tobytes() == expected.tobytes()
    assert db.from_dlpack(image).is_copy
    assert db.explain(image, "numpy").action == "copy"
    with pytest.raises(db.CopyRequiredError, match="only a copy of its pixels"):
        db.require(image, shape=expected.shape, dtype=dtype, copy=False)


def test_an_image_file_is_decoded_and_a_truncated_one_refused():
    pillow, file = need("PIL.Image"), io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 256, (16, 8, 3), np.uint8)
    pillow.fromarray(pixels).save(file, "png")
    assert values(pillow.open(file)) == pixels.tolist()
    assert_refused(pillow.open(io.BytesIO(file.getvalue()[:200])), "truncated")
