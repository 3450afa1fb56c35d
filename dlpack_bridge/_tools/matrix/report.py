"""The grid's verdicts, summed up as a table and written out as JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dlpack_bridge._text import printable
from dlpack_bridge._tools.matrix.cell import NOT_COUNTED, OUTCOMES, RIGHT, Cell, Mode, Verdict

INCOMPLETE = "Incomplete: the run was stopped before its last cell."
TITLES: dict[Mode, str] = {"direct": "Direct from_dlpack", "bridge": "dlpack_bridge.convert"}


class Severity(NamedTuple):
    label: str
    mark: str
    outcomes: tuple[str, ...]
    fill: str  # in the heat map; the fills differ in lightness too, for colour-blind readers
    ink: str = "#24292f"


SEVERITIES = (
    Severity("all right", " ", RIGHT, "#0f8573", "#ffffff"),
    Severity("some refused", "-", ("refused", "error"), "#f3e3ac"),
    Severity("read-only lost", "w", ("unprotected",), "#f5bb5c"),
    Severity("silently wrong", "x", ("misexplained", "recast", "wrong"), "#ee8049"),
    Severity("process dies", "!", ("crash",), "#b0213a", "#ffffff"),
)


class Score(NamedTuple):
    right: int
    counted: int
    worst: Severity

    @property
    def percent(self) -> str:
        """Rounded down, so that 100 means every one."""
        return str(100 * self.right // self.counted) if self.counted else "n/a"


class Report:
    def __init__(self, modes: Iterable[Mode]) -> None:
        self.verdicts: dict[Mode, dict[Cell, Verdict]] = {mode: {} for mode in modes}
        self.versions: dict[str, str] = {}
        self.unimportable: dict[str, str] = {}
        self.complete = False

    def totals(self, mode: Mode) -> Counter[str]:
        return Counter(verdict.outcome for verdict in self.verdicts[mode].values())

    def score(self, mode: Mode, cells: Iterable[Cell]) -> Score:
        """Only cells that the target can hold are counted, but any cell may be the worst."""
        outcomes = {cell: self.verdicts[mode][cell].outcome for cell in cells}
        counted = [outcome for cell, outcome in outcomes.items() if self._can_arrive(cell)]
        seen = set(outcomes.values())
        met = [severity for severity in SEVERITIES if seen.intersection(severity.outcomes)]
        right = sum(outcome in RIGHT for outcome in counted)
        return Score(right, len(counted), met[-1] if met else SEVERITIES[0])

    def scores_by_pair(self, mode: Mode) -> dict[tuple[str, str], Score]:
        pairs: dict[tuple[str, str], list[Cell]] = defaultdict(list)
        for cell in self.verdicts[mode]:
            pairs[cell.source, cell.target].append(cell)
        names = self.versions
        return {(a, b): self.score(mode, pairs[a, b]) for a in names for b in names}

    def _can_arrive(self, cell: Cell) -> bool:
        """False if some call found the cell impossible, and no call proved otherwise."""
        outcomes = {each[cell].outcome for each in self.verdicts.values() if cell in each}
        return outcomes.isdisjoint(NOT_COUNTED) or not outcomes.isdisjoint(RIGHT)

    def failures(self) -> dict[Cell, Verdict]:
        """Where the bridge breaks its promise."""
        verdicts = self.verdicts.get("bridge", {})
        fine = (*RIGHT, *NOT_COUNTED)
        return {cell: each for cell, each in verdicts.items() if each.outcome not in fine}

    def needless_copies(self) -> list[Cell]:
        """Where the direct call shares with no fault found, and the bridge does not share."""
        bridge = self.verdicts.get("bridge", {})
        return [
            cell
            for cell, direct in self.verdicts.get("direct", {}).items()
            if direct.outcome == "shared" and cell in bridge and bridge[cell].outcome != "shared"
        ]

    def to_json(self) -> str:
        cells: dict[Cell, dict[str, object]] = {}
        for mode, verdicts in self.verdicts.items():
            for cell, verdict in verdicts.items():
                cells.setdefault(cell, cell._asdict())[mode] = verdict._asdict()
        totals = {mode: self.totals(mode) for mode in self.verdicts}
        parts = {"versions": self.versions, "unimportable": self.unimportable, "totals": totals}
        return (
            json.dumps({"complete": self.complete, **parts, "cells": list(cells.values())}) + "\n"
        )

    def __str__(self) -> str:
        lines = [", ".join(f"{name} {version}" for name, version in self.versions.items())]
        lines += [f"left out: {name} ({why})" for name, why in self.unimportable.items()]
        for mode in self.verdicts:
            lines += ["", f"{TITLES[mode]}: % right, from row to column", *self._table(mode)]
        marks = ", ".join(f"{each.mark} {each.label}" for each in SEVERITIES[1:])
        lines += ["", f"The worst in each pair: {marks}", "", *self._totals()]
        if len(self.verdicts) > 1:
            needless = len(self.needless_copies())
            lines.append(f"Shared by the direct call, but not by the bridge: {needless}")
        failures = list(self.failures().items())
        for cell, verdict in failures[:20]:
            where = f"{cell.source} to {cell.target}, {cell.layout} {cell.dtype}"
            lines.append(f"FAILED {where}: {verdict.outcome} {verdict.detail}".rstrip())
        if len(failures) > 20:
            lines.append(f"... and {len(failures) - 20} more, which --json lists")
        if not self.complete:
            lines.append(INCOMPLETE)
        return printable("\n".join(lines), multiline=True)

    def _table(self, mode: Mode) -> list[str]:
        pairs = self.scores_by_pair(mode)
        lines = [" " * 12 + "".join(f"{name[:7]:>7} " for name in self.versions)]
        for source in self.versions:
            scores = (pairs[source, target] for target in self.versions)
            lines.append(f"{source:12}" + "".join(f"{s.percent:>7}{s.worst.mark}" for s in scores))
        return [line.rstrip() for line in lines]

    def _totals(self) -> list[str]:
        totals = [self.totals(mode) for mode in self.verdicts]
        lines = [" " * 13 + "".join(f"{mode:>8}" for mode in self.verdicts)]
        for outcome, meaning in OUTCOMES.items():
            counts = "".join(f"{each[outcome]:8,}" for each in totals)
            lines.append(f"{outcome:13}{counts}  {meaning}")
        return lines
