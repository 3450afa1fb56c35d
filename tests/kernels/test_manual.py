"""The manual's native code compiles and does its job, and build systems find the headers."""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.kernels import building
from tests.support import need, run_child


def blocks_of(page, language):
    text = (Path(__file__).parents[2] / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


(IN_CPP,), (IN_C, WITHOUT_PYTHON), (IN_CYTHON,), (IN_CMAKE,) = (
    blocks_of("docs/kernels.md", language) for language in ("cpp", "c", "cython", "cmake")
)


def written(path, code):
    path.write_text(code)
    return path


def build_with(binder, code, tmp_path, folder):
    code = code.replace("nanobind.hpp", f"{binder}.hpp")
    if binder == "pybind11":
        code, flags = code.replace("NB_MODULE", "PYBIND11_MODULE"), building.headers_of(binder)
    else:
        flags = building.nanobind_runtime(folder)
    source = written(tmp_path / "kernels.cpp", code)
    return building.build(source, tmp_path, *building.WARNINGS, *flags)


@pytest.mark.parametrize("binder", ["nanobind", "pybind11"])
def test_the_operator_example(binder, tmp_path, folder):
    need("jax"), need("torch")
    (in_cpp,), (in_python,) = (blocks_of("docs/operators.md", each) for each in ("cpp", "py"))
    build_with(binder, in_cpp, tmp_path, folder)
    assert run_child(f"{in_python}print(y)", env={"PYTHONPATH": str(tmp_path)}) == "[3. 3. 3.]"


def test_the_example_extension_trains_as_the_native_layers_do(tmp_path, folder):
    need("jax"), need("torch")
    example = Path(__file__).parents[2] / "examples/extension"
    package = shutil.copytree(example / "src/layernorm", tmp_path / "layernorm")
    build_with("nanobind", (example / "kernels.cpp").read_text(), package, folder)
    printed = run_child((example / "try_it.py").read_text(), env={"PYTHONPATH": str(tmp_path)})
    assert printed.count("the loss fell") == 6


@pytest.mark.parametrize("binder", ["nanobind", "pybind11"])
def test_the_cpp_example(binder, tmp_path, folder):
    kernels = building.load(build_with(binder, IN_CPP, tmp_path, folder))
    x = need("torch").arange(4.0).reshape(2, 2)
    assert kernels.axpy_new(2, x, x.numpy().T).equal(2 * x + x.T)
    with pytest.raises(ValueError, match="the shapes differ"):
        kernels.axpy(2, x, x, x[:1])


@pytest.mark.parametrize(
    ("page", "name", "factor"), [("README.md", "twice", []), ("docs/recipes.md", "scale", [2])]
)
def test_the_short_kernels(page, name, factor, tmp_path, folder):
    (code,) = blocks_of(page, "cpp")
    kernels = building.load(build_with("nanobind", code, tmp_path, folder))
    negated = need("torch").tensor([1 + 2j, 3 + 4j]).conj().imag
    assert getattr(kernels, name)(negated, *factor).equal(2 * negated)


def test_the_c_example(tmp_path):
    source = written(tmp_path / "kernels.c", IN_C)
    built = building.build(source, tmp_path, *building.WARNINGS, building.LIMITED_API)
    x = np.arange(6, dtype="f").reshape(2, 3).T
    np.testing.assert_array_equal(building.load(built).negated(x), -x)


def test_the_cython_example(tmp_path):
    source = building.cythonize(written(tmp_path / "kernels.pyx", IN_CYTHON), tmp_path)
    kernels = building.load(building.build(source, tmp_path))
    assert kernels.total(np.arange(9, dtype="f")[::-4]) == 12


@pytest.mark.parametrize("suffix", [".c", ".cpp"])
def test_the_example_without_python(tmp_path, suffix):
    code = WITHOUT_PYTHON
    if suffix == ".cpp":
        code = code.replace("dlb_status clear", 'extern "C" dlb_status clear')
    source = written(tmp_path / f"clear{suffix}", code)
    built = building.build(
        source, tmp_path, *building.WARNINGS, "-pedantic", "-fvisibility=default"
    )
    clear, error = ctypes.CDLL(str(built)).clear, ctypes.create_string_buffer(256)
    for flags, status, message in (0, 0, b""), (1, 5, b"found read-only memory, needed writable"):
        image = Forged(flags=flags)
        assert clear(ctypes.c_void_p(image._table_export()), error) == status
        assert (error.value, image.memory[:24].any()) == (message, bool(status))


def config(flag):
    command = [sys.executable, "-m", "dlpack_bridge", "config", flag]
    return subprocess.check_output(command, text=True).rstrip("\n")


def test_the_command_names_the_headers():
    assert Path(config("--includedir"), "dlpack_bridge/tensor.hpp").is_file()


@pytest.mark.parametrize(("version", "is_found"), [("", True), ("0.1", True), ("99", False)])
def test_cmake_finds_the_package(tmp_path, version, is_found):
    cmake, ninja = Path(need("cmake").CMAKE_BIN_DIR, "cmake"), Path(need("ninja").BIN_DIR, "ninja")
    written(tmp_path / "clear.c", WITHOUT_PYTHON)
    start = "cmake_minimum_required(VERSION 3.18)\nproject(a C)\nadd_library(kernels clear.c)\n"
    written(tmp_path / "CMakeLists.txt", start + IN_CMAKE.replace("CONFIG", f"{version} CONFIG"))
    settings = f"-Ddlpack_bridge_DIR={config('--cmakedir')}", f"-DCMAKE_MAKE_PROGRAM={ninja}"
    command = [cmake, "-GNinja", *settings, "-S", tmp_path, "-B", tmp_path / "build"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode == 0, db.__version__ in done.stderr) == (is_found, not is_found)
    if is_found:
        building.run(cmake, "--build", tmp_path / "build")
