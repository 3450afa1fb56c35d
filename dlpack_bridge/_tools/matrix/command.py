"""The `dlpack-bridge matrix` command. The grid is imported only when it runs."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path

from dlpack_bridge._harness import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Hand tensors of every layout and dtype between the installed frameworks, directly and "
        "through the bridge, and check what arrives."
    )
    parser.epilog = (
        "Exit status: 0 if the bridge is always right, 1 if not, 2 for a wrong call, "
        "130 after Ctrl-C or a closed pipe."
    )
    add = parser.add_argument
    add("frameworks", nargs="*", metavar="FRAMEWORK", help="by default, all that are installed")
    add("--layouts", nargs="+", metavar="NAME", help="only these layouts, such as reversed")
    add("--dtypes", nargs="+", metavar="NAME", help="only these dtypes, such as bfloat16")
    add("--no-direct", action="store_true", help="skip the frameworks' own calls")
    add("--json", type=Path, metavar="FILE", help="write every cell's verdict as JSON")
    add("--svg", type=Path, metavar="FILE", help="write a heat map")
    add("-q", "--quiet", action="store_true", help="show no progress")


class _Progress:
    """One line that is rewritten on a terminal; elsewhere, a line for each twentieth."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._live, self._shown = bool(sys.stderr and sys.stderr.isatty()), -1

    def __call__(self, done: int, total: int, doing: str) -> None:
        console.check()
        step = done * (1000 if self._live else 20) // max(total, 1)
        if self._quiet or step == self._shown:
            return
        self._shown = step
        line = f"[{done:,}/{total:,}] {doing}" if total else doing
        if self._live:
            line = f"\r\x1b[K{line[:79]}"
        console.say(line, sys.stderr, end="" if self._live else "\n")

    def clear(self) -> None:
        if self._live and not self._quiet:
            console.say("\r\x1b[K", sys.stderr, end="")


def run(arguments: argparse.Namespace) -> int:
    from dlpack_bridge._tools.matrix import heat_map, runner
    from dlpack_bridge._tools.matrix.report import Report

    report = Report(("bridge",) if arguments.no_direct else ("direct", "bridge"))
    chosen = arguments.frameworks or None, arguments.layouts, arguments.dtypes
    progress = _Progress(arguments.quiet)
    console.check_destinations(arguments.json, arguments.svg)
    with suppress(KeyboardInterrupt):
        runner.run(*chosen, report=report, progress=progress)
    progress.clear()
    console.deliver(
        report, (arguments.json, report.to_json), (arguments.svg, lambda: heat_map.to_svg(report))
    )
    return int(bool(report.failures()))
