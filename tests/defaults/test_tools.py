"""The tools name a file that they cannot read, and show no one's control characters raw."""

import os
import subprocess
import sys

import pytest

import dlpack_bridge as db
from dlpack_bridge._tools.cli import main
from dlpack_bridge.conformance import Forged, check, check_adapter

RED, SHOWN = "\x1b[31m", r"\x1b[31m"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_known_failures_in_another_encoding_are_refused_by_name(encoding, tmp_path, capsys):
    (tmp_path / "known.txt").write_text("consumer.plain  # déjà vu\n", encoding)
    assert main(["check", "numpy", "--known-failures", "known.txt"]) == 2
    assert "known.txt is not UTF-8 text" in capsys.readouterr().err
    for call in check, check_adapter:
        with pytest.raises(ValueError, match=r"known\.txt is not UTF-8 text"):
            call("numpy", known_failures="known.txt")


@pytest.mark.parametrize(("file", "target"), [("wide.py", "wide:library"), ("wide.so", "wide.so")])
def test_a_target_that_cannot_be_read_is_named(file, target, tmp_path, capsys):
    (tmp_path / file).write_text("library = None\n", "utf-16")
    assert main(["check", target]) == 2
    assert f"cannot load {target}: " in capsys.readouterr().err


def test_why_a_target_did_not_load_is_escaped(tmp_path):
    (tmp_path / "failing.py").write_text(f"raise RuntimeError({RED!r})")
    with pytest.raises(ValueError, match="cannot load") as refusal:
        check("failing:library")
    assert str(refusal.value).endswith(f"RuntimeError: {SHOWN}")


def test_the_name_of_a_capsule_is_escaped():
    assert str(db.inspect(Forged(name=RED))).splitlines()[0].split() == ["name", SHOWN]


def test_the_plugin_escapes_why_a_rule_is_skipped_or_broken(tmp_path):
    (tmp_path / "refusing.py").write_text(f"def from_dlpack(x): raise BufferError({RED!r})")
    (tmp_path / "known.txt").write_text("consumer.plain\n")
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["dlpack_bridge.conformance.plugin"]')
    (tmp_path / "test_it.py").write_text("""
import pytest
only = ["consumer.plain", "consumer.byte-offset"]

@pytest.mark.dlpack("refusing:", only=only, known_failures="known.txt")
def test_it(dlpack_rule):
    dlpack_rule()
""")
    command = [sys.executable, "-m", "pytest", "-q", "-rsx", "--color=no"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    outcomes = [line.split()[0] for line in printed.splitlines() if SHOWN in line]
    assert outcomes == ["SKIPPED", "XFAIL"]
    assert RED not in printed


def test_any_bytes_that_a_start_up_hook_prints_are_passed_over(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if any(word.endswith('worker') for word in sys.orig_argv):\n"
        "    os.write(1, b'\\xff\\xfe\\n')\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    words = ["-m", "dlpack_bridge", "check", "numpy", "--only", "consumer.plain"]
    child = subprocess.run(
        [sys.executable, *words], env=os.environ | {"PYTHONPATH": path}, capture_output=True
    )
    assert b"1 passed" in child.stdout
