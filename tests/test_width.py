"""The table of `bench.width` is complete, and its lines agree. Nothing is timed here."""

import os

import pytest

from bench.width import coverage
from bench.width.row import Row, check, modules_of
from bench.width.table import ROWS
from tests.support import need, run_child


@pytest.fixture(autouse=True)
def _cffi():
    need("cffi")


def test_every_public_call_has_a_row_or_a_reason():
    assert coverage.uncovered(ROWS) == []


@pytest.mark.parametrize("call", ["overlaps", "Tensor.tolist", "integrations.onnxruntime.run"])
def test_a_call_without_a_row_is_found(call):
    assert coverage.uncovered([row for row in ROWS if row.call != call]) == [call]


@pytest.mark.parametrize("peer", ["a + 1", "a.T", "a.astype(float)"])
def test_a_peer_that_gives_other_values_is_found(peer):
    with pytest.raises(AssertionError):
        check(Row("convert", "NumPy", "", "db.convert(a, 'numpy')", (peer,)), "small")


def test_a_line_without_its_effect_is_found():
    row = Row("copyto", "NumPy", "out = a * 0", "db.copyto(out, a)", ("None",), "out")
    with pytest.raises(AssertionError):
        check(row, "small")


@pytest.mark.skipif("DLPACK_BRIDGE_RELEASES" in os.environ, reason="its peers need the pinned set")
def test_each_row_gives_what_its_peers_give():
    for module in "torch", "jax":
        need(module)
    # Exporting a program takes seconds.
    quick = [n for n, row in enumerate(ROWS) if "executorch.runtime" not in modules_of(row)]
    checked = run_child(f"""
        from bench.width.row import check, missing_modules
        from bench.width.table import ROWS

        rows = [ROWS[n] for n in {quick} if not missing_modules(ROWS[n])]
        for row in rows:
            try:
                check(row, "small")
            except Exception as error:
                raise AssertionError(row.label) from error
        print(len(rows))
    """)
    assert int(checked.split()[-1]) > len(ROWS) / 2


def test_the_command_prints_the_worst_first():
    printed = run_child("""
        import runpy, sys

        sys.argv[1:] = ["^from_pointer", "--seconds", "0"]
        runpy.run_module("bench.width", run_name="__main__")
    """)
    ratios = [float(line[1:8]) for line in printed.splitlines() if "from_pointer(" in line]
    assert len(ratios) == 4
    assert ratios == sorted(ratios, reverse=True)
