"""Runs the grid in child processes, and goes on when one of them dies."""

import contextlib
import importlib.util
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO, Any

from dlpack_bridge._tools.matrix.cell import Cell, Route, Verdict
from dlpack_bridge._tools.matrix.frameworks import FRAMEWORKS
from dlpack_bridge._tools.matrix.grid import DTYPES, LAYOUTS, is_available
from dlpack_bridge._tools.matrix.report import Report
from dlpack_bridge.conformance._children import ending, start, stop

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


class _Worker:
    def __init__(self, names: Sequence[str], log: IO[bytes]) -> None:
        self._names, self._log = names, log
        self._start()

    def _start(self) -> None:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = _ENVIRONMENT | {"PYTHONPATH": path}
        self._process = start(f"{__package__}.worker", self._names, environment, self._log)
        try:
            kind, *details = self._receive()
            if kind != "ready":
                self._log.seek(0)
                output = self._log.read()[-2000:].decode(errors="replace")
                raise OSError(f"importing the frameworks failed ({ending(details[0])}):\n{output}")
        except BaseException:
            self.close()
            raise
        self.versions, self.failures = details

    def _receive(self) -> list[Any]:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith('["'):  # start-up hooks may print before the worker runs
                return list(json.loads(line))
        return ["died", self._process.wait()]

    def judge(self, route: Route, cells: Sequence[Cell]) -> Iterator[Verdict]:
        asked = False
        for at in range(len(cells)):
            if not asked:
                if self._process.returncode is not None:
                    self.close()
                    self._start()
                with contextlib.suppress(OSError):  # a dead process is reported by the next message
                    print(json.dumps([route, cells[at:]]), file=self._process.stdin, flush=True)
            kind, *details = self._receive()
            asked = kind == "verdict"
            yield Verdict(*details) if asked else Verdict("crash", ending(details[0]))

    def close(self) -> None:
        stop(self._process)
        assert self._process.stdout
        self._process.stdout.close()


def _choose(kind: str, chosen: Collection[str] | None, known: Collection[str]) -> list[str]:
    if unknown := [name for name in chosen or () if name not in known]:
        raise ValueError(f"unknown {kind} {unknown[0]!r}; use any of {', '.join(known)}")
    return [name for name in known if chosen is None or name in chosen]


def _cells(source: str, target: str, layouts: list[str], dtypes: list[str]) -> Iterator[Cell]:
    for layout, dtype in itertools.product(layouts, dtypes):
        if FRAMEWORKS[source].offers(LAYOUTS[layout], dtype):
            yield Cell(source, target, layout, dtype)


def fill(
    report: Report,
    frameworks: Collection[str] | None = None,
    layouts: Collection[str] | None = None,
    dtypes: Collection[str] | None = None,
    *,
    keep: Callable[[Route, Cell], bool] = lambda route, cell: True,
    progress: Callable[[int, int, str], None] = lambda done, total, doing: None,
) -> None:
    """Cross the frameworks, layouts and dtypes. None stands for all that are installed.

    The verdicts go into the caller's report, which keeps them if the run is interrupted.
    """
    names = _choose("framework", frameworks, FRAMEWORKS)
    layouts = _choose("layout", layouts, LAYOUTS)
    wanted = _choose("dtype", dtypes, DTYPES)
    missing = [name for name in wanted if not is_available(name)]
    if dtypes and missing:
        raise ValueError(f"NumPy needs ml_dtypes for {missing[0]}: pip install -U ml_dtypes")
    dtypes = [name for name in wanted if name not in missing]
    if frameworks is None:
        names = [name for name in names if importlib.util.find_spec(name)]

    progress(0, 0, f"importing {', '.join(names)}")
    with tempfile.TemporaryFile() as log, contextlib.closing(_Worker(names, log)) as worker:
        for name, failure in worker.failures.items() if frameworks else ():
            raise ValueError(f"cannot import {name}: {failure}")
        report.versions, report.unimportable = worker.versions, worker.failures
        # The bridge goes first, in a process that no direct call can have damaged.
        batches = [
            (route, [cell for cell in _cells(source, target, layouts, dtypes) if keep(route, cell)])
            for route in sorted(report.verdicts)
            for target in report.versions
            for source in report.versions
        ]
        done, total = itertools.count(1), sum(len(cells) for _, cells in batches)
        for route, cells in batches:
            for cell, verdict in zip(cells, worker.judge(route, cells), strict=True):
                report.verdicts[route][cell] = verdict
                progress(next(done), total, f"{route}: {cell.source} to {cell.target}")
        report.complete = True


def run(
    *chosen: Collection[str] | None, routes: Sequence[Route] = ("direct", "bridge"), **options: Any
) -> Report:
    """A new report, with the arguments of `fill`."""
    fill(report := Report.empty(routes), *chosen, **options)
    return report
