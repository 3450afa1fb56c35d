"""Checked casts beside NumPy's and PyTorch's unchecked ones: python -m bench.casts [--seed N]"""

import argparse
import itertools
import random
import subprocess
import sys
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

import dlpack_bridge as db
from bench._timing import Targets, best_seconds, machine
from dlpack_bridge import _core

MEBIBYTE = 1 << 20
EXTRA_BYTES = MEBIBYTE
PAIRS = [
    ("float32", "float16"),
    ("float16", "float32"),
    ("float32", "bfloat16"),
    ("bfloat16", "float32"),
    ("float64", "float32"),
    ("int64", "int32"),
]
DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64"),
]
# A fresh process, whose peak has not yet been raised by anything else.
PEAK = """
import sys
import numpy as np
import dlpack_bridge as db

def kib(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))

array = np.ones((4096, 4096), "float64")
array = array.T if sys.argv[1] == "transposed" else array
db.convert(array[:2, :2], "numpy", dtype="float16")
with open("/proc/self/clear_refs", "w") as refs:
    refs.write("5")
before = kib("VmRSS")
result = db.convert(array, "numpy", dtype="float16", order="C")
print((kib("VmHWM") - before) * 1024 - result.nbytes)
"""
targets = Targets()


class Case(NamedTuple):
    source: str
    target: str
    shape: tuple[int, ...]  # as it lies in memory
    axes: tuple[int, ...] = ()  # a permutation, if the result is to be row-major after it
    most: float | None = None  # for our time over that of the faster peer

    def __str__(self) -> str:
        permuted = f" to {''.join(map(str, self.axes))}" if self.axes else ""
        return f"{self.source} to {self.target}, {'x'.join(map(str, self.shape))}{permuted}"


def numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def draw_cases(seed: int) -> Iterator[Case]:
    """Seed 0 gives the round sizes. Any other moves each extent by up to a tenth."""
    rng = random.Random(seed)

    def near(extent: float) -> int:
        return round(extent * rng.uniform(0.9, 1.1)) if seed else round(extent)

    for count, most in (12, 1), (10_000, 1.2), (4_000_000, 1.2):
        for source, target in PAIRS:
            yield Case(source, target, (near(count),), most=most)
    for height, width, most in (32, 32, 1), (224, 224, 0.5), (1080, 1920, 0.67):
        yield Case("uint8", "float32", (near(height), near(width), 3), (2, 0, 1), most)
    for source, target in [*PAIRS, ("uint8", "float32")]:
        rows = near(2048)
        columns = 16 * MEBIBYTE // numpy_type(source).itemsize // rows
        yield Case(source, target, (rows, columns), (1, 0), 0.4)


def values_for(case: Case) -> NDArray[Any]:
    """They fit both dtypes."""
    rng, names = np.random.default_rng(0), (case.source, case.target)
    if "bool" in names:
        return rng.integers(0, 2, case.shape, np.uint8).astype(numpy_type(case.source))
    least = 0 if any(name.startswith("u") for name in names) else -99
    return rng.uniform(least, 99, case.shape).astype(numpy_type(case.source))


