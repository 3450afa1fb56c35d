"""Lists and frames keep their integers, are not built in vain, and do not change a result."""

import gc
import random
import sys
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need, release, run_child

pd, pa = need("pandas"), need("pyarrow")

ODD = 2**24 + 1  # the first integer that float32 lacks


def table(kind, number):
    return kind({"weight": [0.1, 1e30], "id": [1, number]})


MIXED = {
    "numbers": (lambda n: [1e30, n], "(1,)"),
    "numpy's numbers": (lambda n: [np.float32(1), np.int32(n)], "(1,)"),
    "complex": (lambda n: [1e30j, n], "(1,)"),
    "repeated rows": (lambda n: [[0.5] * 20] * 2 + [[0] * 19 + [n]] * 2, "(2, 19)"),
    "arrays": (lambda n: [np.full(2, 1e30), np.array([0, n], "int32")], "(1, 1)"),
    "an array and a list": (lambda n: [np.ones(2, "float32"), [1e30, n]], "(1, 1)"),
    "a range": (lambda n: [[1e30] * 200, range(n, 0, -(n // 200) - 1)], "(1, 0)"),
    "frame": (lambda n: table(pd.DataFrame, n), "(1, 1)"),
    "table": (lambda n: table(pa.table, n), "(1, 1)"),
    "frame in a list": (lambda n: [table(pd.DataFrame, n)], "(0, 1, 1)"),
}


@pytest.mark.parametrize("name", MIXED)
def test_narrowing_rounds_no_integer(name):
    need("jax")
    make, index = MIXED[name]
    assert "an integer that has no exact" in str(db.explain(make(ODD), "jax", narrow=True))
    with pytest.raises(db.DTypeError, match=f"integer {ODD} .* passing dtype=") as refusal:
        db.convert(make(ODD), "jax", narrow=True)
    assert f"at index {index}" in str(refusal.value)
    exact = db.convert(make(ODD - 1), "jax", narrow=True)
    assert ODD - 1 in np.asarray(exact)
    assert ODD - 1 in np.asarray(db.convert(make(ODD), "jax", dtype=exact.dtype))
    assert ODD in db.convert(make(ODD), "numpy", narrow=True)


def test_implied_narrowing_rounds_floats_and_no_integer():
    need("jax"), need("mlx.core")
    assert db.convert([float(ODD), 2**40, 1], "jax").tolist() == [2**24, 2**40, 1]
    for x, to in ([ODD, 0.5], "jax"), ([-ODD, np.nan], "jax"), ([ODD, 1j], "mlx"):
        with pytest.raises(db.DTypeError, match=f"{ODD} at index"):
            db.convert(x, to)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the memory of a child")
def test_a_long_range_or_repeated_row_is_answered_without_being_built():
    printed = run_child("""
        import resource
        out = np.zeros(3)
        call = db.accepts(out=db.Spec(writable=True, exclusive=True))(lambda x, out: "called")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
        for x in (
            range(10**9),
            range(2**63, 2**63 + 10**9),
            [range(10**9), range(1, 10**9 + 1)],
            [[range(10**6)] * 30] * 30,
            [[0.5] * 10**4] * 10**5,
            [[[1, 2]] * 10**4] * 10**5,
            [np.zeros(10**5)] * 10**4,
        ):
            try:
                db.convert(x, "numpy", copy=False)
            except db.CopyRequiredError:
                print(db.explain(x, "numpy").action, db.overlaps(x, out), call(x, out))
    """)
    assert printed.splitlines() == ["copy False called"] * 7


def test_a_range_beyond_the_limit_gets_the_limits_error():
    for x in range(2**63), range(2**70, 0, -3), [range(2**63)], range(2**32 + 1):
        assert db.explain(x, "numpy").action == "refuse"
        with pytest.raises(db.LayoutError, match=r"up to 2\*\*32 items"):
            db.convert(x, "numpy")
    with pytest.raises(db.LayoutError, match=f"ragged: it has {2**63} items"):
        db.convert([range(3), range(2**63)], "numpy")


@pytest.mark.parametrize(
    "x",
    [
        *(range(0), range(1000), range(999, -5, -7), range(-(2**63), 2**63, 2**56 + 1)),
        *(range(2**63 - 200, 2**63), range(-(2**63) + 200, -(2**63) - 1, -1)),
        *(range(0, 2**62 + 1, 2**54), range(2**63, 2**63 + 200), range(-(2**62), 2**64, 2**56)),
        [range(200), [*range(200)], np.arange(200.0)],
    ],
    ids=lambda x: repr(x)[:40],
)
def test_a_range_gives_what_its_list_gives(x):
    np.testing.assert_array_equal(db.convert(x, "numpy"), np.array([*x]), strict=True)
    assert db.convert(x, "numpy", dtype="float64").tolist() == np.array([*x], float).tolist()


def test_a_range_that_does_not_fit_is_refused():
    for x, dtype, words in (
        (range(2**64 - 199, 2**64 + 1), None, rf"{2**64} at index \(199,\)"),
        (range(200), "int8", r"128 at index \(128,\)"),
    ):
        with pytest.raises(db.DTypeError, match=words):
            db.convert(x, "numpy", dtype=dtype)


def test_repeated_rows_come_out_in_place_and_errors_name_the_first():
    draw = random.Random(0)
    for _ in range(200):
        rows = [*range(50)]
        for length in draw.choices([1, 2, 3, 17], k=draw.randint(1, 3)):
            rows = [draw.choices(rows, k=length) for _ in range(3)]
        expected = np.array(x := rows[0])
        np.testing.assert_array_equal(db.convert(x, "numpy"), expected, strict=True)
        row = x
        while isinstance(row[0], list):
            row = draw.choice(row)
        row[draw.randrange(len(row))] = None
        first = tuple(np.argwhere(np.equal(np.array(x), None))[0].tolist())
        with pytest.raises(db.BridgeError, match="null") as refusal:
            db.convert(x, "numpy")
        assert f"at index {first}" in str(refusal.value)


def assign(index):
    return lambda x: x.iloc.__setitem__(index, 9)


WRITES = {
    "iloc": assign(0),
    "slice": assign(slice(None)),
    "mask": lambda x: x.__setitem__(x > 0, 9),
    "add": lambda x: x.__iadd__(8),
    "replace": lambda x: x.replace(1, 9, inplace=True),
    "clip": lambda x: x.clip(9, inplace=True),
    "update": lambda x: x.update(x + 8),
}
HOLDERS = {
    "series": lambda dtype: pd.Series([1, 2, 3], dtype=dtype),
    "one column": lambda dtype: pd.DataFrame({"a": [1, 2, 3]}, dtype=dtype),
    "matrix": lambda dtype: pd.DataFrame([[1, 2], [3, 4]], dtype=dtype),
}
DTYPES = ["int64", "Int64", "int64[pyarrow]"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_write_by_pandas_leaves_the_result_alone(holder, dtype):
    for name, write in WRITES.items():
        x = HOLDERS[holder](dtype)
        before, result = x.to_numpy("int64").tolist(), db.convert(x, "numpy")
        gc.collect(0)
        write(x)
        assert 9 in x.to_numpy("int64"), name
        assert result.tolist() == before, name


@pytest.mark.parametrize("dtype", DTYPES)
def test_so_does_a_write_to_what_the_source_was_taken_from(dtype):
    for take in (
        lambda x: x["a"],
        lambda x: pd.Index(x["a"]),
        lambda x: x[:2],
        lambda x: x["a"].array,
    ):
        frame = pd.DataFrame({"a": [1, 2, 3]}, dtype=dtype)
        result = db.convert(take(frame), "numpy")
        frame.iloc[0, 0] = 9
        assert result.flat[0] == 1


def test_blocks_that_lie_end_to_end_are_protected():
    memory = np.arange(6)
    frame = pd.DataFrame({"a": memory[:3], "b": memory[3:]}, copy=False)
    result = db.convert(frame, "numpy")
    frame.iloc[0] = 9
    assert result.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("dtype", ["int64", "Int64"])
def test_a_bare_array_is_shared_only_on_request(dtype):
    array = pd.array([1, 2, 3], dtype)
    assert db.explain(array, "numpy").action == "copy"
    keywords = {}, {"copy": False}, {"assume_no_writes": True}
    results = [db.convert(array, "numpy", **each) for each in keywords]
    array[0] = 9
    assert [result[0] for result in results] == [1, 9, 9]
    assert db.overlaps(array, results[1])


def test_a_series_is_protected_only_while_the_result_lives():
    if release("pandas") < (3,):
        pytest.skip("needs copy-on-write")
    series = pd.Series([1, 2, 3], index=np.array([7, 8, 9]))
    address, labels = series.to_numpy().ctypes.data, weakref.ref(series.index)
    result = db.convert(series, "numpy")
    assert result.ctypes.data == address
    series.index = [4, 5, 6]
    assert labels() is None
    del result
    series.iloc[0] = 9
    assert series.to_numpy().ctypes.data == address


def test_a_range_index_is_answered_from_its_length():
    assert db.explain(pd.RangeIndex(2**40), "numpy").action == "copy"
    for numbers in range(0), range(9, 0, -2):
        result = db.convert(pd.RangeIndex(numbers), "numpy")
        np.testing.assert_array_equal(result, np.array(numbers, "int64"), strict=True)


class Cached:
    """It is read on first use, and keeps what it read."""

    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("it must be read")
        self.cache = np.zeros(3)
        return self.cache


class DeclaredCached(Cached):
    shape, dtype = (3,), np.dtype("float64")


@pytest.mark.parametrize("kind", [Cached, DeclaredCached])
def test_a_copy_that_its_source_keeps_is_not_taken_for_ours(kind):
    result = db.convert(x := kind(), "numpy", copy=True)
    x.cache[0] = 9
    assert result.tolist() == [0, 0, 0]
