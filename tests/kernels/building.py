"""Compiling an extension against the headers, with nothing but a compiler."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import dlpack_bridge as db
from tests.support import missing, need, run_child

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
NVCC_WARNINGS = ["-Werror=all-warnings", f"-Xcompiler={','.join(WARNINGS)}"]
LIMITED_API = "-DPy_LIMITED_API=0x030B0000"


def attempt(*command):
    # A sanitizer's runtime is preloaded for Python, not for the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)


def run(*command):
    done = attempt(*command)
    assert done.returncode == 0, done.stdout + done.stderr


def compiler_for(source):
    """A host compiler takes the flags in CFLAGS too, as the package's own build does."""
    folders = ["-I", db.get_include(), "-isystem", sysconfig.get_path("include")]
    if Path(source).suffix == ".cu":
        nvcc = shutil.which("nvcc") or missing("nvcc on the PATH")
        return [nvcc, "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden", *folders]
    language = ["cc", "-std=c11"] if Path(source).suffix == ".c" else ["c++", "-std=c++17"]
    flags = shlex.split(os.environ.get("CFLAGS", ""))
    return [*language, "-fPIC", "-fvisibility=hidden", *folders, *flags]


def headers_of(binder):
    module = need(binder)
    return ["-isystem", module.include_dir() if binder == "nanobind" else module.get_include()]


def nanobind_runtime(folder, *flags):
    """The arguments that give an extension nanobind's headers and library."""
    nanobind, built = need("nanobind"), Path(folder, "nanobind.o")
    sources = Path(nanobind.source_dir())
    if not built.exists():
        source, maps = sources / "nb_combined.cpp", sources.parent / "ext/robin_map/include"
        options = [*headers_of("nanobind"), "-isystem", maps, "-fno-strict-aliasing", *flags]
        run(*compiler_for(source), *options, "-c", source, "-o", built)
    return [*headers_of("nanobind"), built]


def cythonize(source, folder):
    need("Cython")
    result, packages = Path(folder, f"{source.stem}.c"), Path(db.__file__).parent.parent
    run(sys.executable, "-m", "cython", "-I", packages, source, "-o", result)
    return result


def build(source, folder, *arguments):
    """The module is named as the source is."""
    built = Path(folder, f"{Path(source).stem}.so")
    run(*compiler_for(source), "-shared", source, *arguments, "-o", built)
    return built


def load(built):
    spec = importlib.util.spec_from_file_location(built.stem, built)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # Cython and pybind11 register the module, where it would pass for a package of its name.
    if sys.modules.get(built.stem) is module:
        del sys.modules[built.stem]
    return module


def run_with(module, code):
    """In a child process, where the extension is `door`."""
    folder = str(Path(module.__file__).parent)
    return run_child(
        f"import sys\nsys.path.append({folder!r})\nimport {module.__name__} as door\n{code}"
    )
