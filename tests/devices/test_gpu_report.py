"""`make gpu`, as far as it goes with no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy

from bench.gpu_report import create_environment, write_report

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
    sections = {
        "Missing": ["no-such-program"],
        "Failing": [sys.executable, "-c", "exit('a race')"],
        "Passing": [sys.executable, "-c", "print('1.5 us')"],
    }
    assert write_report(tmp_path / "report", sections) == ["Missing", "Failing"]
    assert "== Failing: FAILED\na race\n\n\n== Passing\n1.5 us" in (tmp_path / "report").read_text()
