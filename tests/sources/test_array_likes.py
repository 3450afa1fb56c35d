"""Sources from the libraries that speak only `__array__` or Arrow."""

import gc
import io

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.testing import assert_close
from tests.sources.producers import Array, Stream
from tests.support import need, run_child

pd, pl, pa, xr = map(need, ("pandas", "polars", "pyarrow", "xarray"))
h5py, zarr, da, torch = map(need, ("h5py", "zarr", "dask.array", "torch"))
need("nanoarrow")

VALUES = np.arange(6.0).reshape(3, 2)
COLUMNS = {"a": VALUES[:, 0].copy(), "b": VALUES[:, 1].copy()}


def in_hdf5(values, **keywords):
    return h5py.File(io.BytesIO(), "w").create_dataset("x", data=values, **keywords)


SHARED = {
    "pandas frame": lambda: pd.DataFrame(VALUES),
    "polars frame from a matrix": lambda: pl.DataFrame(np.asfortranarray(VALUES)),
    "polars arrays": lambda: pl.Series(VALUES),
    "xarray": lambda: xr.DataArray(VALUES.copy(), coords={"dim_0": [7, 8, 9]}),
    "xarray variable": lambda: xr.Variable(("i", "j"), VALUES.copy()),
    "xarray over jax": lambda: xr.DataArray(need("jax.numpy").asarray(VALUES)),
    "arrow array": lambda: Array(pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES)),
}
COPIED = {
    "pandas columns": lambda: pd.DataFrame(COLUMNS).astype({"a": "Int8"}),
    "pandas over arrow": lambda: pd.DataFrame(COLUMNS).astype({"b": "int8[pyarrow]"}),
    "polars frame": lambda: pl.DataFrame(COLUMNS).cast({"a": pl.Int32}),
    "polars chunks": lambda: pl.concat(
        [pl.Series(VALUES[:1].copy()), pl.Series(VALUES[1:])], rechunk=False
    ),
    "arrow table": lambda: pa.table(COLUMNS).cast(pa.schema({"a": pa.int8(), "b": pa.float64()})),
    "arrow batch": lambda: pa.record_batch({"a": [9, 0, 2, 4], "b": [9.0, 1, 3, 5]})[1:],
    "arrow stream": lambda: pa.table(COLUMNS).to_reader(max_chunksize=2),
    "h5py": lambda: in_hdf5(VALUES, chunks=(1, 2)),
    "h5py big-endian": lambda: in_hdf5(VALUES.astype(">f8")),
    "h5py view": lambda: in_hdf5(VALUES.astype("i1")).astype("f8"),
    "zarr": lambda: zarr.array(VALUES, chunks=(2, 2)),
    "dask": lambda: da.from_array(VALUES, chunks=2),
    "dask of unknown shape": lambda: (x := da.from_array(VALUES))[x[:, 0] >= 0],
    "dask frame": lambda: need("dask.dataframe").from_pandas(pd.DataFrame(COLUMNS), 2),
    "xarray over dask": lambda: xr.DataArray(VALUES).chunk(1),
}
COLUMNS_OF_ROWS = "polars arrays", "arrow array", "polars chunks"
SOURCES = SHARED | COPIED


@pytest.mark.parametrize("name", SOURCES)
def test_every_call_takes_them(name, tmp_path):
    make, out = SOURCES[name], np.zeros((3, 2), db.convert(SOURCES[name](), "numpy").dtype)
    db.copyto(out, make())
    db.save(tmp_path / "file", {"x": make()})
    results = [
        out,
        db.load(tmp_path / "file")["x"],
        db.convert(make(), "torch"),
        db.convert(make(), "jax", narrow=True),
        db.convert(make(), "np", dtype="int8", order="C"),
        db.require(make(), "F", shape=(3, 2)),
        db.accepts(x=db.Spec("C"))(lambda x: x)(make()),
        torch.from_dlpack(db.to_dlpack(make(), copy=True)),
    ]
    assert [result.tolist() for result in results] == [VALUES.tolist()] * len(results)
    assert_close(make(), out)
    leaf = db.convert_tree([x := make()], "torch")[0]
    assert leaf.tolist() == VALUES.tolist() if name in COLUMNS_OF_ROWS else leaf is x


