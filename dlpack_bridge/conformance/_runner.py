"""Runs rules on a target in a sandbox, and makes a result of each rule's verdicts."""

import functools
import importlib.util
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from dlpack_bridge._harness.channel import StartError
from dlpack_bridge._harness.sandbox import Death, Forking, Sandbox
from dlpack_bridge._text import printable
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._coverage import Exercised, summarise
from dlpack_bridge.conformance._opening import merged
from dlpack_bridge.conformance._report import Report, Result, Verdict
from dlpack_bridge.conformance._rule import Case, Procedure, Rule
from dlpack_bridge.conformance._rules import EXERCISED, PROCEDURES, rules, rules_for
from dlpack_bridge.conformance._targets import ADAPTER

EXAMPLES, TIMEOUT, MEMORY = 100, 10.0, 4096
_MOST_BROKEN = 8  # cases of one rule; each costs a process
_EASIEST = ("dtypes", "ranks", "unwrap")  # the rules most likely to get some tensor through


def select(patterns: Iterable[str], target: str | os.PathLike[str]) -> list[Rule]:
    """The rules for this kind of target that match any of the patterns."""
    is_adapter = isinstance(target, str) and ADAPTER.fullmatch(target)
    among = rules_for("adapter") if is_adapter else rules()
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    for pattern in patterns:
        if not any(fnmatchcase(rule.id, pattern) for rule in among):
            raise ValueError(f"no rule matches {pattern!r}; ids look like {among[1].id!r}")
    return [rule for rule in among if any(fnmatchcase(rule.id, p) for p in patterns)]


def read_known_failures(path: str | os.PathLike[str] | None) -> frozenset[str]:
    if path is None:
        return frozenset()
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
    ids = frozenset(filter(None, (line.partition("#")[0].strip() for line in lines)))
    if EXERCISED.id in ids:
        raise ValueError(f"{path} lists {EXERCISED.id!r}, which no run may fail")
    if unknown := sorted(ids - PROCEDURES.keys()):
        raise ValueError(f"{path} lists {unknown[0]!r}, which is no rule's id")
    return ids