def time_case(case: Case, rounds: int) -> dict[str, float]:
    """Each call is the line that a user would write. Ours starts from NumPy's array."""
    array = values_for(case)
    tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, case.source))
    if case.axes:
        array, tensor = array.transpose(case.axes), tensor.permute(case.axes)
    order = ", order='C'" if case.axes else ""
    memory_format = ", memory_format=contiguous" if case.axes else ""
    calls = {
        "ours": f"convert(array, 'numpy', dtype='{case.target}'{order})",
        "torch": f"tensor.to(torch_type{memory_format})",
        "numpy": f"array.astype(numpy_type{order})",
    }
    names = {"convert": db.convert, "array": array, "tensor": tensor}
    names["numpy_type"] = numpy_type(case.target).type  # such as np.float32
    names["torch_type"] = getattr(torch, case.target)
    names["contiguous"] = torch.contiguous_format
    # By way of float64, which holds all of these values, NumPy rounds them once.
    expected = array.astype(np.float64).astype(numpy_type(case.target))
    if not np.array_equal(eval(calls["ours"], names), expected):
        raise SystemExit(f"{case}: our result differs from NumPy's")
    # The first call of a batch finds the cache as another library left it, so a batch has several.
    # Even so, the call that follows NumPy's loses up to a fifth, so both orders are timed.
    seconds = 0.008 if array.size > 1e6 else 0.002
    passes = [
        best_seconds(each, names, rounds=(rounds + 1) // 2, batch_seconds=seconds)
        for each in (calls, dict(reversed(calls.items())))
    ]
    return {name: min(times[name] for times in passes) for name in calls}


def ratio_of(times: dict[str, float]) -> float:
    return times["ours"] / min(times["numpy"], times["torch"])


def print_heading(title: str) -> None:
    print(f"\n{title:50}{'ours':>10}{'NumPy':>10}{'PyTorch':>10}{'ratio':>7}")


def print_row(case: Case, times: dict[str, float]) -> None:
    cells = "".join(f"{times[name] * 1e6:10.2f}" for name in ("ours", "numpy", "torch"))
    row = f"{case!s:50}{cells}{ratio_of(times):7.2f}"
    if case.most is not None:
        row += f"  at most {case.most} {targets.verdict(str(case), ratio_of(times) <= case.most)}"
    print(row)


def use_threads(count: int) -> None:
    db.set_num_threads(count)
    torch.set_num_threads(count)


def report_threads(cases: list[Case]) -> None:
    use_threads(2)
    print_heading("two threads for us and for PyTorch")
    for case in cases:
        if np.prod(case.shape) >= 1_000_000:
            print_row(case._replace(most=None), time_case(case, 15))
    use_threads(1)


def report_all_pairs(count: int) -> None:
    cases = [Case(*pair, (count,)) for pair in itertools.permutations(DTYPES, 2)]
    rows = sorted(((case, time_case(case, 5)) for case in cases), key=lambda row: -ratio_of(row[1]))
    print_heading(f"the worst of all {len(rows)} pairs, one thread")
    for row in rows[:10]:
        print_row(*row)
    print(f"{'geometric mean of all':80}{geometric_mean(ratio_of(row[1]) for row in rows):7.2f}")


def report_peak_memory() -> None:
    print()
    for layout in "contiguous", "transposed":
        extra = int(subprocess.check_output([sys.executable, "-c", PEAK, layout]))
        verdict = targets.verdict(f"memory, {layout}", extra <= EXTRA_BYTES)
        print(f"a {layout} cast of 128 MiB peaks {extra >> 10} KiB above its result; ", end="")
        print(f"at most {EXTRA_BYTES >> 10} {verdict}")


def main() -> None:
    levels = _core.simd_levels()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", choices=levels, default=levels[-1], help="the kernels to use")
    parser.add_argument("--seed", type=int, default=0, help="of the sizes; 0 gives round ones")
    parser.add_argument("--quick", action="store_true", help="only the table with targets")
    options = parser.parse_args()
    _core.set_simd_level(options.level)
    cores, cases = db.get_num_threads(), list(draw_cases(options.seed))
    print(f"{machine()}; NumPy {np.__version__}, PyTorch {torch.__version__}; {options.level}")
    print("Times are in us and include allocation. The ratio is ours over the faster peer's.")

    use_threads(1)
    print_heading(f"seed {options.seed}, one thread")
    for case in cases:
        print_row(case, time_case(case, 15))
    if not options.quick:
        if cores > 1:
            report_threads(cases)
        for count in 10_000, 1_000_000:
            report_all_pairs(count)
        if sys.platform == "linux":
            report_peak_memory()
    targets.exit()


if __name__ == "__main__":
    main()
