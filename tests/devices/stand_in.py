"""Building the stand-in for libcuda, and making the bridge load it."""

import shutil
import subprocess
import sys
from pathlib import Path

from dlpack_bridge import _native
from dlpack_bridge.devices import _cuda_driver, _cuda_gpu, _cuda_interface


def cuda_header():
    """The folder that has cuda.h, or None."""
    toolkits = [Path(nvcc).resolve().parent.parent for nvcc in filter(None, [shutil.which("nvcc")])]
    wheels = (folder for entry in sys.path for folder in Path(entry).glob("nvidia/*"))
    folders = (folder / "include" for folder in (*wheels, *toolkits, Path("/usr/local/cuda")))
    return next((folder for folder in folders if (folder / "cuda.h").exists()), None)


def build(folder, header):
    path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("stand_in_cuda.c")
    flags = ["-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror", "-isystem", header]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    return path


def use_library(path):
    """Returns the one that was in use."""
    earlier, _cuda_driver.LIBRARY = _cuda_driver.LIBRARY, str(path)
    for remembered in _cuda_driver._attempt, _cuda_gpu.gpu_for, _cuda_interface._our_stream:
        remembered.cache_clear()
    _native.forget()
    return earlier
