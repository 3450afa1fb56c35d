"""A stand-in for the CUDA driver, which logs its calls and counts what is alive."""

import ctypes
import gc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dlpack_bridge.devices import _cuda_driver as cuda_driver
from dlpack_bridge.devices import _cuda_interface as cuda_interface
from tests.support import missing


def cuda_header():
    toolkits = [Path(nvcc).resolve().parent.parent for nvcc in filter(None, [shutil.which("nvcc")])]
    wheels = (folder for entry in sys.path for folder in Path(entry).glob("nvidia/*"))
    for folder in *wheels, *toolkits, Path("/usr/local/cuda"):
        if (folder / "include/cuda.h").exists():
            return folder / "include"
    return missing("cuda.h: pip install nvidia-cuda-runtime")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "libstand_in.so"
    source = Path(__file__).with_name("stand_in_cuda.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-isystem", cuda_header()]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    return path


class StandIn:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.log = (ctypes.c_char * 2**16).in_dll(self.library, "call_log")

    def count(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def set(self, **handles):
        for name, value in handles.items():
            ctypes.c_size_t.in_dll(self.library, name).value = value

    def fail(self, call):
        (ctypes.c_char * 64).in_dll(self.library, "failing_call").value = call

    def calls(self, contexts=False):
        """Those since the last time."""
        lines, self.log.value = self.log.value.decode().splitlines(), b""
        return [line for line in lines if contexts or line[:3] not in ("pus", "pop", "ret")]


def use_library(monkeypatch, path):
    monkeypatch.setattr(cuda_driver, "LIBRARY", str(path))
    forget_the_driver()


def forget_the_driver():
    cuda_driver._attempt.cache_clear()
    cuda_interface._our_stream.cache_clear()


@pytest.fixture
def cuda(library, monkeypatch):
    use_library(monkeypatch, library)
    stand_in = StandIn(library)
    stand_in.calls()
    stand_in.fail(b"")
    stand_in.set(capturing_stream=0, foreign_stream=0, managed_address=0, memory_is_pinned=0)
    stand_in.count("events_made").value = stand_in.count("events_are_complete").value = 0
    yield stand_in
    gc.collect()
    forget_the_driver()
    live = [stand_in.count(f"live_{kind}") for kind in ("events", "allocations", "registrations")]
    assert [count.value for count in live] == [0, 0, 0]
    assert stand_in.library.current_context_depth() == 0


@pytest.fixture
def no_driver(monkeypatch):
    use_library(monkeypatch, "libno_such_cuda.so")
    yield
    forget_the_driver()
