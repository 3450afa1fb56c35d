"""Frames and tables: their index, their common dtype, and their streams."""

import io
import itertools

import numpy as np
import pytest

import dlpack_bridge as db
from tests.sources.producers import Array, Stream
from tests.support import need, run_child

pd, pl, pa, pq = map(need, ("pandas", "polars", "pyarrow", "pyarrow.parquet"))
need("nanoarrow")

TABLES = pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch
LONG = 5000  # rows, so that no library copies it by itself


def test_a_row_or_the_values_of_a_frame_with_bools():
    frame = pd.DataFrame({"price": [3.5, 2], "sold": [True, False]})
    assert frame.values.dtype == object
    assert db.convert(frame.iloc[0], "torch", dtype="float32").tolist() == [3.5, 1]
    assert db.convert(frame.values, "torch", dtype="float32").tolist() == [[3.5, 1], [2, 0]]


INDEXES = {
    "shuffled": lambda x: x,
    "named": lambda x: x.rename_axis("id"),
    "text": lambda x: x.set_axis(["x", "y", "z"]),
    "two levels": lambda x: x.set_index([x.index, pd.Index([0.5, 1, 2], name="t")]),
    "a column too": lambda x: x.set_index("a", drop=False),
    "a range": lambda x: x.reset_index(drop=True)[::-1],
}


@pytest.mark.parametrize("name", INDEXES)
def test_row_labels_are_not_features(name):
    frame = INDEXES[name](pd.DataFrame({"a": [1.5, 2, 3], "b": [4, 5, 6]}).iloc[[2, 0, 1]])
    table, data = pa.Table.from_pandas(frame), frame.to_parquet()
    sources = [table, table.to_batches()[0], table.to_reader(), Stream(table), Stream(frame)]
    sources += [Array(table.to_batches()[0]), pq.read_table(io.BytesIO(data))]
    sources += [pd.read_parquet(io.BytesIO(data))]
    if name not in ("named", "two levels"):  # Polars forgets that such a column was the index
        sources += [pl.read_parquet(data), pl.read_parquet(data).to_arrow()]
    for x in sources:
        assert db.convert(x, "numpy").tolist() == frame.to_numpy().tolist()
    assert db.explain(table, "numpy").reasons[0].startswith("its 2 columns")


def test_reset_index_makes_the_labels_a_feature():
    frame = pd.DataFrame({"a": [1, 2]}, index=[9, 8]).reset_index()
    assert db.convert(pa.Table.from_pandas(frame), "numpy").tolist() == [[9, 1], [8, 2]]


def test_tables_that_differ_only_in_their_metadata_are_told_apart():
    labelled = pa.Table.from_pandas(pd.DataFrame({"a": [0.5]}, pd.Index([9], name="id")))
    for _ in range(2):
        assert db.convert(labelled, "numpy").tolist() == [[0.5]]
        assert db.convert(labelled.replace_schema_metadata(), "numpy").tolist() == [[0.5, 9]]


def result_or_refusal(x, to, **keywords):
    try:
        return np.asarray(db.convert(x, to, **keywords))[:2]
    except db.DTypeError as error:
        return str(error)


EXTREMES = {
    "bool": [True, False],
    "float16": [-65504, np.nan],
    "float32": [2**30, 0.5],
    "float64": [np.nan, 0.1],
    "int8": [-128, 127],
    "uint16": [0, 65535],
    "int32": [-(2**24) - 1, 1],
    "int64": [-1, 2**53 + 1],
    "uint64": [2**63, 1],
}


@pytest.mark.parametrize("table", TABLES)
def test_any_two_dtypes_meet_as_in_numpy_whatever_the_length(table):
    """A short table is copied by its library, which may choose another common dtype."""
    need("jax")
    for pair in itertools.combinations_with_replacement(EXTREMES, 2):
        columns = {f"c{at}": np.array(EXTREMES[dtype], dtype) for at, dtype in enumerate(pair)}
        short = table(columns)
        long = table({name: np.resize(values, LONG) for name, values in columns.items()})
        expected, found = np.stack([*columns.values()], 1), result_or_refusal(short, "numpy")
        if "int64" in pair and expected.dtype.kind == "f":
            assert f"{2**53 + 1} at index (1," in found, pair
        else:
            np.testing.assert_array_equal(found, expected, str(pair), strict=True)
        for to, keywords in (
            ("numpy", {}),
            ("jax", {"narrow": True}),
            ("numpy", {"dtype": "float32"}),
        ):
            results = [result_or_refusal(x, to, **keywords) for x in (short, long)]
            np.testing.assert_array_equal(*results, str((pair, keywords)), strict=True)


@pytest.mark.parametrize("at", [0, 63, 1024, LONG - 1])
def test_a_long_column_of_integers_is_refused_only_for_one_that_is_rounded(at):
    edges = [
        sign * (2**power + step) for sign in (1, -1) for power in (53, 62) for step in (-1, 0, 1, 2)
    ]
    for number in *edges, -(2**63), 2**63 - 1, 2**63, 2**64 - 1:
        for dtype in "int64", "uint64":
            if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
                continue
            integers = np.zeros(LONG, dtype)
            integers[at] = number
            frame = pd.DataFrame({"a": np.zeros(LONG), "b": integers})
            if float(number) == number:
                assert db.convert(frame, "numpy")[at, 1].item() == number
            else:
                with pytest.raises(db.DTypeError, match=rf"{number} at index \({at}, 1\)"):
                    db.convert(frame, "numpy")


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("rows", [3, LONG])
def test_a_table_is_copied_once_and_the_copy_is_private(table, rows):
    x = table({"a": np.zeros(rows, "int64"), "b": np.zeros(rows, "float32")})
    with db.track_copies() as copies:
        result = db.convert(x, "torch")
    assert [(copy.nbytes, copy.reason) for copy in copies] == [
        (rows * 16, db.explain(x, "torch").reasons[0])
    ]
    assert result.stride() == (1, rows)
    result += 1
    assert not db.convert(x, "numpy").any()


