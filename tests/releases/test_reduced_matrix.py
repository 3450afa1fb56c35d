"""A cross-section of the grid, for the sets of releases that `.ci/releases` installs."""

import os
import re
from pathlib import Path

import pytest

from dlpack_bridge._tools.matrix import runner
from dlpack_bridge._tools.matrix.cell import RIGHT
from dlpack_bridge._tools.matrix.grid import LAYOUTS
from dlpack_bridge._tools.matrix.report import Report
from dlpack_bridge.conformance._frameworks import FRAMEWORKS, STANDARD
from tests.releases.sets import pins_in

LIST = os.environ.get("DLPACK_BRIDGE_RELEASES")
pytestmark = pytest.mark.skipif(not LIST, reason="the pinned set runs the whole grid")


def in_the_cross_section(mode, cell):
    """Each framework meets every layout and dtype in both roles, and every other framework."""
    return (
        "numpy" in cell[:2]
        or cell.source == cell.target
        or (
            cell.dtype in ("float32", "bool")
            and cell.layout in ("contiguous", "transposed", "one-column")
        )
    )


@pytest.fixture(scope="module")
def report():
    return runner.run(FRAMEWORKS, report=Report(["bridge"]), keep=in_the_cross_section)


def test_the_listed_releases_are_the_ones_that_ran(report):
    print(report.versions, report.totals("bridge"))
    pins = pins_in(Path(LIST))
    assert set(pins) >= set(report.versions)
    for name, version in report.versions.items():
        assert re.match(r"[\d.]*\d", version)[0] == pins[name] or not pins[name], name


def test_the_bridge_is_right_in_every_cell(report):
    assert not report.failures(), str(report)


def test_the_grid_is_really_crossed(report):
    verdicts = report.verdicts["bridge"]
    arrived = [cell for cell, verdict in verdicts.items() if verdict.outcome in RIGHT]
    assert {cell[:2] for cell in arrived} == {(a, b) for a in FRAMEWORKS for b in FRAMEWORKS}
    assert {cell.layout for cell in arrived} == set(LAYOUTS)
    # Only a recent dtype or a permuted JAX array may be beyond an old release.
    unbuilt = [cell for cell, verdict in verdicts.items() if verdict.outcome == "unbuilt"]
    assert not [cell for cell in unbuilt if cell.dtype in STANDARD and cell.source != "jax"]
