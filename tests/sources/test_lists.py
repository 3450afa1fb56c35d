"""Numbers, lists and objects with `__array__`, as sources."""

import enum

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.testing import assert_close
from tests.support import read_only

ROW = np.arange(2, dtype="f")


@pytest.mark.parametrize(
    "x",
    [
        *(True, 3, 1.5, 2j, 2**63, enum.IntEnum("Level", "LOW").LOW, range(3)),
        *([], [[], []], [1, 2], ((1, 2.5), [3, True]), [2**53, 0.5], [2**63, -1], [float("nan")]),
        *(
            [np.float32(1), np.int8(2)],
            [ROW, ROW],
            [ROW, [1, 2]],
            [[ROW], [ROW[::-1]]],
            [1, ROW[0, ...]],
        ),
    ],
    ids=repr,
)
def test_they_take_numpys_dtype_and_count_as_a_copy(x):
    expected = np.array(x)
    result = db.convert(x, "numpy")
    np.testing.assert_array_equal(result, expected, strict=True)
    assert result.flags.writeable
    assert db.from_dlpack(x).is_copy
    assert db.explain(x, "numpy").action == "copy"
    with pytest.raises(db.CopyRequiredError, match="no memory to share"):
        db.convert(x, "numpy", copy=False)
    for write in lambda: db.require(x, writable=True), lambda: db.copyto(x, expected):
        with pytest.raises(db.LayoutError, match="writes to a copy would be lost"):
            write()


def test_every_call_takes_them(tmp_path):
    rows, out = [[1.0, 2.0], [3.0, 4.0]], np.zeros((2, 2))
    db.copyto(out, rows)
    db.save(tmp_path / "rows", {"rows": rows})
    results = [
        out,
        db.load(tmp_path / "rows")["rows"],
        db.from_dlpack(db.to_dlpack(rows)),
        db.require(rows, "F", dtype="float64", shape=(2, 2)),
        db.accepts(x=db.Spec("C"))(lambda x: x)(rows),
    ]
    assert [result.tolist() for result in results] == [rows] * 5
    assert not db.overlaps(rows, out)
    assert_close(Lender(out), out)


def holds_itself(*items):
    (x := [*items]).append(x)
    return x


def repeated(depth):
    return [repeated(depth - 1)] * 1000 if depth else 0


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        ([[1, 2], [3]], db.LayoutError, r"ragged: it has 1 items at index \(1,\)"),
        ([1, [2]], db.LayoutError, "ragged"),
        ([ROW, ROW[:1]], db.LayoutError, "ragged"),
        ([[1.0, None]], db.BridgeError, r"None at index \(0, 1\).*null"),
        ([1, "2"], db.DTypeError, "'2' at index"),
        ([1, {}], TypeError, "item 1.*found dict"),
        ([1.0, np.ma.masked], db.BridgeError, "mask"),
        ([np.timedelta64(1, "s")], db.DTypeError, "timedelta"),
        ([0.5, 2**53 + 1], db.DTypeError, r"9007199254740993 at index \(1,\)"),
        ([1j, np.int64(2**53 + 1)], db.DTypeError, "9007199254740993"),
        ([-1, 2**63 + 1], db.DTypeError, "9223372036854775809"),
        ([ROW, np.array([0, 2**63 - 1])], db.DTypeError, r"9223372036854775807 at index \(1, 1\)"),
        ([1, 2**64], db.DTypeError, r"18446744073709551616 at index \(1,\)"),
        pytest.param(10**5000, db.DTypeError, "of 16610 bits", id="huge"),
        (holds_itself(), db.LayoutError, "holds itself"),
        (holds_itself([0, 0]), db.LayoutError, "ragged"),
        (holds_itself(ROW), db.LayoutError, "ragged"),
        (repeated(5), db.LayoutError, r"up to 2\*\*32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(x, error, words):
    with pytest.raises(error, match=words):
        db.convert(x, "numpy")


def test_a_dtype_is_applied_to_each_item():
    big = 2**53 + 1
    assert db.convert([big, 1.9], "numpy", dtype="int64").tolist() == [big, 1]
    assert db.convert([np.array([big]), ROW[1:]], "numpy", dtype="int64").tolist() == [[big], [1]]
    assert db.convert([2**70, 0.5], "numpy", dtype="float32").tolist() == [2**70, 0.5]
    for x, dtype in (
        ([big, np.nan], "int64"),
        ([2**64], "uint64"),
        (10**400, float),
        ([big, 1j], int),
    ):
        with pytest.raises(db.DTypeError):
            db.convert(x, "numpy", dtype=dtype)


class Lender:
    def __init__(self, array):
        self.array, self.calls = array, 0

    def __array__(self, dtype=None, copy=None):
        self.calls += 1
        return self.array


class OldLender(Lender):
    def __array__(self, dtype=None):
        return self.array[...]


class Pretender(Lender):
    """It ignores copy=False."""

    def __array__(self, dtype=None, copy=None):
        self.calls += 1
        return self.array.copy()[...]


class Hoarder(Lender):
    """It keeps each copy that it gives out."""

    def __array__(self, dtype=None, copy=None):
        self.latest = self.array.copy()
        return self.latest


class Lazy(Lender):
    def __array__(self, dtype=None, copy=None):
        if copy is False:
            raise ValueError("it must be read")
        self.calls += 1
        return self.array.copy()


@pytest.mark.parametrize("kind", [Lender, OldLender])
def test_lent_memory_is_shared(kind):
    array = np.zeros((2, 3)).T
    assert db.explain(kind(array), "numpy").action == "share"
    assert db.convert(kind(array), "numpy", copy=False).ctypes.data == array.ctypes.data
    assert db.convert(kind(array), "numpy", copy=True).ctypes.data != array.ctypes.data
    db.copyto(kind(array), np.ones((3, 2)))
    assert array.all()
    assert db.from_dlpack(kind(read_only(array))).readonly


@pytest.mark.parametrize("kind", [Pretender, Hoarder, Lazy])
def test_any_other_is_a_copy(kind):
    x = kind(np.arange(3))
    assert db.convert(x, "numpy").tolist() == [0, 1, 2]
    assert x.calls <= 1
    assert db.explain(x, "numpy").action == "copy"
    assert db.explain(x, "numpy", copy=False).action == "refuse"
    with pytest.raises(db.CopyRequiredError, match="only a copy"):
        db.convert(x, "numpy", copy=False)
    with pytest.raises(db.BridgeError):
        db.copyto(x, np.arange(3))


def test_a_lazy_source_is_read_only_by_a_call_that_needs_its_values():
    x, out = Lazy(np.arange(3)), np.zeros(3)
    assert "until it is read" in str(db.explain(x, "numpy"))
    db.accepts(out=db.Spec(writable=True, exclusive=True))(lambda x, out: None)(x, out)
    assert db.convert_tree([x], "numpy") == [x]
    x.shape, x.dtype = (3,), np.dtype("int64")
    assert db.explain(x, "numpy", dtype="float32x4").action == "refuse"
    assert x.calls == 0
    x.dtype = np.dtype("int8")
    with pytest.raises(db.InvalidTensorError, match=r"declares int8 .* but gave int64"):
        db.convert(x, "numpy")


def test_what_comes_out_of_it_gets_every_check():
    for array, words in (
        (np.ma.array([1], mask=[1]), "mask"),
        (np.array([None]), "null"),
        (1, "int"),
    ):
        with pytest.raises(db.BridgeError, match=words):
            db.convert(Lender(array), "numpy")
