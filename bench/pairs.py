"""Every pair of frameworks, beside the direct call: python -m bench.pairs [FRAMEWORK...]"""

import functools
import sys

import dlpack_bridge as db
from bench._timing import best_seconds, machine
from dlpack_bridge._tools.matrix import runner
from dlpack_bridge._tools.matrix.cell import RIGHT, Cell
from dlpack_bridge._tools.matrix.grid import LAYOUTS, sample
from dlpack_bridge.conformance._frameworks import FRAMEWORKS

SLACK_RATIO, SLACK_SECONDS = 0.15, 300e-9


def time_pair(source: str, target: str, *, direct: bool) -> dict[str, float]:
    # Bound to plain names, so that neither side pays for a wrapper or an attribute lookup.
    namespace = {
        "x": FRAMEWORKS[source].make(sample(LAYOUTS["contiguous"], "float32")),
        "convert": db.convert,
        "from_dlpack": FRAMEWORKS[target].function(FRAMEWORKS[target].importer),
    }
    calls = {"bridge": f"convert(x, {target!r})"}
    if direct:
        calls["direct"] = f"from_dlpack({'x.__dlpack__()' if target == 'tensorflow' else 'x'})"
    return best_seconds(calls, namespace, rounds=150, batch_seconds=0.0005)


def main(names: list[str]) -> int:
    # The grid says, from child processes, which direct calls are safe to time here.
    report = runner.run(names or None, ["contiguous"], ["float32"])
    for name in report.versions:
        FRAMEWORKS[name].load()
    show = functools.partial(print, flush=True)
    show(f"{machine()}; {', '.join(map(' '.join, report.versions.items()))}")
    show(f"{'6 x 8 float32':28}{'direct':13}{'ns':>8}  {'bridge':8}{'ns':>8}{'speed-up':>10}")
    compared = missed = 0
    for source in report.versions:
        for target in report.versions:
            cell = Cell(source, target, "contiguous", "float32")
            direct, bridge = (report.verdicts[mode][cell].outcome for mode in report.verdicts)
            times = time_pair(source, target, direct=direct in (*RIGHT, "unprotected"))
            ours, theirs = times["bridge"], times.get("direct")
            line = f"{f'{source} to {target}':28}{direct:13}"
            line += f"{f'{theirs * 1e9:.0f}' if theirs else '':>8}  {bridge:8}{ours * 1e9:8.0f}"
            if theirs:
                line += f"{theirs / ours:9.2f}x"
            if theirs and direct == bridge == "shared":
                met = ours - theirs <= max(SLACK_RATIO * theirs, SLACK_SECONDS)
                compared, missed = compared + 1, missed + (not met)
                line += "  met" if met else "  MISSED"
            show(line)
    show(f"where both share, at most 15% or 300 ns slower: {compared - missed} of {compared}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
