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

IMPORTS = "numpy", "torch", "jax", "pandas", "array_api_strict"
# Each target, with the class of the result, and the library without which that is Any.
TARGETS = {
    '"numpy"': ("ndarray", None),
    '"torch"': ("Tensor", "torch"),
    '"jax.numpy"': ("Array", "jax"),
    "numpy": ("Any", None),
    "numpy.ndarray": ("ndarray", None),
    "numpy.matrix": ("ndarray", None),
    "numpy.ma.MaskedArray": ("ndarray", None),
    "numpy.zeros((2, 2), numpy.float32)": ("ndarray", None),
    "numpy.asarray(x)": ("ndarray", None),  # its type has Any in it
    "numpy.ones(2).view(numpy.recarray)": ("ndarray", None),
    "numpy.float64(1)": ("ndarray", None),
    "torch.Tensor": ("Tensor", "torch"),
    "torch.ones(2)": ("Tensor", "torch"),
    "torch.nn.Parameter": ("Tensor", "torch"),
    "torch.nn.Parameter(torch.ones(2))": ("Tensor", "torch"),
    "jax.Array": ("Array", "jax"),
    "jax.numpy.ones(2)": ("Array", "jax"),
    "array_api_strict.ones(2)": ("Array", "array_api_strict"),
    "pandas.DataFrame([1.0])": ("ndarray", "pandas"),
    "pandas.Series([1.0])": ("ndarray", "pandas"),
    "pandas.Index([1.0])": ("ndarray", "pandas"),
    "db.Tensor": ("Tensor", None),
    "db.from_dlpack(x)": ("Tensor", None),
    "Exporter()": ("Any", None),
    "ArrayLike()": ("Any", None),
}
NO_TARGETS = "[1.0]", "(1, 2)", "{}", "1", "1.0", "list", "float", "numpy.float32", "ArrayLike"
FORMS = "db.convert(x, {})", "db.empty(2, like={})"
CALLS = {
    **{form.format(to): result for to, result in TARGETS.items() for form in FORMS},
    **{form.format(to): ("Any", None) for to in NO_TARGETS for form in FORMS},
    **{form.format("cls"): ("Any", None) for form in FORMS},
    'db.convert(x, to="np", dtype="float32", order="C")': ("ndarray", None),
    'db.convert(x, "torch", device="cpu", detach=True)': ("Tensor", "torch"),
    'db.convert(x, "cupy")': ("ndarray", "cupy"),
    "db.convert(x, masked)": ("ndarray", None),
    "db.convert(x, grid)": ("Grid", None),  # only a registered adapter could take it
    "db.convert(x, Grid)": ("Grid", None),
    "db.convert(x, name)": ("Any", None),
    'db.load(name)["w"]': ("Tensor", None),
    'db.load(name, "torch", dtype="float16")["w"]': ("Tensor", "torch"),
    'db.load(name, "jax", narrow=True)["w"]': ("Array", "jax"),
    "db.empty(3)": ("Tensor", None),
    'db.empty((2, 3), "int8", like=grid, order="F")': ("Grid", None),
    "copies[0].nbytes": ("int", None),
}
CLASSES = """\
class Grid: ...
class Exporter:
    def __dlpack__(self, **keywords: Any) -> Any:
        return numpy.ones(2).__dlpack__(**keywords)
class ArrayLike:
    def __array__(self, dtype: None = None, copy: None = None) -> Any:
        return numpy.ones(2)
"""
START = f"""\
from typing import Any
import {", ".join(IMPORTS)}  # type: ignore
import dlpack_bridge as db
{CLASSES}
Masked = numpy.ma.MaskedArray[tuple[int], numpy.dtype[numpy.int8]]
def use(x: object, name: str, cls: type, grid: Grid, masked: Masked) -> None:
    with db.track_copies() as copies:
        db.convert(x, "torch", copy="no")
"""
PROGRAM = START + "".join(f"        reveal_type({call})\n" for call in CALLS)
MISTAKE = START.count("\n")  # the line that must be the only error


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


@pytest.mark.parametrize("frameworks", [IMPORTS[1:], ()], ids=["installed", "absent"])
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
    types = dict(zip(CALLS, [found for _, found in reports if found], strict=True))
    typed = {None, *frameworks} - ({"pandas"} if check is by_mypy else set())  # it has no py.typed
    names = {call: re.sub(r"\[.*", "", found).rpartition(".")[2] for call, found in types.items()}
    assert names == {
        call: name if needs in typed else "Any" for call, (name, needs) in CALLS.items()
    }
    # A result has the dtype and shape of the source, and not of the target.
    assert not [found for found in types.values() if re.search(r"\[.*(int|float)", found)]


@pytest.mark.parametrize("form", FORMS)
def test_the_types_are_those_of_the_results(form):
    names = {"db": db, "Any": object, "x": numpy.ones(2, "i4")} | {
        name: need(name) for name in IMPORTS
    }
    exec(CLASSES, names)
    for to, (name, _) in TARGETS.items():
        result = eval(form.format(to), names)
        classes = [cls.__name__.rpartition(".")[2] for cls in type(result).__mro__]
        assert name in ["Any", *classes], to
    for to in NO_TARGETS:
        with pytest.raises(TypeError):
            eval(form.format(to), names)