@pytest.mark.parametrize("name", SHARED)
def test_lent_memory_is_shared_and_outlives_its_owner(name):
    x = SHARED[name]()
    assert db.explain(x, "numpy").action == "share"
    first, second = (db.convert(x, "numpy", copy=False) for _ in range(2))
    assert first.ctypes.data == second.ctypes.data
    assert db.overlaps(x, first)
    assert first.flags.writeable == (name in ("xarray", "xarray variable"))
    del x, second
    gc.collect()
    assert first.tolist() == VALUES.tolist()


@pytest.mark.parametrize("name", COPIED)
def test_the_others_count_as_a_copy(name):
    make = COPIED[name]
    assert db.explain(make(), "numpy").action == "copy"
    with db.track_copies() as copies:
        assert db.from_dlpack(make()).is_copy
    assert [copy.nbytes for copy in copies] == [48]
    with pytest.raises(db.CopyRequiredError):
        db.convert(make(), "numpy", copy=False)
    for write in lambda x: db.require(x, writable=True), lambda x: db.copyto(x, VALUES):
        with pytest.raises(db.LayoutError, match="would be lost"):
            write(make())


def test_explain_computes_nothing():
    calls = []
    lazy = da.ones(4, chunks=2).map_blocks(lambda x: calls.append(1) or x, meta=np.ones(0))
    for x in lazy, lazy[lazy > 0], xr.DataArray(lazy):
        assert "refused" in db.explain(x, "torch").reasons[-1]
        assert db.explain(x, "torch", copy=False).action == "refuse"
    assert calls == []
    assert (db.convert(lazy, "torch").tolist(), len(calls)) == ([1] * 4, 2)
    (closed := in_hdf5(VALUES)).__class__ = type("Unreadable", (h5py.Dataset,), {"read_direct": 0})
    assert db.explain(closed, "jax").action == "refuse"  # for its dtype
    reader = pa.table(COLUMNS).to_reader()
    assert "until it is read" in str(db.explain(reader, "numpy"))
    assert db.convert(reader, "numpy").shape == (3, 2)


def test_xarray_on_disk_is_not_loaded_by_explain(tmp_path):
    xr.Dataset({"x": (("i", "j"), VALUES)}).to_zarr(tmp_path / "x", consolidated=False)
    x = xr.open_zarr(tmp_path / "x", chunks=None, consolidated=False)["x"]
    assert (db.explain(x, "numpy").action, x.variable._in_memory) == ("copy", False)
    assert db.convert(x, "numpy").tolist() == VALUES.tolist()


def test_a_copy_of_a_dask_array_is_private():
    for x in da.from_array(source := np.zeros(3), chunks=-1), da.zeros(3, chunks=-1).persist() + 0:
        x = x.persist()
        db.convert(x, "numpy", copy=True)[:] = 1
        assert not x.compute().any()
        assert not source.any()


NULLS = {
    "pandas": lambda: pd.DataFrame({"a": [1.0, 2], "b": pd.array([1, None], "Int64")}),
    "pandas floats": lambda: pd.DataFrame({"b": pd.array([1, None], "Float64")}),
    "polars": lambda: pl.DataFrame({"a": [1.0, 2], "b": [1.0, None]}),
    "polars series": lambda: pl.Series([True, None]),
    "polars arrays": lambda: pl.Series([[1, None]], dtype=pl.Array(pl.Int8, 2)),
    "polars rows": lambda: pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)),
    "arrow table": lambda: pa.table({"b": pa.chunked_array([[1], [None]], pa.int8())}),
    "arrow struct": lambda: Array(pa.array([{"a": 1}, None])),
    "xarray": lambda: xr.DataArray(pd.array([1, None], "Int64")),
    "dask frame": lambda: need("dask.dataframe").from_pandas(NULLS["pandas"]()),
    "dask masked": lambda: da.ma.masked_equal(da.arange(3), 1),
    "in a list": lambda: [pd.Series([1, None], dtype="Int64")],
}


