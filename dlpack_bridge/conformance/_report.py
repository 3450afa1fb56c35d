"""The results of a run, as objects, text, JSON and JUnit XML."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, TypeAlias
from xml.etree import ElementTree

from dlpack_bridge._text import printable
from dlpack_bridge.conformance._coverage import Exercised
from dlpack_bridge.conformance._opening import opening
from dlpack_bridge.conformance._rule import LEVELS, Level, Rule

_INCOMPLETE = "Incomplete: the run was stopped before its last rule."

Status: TypeAlias = Literal["pass", "skip", "fail", "crash", "hang"]


class Verdict(NamedTuple):
    """The outcome of one case. "inapplicable" is a skip that holds for the whole rule."""

    status: Status | Literal["inapplicable"]
    message: str

    @property
    def is_broken(self) -> bool:
        return self.status in ("fail", "crash", "hang")


@dataclass(frozen=True)
class Result:
    """How a library did on one rule.

    Attributes:
        status: "pass"; "skip" if no case applied; or "fail", "crash" or "hang".
        messages: what went wrong in each failing case, or why the rule was skipped.
        reproduction: Python source that repeats the first failure.
        known: whether the rule is listed as a known failure.
        passed: how many cases passed.
        skipped: each reason for which cases were skipped, and how many were.
    """

    rule: Rule
    status: Status
    messages: tuple[str, ...] = ()
    reproduction: str = ""
    known: bool = False
    seconds: float = 0.0
    passed: int = 0
    skipped: tuple[tuple[str, int], ...] = ()

    @property
    def broken(self) -> bool:
        """Whether the library broke the rule, at whatever level."""
        return self.status not in ("pass", "skip")

    def fails(self, level: Level = "must") -> bool:
        """Whether it broke a rule of this level or a stricter one, and that is not known.

        Parameters
        ----------
        level
            "must", "should" or "advice": the laxest level that counts.

        Examples
        --------
        >>> Result(rules()[0], "fail", known=True).fails()
        False
        """
        counts = LEVELS.index(self.rule.level) <= LEVELS.index(level)
        return self.broken and counts and not self.known

    def __str__(self) -> str:
        rule = self.rule
        lines = [f"{rule.id} ({rule.level}; {rule.source}): {self.status}", f"  {rule.text}"]
        lines += [f"  - {message}" for message in self.messages]
        lines += [f"    {line}" for line in self.reproduction.splitlines()]
        return printable("\n".join(lines), multiline=True)


@dataclass(frozen=True)
class Report:
    """The results of one run on one library.

    Attributes:
        complete: False if the run was stopped early.
        exercised: the valid tensors that got through, for each way that any did.
    """

    library: str
    version: str
    seed: int
    results: tuple[Result, ...]
    complete: bool = True
    exercised: tuple[Exercised, ...] = ()

    def failures(self, level: Level = "must") -> tuple[Result, ...]:
        """The results that fail a run at this level. Known failures are left out.

        Parameters
        ----------
        level
            "must", "should" or "advice": the laxest level that counts.

        Examples
        --------
        >>> check("numpy", only=["consumer.plain"]).failures("advice")
        ()
        """
        return tuple(result for result in self.results if result.fails(level))

    def _title(self) -> str:
        return f"{self.library} {self.version}".rstrip()

    def _opening(self) -> str:
        skips = [(r.rule.id, r.status == "skip", r.skipped) for r in self.results]
        return printable(opening(self._title(), self.exercised, skips), multiline=True)

    def __str__(self) -> str:
        parts = [self._opening(), *map(str, self.failures("advice"))]
        lines = [f"{self._title()}, seed {self.seed}"]
        for level in LEVELS:
            counts = Counter(
                ("known" if r.known else "broken") if r.broken else r.status
                for r in self.results
                if r.rule.level == level
            )
            known = f", {counts['known']} known to be broken" if counts["known"] else ""
            tally = f"{counts['pass']} passed, {counts['broken']} broken, {counts['skip']} skipped"
            lines.append(f"  {level + ':':<8}{tally}{known}")
        if fixed := [r.rule.id for r in self.results if r.known and r.status == "pass"]:
            lines.append(f"  listed as known failures, but passing: {', '.join(fixed)}")
        if not self.complete:
            lines.append(_INCOMPLETE)
        return "\n\n".join([*parts, printable("\n".join(lines), multiline=True)])

    def to_json(self) -> str:
        """The report's fields, and those of its results and their rules, as JSON."""
        return json.dumps(asdict(self), indent=2) + "\n"

    def to_junit(self, level: Level = "must") -> str:
        """JUnit XML. A broken rule that is known, or laxer than `level`, appears as skipped.

        Parameters
        ----------
        level
            As in `failures`.

        Examples
        --------
        >>> 'failures="0"' in check("numpy", only=["consumer.plain"]).to_junit()
        True
        """
        suite = ElementTree.Element("testsuite", name=printable(f"dlpack.{self.library}"))
        for result in self.results:
            role, _, name = result.rule.id.partition(".")
            seconds = f"{result.seconds:.3f}"
            case = ElementTree.SubElement(
                suite, "testcase", classname=role, name=name, time=seconds
            )
            if result.status != "pass":
                tag = "failure" if result.fails(level) else "skipped"
                detail = ElementTree.SubElement(case, tag, message=printable(result.messages[0]))
                detail.text = str(result)
        if not self.complete:  # Otherwise a CI server would take the run for a whole one.
            case = ElementTree.SubElement(suite, "testcase", classname="run", name="complete")
            ElementTree.SubElement(case, "error", message=_INCOMPLETE)
        ElementTree.SubElement(suite, "system-out").text = self._opening()
        for attribute, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            suite.set(attribute, str(len(list(suite.iter(tag)))))
        ElementTree.indent(suite)
        return ElementTree.tostring(suite, encoding="unicode") + "\n"
