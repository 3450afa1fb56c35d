"""`make gpu`, as far as it goes with no GPU."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest

from bench import gpu_report
from bench.gpu_report import create_environment, run, run_each, verdicts_of, write_report

CHECKOUT = Path(__file__).parents[2]


def test_with_no_gpu_it_fails_before_it_installs_anything(tmp_path):
    shutil.copy(CHECKOUT / "Makefile", tmp_path)
    shutil.copytree(CHECKOUT / "bench", tmp_path / "bench")
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = ["make", "gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, env=hidden, capture_output=True, text=True)
    assert done.returncode
    assert "make gpu needs an NVIDIA GPU" in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Makefile", "bench"]


def test_the_environment_sees_the_packages_of_a_virtual_one(tmp_path):
    create_environment(tmp_path)
    command = [tmp_path / "bin/python", "-I", "-c", "import numpy; print(numpy.__file__)"]
    assert subprocess.check_output(command, text=True).strip() == numpy.__file__


def test_the_report_goes_on_after_a_failure(tmp_path):
    commands = {
        "Missing": ["no-such-program"],
        "Failing": [sys.executable, "-c", "exit('a race')"],
        "Passing": [sys.executable, "-c", "print('1.5 us')"],
    }
    sections = {title: partial(run, command) for title, command in commands.items()}
    assert write_report(tmp_path / "report", sections) == ["Missing", "Failing"]
    assert "== Failing: FAILED\na race\n\n\n== Passing\n1.5 us" in (tmp_path / "report").read_text()


def test_every_file_with_a_gpu_test_is_run():
    mark = "mark" + ".gpu"  # in two parts, or this file would be found
    marked = [path for path in CHECKOUT.glob("tests/**/test_*.py") if mark in path.read_text()]
    listed = [CHECKOUT / each for each in gpu_report.WITH_GPU_TESTS]
    assert marked
    assert [path for path in marked if not any(map(path.is_relative_to, listed))] == []


FORGED_TESTS = """
import ctypes, os, pytest
from bench import gpu_report

is_fresh = True

def test_first(): pass
def test_wrong(): assert 1 + 1 == 3
def test_skipped(): pytest.skip("needs two GPUs")
def test_segfault(): ctypes.string_at(0)
def test_abort():
    os.write(2, b"a check failed")
    os.abort()
def test_spoiling(): gpu_report.context_error = lambda: 700
def test_after_the_spoiling(): pass
def test_capture():
    global is_fresh
    is_fresh = False
    raise RuntimeError
def test_after_the_capture(): assert is_fresh
"""

FORGED_ROWS = """
import os
from bench import gpu

rows = {
    "raising": lambda: 1 / 0,
    "exiting": lambda: os._exit(0),
    "slow": lambda: gpu.Entry("MISSED", "2 us"),
    "quick": lambda: gpu.Entry("met", "1 us"),
}
gpu.run_rows(rows, gpu.Targets())
"""

# The hang comes in a child that starts quickly, so that the limit can be short.
FORGED_HANG = """
import ctypes
from bench.gpu_report import Entry, Journal

def hang_with_the_gil():
    ctypes.PyDLL(None).sleep(60)

journal = Journal.of_parent()
for name in sorted(journal.plan(["first", "hanging", "last"])):
    journal.begin(name)
    if name == "hanging":
        hang_with_the_gil()
    journal.end(name, Entry("passed"))
"""


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # they are slow to import


def verdicts_in(entries):
    return {name.rpartition("::")[2]: entry.verdict for name, entry in entries.items()}


@pytest.mark.usefixtures("in_empty_folder")
def test_each_test_has_its_own_verdict():
    Path("test_forged.py").write_text(FORGED_TESTS)
    Path("test_broken.py").write_text("import no_such_module")
    entries = verdicts_of([sys.executable, "-m", *gpu_report.PYTEST], 60, 120)
    assert verdicts_in(entries) == {
        "test_broken.py": "FAILED",
        "test_first": "passed",
        "test_wrong": "FAILED",
        "test_skipped": "skipped",
        "test_segfault": "CRASHED",
        "test_abort": "CRASHED",
        "test_spoiling": "FAILED",
        "test_after_the_spoiling": "passed",
        "test_capture": "FAILED",
        "test_after_the_capture": "passed",
    }
    assert "1 + 1" in entries["test_forged.py::test_wrong"].details
    assert entries["test_forged.py::test_skipped"].remark == "needs two GPUs"
    assert "in test_segfault" in entries["test_forged.py::test_segfault"].details
    assert "a check failed" in entries["test_forged.py::test_abort"].details
    assert "error 700" in entries["test_forged.py::test_spoiling"].remark


@pytest.mark.usefixtures("in_empty_folder")
def test_each_row_of_the_benchmark_has_its_own_verdict():
    passed, text = run_each([sys.executable, "-c", FORGED_ROWS], 60, 120)
    assert not passed
    assert [" ".join(line.split()) for line in text.splitlines()[:5]] == [
        "1 FAILED, 1 CRASHED, 1 MISSED, 1 met",
        "FAILED raising",
        "CRASHED exiting exit status 0",
        "MISSED slow 2 us",
        "met quick 1 us",
    ]
    assert "ZeroDivisionError" in text


@pytest.mark.usefixtures("in_empty_folder")
def test_a_hang_is_ended_and_located():
    entries = verdicts_of([sys.executable, "-c", FORGED_HANG], 2, 120)
    assert verdicts_in(entries) == {"first": "passed", "hanging": "HUNG", "last": "passed"}
    assert "in hang_with_the_gil" in entries["hanging"].details


@pytest.mark.usefixtures("in_empty_folder")
def test_what_the_time_does_not_allow_is_listed():
    entries = verdicts_of([sys.executable, "-c", FORGED_HANG], 60, 2)
    assert verdicts_in(entries) == {"first": "passed", "hanging": "STOPPED", "last": "NOT RUN"}


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize(
    ("code", "passes", "counts"),
    [
        ("journal.note('a', Entry('passed'))", True, "1 passed"),
        ("journal.note('a', Entry('skipped'))", False, "1 skipped"),
        ("journal.note('a', Entry('passed')); os.abort()", False, "1 passed, 1 CRASHED"),
        ("import no_such_module", False, "1 CRASHED"),
        ("journal.plan(['a'])", False, "1 NOT RUN"),
    ],
)
def test_a_section_passes_only_if_something_ran_and_its_process_ended_well(code, passes, counts):
    start = "import os; from bench.gpu_report import Entry, Journal; journal = Journal.of_parent()"
    passed, text = run_each([sys.executable, "-c", f"{start}; {code}"], 60, 120)
    assert (passed, text.splitlines()[0]) == (passes, counts)
