"""Generated tables go through Parquet and Arrow's file format, and every reader must agree."""

import io
import itertools
import math
import random
import re
from typing import NamedTuple

import numpy as np
import pytest

import dlpack_bridge as db
from tests.sources.producers import Stream
from tests.support import need

pd, pl, pa, pq = map(need, ("pandas", "polars", "pyarrow", "pyarrow.parquet"))
need("nanoarrow")

DTYPES = ["bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))]
DTYPES += ["float16", "float32", "float64"]


class Column(NamedTuple):
    rows: list  # as Python has them, with any nulls and ragged rows
    dtype: str
    cell: tuple
    kind: object


def draw_numbers(draw, dtype, count):
    if dtype == "bool":
        return [draw.random() < 0.5 for _ in range(count)]
    if dtype.startswith("float"):
        return np.array([draw.uniform(-99, 99) for _ in range(count)], dtype).tolist()
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return [
        draw.choice([least, most]) if draw.random() < 0.02 else draw.randrange(100)
        for _ in range(count)
    ]


def draw_column(draw, rows, cell, faults):
    dtype, shape = draw.choice(DTYPES), (rows, *cell)
    values = np.array(draw_numbers(draw, dtype, math.prod(shape)), object).reshape(shape).tolist()
    # pyarrow cannot read a fixed-size list with a null back from Parquet.
    is_fixed = [not faults and draw.random() < 0.4 for _ in cell]
    for row in draw.sample(range(rows), min(faults, rows)):
        holder, at, depth = values, row, draw.randint(0, len(cell))
        for size in cell[:depth]:
            holder, at = holder[at], draw.randrange(size)
        if depth == len(cell) or draw.random() < 0.4:
            holder[at] = None
        else:
            holder[at] = draw.choice([holder[at][1:], holder[at] * 2])
    kind = pa.from_numpy_dtype(np.dtype(dtype))
    for size, fixed in zip(cell[::-1], is_fixed, strict=True):
        kind = pa.list_(kind, size) if fixed else draw.choice([pa.list_, pa.large_list])(kind)
    return Column(values, dtype, cell, kind)


def with_index(draw, table):
    """As pandas writes a frame that was shuffled, or that has names for its rows."""
    count = table.num_rows
    labels = draw.choice([draw.sample(range(99), count), [f"r{n}" for n in range(count)]])
    frame = pd.DataFrame(0, index=labels, columns=table.column_names)
    labelled = pa.Table.from_pandas(frame, preserve_index=True)
    for at, name in enumerate(table.column_names):
        labelled = labelled.set_column(at, name, table[name])
    return labelled


def stored(table, form, chunk):
    file = io.BytesIO()
    if form == "parquet":
        pq.write_table(table, file, row_group_size=chunk)
    else:
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=chunk)
    return file.getvalue()


def read_back(data, form):
    by_pandas = pd.read_parquet if form == "parquet" else pd.read_feather
    by_polars = pl.read_parquet if form == "parquet" else pl.read_ipc
    file = pa.BufferReader(data)
    return {
        "pyarrow": pq.read_table(file) if form == "parquet" else pa.ipc.open_file(file).read_all(),
        "polars": by_polars(io.BytesIO(data)),
        "pandas": by_pandas(io.BytesIO(data)),
        "pandas over Arrow": by_pandas(io.BytesIO(data), dtype_backend="pyarrow"),
    }


def first_fault(rows, depth):
    """The cause and the row, by plain Python. The first row sets the sizes."""
    sizes = []
    for number, row in enumerate(rows):
        level = [row]
        for axis in range(depth + 1):
            if any(item is None for item in level):
                return "null", number
            if axis < depth and level:
                sizes += [len(level[0])] if axis == len(sizes) else []
                if any(len(item) != sizes[axis] for item in level):
                    return "ragged", number
                level = [item for each in level for item in each]
    return None


