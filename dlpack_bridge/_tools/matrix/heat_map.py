"""The grid as an SVG. It has no background, and its greys can be read on white and on black."""

from html import escape

from dlpack_bridge._text import printable
from dlpack_bridge._tools.matrix.cell import Mode
from dlpack_bridge._tools.matrix.report import INCOMPLETE, SEVERITIES, TITLES, Report

_INK = "#737d87"
_WIDTH, _HEIGHT, _LEFT, _TOP, _GAP = 36, 28, 96, 126, 34


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    content = escape(printable(words))
    return f'<text x="{x:g}" y="{y:g}"{attributes and " "}{attributes}>{content}</text>'


def _box(x: int, y: int, width: int, height: int, fill: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="3" fill="{fill}"/>'


def _panel(report: Report, mode: Mode, left: int) -> list[str]:
    pairs, total = report.scores_by_pair(mode), report.score(mode, report.verdicts[mode])
    summary = f"{total.percent}% right: {total.right:,} of {total.counted:,} hand-offs"
    parts = [
        _text(left, 20, TITLES[mode], 'font-size="17" font-weight="bold"'),
        _text(left, 40, summary, 'font-size="13"'),
    ]
    for column, target in enumerate(report.versions):
        x = left + column * _WIDTH
        turn = f'transform="translate({x + _WIDTH // 2} {_TOP - 7}) rotate(-50)"'
        parts.append(_text(0, 0, target, turn))
        for row, source in enumerate(report.versions):
            y, pair = _TOP + row * _HEIGHT, pairs[source, target]
            fill, ink = (pair.worst.fill, pair.worst.ink) if pair.counted else ("none", _INK)
            style = f'fill="{ink}" text-anchor="middle"'
            parts.append(_box(x, y, _WIDTH - 2, _HEIGHT - 2, fill))
            parts.append(_text(x + _WIDTH / 2 - 1, y + _HEIGHT / 2 + 3, pair.percent, style))
    return parts


def to_svg(report: Report) -> str:
    count = len(report.versions)
    panel, bottom = max(count * _WIDTH, 280) + _GAP, _TOP + count * _HEIGHT
    width, height = max(_LEFT + len(report.verdicts) * panel + 8, 740), bottom + 62
    parts = [_text(_LEFT - 8, _TOP - 8, "from \\ to", 'text-anchor="end" font-style="italic"')]
    for row, source in enumerate(report.versions):
        parts.append(
            _text(_LEFT - 8, _TOP + (row + 0.5) * _HEIGHT + 3, source, 'text-anchor="end"')
        )
    for at, mode in enumerate(report.verdicts):
        parts += _panel(report, mode, _LEFT + at * panel)
    for at, severity in enumerate(SEVERITIES):
        x = _LEFT + at * 124
        parts.append(_box(x, bottom + 14, 14, 14, severity.fill))
        parts.append(_text(x + 20, bottom + 25, severity.label))
    key = "Number: the percentage of layouts × dtypes that arrive right. Colour: the worst case."  # noqa: RUF001
    parts.append(_text(_LEFT, bottom + 50, key))
    if not report.complete:
        parts.append(_text(_LEFT, 58, INCOMPLETE, 'font-weight="bold"'))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" fill="{_INK}" font-size="12" '
        'font-family="Helvetica, Arial, sans-serif">'
    )
    title = "<title>Tensor hand-offs between frameworks that arrive right</title>"
    return "\n".join([head, title, *parts, "</svg>\n"])
