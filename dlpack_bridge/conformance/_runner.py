"""Runs rules on a target: fixed cases one by one, and random ones with shrinking."""

import importlib.util
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from random import Random

from dlpack_bridge.conformance._report import Report, Result
from dlpack_bridge.conformance._rule import Case, Procedure, Rule
from dlpack_bridge.conformance._rules import PROCEDURES, rules
from dlpack_bridge.conformance._sandbox import Sandbox, Verdict

EXAMPLES, TIMEOUT, MEMORY = 100, 10.0, 4096
_SHRINK_SECONDS = 5.0


def select(patterns: Iterable[str]) -> list[Rule]:
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    for pattern in patterns:
        if not any(fnmatchcase(rule.id, pattern) for rule in rules()):
            raise ValueError(f"no rule matches {pattern!r}; ids look like 'consumer.byte-offset'")
    return [rule for rule in rules() if any(fnmatchcase(rule.id, p) for p in patterns)]


def read_known_failures(path: str | os.PathLike[str] | None) -> frozenset[str]:
    lines = [] if path is None else Path(path).read_text(encoding="utf-8-sig").splitlines()
    ids = frozenset(filter(None, (line.partition("#")[0].strip() for line in lines)))
    if unknown := sorted(ids - PROCEDURES.keys()):
        raise ValueError(f"{path} lists {unknown[0]!r}, which is no rule's id")
    return ids


class Runner:
    """A loaded target on which rules can be run, in any order."""

    def __init__(
        self,
        target: str,
        *,
        seed: int = 0,
        examples: int = EXAMPLES,
        timeout: float = TIMEOUT,
        memory: int = MEMORY,
        fork: bool = True,
        known_failures: str | os.PathLike[str] | None = None,
    ) -> None:
        for name, value in ("examples", examples), ("timeout", timeout), ("memory", memory):
            if not 0 < value < 10**6:
                raise ValueError(f"{name} is {value}; it must be above 0 and below a million")
        self.seed, self.examples = seed, examples
        self.known = read_known_failures(known_failures)
        self.sandbox = Sandbox(target, timeout=timeout, memory=memory << 20, fork=fork)

    def close(self) -> None:
        self.sandbox.close()

    def reports(self, chosen: Sequence[Rule]) -> Iterator[Report]:
        """The report so far: before the first rule, and after each."""
        name, version = self.sandbox.name, self.sandbox.version
        results: tuple[Result, ...] = ()
        yield Report(name, version, self.seed, results, complete=not chosen)
        for rule in chosen:
            results += (self.run(rule),)
            yield Report(name, version, self.seed, results, complete=len(results) == len(chosen))

    def run(self, rule: Rule) -> Result:
        start, procedure = time.perf_counter(), PROCEDURES[rule.id]
        verdicts = self._search(procedure) if procedure.strategy else self._each(procedure)
        self.sandbox.end_worker()
        known, seconds = rule.id in self.known, round(time.perf_counter() - start, 3)
        broken = [(case, verdict) for case, verdict in verdicts if _is_broken(verdict)]
        if broken:
            messages = tuple(
                f"{_keywords(case)}: {message}" if case else message
                for case, (_, message) in broken
            )
            case, (status, _) = broken[0]
            call = ", ".join(
                filter(None, [f"{self.sandbox.target!r}, {rule.id!r}", _keywords(case)])
            )
            source = f"from dlpack_bridge.conformance import replay\nreplay({call})"
            return Result(rule, status, messages, source, known, seconds)
        if any(status == "pass" for _, (status, _) in verdicts):
            return Result(rule, "pass", (), "", known, seconds)
        reason = verdicts[0][1][1] if verdicts else "the library lists no samples"
        return Result(rule, "skip", (reason,), "", known, seconds)

    def _each(self, procedure: Procedure) -> list[tuple[Case, Verdict]]:
        samples: list[Case] = [{"sample": name} for name in self.sandbox.samples]
        verdicts = []
        for case in samples if procedure.samples else procedure.cases:
            verdict = self.sandbox.run(procedure.rule.id, case, shutdown=procedure.shutdown)
            if procedure.shutdown and self.sandbox.fork and verdict[0] in ("crash", "hang"):
                verdict = self._unforked(procedure, case)
            verdicts.append((case, verdict))
            if verdict[0] == "hang":
                break
        return verdicts

    def _unforked(self, procedure: Procedure, case: Case) -> Verdict:
        """A fork has lost the library's threads, which may be all that upset its shutdown."""
        old = self.sandbox
        with closing(
            Sandbox(old.target, timeout=old.timeout, memory=old.memory, fork=False)
        ) as new:
            return new.run(procedure.rule.id, case, shutdown=True)

    def _search(self, procedure: Procedure) -> list[tuple[Case, Verdict]]:
        """Hypothesis runs here and each example in the worker, so that crashes shrink too."""
        if importlib.util.find_spec("hypothesis") is None:
            return [({}, ("skip", "needs Hypothesis: pip install hypothesis"))]
        import hypothesis

        from dlpack_bridge.conformance import strategies

        tried: dict[str, tuple[Case, Verdict]] = {}
        deadline = math.inf

        def fails(case: Case) -> bool:
            nonlocal deadline
            if repr(case) not in tried:
                if time.monotonic() > deadline:
                    return False
                verdict = self.sandbox.run(procedure.rule.id, case)
                tried[repr(case)] = case, verdict
                if _is_broken(verdict):
                    allowed = 0 if verdict[0] == "hang" else _SHRINK_SECONDS
                    deadline = min(deadline, time.monotonic() + allowed)
            return _is_broken(tried[repr(case)][1])

        settings = hypothesis.settings(
            max_examples=self.examples,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            verbosity=hypothesis.Verbosity.quiet,
        )
        strategy = getattr(strategies, str(procedure.strategy))()
        try:
            smallest = hypothesis.find(strategy, fails, settings=settings, random=Random(self.seed))
        except hypothesis.errors.NoSuchExample:
            return list(tried.values())
        return [tried[repr(smallest)]]


def _is_broken(verdict: Verdict) -> bool:
    return verdict[0] not in ("pass", "skip")


def _keywords(case: Case) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in case.items())


def check(
    target: str,
    /,
    *,
    only: Iterable[str] = ("*",),
    seed: int = 0,
    examples: int = EXAMPLES,
    timeout: float = TIMEOUT,
    memory: int = MEMORY,
    fork: bool = True,
    known_failures: str | os.PathLike[str] | None = None,
    progress: Callable[[Result], object] | None = None,
) -> Report:
    """Run the rules on a library, in child processes.

    Args:
        target: a known name such as "torch", or "module:object" for a `Library`.
        only: rule ids or shell-style patterns.
        seed, examples: the seed and the number of cases of each random rule.
        timeout: seconds after which a case counts as hung.
        memory: MiB that the child may allocate after importing the library (Linux only).
        fork: False for a library that cannot be forked after its import. Crashes then cost more.
        known_failures: a file with one rule id a line; `#` starts a comment.
        progress: called with each result as it comes.

    Raises:
        ValueError: the target cannot be loaded, or an argument is wrong.
    """
    chosen = select(only)
    runner = Runner(
        target,
        seed=seed,
        examples=examples,
        timeout=timeout,
        memory=memory,
        fork=fork,
        known_failures=known_failures,
    )
    with closing(runner):
        for report in runner.reports(chosen):
            if progress and report.results:
                progress(report.results[-1])
    return report
