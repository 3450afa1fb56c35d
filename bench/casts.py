"""Checked casts beside NumPy's unchecked `astype`: python -m bench.casts"""

import subprocess
import sys
from functools import partial

import ml_dtypes
import numpy as np

import dlpack_bridge as db
from bench._timing import Targets, machine, median_ratio, seconds_by_round

SOURCE_BYTES = 16 * 2**20
EXTRA_BYTES = 4 * 2**20
# With the most that our time may be over astype's, if there is a target.
PAIRS = [
    ("float64", "float32", 1.3),
    ("float32", "bfloat16", 1.3),
    ("int64", "int32", 2),
    ("float32", "float16", None),
    ("float32", "int32", None),
    ("uint8", "float32", None),
]
# A fresh process, whose peak has not yet been raised by anything else.
PEAK = """
import sys
import dlpack_bridge as db
from bench.casts import source_of

def kib(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))

array = source_of(sys.argv[1])
array = array.T if sys.argv[3] == "transposed" else array
db.convert(array[:2, :2], "numpy", dtype=sys.argv[2])
with open("/proc/self/clear_refs", "w") as refs:
    refs.write("5")
before = kib("VmRSS")
result = db.convert(array, "numpy", dtype=sys.argv[2], order="C")
print((kib("VmHWM") - before) * 1024 - result.nbytes)
"""
targets = Targets()


def source_of(dtype: str) -> np.ndarray:
    array = np.empty((1024, SOURCE_BYTES // 1024 // np.dtype(dtype).itemsize), dtype)
    for number, row in enumerate(array):
        row[...] = np.random.default_rng(number).uniform(
            0 if dtype == "uint8" else -99, 99, row.size
        )
    return array


def report(source: str, target: str, layout: str, most: float | None) -> None:
    array = source_of(source).T if layout == "transposed" else source_of(source)
    calls = {
        "ours": partial(db.convert, array, "numpy", dtype=target, order="C"),
        "astype": partial(array.astype, getattr(ml_dtypes, target, target), order="C"),
    }
    assert np.array_equal(calls["ours"](), calls["astype"]())
    rounds, label = seconds_by_round(calls, rounds=40), f"{source} to {target}, {layout}"
    ratio = median_ratio(rounds["ours"], rounds["astype"])
    verdict = f"{most:6.2f} {targets.verdict(label, ratio <= most)}" if most else ""
    memory = ""
    if sys.platform == "linux":
        extra = int(subprocess.check_output([sys.executable, "-c", PEAK, source, target, layout]))
        memory = f"{extra / 2**20:5.1f} {targets.verdict(f'{label}: memory', extra <= EXTRA_BYTES)}"
    times = "".join(f"{min(seconds) * 1e3:8.2f}" for seconds in rounds.values())
    print(f"{times}{ratio:7.2f}{verdict:14}{memory:13}{label}")


def report_small() -> None:
    names = {"convert": db.convert, "array": np.ones((3, 4))}
    calls = {
        "ours": "convert(array, 'numpy', dtype='float32')",
        "astype": "array.astype('float32')",
    }
    ours, astype = (min(seconds) * 1e6 for seconds in seconds_by_round(calls, names).values())
    print(f"12 elements, float64 to float32: {ours:.1f} us beside {astype:.1f} us")


def main() -> None:
    print(f"{machine()}; NumPy {np.__version__}, ml_dtypes {ml_dtypes.__version__}")
    print(f"{'ms':>8}{'astype':>8}{'ratio':>7}{'most':>6}{'':8}MiB beyond the result")
    for source, target, most in PAIRS:
        report(source, target, "contiguous", most)
        report(source, target, "transposed", most and 1)
    report_small()
    targets.exit()


if __name__ == "__main__":
    main()
