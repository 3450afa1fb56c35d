"""What the type checkers infer, in a user's program."""

import json
import re
import subprocess
import sys
import venv
from pathlib import Path

import numpy
import pytest

import dlpack_bridge as db
from tests.support import need

# Each call, with a pattern for its type, and the framework that this needs.
CALLS = {
    'db.convert(x, "numpy")': ("ndarray", None),
    'db.convert(x, to="np", dtype="float32", order="C")': ("ndarray", None),
    'db.convert(x, "torch", device="cpu", detach=True)': ("Tensor", "torch"),
    'db.convert(x, "jax.numpy", narrow=True)': ("Array", "jax"),
    'db.convert(x, "cupy")': ("ndarray", "cupy"),
    "db.convert(x, array)": ("ndarray", None),
    "db.convert(x, grid)": ("Grid", None),
    "db.convert(x, Grid)": ("Grid", None),
    "db.convert(x, db.Tensor)": ("Tensor", None),
    "db.convert(x, name)": ("Any", None),
    "db.convert(x, numpy)": ("Any", None),
    "db.empty(3)": ("Tensor", None),
    "db.empty((2, 3), like=grid)": ("Grid", None),
    "copies[0].nbytes": ("int", None),
}
PROGRAM = """\
import numpy
import numpy.typing
import dlpack_bridge as db
class Grid: ...
def use(x: object, name: str, grid: Grid, array: numpy.typing.NDArray[numpy.int8]) -> None:
    with db.track_copies() as copies:
        db.convert(x, "torch", copy="no")
""" + "".join(f"        reveal_type({call})\n" for call in CALLS)
MISTAKE = 7  # the line that must be the only error


def by_mypy(folder, python):
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--python-executable",
        python,
        "-O",
        "json",
    ]
    printed = subprocess.run([*command, "program.py"], cwd=folder, capture_output=True, text=True)
    for each in map(json.loads, printed.stdout.splitlines()):
        found = re.fullmatch(r'Revealed type is "(.*)"', each["message"])
        if found or each["severity"] == "error":
            yield each["line"], found and found[1]


def by_pyright(folder, python):
    command = [
        sys.executable,
        "-m",
        "pyright",
        "--outputjson",
        "--pythonpath",
        python,
        "program.py",
    ]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    for each in json.loads(printed.stdout)["generalDiagnostics"]:
        found = re.fullmatch(r'Type of ".*" is "(.*)"', each["message"])
        yield each["range"]["start"]["line"] + 1, found and found[1].replace("Unknown", "Any")


@pytest.mark.parametrize("frameworks", [("torch", "jax"), ()], ids=["installed", "absent"])
@pytest.mark.parametrize("check", [by_mypy, by_pyright])
def test_result_types(check, frameworks, tmp_path):
    need(check.__name__.removeprefix("by_"))
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for module in db, numpy, *map(need, frameworks):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)
    (tmp_path / "program.py").write_text(PROGRAM)
    reports = list(check(tmp_path, tmp_path / "env/bin/python"))
    assert {line for line, found in reports if found is None} == {MISTAKE}
    names = [re.sub(r"\[.*", "", found).rpartition(".")[2] for _, found in reports if found]
    expected = [name if needs in (None, *frameworks) else "Any" for name, needs in CALLS.values()]
    assert dict(zip(CALLS, names, strict=True)) == dict(zip(CALLS, expected, strict=True))