class Runner:
    """A loaded target on which rules can be run, in any order."""

    def __init__(
        self,
        target: str | os.PathLike[str],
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
        self._target = target if isinstance(target, str) else os.path.abspath(target)
        self._seed, self._examples, self._timeout, self._memory = seed, examples, timeout, memory
        self._known = read_known_failures(known_failures)
        self._journal: list[Exercised] = []
        self._dtype_is_broken: dict[tuple[str, object], bool] = {}
        self._sandbox = self._start("always" if fork else "never")
        self._name, self._version, self._samples, self._dtypes = self._sandbox.greeting

    def close(self) -> None:
        self._sandbox.close()

    def reports(self, chosen: Sequence[Rule]) -> Iterator[Report]:
        """The report so far: before the first rule, and after each."""
        yield (report := Report(self._name, self._version, self._seed, (), complete=not chosen))
        for rule in chosen:
            recorded = len(self._journal)
            results = (*report.results, self.run(rule))
            report = replace(report, results=results, complete=len(results) == len(chosen))
            if len(self._journal) > recorded:
                report = replace(report, exercised=summarise(self._journal))
            yield report

    def run(self, rule: Rule) -> Result:
        start = time.perf_counter()
        result = self._exercised() if rule == EXERCISED else self._result(PROCEDURES[rule.id])
        self._sandbox.end_worker()
        seconds = round(time.perf_counter() - start, 3)
        return replace(result, known=rule.id in self._known, seconds=seconds)

    def _start(self, fork: Forking) -> Sandbox:
        arguments = self._target, self._memory << 20
        try:
            return Sandbox(f"{__package__}._session", arguments, timeout=self._timeout, fork=fork)
        except StartError as error:
            raise ValueError(printable(f"cannot load {self._target}: {error}")) from None

    def _exercised(self) -> Result:
        """If no tensor has got through, try the easiest rules: this runner may not have run any."""
        for rule in select("*", self._target):
            if not self._journal and rule.id.partition(".")[2] in _EASIEST:
                self.run(rule)
        if self._journal:
            return Result(EXERCISED, "pass", passed=1)
        return Result(EXERCISED, "fail", ("no valid tensor was imported or exported rightly",))

    def _result(self, procedure: Procedure) -> Result:
        rule = procedure.rule
        verdicts = self._search(procedure) if procedure.strategy else self._each(procedure)
        passed = sum(verdict.status == "pass" for _, verdict in verdicts)
        broken = [(case, verdict) for case, verdict in verdicts if verdict.is_broken]
        skips = Counter(v.message for _, v in verdicts if v.status in ("skip", "inapplicable"))
        result = Result(rule, "pass", passed=passed, skipped=merged(skips.items()))
        if broken:
            messages = [
                f"{_keywords(case)}: {message}" if case else message
                for case, (_, message) in broken
            ]
            if len(broken) == _MOST_BROKEN:
                messages.append(f"the rule was stopped after {_MOST_BROKEN} failing cases")
            case, (status, _) = broken[0]
            assert status != "inapplicable"
            call = ", ".join(filter(None, [f"{self._target!r}, {rule.id!r}", _keywords(case)]))
            source = f"from dlpack_bridge.conformance import replay\nreplay({call})"
            return replace(result, status=status, messages=tuple(messages), reproduction=source)
        if passed:
            return result
        return replace(result, status="skip", messages=tuple(why for why, _ in result.skipped))

    def _cases(self, procedure: Procedure) -> Sequence[Case]:
        if procedure.samples:
            return [{"sample": name} for name in self._samples]
        if not procedure.made:
            return procedure.cases
        # `from_numpy` is given a type that NumPy itself lacks only if the library declares it.
        given = {None, *facts.STANDARD_DTYPES, *facts.EXTENDED_DTYPES.keys() & self._dtypes}
        return [case for case in procedure.cases if case.get("dtype") in given]

    def _each(self, procedure: Procedure) -> list[tuple[Case, Verdict]]:
        verdicts, broken = [], 0
        for case in self._cases(procedure):
            verdicts.append((case, verdict := self._judge(procedure, case)))
            broken += verdict.is_broken
            if verdict.status in ("hang", "inapplicable") or broken == _MOST_BROKEN:
                break
        return verdicts or [({}, Verdict("skip", "the library is described without samples"))]

    def _search(self, procedure: Procedure) -> list[tuple[Case, Verdict]]:
        if importlib.util.find_spec("hypothesis") is None:
            return [({}, Verdict("skip", "needs Hypothesis: pip install hypothesis"))]
        from dlpack_bridge.conformance._search import search

        judge = functools.partial(self._judge, procedure)
        return search(str(procedure.strategy), judge, self._examples, self._seed)

    def _judge(self, procedure: Procedure, case: Case) -> Verdict:
        """A rule about layouts is not broken by a dtype that fails in any layout."""
        if not (procedure.dtypes_rule and "dtype" in case and len(case) > 1):
            return self._ask(procedure, case)
        dtype = case["dtype"] if isinstance(case["dtype"], str) else facts.dtype_name(case["dtype"])
        key = procedure.dtypes_rule, dtype
        if not self._dtype_is_broken.get(key):
            verdict = self._ask(procedure, case)
            if verdict.is_broken and key not in self._dtype_is_broken:
                self._dtype_is_broken[key] = self._ask(procedure, {"dtype": dtype}).is_broken
            if not self._dtype_is_broken.get(key):
                return verdict
        return Verdict("skip", f"its dtype already breaks {procedure.dtypes_rule}")

    def _ask(self, procedure: Procedure, case: Case, sandbox: Sandbox | None = None) -> Verdict:
        sandbox = sandbox or self._sandbox
        try:
            status, message, journal = sandbox.ask(procedure.rule.id, dict(case))
            if procedure.shutdown and status == "pass":
                sandbox.shut_down()
        except Death as death:
            if procedure.shutdown and sandbox.forks:
                # A fork has lost the library's threads, which may be all that upset its shutdown.
                with closing(self._start("never")) as unforked:
                    return self._ask(procedure, case, unforked)
            if death.excuse:  # After a hang, the rule's other cases would take too long.
                return Verdict("skip" if death.kind == "crash" else "inapplicable", death.excuse)
            return Verdict(death.kind, str(death))
        self._journal += journal
        if status == "fail":
            sandbox.end_worker()
        return Verdict(status, message)


def _keywords(case: Case) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in case.items())
