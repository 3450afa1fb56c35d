"""The same kernels behind each of the four doors."""

import functools

import pytest

from tests.devices.conftest import cuda, library, unchecked_cuda  # noqa: F401 - fixtures
from tests.kernels import building, declared
from tests.kernels.declared import SOURCES


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("doors")


@functools.cache
def build_door(name, folder):
    source, flags = SOURCES / f"door_{name}.cpp", building.WARNINGS
    if name == "nanobind":
        flags = [*flags, *building.nanobind_runtime(folder)]
    elif name == "pybind11":
        flags = [*flags, *building.headers_of(name)]
    elif name == "c":
        source, flags = source.with_suffix(".c"), [*flags, building.LIMITED_API]
    else:
        source, flags = building.cythonize(source.with_suffix(".pyx"), folder), ["-I", SOURCES]
    return building.load(building.build(source, folder, *flags))


@pytest.fixture(params=["nanobind", "pybind11", "c", "cython"])
def door(request, folder):
    return build_door(request.param, folder)


@pytest.fixture(params=["nanobind", "pybind11"])
def binder(request, folder):
    return build_door(request.param, folder)


@pytest.fixture
def kernels():
    return declared.kernels()


@pytest.fixture
def wrapped():
    return declared.wrappers()


@pytest.fixture
def c_door(folder):
    return build_door("c", folder)
