"""Strided copies beside NumPy, PyTorch and a plain copy: python -m bench.relayout"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import dlpack_bridge as db
from bench._timing import Targets, best_seconds, machine
from dlpack_bridge import _core


class Case(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]  # as it lies in memory
    axes: tuple[int, ...] | None  # None reverses the last axis
    grows: int = 0  # the axis that a larger size multiplies


CASES = [
    Case("4096x4096 transpose", "float32", (4096, 4096), (1, 0)),
    Case("3001x2003 transpose", "float32", (3001, 2003), (1, 0)),
    Case("2048x2048 transpose", "float16", (2048, 2048), (1, 0)),
    Case("32x64x56x56 from channels-last", "float32", (32, 56, 56, 64), (0, 3, 1, 2)),
    Case("32x64x56x56 to channels-last", "float32", (32, 64, 56, 56), (0, 2, 3, 1)),
    Case("1080p HWC to CHW", "uint8", (1080, 1920, 3), (2, 0, 1)),
    Case("1080p CHW to HWC", "uint8", (3, 1080, 1920), (1, 2, 0), grows=1),
    Case("224x224x3 HWC to CHW", "float32", (224, 224, 3), (2, 0, 1)),
    Case("8x1024x16x64 middle axes swapped", "float16", (8, 1024, 16, 64), (0, 2, 1, 3)),
    Case("1080p BGR flip", "uint8", (1080, 1920, 3), None),
]

targets = Targets()

PEAK_MEMORY_PROGRAM = """
import numpy as np
import dlpack_bridge as db

def kibibytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))

source = np.ones(({side}, {side}), np.float32).T
db.require(source[:2], "C")
before = kibibytes("VmRSS")
result = db.require(source, "C")
print(kibibytes("VmHWM") - before - result.nbytes // 1024)
"""


def make_array(case: Case, scale: int) -> NDArray[Any]:
    shape = list(case.shape)
    shape[case.grows] *= scale
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8).astype(case.dtype)


def time_case(case: Case, scale: int, rounds: int, with_numpy: bool) -> dict[str, float]:
    base = make_array(case, scale)
    tensor = torch.from_numpy(base)
    view = base.transpose(case.axes) if case.axes else base[..., ::-1]
    calls: dict[str, Callable[[], object]] = {
        "ours": lambda: db.require(view, "C", copy=True),
        # PyTorch has no negative strides: flip() is its one way to make this copy.
        "torch": tensor.permute(case.axes).contiguous if case.axes else lambda: tensor.flip(-1),
        # Between PyTorch's turn and ours, so that its threads have stopped spinning.
        "copy": base.copy,
    }
    if with_numpy:
        calls["numpy"] = lambda: np.ascontiguousarray(view)
    if not np.array_equal(np.asarray(calls["ours"]()), np.asarray(calls["torch"]())):
        raise SystemExit(f"{case.name}: our result differs from PyTorch's")
    return best_seconds(calls, rounds=rounds)


def report(title: str, *, threads: int, scale: int, rounds: int) -> tuple[list[float], list[float]]:
    """Print one table, and return its speed-ups and its ratios to a plain copy."""
    db.set_num_threads(threads)
    torch.set_num_threads(threads)
    print(
        f"\n{title:42}{'ours':>9}{'NumPy':>9}{'PyTorch':>9}{'copy':>9}{'speed-up':>10}{'/ copy':>8}"
    )
    speed_ups, slowdowns = [], []
    for case in CASES:
        times = time_case(case, scale, rounds, with_numpy=threads == 1)
        speed_ups.append(min(times["torch"], times.get("numpy", np.inf)) / times["ours"])
        slowdowns.append(times["ours"] / times["copy"])
        cells = "".join(
            f"{times[name] * 1e3:9.3f}" if name in times else f"{'-':>9}"
            for name in ("ours", "numpy", "torch", "copy")
        )
        print(f"{case.dtype:8}{case.name:34}{cells}{speed_ups[-1]:9.1f}x{slowdowns[-1]:8.2f}")
    print(f"{'geometric mean':78}{geometric_mean(speed_ups):9.1f}x{geometric_mean(slowdowns):8.2f}")
    return speed_ups, slowdowns


def report_peak_memory() -> None:
    print()
    for side in (2048, 8192):
        program = PEAK_MEMORY_PROGRAM.format(side=side)
        extra = int(subprocess.check_output([sys.executable, "-c", program]))
        print(
            f"a {side * side * 4 >> 20} MiB transpose peaks {extra} KiB above its result; "
            f"target under 4 MiB {targets.verdict('peak memory', extra < 4096)}"
        )


def main() -> None:
    levels = _core.simd_levels()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--level", choices=levels, default=levels[-1], help="the kernels to use")
    parser.add_argument("--quick", action="store_true", help="only the first table")
    options = parser.parse_args()
    _core.set_simd_level(options.level)
    cores = db.get_num_threads()
    print(f"{machine()}; NumPy {np.__version__}, PyTorch {torch.__version__}; {options.level}")
    print("Times are in ms and include allocation. The plain copy is NumPy's, on one thread.")

    speed_ups, slowdowns = report("one thread", threads=1, scale=1, rounds=15)
    for label, met in {
        "at least 4x the best peer": geometric_mean(speed_ups) >= 4,
        "no case slower": min(speed_ups) >= 1,
        "within 1.5x of a plain copy": geometric_mean(slowdowns) <= 1.5,
    }.items():
        print(f"target {label} {targets.verdict(label, met)}")
    if not options.quick:
        report(f"{cores} threads", threads=cores, scale=1, rounds=15)
        report("one thread, ten times the size", threads=1, scale=10, rounds=3)
        if sys.platform == "linux":
            report_peak_memory()
    targets.exit()


if __name__ == "__main__":
    main()
