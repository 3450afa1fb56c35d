"""The `dlpack-bridge matrix` command. The grid is imported only when it runs."""

import argparse
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Hand tensors of every layout and dtype between the installed frameworks, directly and "
        "through the bridge, and check what arrives."
    )
    parser.epilog = "Exit status: 0 if the bridge is always right, 1 if not, 2 for a wrong call."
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

    def __init__(self) -> None:
        self._live, self._shown = sys.stderr.isatty(), -1

    def __call__(self, done: int, total: int, doing: str) -> None:
        step = done * (1000 if self._live else 20) // max(total, 1)
        if step == self._shown:
            return
        self._shown = step
        line = f"[{done:,}/{total:,}] {doing}" if total else doing
        if self._live:
            line = f"\r\x1b[K{line[:79]}" if done < total or not total else "\r\x1b[K"
        print(line, end="" if self._live else "\n", file=sys.stderr, flush=True)


def run(arguments: argparse.Namespace) -> int:
    from dlpack_bridge._tools.matrix import heat_map, runner

    try:
        for path in filter(None, (arguments.json, arguments.svg)):
            if path.is_dir() or not path.parent.is_dir():
                raise ValueError(f"cannot write {path}: give a file in a folder that exists")
        report = runner.run(
            arguments.frameworks or None,
            arguments.layouts,
            arguments.dtypes,
            routes=("bridge",) if arguments.no_direct else ("direct", "bridge"),
            progress=(lambda *_: None) if arguments.quiet else _Progress(),
        )
        print(report)
        if arguments.json:
            arguments.json.write_text(report.to_json(), encoding="utf-8")
        if arguments.svg:
            arguments.svg.write_text(heat_map.to_svg(report), encoding="utf-8")
    except (ValueError, OSError) as error:
        print(f"dlpack-bridge matrix: error: {error}", file=sys.stderr)
        return 2
    return 1 if report.failures() else 0
