"""Strided copies beside NumPy, PyTorch and a plain copy: python -m bench.relayout [--seed N]"""

import argparse
import ctypes
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

import dlpack_bridge as db
from bench import _plot, _specialists
from bench._layouts import Layout, draw_layouts
from bench._timing import Targets, best_seconds, machine
from dlpack_bridge import _core

Times = dict[str, float]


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

# Short axes innermost, and broadcasts.
AWKWARD = [
    Layout("complex128", (2523, 6, 8), (0, 1, 2), (1, 1, 0)),
    Layout("float32", (30000, 8, 3), (0, 1, 2), (1, 0, 1)),
    Layout("int16", (64, 2, 4, 8, 4, 2, 84), (6, 5, 3, 1, 0, 2, 4)),
    Layout("float32", (4, 15463, 12, 2), (3, 1, 2, 0)),
    Layout("float16", (3, 100, 340, 2), (3, 2, 1, 0)),
    Layout("uint8", (312, 8, 6, 2, 7, 2), (1, 5, 3, 2, 0, 4)),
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


def time_copies(view: NDArray[Any], by_torch: Callable[[], object], rounds: int) -> Times:
    plain = view.copy()
    calls: dict[str, Callable[[], object]] = {
        "ours": lambda: db.require(view, "C", copy=True),
        "torch": by_torch,
        # Between PyTorch's turn and ours, so that its threads have stopped spinning.
        "copy": plain.copy,
    }
    if db.get_num_threads() == 1:
        calls["numpy"] = view.copy
    if not np.array_equal(np.asarray(calls["ours"]()), plain):
        raise SystemExit(f"{view.shape} with strides {view.strides}: our copy differs from NumPy's")
    return best_seconds(calls, rounds=rounds)


def view_of(case: Case, base: NDArray[Any]) -> NDArray[Any]:
    return base.transpose(case.axes) if case.axes else base[..., ::-1]


def time_case(case: Case, scale: int, rounds: int) -> Times:
    base = make_array(case, scale)
    tensor = torch.from_numpy(base)
    # PyTorch has no negative strides: flip() is its one way to make that copy.
    by_torch = tensor.permute(case.axes).contiguous if case.axes else lambda: tensor.flip(-1)
    return time_copies(view_of(case, base), by_torch, rounds)


def time_layout(layout: Layout, rounds: int) -> Times:
    base = layout.base()
    return time_copies(layout.view(base), layout.view(torch.from_numpy(base)).contiguous, rounds)


def use_threads(count: int) -> None:
    db.set_num_threads(count)
    torch.set_num_threads(count)


def speed_up(times: Times) -> float:
    return min(times["torch"], times.get("numpy", np.inf)) / times["ours"]


def over_copy(times: Times) -> float:
    return times["ours"] / times["copy"]


def print_table(title: str, rows: Iterable[tuple[object, Times]]) -> list[Times]:
    print(
        f"\n{title:52}{'ours':>9}{'NumPy':>9}{'PyTorch':>9}{'copy':>9}{'speed-up':>10}{'/ copy':>8}"
    )
    table = []
    for name, times in rows:
        table.append(times)
        cells = "".join(
            f"{times[name] * 1e3:9.3f}" if name in times else f"{'-':>9}"
            for name in ("ours", "numpy", "torch", "copy")
        )
        print(f"{name!s:52}{cells}{speed_up(times):9.2f}x{over_copy(times):8.2f}")
    print(f"{'geometric mean':88}{mean(speed_up, table):9.2f}x{mean(over_copy, table):8.2f}")
    return table


def mean(ratio: Callable[[Times], float], table: list[Times]) -> float:
    return geometric_mean(map(ratio, table))


def judge(subject: str, verdicts: dict[str, bool]) -> None:
    for label, met in verdicts.items():
        print(f"target {label} {targets.verdict(f'{subject}: {label}', met)}")


def report_cases(title: str, *, scale: int = 1, rounds: int = 15) -> list[Times]:
    return print_table(
        title, ((f"{case.dtype} {case.name}", time_case(case, scale, rounds)) for case in CASES)
    )


def report_common() -> None:
    table = report_cases("common cases, one thread")
    judge(
        "common",
        {
            "at least 4x the best peer": mean(speed_up, table) >= 4,
            "no case slower": min(map(speed_up, table)) >= 1,
            "within 1.5x of a plain copy": mean(over_copy, table) <= 1.5,
        },
    )


def report_awkward() -> None:
    table = print_table(
        "awkward cases, one thread", ((each, time_layout(each, 15)) for each in AWKWARD)
    )
    judge("awkward", {"no case slower": min(map(speed_up, table)) >= 1})


def time_layouts(layouts: list[Layout]) -> list[Times]:
    """In several passes, so that a busy moment on the machine spoils no case."""
    passes = [[time_layout(layout, 3) for layout in layouts] for _ in range(3)]
    return [
        {name: min(times[name] for times in tries) for name in tries[0]}
        for tries in zip(*passes, strict=True)
    ]


def report_random(seed: int, plot: str | None) -> None:
    layouts = draw_layouts(seed, 100)
    table = print_table(
        f"seed {seed}, one thread (s: stepped, b: broadcast)",
        zip(layouts, time_layouts(layouts), strict=True),
    )
    if plot:
        _plot.speed_ups(layouts, list(map(speed_up, table)), plot)
    worst = min(map(speed_up, table))
    judge(
        f"seed {seed}",
        {
            "at least 3x the best peer": mean(speed_up, table) >= 3,
            f"no case over 10% slower (the least speed-up is {worst:.2f})": worst >= 1 / 1.1,
            "within 2x of a plain copy": mean(over_copy, table) <= 2,
        },
    )


def report_packed() -> None:
    values = np.random.default_rng(0).integers(-8, 8, (2048, 2048)).astype(ml_dtypes.int4)
    codes = values.view(np.uint8).ravel()

    def pack(codes: NDArray[Any]) -> NDArray[Any]:
        pairs = codes.view(np.uint16)
        return ((pairs & 0x0F) | (pairs >> 4 & 0xF0)).astype(np.uint8)

    def unpack(pairs: NDArray[Any]) -> NDArray[Any]:
        wide = pairs.astype(np.uint16)
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)

    pairs = pack(codes)
    packed, transposed = (
        db.from_pointer(pairs.ctypes.data, values.shape, "int4", strides=strides, owner=pairs)
        for strides in [(2048, 1), (1, 2048)]
    )
    rows: dict[str, tuple[Callable[[], Any], Callable[[], NDArray[Any]], float]] = {
        "copy, beside a plain one": (lambda: db.require(packed, copy=True), pairs.copy, 1.5),
        "pack": (lambda: db.convert(values, db.Tensor, dtype=packed.dtype), lambda: pack(codes), 1),
        "unpack": (lambda: db.convert(packed, "numpy"), lambda: unpack(pairs), 1),
        "transpose": (
            lambda: db.require(transposed, "C"),
            lambda: pack(unpack(pairs).reshape(values.shape).T.ravel()),
            1,
        ),
    }
    print(f"\n{'2048x2048 int4':52}{'ours':>9}{'NumPy':>9}{'ratio':>9}")
    for name, (ours, theirs, most) in rows.items():
        result, expected = db.from_dlpack(ours()), theirs()
        if ctypes.string_at(result.data_ptr, result.nbytes) != expected.tobytes():
            raise SystemExit(f"int4 {name}: our result differs from NumPy's")
        times = best_seconds({"ours": ours, "numpy": theirs}, rounds=15)
        ratio = times["ours"] / times["numpy"]
        cells = f"{times['ours'] * 1e3:9.3f}{times['numpy'] * 1e3:9.3f}{ratio:9.2f}"
        print(f"{name:52}{cells}  target {most} {targets.verdict(f'int4 {name}', ratio <= most)}")


