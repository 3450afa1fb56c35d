"""The `dlpack-bridge check` command."""

import argparse
import sys
from contextlib import closing, suppress
from pathlib import Path

from dlpack_bridge._harness import console
from dlpack_bridge.conformance._known import KNOWN
from dlpack_bridge.conformance._report import Report, Result
from dlpack_bridge.conformance._rule import LEVELS
from dlpack_bridge.conformance._runner import EXAMPLES, MEMORY, TIMEOUT, Runner, select


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Check a library's DLPack support against the conformance rules."
    parser.epilog = (
        "Exit status: 0 if no rule that counts is broken, 1 if one is, 2 for a wrong call, "
        "130 after Ctrl-C or a closed pipe."
    )
    add = parser.add_argument
    kinds = f"module:object, the path of a shared object, or one of {', '.join(KNOWN)}"
    add("target", metavar="TARGET", help=kinds)
    add("--only", action="append", metavar="PATTERN", help="rule id or pattern; may be repeated")
    add("--level", choices=LEVELS, default="must", help="laxest level that fails the run (must)")
    add("--known-failures", type=Path, metavar="FILE", help="rule ids that may fail, one a line")
    add("--json", type=Path, metavar="FILE", help="write the report as JSON")
    add("--junit", type=Path, metavar="FILE", help="write the report as JUnit XML")
    add("--seed", type=int, default=0, help="seed of the random rules (%(default)s)")
    add("--examples", type=int, default=EXAMPLES, help="cases per random rule (%(default)s)")
    add("--timeout", type=float, default=TIMEOUT, help="seconds per case (%(default)s)")
    add("--memory", type=int, default=MEMORY, metavar="MIB", help="memory cap (%(default)s)")
    add("--no-fork", action="store_true", help="for a library that cannot be forked once imported")
    add("-q", "--quiet", action="store_true", help="show no progress")


def _progress(result: Result, number: int, total: int) -> str:
    known = " (known)" if result.known and result.broken else ""
    line = f"{result.rule.id:<32}{result.rule.level:<8}{result.status}{known}"
    return f"[{number:>{max(len(str(total)), 2)}}/{total}] {line}"


def run(arguments: argparse.Namespace) -> int:
    chosen = select(arguments.only or ["*"], arguments.target)
    console.check_destinations(arguments.json, arguments.junit)
    report = Report(arguments.target, "", arguments.seed, (), complete=False)
    with suppress(KeyboardInterrupt):
        runner = Runner(
            arguments.target,
            seed=arguments.seed,
            examples=arguments.examples,
            timeout=arguments.timeout,
            memory=arguments.memory,
            fork=not arguments.no_fork,
            known_failures=arguments.known_failures,
        )
        with closing(runner):
            for report in runner.reports(chosen):
                if report.results and not arguments.quiet:
                    line = _progress(report.results[-1], len(report.results), len(chosen))
                    console.say(line, sys.stderr)
    console.deliver(
        report,
        (arguments.json, report.to_json),
        (arguments.junit, lambda: report.to_junit(arguments.level)),
    )
    return int(bool(report.failures(arguments.level)))