@pytest.mark.parametrize("rows", [3, LONG])
def test_columns_that_lie_end_to_end_are_shared(rows):
    memory = np.arange(2.0 * rows)
    columns = {"a": memory[:rows], "b": memory[rows:]}
    frames = [pd.DataFrame(columns, copy=False), pl.DataFrame(columns), pa.table(columns)]
    for x in *frames, pa.record_batch(columns), Stream(pa.table(columns)):
        result = db.convert(x, "numpy")
        assert (result.ctypes.data, result.flags.writeable) == (memory.ctypes.data, False)
        np.testing.assert_array_equal(result, memory.reshape(2, -1).T)


def test_the_chunks_of_a_long_table_are_copied_straight_into_the_result():
    chunks = pa.chunked_array([np.arange(LONG) + n for n in (0, 2**31 - LONG + 1)])
    table = pa.table({"a": chunks.cast("float64"), "b": chunks})
    assert db.convert(table, "numpy").T.tolist() == [chunks.to_pylist()] * 2
    with pytest.raises(db.DTypeError, match=rf"at index \({2 * LONG - 1}, 0\) does not fit"):
        db.convert(table, "numpy", dtype="int32")


def feeding(error):
    def batches():
        yield pa.record_batch({"a": [1]})
        raise error

    return pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), batches())


WRAPPERS = [lambda x: x, Stream, lambda x: pa.RecordBatchReader.from_stream(Stream(x))]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_interrupt_inside_a_stream_reaches_the_caller(wrapper):
    with pytest.raises(KeyboardInterrupt):
        db.convert(wrapper(feeding(KeyboardInterrupt())), "numpy")
    with pytest.raises(db.BridgeError, match="no KeyboardInterrupt, only the disk"):
        db.convert(wrapper(feeding(OSError("no KeyboardInterrupt, only the disk"))), "numpy")


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_stream_that_is_refused_for_its_types_is_not_read(wrapper):
    batches = iter(pa.table({"a": [1], "b": ["x"]}).to_batches())
    reader = pa.RecordBatchReader.from_batches(pa.schema({"a": "int64", "b": "string"}), batches)
    with pytest.raises(db.DTypeError, match="column 'b'"):
        db.convert(wrapper(reader), "numpy")
    assert len([*batches]) == 1


def test_only_what_is_needed_is_imported_and_nanoarrow_is_optional():
    printed = run_child("""
        import sys
        def loaded():
            print(sorted({"pandas", "polars", "pyarrow", "nanoarrow"} & {*sys.modules}))
        db.convert_tree([db.convert(np.array([1, 2], object), "np")], "np")
        loaded()
        import pyarrow as pa
        flat, bools, lists = (db.convert(x, pa.Array) for x in ([1.0], [True], [[1, 2]]))
        table = pa.Table.from_arrays([flat, bools], ["a", "b"])
        for x in lists, pa.chunked_array([flat, flat]), table, table.to_reader():
            db.convert_tree([db.convert(x, "np"), x], "np")
        loaded()
        from tests.sources.producers import Array
        sys.modules["nanoarrow"] = None
        print(db.explain(Array(flat), "np").reasons[0])
        del sys.modules["nanoarrow"]
        print(db.convert(Array(flat), "np"))
    """)
    assert printed.splitlines() == [
        "[]",
        "['pyarrow']",
        "Array is Arrow data, which needs nanoarrow; run: pip install 'dlpack-bridge[arrow]'",
        "[1.]",
    ]


@pytest.fixture(params=[1, 2, 7])
def _threads(request):
    db.set_num_threads(request.param)
    yield
    db.set_num_threads(None)


def wide_columns():
    """Each is too small for threads of its own, and together they are large enough for seven."""
    random, dtypes = np.random.default_rng(0), itertools.cycle(["f8", "i8", "f4", "u1", "?"])
    return {f"c{at}": random.integers(0, 200, 100_003).astype(next(dtypes)) for at in range(41)}


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("make", TABLES)
def test_threads_share_the_columns(make):
    columns = wide_columns()
    expected = np.stack([*columns.values()], axis=1)
    np.testing.assert_array_equal(db.convert(make(columns), "numpy"), expected, strict=True)


@pytest.mark.usefixtures("_threads")
def test_threads_name_the_first_column_that_does_not_fit():
    columns = wide_columns()
    columns["c1"][5] = 2**60  # which float64 holds
    assert db.convert(pa.table(columns), "numpy")[5, 1] == 2**60
    columns["c21"][100_002] = columns["c36"][0] = 2**53 + 1
    with pytest.raises(db.DTypeError, match=r"9007199254740993 at index \(100002, 21\)"):
        db.convert(pa.table(columns), "numpy")
