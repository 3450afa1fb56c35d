"""Lists, frames and columns beside the line that a user would write, and how their cost grows.

python -m bench.frames [SEED]
"""

import io
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import dlpack_bridge as db
from bench._timing import Targets, best_seconds, machine, median_ratio, seconds_by_round

MANY = 600_000  # rows of 8 columns, which take fresh pages from the system as ten times more do
MIXED = ("float64", "int64", "float32", "int32")
MOST_GROWTH = 2  # of the cost of one element, at ten times the size. The caches account for that.
random = np.random.default_rng(int(sys.argv[1]) if sys.argv[1:] else 0)
targets = Targets()


def columns(rows: int, count: int = 20, dtypes: tuple[str, ...] = MIXED) -> dict[str, Any]:
    # The last element keeps them from lying end to end by chance.
    values = (random.random(rows + 1) * 1000 for _ in range(count))
    return {
        f"c{at}": x.astype(random.choice(dtypes) if at > 3 else dtypes[at % len(dtypes)])[:-1]
        for at, x in enumerate(values)
    }


def embeddings(rows: int, size: int = 384) -> io.BytesIO:
    lists = db.convert(random.random((rows, size), "float32"), pa.Array)
    pq.write_table(pa.table({"x": lists.cast(pa.list_(pa.float32()))}), file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def in_chunks(table: Any, rows: int) -> Any:
    return pa.concat_tables(
        table.take(np.arange(at, at + rows)) for at in range(0, len(table), rows)
    )


class Row(NamedTuple):
    label: str
    make: Callable[[], object]
    peer: str
    to: str = "numpy"
    most: float | None = None  # of our time over the peer's


NUMBERS, STACK, FRAME = (
    f"from_numpy({line})" for line in ("np.array(x)", "np.stack(x)", "x.to_numpy()")
)
TABLE = "x.to_tensor().to_numpy()"
ROWS = [
    Row("list of 3 numbers", lambda: random.random(3).tolist(), NUMBERS, "torch", 4),
    Row("list of 100,000", lambda: random.random(100_000).tolist(), NUMBERS, "torch", 1.2),
    Row("list of 32 arrays", lambda: [random.random(64) for _ in range(32)], STACK, "torch", 1.2),
    Row("pandas, mixed, 32 x 20", lambda: pd.DataFrame(columns(32)), FRAME, "torch", 3),
    Row("pandas, mixed, 200,000 x 20", lambda: pd.DataFrame(columns(200_000)), FRAME, "torch", 1.1),
    Row("Arrow table, mixed, 32 x 20", lambda: pa.table(columns(32)), TABLE, most=3),
    Row("Arrow table, float32, 32 x 20", lambda: pa.table(columns(32, 20, ("f",))), TABLE, most=3),
    Row("Polars series of 32", lambda: pl.Series(random.random(32)), "x.to_numpy()", most=3),
    Row(
        "Polars series of 200,000",
        lambda: pl.Series(random.random(200_000)),
        "x.to_numpy()",
        most=3,
    ),
    Row("pandas, mixed, 10,000 x 20", lambda: pd.DataFrame(columns(10_000)), FRAME, "torch"),
    Row("pandas, mixed, 100 x 5,000", lambda: pd.DataFrame(columns(100, 5000)), FRAME, "torch"),
    Row("Arrow table, mixed, 200,000 x 20", lambda: pa.table(columns(200_000)), TABLE),
    Row("The same in 10 chunks", lambda: in_chunks(pa.table(columns(200_000)), 20_000), TABLE),
    Row("Polars, mixed, 32 x 20", lambda: pl.DataFrame(columns(32)), "x.to_numpy()"),
    Row("Polars, mixed, 200,000 x 20", lambda: pl.DataFrame(columns(200_000)), "x.to_numpy()"),
    Row(
        "20,000 embeddings, pandas", lambda: pd.read_parquet(embeddings(20_000))["x"], "np.stack(x)"
    ),
    Row(
        "The same, Polars",
        lambda: pl.read_parquet(embeddings(20_000))["x"],
        "x.list.to_array(384).to_numpy()",
    ),
    Row(
        "The same, pyarrow",
        lambda: pq.read_table(embeddings(20_000))["x"],
        "x.combine_chunks().flatten().to_numpy().reshape(-1, 384)",
    ),
]
# Each is made with n = 1 and n = 10.
GROWING = {
    "rows, pandas": lambda n: pd.DataFrame(columns(MANY * n, 8)),
    "rows, Polars": lambda n: pl.DataFrame(columns(MANY * n, 8)),
    "rows, Arrow": lambda n: pa.table(columns(MANY * n, 8)),
    "rows of arrays, pandas": lambda n: pd.Series([random.random(8) for _ in range(20_000 * n)]),
    "rows of lists, Polars": lambda n: pl.read_parquet(embeddings(50_000 * n, 8))["x"],
    "rows of lists, Arrow": lambda n: pq.read_table(embeddings(200_000 * n, 8))[
        "x"
    ].combine_chunks(),
    "columns, pandas": lambda n: pd.DataFrame(columns(50, 500 * n)).convert_dtypes(),
    "columns, Polars": lambda n: pl.DataFrame(columns(5000, 200 * n)),
    "columns, Arrow": lambda n: pa.table(columns(50, 500 * n, ("?", "f"))),
    "chunks, Polars": lambda n: pl.from_arrow(
        in_chunks(pa.table(columns(5000 * n, 4)), 10), rechunk=False
    ),
    "chunks, Arrow": lambda n: in_chunks(pa.table(columns(5000 * n, 4, ("?", "f"))), 10),
    "chunks of lists, Arrow": lambda n: in_chunks(pq.read_table(embeddings(5000 * n, 8)), 10)["x"],
}


def compare(row: Row) -> None:
    names = {
        "np": np,
        "x": row.make(),
        "convert": db.convert,
        "from_numpy": torch.from_numpy,
    }
    calls = {"ours": f"convert(x, {row.to!r})", "peer": row.peer}
    np.testing.assert_array_equal(*(np.asarray(eval(call, names)) for call in calls.values()))
    ours, peer = seconds_by_round(calls, names, rounds=60).values()
    ratio = median_ratio(ours, peer)
    verdict = f"{row.most:6.1f} {targets.verdict(row.label, ratio <= row.most)}" if row.most else ""
    print(f"{min(ours) * 1e6:10.1f}{min(peer) * 1e6:10.1f}{ratio:7.2f}{verdict:14}  {row.label}")


def cost(x: object) -> tuple[float, int]:
    """The seconds, and the most that Python and NumPy hold beside the result."""
    seconds = best_seconds({"ours": lambda: db.convert(x, "numpy")}, rounds=5)["ours"]
    tracemalloc.start()
    db.convert(x, "numpy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def grow(label: str, make: Callable[[int], object]) -> None:
    (time, memory), (long_time, long_memory) = (cost(make(n)) for n in (1, 10))
    growths = long_time / time, long_memory / memory
    verdict = targets.verdict(label, max(growths) <= 10 * MOST_GROWTH)
    times = f"{time * 1e3:10.2f}{long_time * 1e3:10.2f}"
    print(f"{times}{growths[0]:7.1f}{growths[1]:7.1f} {verdict:7} {label}")


def main() -> None:
    print(machine())
    print(f"{'ours, µs':>10}{'peer, µs':>10}{'ratio':>7}{'most':>6}")
    for row in ROWS:
        compare(row)
    print(f"\nAt ten times the size\n{'ms':>10}{'then ms':>10}{'time':>7}{'memory':>7}")
    for label, make in GROWING.items():
        grow(label, make)
    targets.exit()


if __name__ == "__main__":
    main()
