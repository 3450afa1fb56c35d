"""Helpers for all the tests."""

import gc
import importlib
import os
import re
import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest


def missing(what):
    """Skip the test, except in CI, where everything must be installed."""
    if os.environ.get("DLPACK_BRIDGE_REQUIRE_ALL") == "1":
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        return missing(f"{module} ({error})")


def need_drjit():
    drjit = need("drjit")
    if not drjit.has_backend(drjit.JitBackend.LLVM):
        missing("the LLVM library, for Dr.Jit")


def release(module):
    """The installed version, as numbers."""
    return tuple(map(int, re.findall(r"\d+", need(module).__version__)[:3]))


def since(module, *first):
    """Skip a test of something that the installed release does not have yet."""
    if release(module) < first:
        pytest.skip(f"needs {module} {'.'.join(map(str, first))}")


def quick_inductor():
    """Options that skip Inductor's probe of the processor and its precompiled headers.

    Inductor keeps the probe's answer for the whole process. It must be no, since kernels that
    call Sleef's vector functions do not link beside conda-forge's PyTorch.
    """
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    return quick if release("torch") >= (2, 9) else {}


def run_child(code, *, env=None, timeout=240):
    """Run what may crash in a child process, with np and db imported. Returns what it printed."""
    program = "import numpy as np\nimport dlpack_bridge as db\n" + textwrap.dedent(code)
    child = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", program],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
    )
    assert child.returncode == 0, f"exit {child.returncode}\n{child.stdout}\n{child.stderr}"
    return child.stdout.strip()


def aligned(values, offset=0):
    """A row-major copy whose first element lies `offset` bytes past a 256-byte boundary."""
    values = np.asarray(values)
    raw = np.zeros(values.nbytes + 256 + offset, np.uint8)
    start = -raw.ctypes.data % 256 + offset
    array = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def element_strides(array):
    return tuple(stride // array.itemsize for stride in array.strides)


def assert_memory_is_flat(one_round):
    def traced_after(rounds):
        for _ in range(rounds):
            one_round()
        sys._clear_type_cache()  # it keeps the names of attributes
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = traced_after(50), traced_after(300)
    finally:
        tracemalloc.stop()
    assert after - before < 300 * 32  # less than the smallest thing that a round could leak


def python_calls_of(function, *args, **kwargs):
    """The names of the Python functions that run in a call, once it has been made before."""
    names = []
    function(*args, **kwargs)
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return names
