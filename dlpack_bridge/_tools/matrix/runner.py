"""Runs the grid in child processes, and goes on when one of them dies."""

import contextlib
import importlib.util
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

from dlpack_bridge._harness.channel import StartError
from dlpack_bridge._harness.sandbox import Death, Sandbox
from dlpack_bridge._tools.matrix.cell import Cell, Mode, Verdict
from dlpack_bridge._tools.matrix.grid import LAYOUTS
from dlpack_bridge._tools.matrix.report import Report
from dlpack_bridge.conformance._frameworks import DTYPES, FRAMEWORKS
from dlpack_bridge.conformance._values import is_available

_HANG_SECONDS = 30
_ENVIRONMENT = {
    # No thread may start on import, or the worker cannot fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "ORT_DISABLE_TELEMETRY": "1",
    # The grid is for host memory, under each framework's defaults.
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_X64": "0",
}


def _start(names: Sequence[str]) -> Sandbox:
    """The frameworks are imported once and never run, so that a worker can be forked safely."""
    try:
        return Sandbox(
            f"{__package__}.cell",
            names,
            timeout=_HANG_SECONDS,
            fork="alone",
            environment=_ENVIRONMENT,
        )
    except StartError as error:
        raise OSError(f"importing the frameworks failed: {error}") from None


def _choose(kind: str, chosen: Collection[str] | None, known: Collection[str]) -> list[str]:
    if unknown := [name for name in chosen or () if name not in known]:
        raise ValueError(f"unknown {kind} {unknown[0]!r}; use any of {', '.join(known)}")
    return [name for name in known if chosen is None or name in chosen]


def _cells(source: str, target: str, layouts: list[str], dtypes: list[str]) -> Iterator[Cell]:
    for layout, dtype in itertools.product(layouts, dtypes):
        if FRAMEWORKS[source].offers(LAYOUTS[layout], dtype):
            yield Cell(source, target, layout, dtype)


def run(
    frameworks: Collection[str] | None = None,
    layouts: Collection[str] | None = None,
    dtypes: Collection[str] | None = None,
    *,
    report: Report | None = None,
    keep: Callable[[Mode, Cell], bool] = lambda mode, cell: True,
    progress: Callable[[int, int, str], None] = lambda done, total, doing: None,
) -> Report:
    """Cross the frameworks, layouts and dtypes. None stands for all that are installed.

    A caller's `report` chooses the modes, and keeps the verdicts if the run is interrupted.
    """
    report = report or Report(("direct", "bridge"))
    names = _choose("framework", frameworks, FRAMEWORKS)
    layouts = _choose("layout", layouts, LAYOUTS)
    requested = _choose("dtype", dtypes, DTYPES)
    missing = [name for name in requested if not is_available(name)]
    if dtypes and missing:
        raise ValueError(f"NumPy needs ml_dtypes for {missing[0]}: pip install -U ml_dtypes")
    dtypes = [name for name in requested if name not in missing]
    if frameworks is None:
        names = [name for name in names if importlib.util.find_spec(name)]

    progress(0, 0, f"importing {', '.join(names)}")
    with contextlib.closing(_start(names)) as sandbox:
        versions, failures = sandbox.greeting
        if frameworks and failures:
            name, failure = next(iter(failures.items()))
            raise ValueError(f"cannot import {name}: {failure}")
        report.versions, report.unimportable = versions, failures
        # The bridge goes first, in a process that no direct call can have damaged.
        chosen = [
            (mode, cell)
            for mode in sorted(report.verdicts, key=lambda mode: mode != "bridge")
            for target in report.versions
            for source in report.versions
            for cell in _cells(source, target, layouts, dtypes)
            if keep(mode, cell)
        ]
        for done, (mode, cell) in enumerate(chosen, 1):
            try:
                report.verdicts[mode][cell] = sandbox.ask(mode, cell)
            except Death as death:
                report.verdicts[mode][cell] = Verdict("crash", death.ending)
            progress(done, len(chosen), f"{mode}: {cell.source} to {cell.target}")
        report.complete = True
    return report
