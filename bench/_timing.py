"""Timing several calls side by side, so that a noisy machine slows them all alike."""

import platform
import statistics
import sys
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn


def seconds_by_round(
    calls: Mapping[str, str | Callable[[], object]],
    namespace: dict[str, Any] | None = None,
    *,
    rounds: int = 25,
    batch_seconds: float = 0.002,
) -> dict[str, list[float]]:
    """The time per call in each of some interleaved batches. A string is run in `namespace`."""
    timers = {name: timeit.Timer(call, globals=namespace) for name, call in calls.items()}
    counts = {}
    for name, timer in timers.items():
        timer.timeit(1)
        once = timer.timeit(1)
        if once < batch_seconds / 100:
            once = timer.timeit(100) / 100
        counts[name] = max(1, round(batch_seconds / once))
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            times[name].append(timer.timeit(counts[name]) / counts[name])
    return times


def best_seconds(*arguments: Any, **keywords: Any) -> dict[str, float]:
    """The least of each call's `seconds_by_round`."""
    return {name: min(times) for name, times in seconds_by_round(*arguments, **keywords).items()}


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    """Round by round, since the least times of two calls may come from unlike moments."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


class Targets:
    """The verdicts of one benchmark."""

    def __init__(self) -> None:
        self._missed: list[str] = []

    def verdict(self, label: str, met: bool) -> str:
        if not met:
            self._missed.append(label)
        return "met" if met else "MISSED"

    def exit(self) -> NoReturn:
        """With status 1 if any target was missed."""
        sys.exit(f"Missed: {'; '.join(self._missed)}" if self._missed else 0)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = f"{len(models)} x {models[0]}" if models else platform.processor()
    return f"{processor}, {platform.system()}, Python {platform.python_version()}"
