"""Random cases. Hypothesis runs here and each example in the worker, so that crashes shrink too."""

import math
import time
from collections.abc import Callable
from random import Random

import hypothesis

from dlpack_bridge.conformance import strategies
from dlpack_bridge.conformance._report import Verdict
from dlpack_bridge.conformance._rule import Case

_SHRINK_SECONDS = 5.0


def search(
    strategy: str, judge: Callable[[Case], Verdict], examples: int, seed: int
) -> list[tuple[Case, Verdict]]:
    """The smallest case that is broken or, if none is, all that were tried."""
    tried: dict[str, tuple[Case, Verdict]] = {}
    deadline = math.inf

    def fails(case: Case) -> bool:
        nonlocal deadline
        if repr(case) not in tried:
            if time.monotonic() > deadline:
                return False
            tried[repr(case)] = case, (verdict := judge(case))
            if verdict.is_broken or verdict.status == "inapplicable":
                allowed = _SHRINK_SECONDS if verdict.status in ("fail", "crash") else 0
                deadline = min(deadline, time.monotonic() + allowed)
        return tried[repr(case)][1].is_broken

    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        verbosity=hypothesis.Verbosity.quiet,
    )
    cases = getattr(strategies, strategy)()
    try:
        smallest = hypothesis.find(cases, fails, settings=settings, random=Random(seed))
    except hypothesis.errors.NoSuchExample:
        return list(tried.values())
    return [tried[repr(smallest)]]
