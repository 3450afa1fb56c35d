"""Each refusal of a frame, column or list names a cure, and that cure works."""

import datetime
import decimal
import functools

import numpy as np
import pytest

import dlpack_bridge as db
from tests.sources.producers import Array
from tests.support import need

pd, pl, pa = map(need, ("pandas", "polars", "pyarrow"))
need("nanoarrow")

DAY, HALF = datetime.datetime(1970, 1, 1), decimal.Decimal("0.5")
LABELS, RAGGED, HOLE = ["a", "b", "a"], [[1, 2], [3]], [[1, 2], [3, None]]


def each_row(x):
    return np.concatenate([db.convert(row, "numpy") for row in x])


def flattened(x):
    return flattened(x[0]) if isinstance(x, list) else x


def damaged():
    return pa.table({"a": [1]}, metadata={"pandas": "{"})


def replaced(at, value):
    return lambda x: [*x[:at], value, *x[at + 1 :]]


# The source, the words of the cure, the cure, and the values that it then gives.
CURES = [
    (lambda: pd.Series([1, None], dtype="Int8"), "fillna", lambda x: x.fillna(0), [1, 0]),
    (lambda: pd.Series([1, None], dtype="int8[pyarrow]"), "dropna", lambda x: x.dropna(), [1]),
    (lambda: pd.Series([1, None], dtype="category"), "dropna", lambda x: x.dropna(), [1]),
    (
        lambda: pd.DataFrame({"a": [True, None]}, dtype="boolean"),
        "dropna",
        lambda x: x.dropna(),
        [[1]],
    ),
    (lambda: pd.Series([np.ones(1), None]), "drop that row", lambda x: x.drop(1), [[1]]),
    (lambda: pd.Series([DAY]), "astype", lambda x: x.astype("int64"), [0]),
    (lambda: pd.Series([DAY]).dt.tz_localize("UTC"), "astype", lambda x: x.astype("int64"), [0]),
    (lambda: pd.Series([DAY]).dt.to_period("D"), "astype", lambda x: x.astype("int64"), [0]),
    (lambda: pd.Series(["1"], dtype="string"), "astype", lambda x: x.astype("int64"), [1]),
    (lambda: pd.Series([HALF]), "astype", lambda x: x.astype("float64"), [0.5]),
    (lambda: pd.Series([DAY.date()]), "factorize", lambda x: x.factorize()[0], [0]),
    (lambda: pd.Series(LABELS, dtype=object), "factorize", lambda x: x.factorize()[0], [0, 1, 0]),
    (
        lambda: pd.Series(LABELS, dtype="category"),
        "factorize",
        lambda x: x.factorize()[0],
        [0, 1, 0],
    ),
    (lambda: pd.cut(pd.Series([1, 9]), 2), "factorize", lambda x: x.factorize()[0], [0, 1]),
    (lambda: pd.Series(RAGGED), "convert each by itself", each_row, [1, 2, 3]),
    (lambda: pl.Series([1, None]), "fill_null", lambda x: x.fill_null(0), [1, 0]),
    (lambda: pl.Series([[1], None]), "drop_nulls", lambda x: x.drop_nulls(), [[1]]),
    (lambda: pl.Series(HOLE), "drop that row", lambda x: x.filter([True, False]), [[1, 2]]),
    (lambda: pl.Series([DAY]), "cast", lambda x: x.cast(pl.Int64), [0]),
    (lambda: pl.Series([HALF]), "cast", lambda x: x.cast(pl.Float64), [0.5]),
    (lambda: pl.Series([1], dtype=pl.Int128), "cast", lambda x: x.cast(pl.Int64), [1]),
    (lambda: pl.Series(LABELS), 'rank("dense")', lambda x: x.rank("dense"), [1, 2, 1]),
    (
        lambda: pl.Series(LABELS, dtype=pl.Categorical),
        'rank("dense")',
        lambda x: x.rank("dense"),
        [1, 2, 1],
    ),
    (lambda: pl.Series(RAGGED), "convert each by itself", each_row, [1, 2, 3]),
    (lambda: pl.LazyFrame({"a": [1]}), "collect()", lambda x: x.collect(), [[1]]),
    (lambda: pa.array([1, None]), "fill_null", lambda x: x.fill_null(0), [1, 0]),
    (lambda: pa.array([None, None]), "drop_null", lambda x: x.drop_null(), []),
    (lambda: pa.table({"a": [1, None]}), "drop_null", lambda x: x.drop_null(), [[1]]),
    (lambda: pa.array(HOLE), "drop that row", lambda x: x.filter([True, False]), [[1, 2]]),
    (lambda: pa.array([DAY]), "cast", lambda x: x.cast("int64"), [0]),
    (lambda: pa.array([HALF]), "cast", lambda x: x.cast("float64"), [0.5]),
    (
        lambda: pa.array(LABELS),
        "dictionary_encode().indices",
        lambda x: x.dictionary_encode().indices,
        [0, 1, 0],
    ),
    (lambda: pa.array(RAGGED), "convert each by itself", each_row, [1, 2, 3]),
    (
        lambda: pa.array(RAGGED),
        "pad the rows",
        lambda x: pa.array([[*row, 0][:2] for row in x.to_pylist()]),
        [[1, 2], [3, 0]],
    ),
    (
        lambda: pa.table({"a": [1], "b": [[2, 3]]}),
        "convert these columns apart",
        lambda x: x["b"],
        [[2, 3]],
    ),
    (lambda: pa.array([[{"a": 1, "b": 2}]]), "convert each by itself", each_row, [[1, 2]]),
    (lambda: {"a": 1}.values(), "list(x)", list, [1]),
    (lambda: range(2**33), "in parts", lambda x: x[:2], [0, 1]),
    (lambda: functools.reduce(lambda x, _: [x], range(65), 1), "flatten it", flattened, 1),
    (damaged, "replace_schema_metadata()", lambda x: x.replace_schema_metadata(), [[1]]),
    (lambda: Array(pa.array([1, None])), "fill or drop", lambda x: Array(x.inner.drop_null()), [1]),
    (
        lambda: Array(pa.array([DAY])),
        "cast it to numbers",
        lambda x: Array(x.inner.cast("int64")),
        [0],
    ),
    (
        lambda: Array(pa.array([7]).dictionary_encode()),
        "pyarrow.chunked_array",
        pa.chunked_array,
        [7],
    ),
    (lambda: [1, None], "put a value there", replaced(1, 0), [1, 0]),
    (lambda: [1, "2"], "make a number of it", replaced(1, 2), [1, 2]),
    (lambda: [1, HALF], "make a number of it", replaced(1, float(HALF)), [1, 0.5]),
    (lambda: RAGGED, "convert each by itself", each_row, [1, 2, 3]),
    (
        lambda: [1, 2**53 + 1, 0.5],
        "convert the integers by themselves",
        lambda x: x[:2],
        [1, 2**53 + 1],
    ),
    (lambda: np.array([HALF]), "astype", lambda x: x.astype(float), [0.5]),
    (lambda: pd.Series([[1]]).values.reshape(()), "item()", lambda x: x.item(), [1]),
    (lambda: np.array(["1"]), "astype", lambda x: x.astype(int), [1]),
]


@pytest.mark.parametrize(
    ("make", "words", "cure", "expected"), CURES, ids=lambda x: x if isinstance(x, str) else ""
)
def test_the_cure_works(make, words, cure, expected):
    with pytest.raises((db.BridgeError, TypeError)) as refusal:
        db.from_dlpack(make())
    assert words in str(refusal.value).partition("; ")[2]
    assert db.convert(cure(make()), "numpy").tolist() == expected


def test_tensors_of_vectors_are_converted_each_by_itself():
    items = [db.empty(2, "float32x4")] * 2
    with pytest.raises(db.DTypeError, match="convert each by itself"):
        db.from_dlpack(items)
    assert [db.from_dlpack(x).shape for x in items] == [(2,), (2,)]