@pytest.mark.parametrize("name", NULLS)
def test_nulls_are_refused(name):
    for dtype in None, "float32":
        with pytest.raises(db.BridgeError, match="mask"):
            db.convert(NULLS[name](), "numpy", dtype=dtype)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables(table):
    assert np.isnan(db.convert(table({"a": [1], "b": [np.nan]}), "numpy")[0, 1])
    assert db.convert(table({"a": [True], "b": [3]}), "numpy").tolist() == [[1, 3]]
    assert db.convert(table({"a": np.zeros(0, "i1"), "b": np.zeros(0, "f")}), "np").dtype == "f"
    assert db.convert(table({}), "numpy").shape == (0, 0)
    assert db.convert(table({"a": [2**53], "b": [0.5]}), "numpy").tolist() == [[2**53, 0.5]]
    ids = table({"weight": [1.5, 2], "id": [1, 2**53 + 1]})
    assert "will be refused" in db.explain(ids, "numpy").reasons[-1]
    with pytest.raises(db.DTypeError, match=r"9007199254740993 at index \(1, 1\)"):
        db.convert(ids, "numpy")
    assert db.convert(ids, "numpy", dtype="int64").tolist() == [[1, 1], [2, 2**53 + 1]]
    with pytest.raises(db.DTypeError, match=r"at index \(1, 1\) does not fit int32"):
        db.convert(ids, "jax", dtype="int32")
    for other in ["x"], np.array([1], "M8[ms]"):
        with pytest.raises(db.DTypeError, match="column 'b'"):
            db.convert(table({"a": [1], "b": other}), "numpy")


def test_arrow_slices_start_where_they_say():
    flags = [True, False, False] * 7
    for start in 0, 3, 9:
        assert db.convert(Array(pa.array(flags)[start:]), "np").tolist() == flags[start:]
    assert db.convert(Array(pa.array([None, 1, 2])[1:]), "np").tolist() == [1, 2]
    lists = pa.array([None, [1, 2], [3, 4]], pa.list_(pa.int8(), 2))[1:]
    assert db.convert(Stream(pa.chunked_array([lists])), "np", copy=False).tolist() == [
        [1, 2],
        [3, 4],
    ]
    assert db.convert(pl.DataFrame({"a": [None, 1, 2]})[1:], "np", copy=False).tolist() == [
        [1],
        [2],
    ]


def test_what_only_looks_like_numbers_in_arrow_is_refused():
    periods = pa.array(pd.period_range("2020", periods=1, freq="D").array)
    categories = pl.Series(["a"], dtype=pl.Categorical)
    for x in Array(pa.array([7]).dictionary_encode()), Array(periods), categories:
        with pytest.raises(db.DTypeError, match=r"no dtype for (Arrow|Polars)"):
            db.convert(x, "numpy")


def test_a_stream_that_fails_says_why_and_leaks_nothing():
    def batches():
        yield pa.record_batch({"a": range(1000)})
        raise OSError("the disk is gone")

    gc.collect()
    before = pa.total_allocated_bytes()
    reader = pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), batches())
    with pytest.raises(db.BridgeError, match="the disk is gone"):
        db.convert(reader, "numpy")
    kept = db.convert(pa.table({"a": range(1000)}), "numpy")
    gc.collect()
    assert pa.total_allocated_bytes() - before == pytest.approx(kept.nbytes, rel=0.2)
    del kept, reader
    assert pa.total_allocated_bytes() == before


def test_they_are_answered_in_numpy():
    for like in pd.DataFrame(), pd.Series([1]), pl.Series([1]), da.ones(1), xr.DataArray([1]):
        assert type(db.convert(torch.ones(2), like)) is np.ndarray


def test_no_library_is_imported_for_another():
    printed = run_child("""
        import sys
        import polars as pl
        print(db.convert(pl.DataFrame({"a": [1], "b": [True]}), "np", dtype="float32").tolist())
        db.convert([1], np.ones(1)), db.empty(1), db.explain(1, "np")
        others = "pyarrow pandas xarray h5py zarr dask array_api_compat array_api_strict torch jax"
        print([name for name in others.split() if name in sys.modules])
    """)
    assert printed.splitlines() == ["[[1.0, 1.0]]", "[]"]


def test_a_write_by_polars_leaves_the_result_alone():
    series, frame = pl.Series([3, 2, 1]), pl.DataFrame({"a": [3, 2, 1]})
    results = [db.convert(x, "numpy", copy=False) for x in (series, frame)]
    series[0] = frame[0, "a"] = 9
    assert [result.flat[0] for result in results] == [3, 3]


def test_narrowing_rounds_no_integer_of_a_lazy_frame():
    frame = need("dask.dataframe").from_pandas(pd.DataFrame({"a": [0.5], "b": [2**24 + 1]}))
    with pytest.raises(db.DTypeError, match=r"16777217 at index \(0, 1\)"):
        db.convert(frame, "jax", narrow=True)
