"""nanobind for `check`, as `tests.conformance.with_nanobind:library`. It is built on first use."""

import sys
from pathlib import Path

import nanobind

from dlpack_bridge.conformance import Library
from tests.kernels import building

SOURCE = Path(__file__).with_suffix(".cpp")
RELEASES = f"nanobind-{nanobind.__version__}-{sys.implementation.cache_tag}"
FOLDER = SOURCE.parents[2] / "build" / RELEASES


def extension():
    built = FOLDER / f"{SOURCE.stem}.so"
    if not built.exists() or built.stat().st_mtime < SOURCE.stat().st_mtime:
        FOLDER.mkdir(parents=True, exist_ok=True)
        building.build(SOURCE, FOLDER, *building.WARNINGS, *building.nanobind_runtime(FOLDER))
    return building.load(built)


take = extension().take
# Its results have the buffer protocol, through which the default to_numpy reads them.
library = Library(name="nanobind", version=nanobind.__version__, from_dlpack=take, from_numpy=take)
