"""One small kernel behind our door, nanobind's ndarray and tvm-ffi: python -m bench.kernels"""

import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
import tvm_ffi
from tvm_ffi import libinfo

import dlpack_bridge as db
from bench._timing import Targets, machine, median_ratio, seconds_by_round
from tests.kernels import building

FLAGS = "-O3", "-DNDEBUG"
NOISE = 1.05  # two loops that compile to the same code differ by about this much
# A call, the framework of its tensors, and the most that our time may be of each peer's.
ROWS = {
    "three NumPy arrays": ("axpy(2.0, x, y, out)", np, {"nanobind": 1, "tvm-ffi": 1}),
    "three PyTorch tensors": ("axpy(2.0, x, y, out)", torch, {"nanobind": 0.2, "tvm-ffi": 0.9}),
    "two JAX arrays": ("dot(x, y)", jnp, {"nanobind": 1, "tvm-ffi": 1}),
    "two PyTorch tensors, and a new one": ("axpy_new(2.0, x, y)", torch, {"tvm-ffi": 1}),
}
targets = Targets()


def build(folder: str) -> tuple[Any, dict[str, Any]]:
    here = Path(__file__).parent
    runtime = building.nanobind_runtime(folder, *FLAGS)
    ours = building.load(building.build(here / "axpy_nanobind.cpp", folder, *FLAGS, *runtime))
    headers = ["-I", libinfo.find_include_path(), "-I", libinfo.find_dlpack_include_path()]
    built = building.build(
        here / "axpy_tvm_ffi.cpp", folder, *FLAGS, *headers, libinfo.find_libtvm_ffi()
    )
    nanobind = SimpleNamespace(axpy=ours.ndarray_axpy, dot=ours.ndarray_dot)
    return ours, {"nanobind": nanobind, "tvm-ffi": tvm_ffi.load_module(str(built))}


def report(
    label: str, calls: dict[str, str], names: dict[str, Any], most: dict[str, float]
) -> None:
    rounds = seconds_by_round(calls, names, rounds=60)
    ours = rounds.pop("ours")
    for peer, theirs in rounds.items():
        ratio = median_ratio(ours, theirs)
        verdict = targets.verdict(f"{label}, beside {peer}", ratio <= most[peer])
        times = f"{min(ours) * 1e6:8.3f}{min(theirs) * 1e6:8.3f}"
        print(f"{times}{ratio:7.2f}{most[peer]:6.2f} {verdict:7}{label}, beside {peer}")


def report_doors(ours: Any, peers: dict[str, Any]) -> None:
    values = np.arange(6, dtype="f").reshape(2, 3)
    expected = {"axpy": 2 * values + values**2, "dot": np.sum(values**3)}
    for label, (call, framework, most) in ROWS.items():
        function = call.partition("(")[0]
        tensors = {"x": values, "y": values**2, "out": np.zeros_like(values)}
        names = {name: framework.asarray(array.copy()) for name, array in tensors.items()}
        calls = {}
        for number, (door, module) in enumerate({"ours": ours, **peers}.items()):
            if door == "ours" or door in most:
                names[f"door{number}_{function}"] = getattr(module, function)
                calls[door] = f"door{number}_{call}"
                names["out"] *= 0
                result = eval(calls[door], names)
                found = names["out"] if result is None else result
                assert np.array_equal(found, expected[function.removesuffix("_new")])
        report(label, calls, names, most)


def report_indexing(ours: Any) -> None:
    for shape in (32, 128), (1024, 1024):
        names = {"ours": ours, **{name: np.ones(shape, "f") for name in ("x", "y", "out")}}
        calls = {
            "ours": "ours.by_index(2.0, x, y, out)",
            "a raw pointer": "ours.by_pointer(2.0, x, y, out)",
        }
        report(f"operator() over {shape}", calls, names, {"a raw pointer": NOISE})


def report_cffi() -> None:
    """Beside the pointer that people take by hand, which has no shape and keeps nothing alive."""
    addresses = {np: "x.ctypes.data", torch: "x.data_ptr()"}
    for framework, address in addresses.items():
        names = {"dltensor": db.abi.dltensor, "cast": db.abi.ffi.cast, "x": framework.ones((2, 3))}
        calls = {"ours": "dltensor(x)", "ffi.cast": f"cast('float *', {address})"}
        report(f"abi.dltensor of {framework.__name__}", calls, names, {"ffi.cast": 1.5})


def main() -> None:
    packages = "numpy", "torch", "jax", "nanobind", "apache-tvm-ffi"
    print(f"{machine()}; {', '.join(f'{name} {version(name)}' for name in packages)}")
    with tempfile.TemporaryDirectory() as folder:
        ours, peers = build(folder)
    print(f"{'us':>8}{'peer':>8}{'ratio':>7}{'most':>6}")
    report_doors(ours, peers)
    report_indexing(ours)
    report_cffi()
    targets.exit()


if __name__ == "__main__":
    main()