def has_null_number(rows, depth):
    return any(x is None if not depth else x and has_null_number(x, depth - 1) for x in rows)


def outcome(x):
    try:
        return db.convert(x, "numpy")
    except db.BridgeError as error:
        kind, words = type(error), str(error)
    if "has no exact" in words:
        return "inexact"
    cause = "ragged" if kind is db.LayoutError else "null"
    assert cause in words
    return cause, int(re.search(r"at index \((\d+),", words)[1])


def assert_same(found, expected, label):
    if isinstance(expected, np.ndarray) and isinstance(found, np.ndarray):
        np.testing.assert_array_equal(found, expected, label, strict=True)
    else:
        assert found == expected, label


def expected_matrix(columns):
    for each in columns:
        if not isinstance(each, np.ndarray):
            return each
    matrix = np.stack(columns, axis=1)
    is_exact = all(matrix[:, at].tolist() == each.tolist() for at, each in enumerate(columns))
    return matrix if is_exact else "inexact"


def end_to_end(name, column):
    """Whether a library's own calls show the numbers of a column in one run of memory."""
    if name == "polars":
        return column.n_chunks() == 1
    if name == "pyarrow":
        return sum(map(bool, map(len, column.chunks))) == 1
    if name == "pandas over Arrow":
        return end_to_end("pyarrow", column.array.__arrow_array__())
    arrays = [column.to_numpy()]
    while arrays[0].dtype == object:
        arrays = [item for each in arrays for item in each]
    return all(a.ctypes.data + a.nbytes == b.ctypes.data for a, b in itertools.pairwise(arrays))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", ["parquet", "ipc"])
def test_every_reader_gives_what_was_written_or_the_same_cause(form, seed):
    draw, seen = random.Random(f"{form}{seed}"), set()
    for case in range(60):
        count, cell = draw.randint(1, 12), tuple(draw.choices([1, 2, 3], k=draw.randint(0, 3)))
        names = [f"c{n}" for n in range(draw.randint(1, 3))]
        columns = [draw_column(draw, count, cell, draw.choice([0, 0, 0, 1, 2])) for _ in names]
        table = pa.table([pa.array(x.rows, x.kind) for x in columns], names)
        table = with_index(draw, table) if draw.random() < 0.5 else table
        frames = read_back(stored(table, form, draw.choice([2, 5, 99])), form)
        start = draw.choice([0, draw.randrange(count)])
        part = slice(start, draw.choice([count, draw.randint(start + 1, count)]))
        if any(has_null_number(x.rows, len(cell)) for x in columns):
            del frames["pandas"]  # it has turned that null into NaN, which is a value
        expected = [
            first_fault(x.rows[part], len(cell)) or np.array(x.rows[part], x.dtype) for x in columns
        ]
        if any(isinstance(x, np.ndarray) and (not x.size or x.shape[1:] != cell) for x in expected):
            continue  # the slice has only rows that were made to differ
        for library, frame in frames.items():
            frame = frame.iloc[part] if "pandas" in library else frame[part]
            label = f"case {case}, {library}"
            assert_same(outcome(frame), expected_matrix(expected), label)
            if library == "pyarrow":
                assert_same(outcome(Stream(frame)), expected_matrix(expected), f"{label} stream")
            for name, values in zip(names, expected, strict=True):
                assert_same(outcome(column := frame[name]), values, label)
                if library == "pyarrow":
                    assert_same(outcome(Stream(column)), values, f"{label} stream")
                if isinstance(values, tuple):
                    seen.add(values[0])
                elif values.dtype != bool and end_to_end(library, column):
                    first, second = (db.convert(column, "numpy", copy=False) for _ in range(2))
                    assert np.shares_memory(first, second), label
                    seen.add((library, bool(cell)))
    libraries = "pyarrow", "polars", "pandas", "pandas over Arrow"
    assert seen == {"null", "ragged", *((x, nested) for x in libraries for nested in (False, True))}