def gain_of_threads(view: NDArray[Any], count: int) -> float:
    def copy_on(threads: int) -> object:
        _core.set_threads(threads, 0)
        return db.require(view, "C", copy=True)

    times = best_seconds({"one": lambda: copy_on(1), "many": lambda: copy_on(count)}, rounds=9)
    return times["one"] / times["many"]


def report_threads(count: int, seed: int) -> None:
    use_threads(count)
    report_cases(f"common cases, {count} threads")
    groups = {
        "common cases": (view_of(case, make_array(case, 1)) for case in CASES),
        f"seed {seed}": (layout.view(layout.base()) for layout in draw_layouts(seed, 100)),
    }
    for name, views in groups.items():
        gain = geometric_mean(gain_of_threads(view, count) for view in views)
        verdict = targets.verdict(f"threads, {name}", gain > 1)
        print(f"{name}: {count} threads are {gain:.2f}x as fast as one; target over 1 {verdict}")
    use_threads(1)


def report_specialists(onednn_path: str) -> None:
    """Leaves the process on one CPU, as XLA sizes its thread pools by that alone."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    libraries = {"XLA": _specialists.xla, "ONNX RT": _specialists.onnx_runtime}
    if importlib.util.find_spec("cv2"):
        libraries["OpenCV"] = _specialists.opencv
    if os.path.exists(onednn_path):
        libraries["oneDNN"] = _specialists.OneDnn(onednn_path)
    print(
        f"\n{'their time over ours, one thread':52}" + "".join(f"{name:>9}" for name in libraries)
    )
    ratios = []
    for case in CASES:
        base = make_array(case, 1)
        view, cells = view_of(case, base), ""
        for library, ways_of in libraries.items():
            ways = {str(number): way for number, way in enumerate(ways_of(base, case.axes))}
            if any(np.asarray(way()).tobytes() != view.tobytes() for way in ways.values()):
                raise SystemExit(f"{case.name}: the result of {library} differs from NumPy's")
            if not ways:
                cells += f"{'-':>9}"
                continue
            ours = partial(db.require, view, "C", copy=True)
            # In long batches, as each has an allocator of its own, whose memory starts out cold.
            times = best_seconds({"ours": ours, **ways}, rounds=15, batch_seconds=0.02)
            ratios.append(min(times[way] for way in ways) / times["ours"])
            cells += f"{ratios[-1]:9.2f}"
        print(f"{case.dtype + ' ' + case.name:52}{cells}")
    if len(libraries) < 4:
        print("Some are missing: pip install -r bench/requirements.txt")
    judge("specialists", {"none faster": min(ratios) >= 1})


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
    parser.add_argument("--seed", type=int, default=0, help="of the 100 random layouts")
    parser.add_argument("--plot", metavar="FILE", help="where to draw those layouts, as an SVG")
    parser.add_argument(
        "--quick", action="store_true", help="only the tables with targets on one thread"
    )
    parser.add_argument(
        "--onednn", default=f"{sys.prefix}/lib/libdnnl.so", help="its shared library"
    )
    options = parser.parse_args()
    _core.set_simd_level(options.level)
    cores = db.get_num_threads()
    print(f"{machine()}; NumPy {np.__version__}, PyTorch {torch.__version__}; {options.level}")
    print("Times are in ms and include allocation. The plain copy is NumPy's, on one thread.")

    use_threads(1)
    report_common()
    report_awkward()
    report_packed()
    report_random(options.seed, options.plot)
    if not options.quick:
        if cores > 1:
            report_threads(cores, options.seed)
        report_cases("common cases, ten times the size", scale=10, rounds=3)
        if sys.platform == "linux":
            report_peak_memory()
            report_specialists(options.onednn)
    targets.exit()


if __name__ == "__main__":
    main()
