"""The start of a report: what a run exercised, what it skipped, and why."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from dlpack_bridge.conformance._coverage import Exercised

Reasons: TypeAlias = tuple[tuple[str, int], ...]

_MOST_REASONS = 12
_NUMBERS = re.compile(r"\([-\d, ]*\)|\[[-\d, ]*\]|0x[0-9a-f]+|-?\d+")


def merged(reasons: Iterable[tuple[str, int]]) -> Reasons:
    """The commonest first. Of those that differ only in their numbers, one stands for all."""
    found: dict[str, tuple[str, int]] = {}
    for reason, count in reasons:
        first, earlier = found.get(key := _NUMBERS.sub("", reason), (reason, 0))
        found[key] = first, earlier + count
    return tuple(sorted(found.values(), key=lambda each: -each[1]))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _runs(numbers: Sequence[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{a}" if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True))


def _filled(text: str, indent: int) -> str:
    lines = textwrap.fill(text, 100 - indent, subsequent_indent="  ", break_on_hyphens=False)
    return textwrap.indent(lines, " " * indent)


def _exercised(each: Exercised) -> list[str]:
    return [
        f"  {each.way}: {_counted(each.tensors, 'tensor')} of rank {_runs(each.ranks)}",
        _filled(f"dtypes: {', '.join(each.dtypes)}", 4),
        f"    layouts: {', '.join(each.layouts)}",
        f"    up to {each.longest_axis:,} elements on an axis, and {each.most_elements:,} in all",
        f"    strides up to {each.longest_stride:,} bytes, offsets up to {each.largest_offset:,}",
    ]


def opening(
    title: str, exercised: Sequence[Exercised], skips: Sequence[tuple[str, bool, Reasons]]
) -> str:
    """`skips` has each rule's id, whether all of it was skipped, and the reasons of its cases."""
    lines = [title, "Exercised, with the right values:" if exercised else "Exercised: no tensor."]
    for each in exercised:
        lines += _exercised(each)
    whole: dict[str, list[str]] = {}
    for rule, is_whole, reasons in skips:
        if is_whole:
            whole.setdefault(reasons[0][0] if reasons else "no reason given", []).append(rule)
    if whole:
        lines.append("Rules that were skipped:")
    for reason, rules in whole.items():
        lines += [f"  {reason}", _filled(", ".join(rules), 4)]
    partial = merged(each for _, is_whole, reasons in skips if not is_whole for each in reasons)
    if partial:
        lines.append("Cases that were skipped in the other rules:")
    lines += [f"  {count:>5,}  {reason}" for reason, count in partial[:_MOST_REASONS]]
    if rest := partial[_MOST_REASONS:]:
        total, reasons_left = sum(count for _, count in rest), _counted(len(rest), "other reason")
        lines.append(f"  {total:>5,}  for {reasons_left}, which the JSON report gives")
    if not (whole or partial):
        lines.append("Nothing was skipped.")
    return "\n".join(lines)
