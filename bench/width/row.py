"""A row of the table, and how it is set up, checked and timed."""

import functools
import importlib
import re
import tempfile
import timeit
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench._timing import best_seconds
from bench.width.values import assert_same

SHAPES = {"small": (3, 4), "large": (600, 1000)}
SMALL = ("small",)

# What a row's code may use without importing it.
MODULES = {
    **{name: name for name in ("array", "copy", "pickle")},
    **{name: name for name in ("h5py", "jax", "ml_dtypes", "paddle", "torch", "tvm_ffi")},
    "Image": "PIL.Image",
    "abi": "dlpack_bridge.abi",
    "db": "dlpack_bridge",
    "executorch": "executorch.runtime",
    "jnp": "jax.numpy",
    "mx": "mlx.core",
    "np": "numpy",
    "ort": "onnxruntime",
    "pa": "pyarrow",
    "pd": "pandas",
    "pl": "polars",
    "props": "bench.width.props",
    "safetensors": "safetensors",
    "st_numpy": "safetensors.numpy",
    "st_torch": "safetensors.torch",
    "tf": "tensorflow",
    "wp": "warp",
    "xp": "array_api_strict",
    "xr": "xarray",
}


class Row(NamedTuple):
    """Its code starts with `a`, a float32 matrix of whole numbers, and `path`, a free file name."""

    call: str  # the public name that it times
    source: str
    setup: str
    ours: str
    peers: tuple[str, ...]  # the fastest of these is the one to beat
    outcome: str = "result"  # what must be the same after each line
    sizes: tuple[str, ...] = tuple(SHAPES)
    needs: tuple[str, ...] = ()  # modules that its code uses and does not name

    @property
    def label(self) -> str:
        return f"{self.ours}  [{self.source}]"


class Timing(NamedTuple):
    row: Row
    size: str
    ours: float
    theirs: float
    peer: str

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.peer else 0

    @property
    def is_slow(self) -> bool:
        return self.ratio > 1.5 and self.ours - self.theirs > 1e-6


@functools.cache
def _module(name: str) -> Any:
    try:
        module = importlib.import_module(name)
    except ImportError:
        return None
    if name == "warp":
        module.config.quiet = True
        module.init()
    return module


def _modules_in(code: Iterable[str]) -> dict[str, str]:
    words = re.findall(r"(?<![\w.'])(\w+)[.)]", "\n".join(code))
    return {word: MODULES[word] for word in words if word in MODULES}


def modules_of(row: Row) -> set[str]:
    return {*row.needs, *_modules_in([row.setup, row.ours, row.outcome, *row.peers]).values()}


def missing_modules(row: Row) -> set[str]:
    return {name for name in modules_of(row) if _module(name) is None}


@functools.cache
def _matrix(size: str) -> Any:
    # Whole numbers below 256 are exact in every dtype that a row casts to.
    return np.random.default_rng(0).integers(1, 128, SHAPES[size]).astype(np.float32)


def _namespace(row: Row, size: str, folder: str) -> dict[str, Any]:
    modules = _modules_in([row.setup, row.ours, row.outcome, *row.peers])
    names = {word: _module(name) for word, name in modules.items()}
    names |= {"a": _matrix(size).copy(), "path": str(Path(tempfile.mkdtemp(dir=folder), "file"))}
    exec(row.setup, names)
    return names


def _outcome(row: Row, line: str, names: dict[str, Any]) -> Any:
    exec(f"result = {line}", names)
    return eval(row.outcome, names)


def check(row: Row, size: str) -> None:
    """Raises unless every line runs, and each peer gives what ours does."""
    with tempfile.TemporaryDirectory() as folder:
        # A line that only has an effect must not find that another has had it already.
        is_pure = row.outcome == "result"
        names = _namespace(row, size, folder)
        if not row.peers:
            _outcome(row, row.ours, names)
        for peer in row.peers:
            ours = _outcome(row, row.ours, names)  # anew, as reading a capsule uses it up
            theirs = _outcome(row, peer, names if is_pure else _namespace(row, size, folder))
            assert_same(ours, theirs)


def measure(row: Row, size: str, seconds: float) -> Timing:
    """Spends about `seconds` on each line, or as long as three calls take."""
    with tempfile.TemporaryDirectory() as folder:
        names, lines = _namespace(row, size, folder), (row.ours, *row.peers)
        slowest = max(min(timeit.repeat(line, globals=names, repeat=2, number=1)) for line in lines)
        batch = 0.0005
        rounds = max(3, round(seconds / max(batch, slowest)))
        calls = {line: line for line in lines}
        times = best_seconds(calls, names, rounds=rounds, batch_seconds=batch)
    peer = min(row.peers, key=times.__getitem__, default="")
    return Timing(row, size, times[row.ours], times.get(peer, 0), peer)
