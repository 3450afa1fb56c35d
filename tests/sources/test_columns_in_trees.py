"""In a tree, a column of numbers is a leaf whichever library holds it."""

import datetime
from types import SimpleNamespace

import numpy as np
import pytest

import dlpack_bridge as db
from tests.sources.producers import Array, DeviceArray, Stream
from tests.support import need

pd, pl, pa, na, torch = map(need, ("pandas", "polars", "pyarrow", "nanoarrow", "torch"))

HOLDERS = {
    "pandas": lambda rows: pa.array(rows).to_pandas(),
    "pandas objects": lambda rows: pd.Series(rows, dtype=object),
    "pandas over Arrow": lambda rows: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(rows))),
    "Polars": pl.Series,
    "pyarrow": pa.array,
    "pyarrow chunks": lambda rows: pa.chunked_array([rows]),
    "nanoarrow": lambda rows: na.Array(pa.array(rows)),
    "an array of no known library": lambda rows: Array(pa.array(rows)),
    "a device array": lambda rows: DeviceArray(pa.array(rows)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_numbers_are_converted_and_the_rest_stays(name):
    hold = HOLDERS[name]
    for rows in [1, 2], [0.5], [True], [[1.5, 2], [3, 4]], [[[1]], [[2]]]:
        result = db.convert_tree({"a": SimpleNamespace(x=hold(rows))}, "torch")["a"].x
        assert (type(result), result.tolist()) == (torch.Tensor, rows)
        db.testing.assert_close({"x": hold(rows)}, {"x": result})
    for rows in ["a", None], [["a"], []], [datetime.date.min], [{"a": 1}], [None]:
        assert db.convert_tree([x := hold(rows)], "torch")[0] is x
    for rows, words in ([[1], [2, 3]], "ragged"), ([None, [1]], "null"):
        with pytest.raises(db.BridgeError, match=rf"^at obj\['x'\]: .*{words}"):
            db.convert_tree({"x": hold(rows)}, "torch")


def test_a_cast_by_kind_sees_the_dtype_of_a_column():
    batch = {"e": pd.Series([np.ones(2)]), "id": pl.Series([7]), "w": pl.Series([[0.5]])}
    result = db.convert_tree(batch, "numpy", dtype="float16")
    assert [x.dtype for x in result.values()] == ["float16", "int64", "float16"]


def test_categories_are_judged_by_their_values():
    numbers, labels = (pd.Series(rows, dtype="category") for rows in ([7, 5], ["a", "b"]))
    result = db.convert_tree([numbers, labels], "numpy")
    assert result[0].tolist() == [7, 5]
    assert result[1] is labels


def test_frames_streams_and_object_arrays_stay():
    columns = {"a": [1, 2]}
    table = pa.table(columns)
    others = [pd.DataFrame(columns), pl.DataFrame(columns), pl.LazyFrame(columns), table]
    others += [table.to_reader(), Stream(table["a"]), Array(table.to_batches()[0])]
    others += [np.array([1, 2], object), pd.Series([1, "a"]), pd.Series([], dtype=object)]
    assert all(a is b for a, b in zip(db.convert_tree(others, "torch"), others, strict=True))
