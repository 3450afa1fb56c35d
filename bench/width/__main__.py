"""Run: python -m bench.width [PATTERN]"""

import argparse
import gc
import os
import re
import sys
import warnings

from bench._timing import machine
from bench.width.coverage import uncovered
from bench.width.row import Row, Timing, check, measure, missing_modules
from bench.width.table import ROWS


def _line(timing: Timing) -> str:
    ours = f"{timing.ours * 1e6:10.2f}"
    if not timing.peer:
        return f"{'':8}{ours}{'':10} {timing.size}  {timing.row.label}"
    return (
        f"{'*' if timing.is_slow else ' '}{timing.ratio:7.2f}{ours}{timing.theirs * 1e6:10.2f} "
        f"{timing.size}  {timing.row.label}  beside  {timing.peer}"
    )


def _timed(row: Row, size: str, seconds: float) -> Timing:
    check(row, size)
    timing = measure(row, size, seconds)
    # Noise can mark a row that is near the line, so such a row is given more time.
    return measure(row, size, 4 * seconds) if timing.is_slow and timing.ratio < 3 else timing


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.width")
    parser.add_argument("pattern", nargs="?", default="", help="time only the rows that match it")
    parser.add_argument("--seconds", type=float, default=0.01, help="to spend on each line")
    arguments = parser.parse_args()
    if calls := uncovered(ROWS):
        sys.exit(f"These public calls have no row, and no reason in NO_PEER: {', '.join(calls)}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.simplefilter("ignore")

    rows = [row for row in ROWS if re.search(arguments.pattern, f"{row.call} {row.label}")]
    missing = set().union(*map(missing_modules, rows))
    gc.freeze()  # the frameworks hold millions of objects, which every collection would walk
    timings, failures = [], []
    for row in rows:
        for size in () if missing_modules(row) else row.sizes:
            try:
                timings.append(_timed(row, size, arguments.seconds))
            except Exception as error:
                failures.append(f"{size}  {row.label}: {type(error).__name__}: {error}")

    print(machine())
    print(f"{'ratio':>8}{'ours, us':>10}{'peer, us':>10}")
    for timing in sorted(timings, key=lambda each: (-each.ratio, -each.ours)):
        print(_line(timing))
    slow = sum(timing.is_slow for timing in timings)
    compared = sum(bool(timing.peer) for timing in timings)
    print(f"* {slow} of {compared} take over 1.5 times their peer and over a microsecond more.")
    if missing:
        print(f"Rows that need these were skipped: {', '.join(sorted(missing))}")
    if failures:
        sys.exit("\n".join(["These rows failed:", *failures]))


if __name__ == "__main__":
    main()
