"""Hand-offs, transfers and copies on a GPU, beside the frameworks' own calls: python -m bench.gpu

With --stand-in it needs no GPU. A driver that does nothing leaves only our own time, which is set
beside that of the same call on host memory.
"""

import argparse
import functools
import itertools
import os
import re
import shutil
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import dlpack_bridge as db
from bench._timing import Targets, machine, median_ratio, seconds_by_round
from bench.gpu_report import GOOD, Entry, Journal, line_of
from dlpack_bridge import _native
from dlpack_bridge._adapters.source import Source

SHAPE = (2, 3, 4, 5)
SIZES = {"small": SHAPE, "large": (16, 64, 128, 128)}  # 480 bytes and 64 MiB of float32
MOST_FOR_TORCH_IMPORT, MOST_OVER_HOST = 1.5e-6, 1e-6
KERNEL = Path(__file__).parents[1] / "tests/kernels/sources/cuda_kernel.cu"

Row: TypeAlias = Callable[[], Entry]


class Framework(NamedTuple):
    """Its own calls, as expressions with {} for a tensor."""

    share: str
    copy: str
    upload: str
    download: str
    relayout: str  # from row-major to channels-last
    cast: str  # from int16 to float32, for which no value needs a check
    wait: str  # gives the tensor, once it has its values


FRAMEWORKS = {
    "cupy": Framework(
        share="cupy.from_dlpack({})",
        copy="{}.copy()",
        upload="cupy.asarray({})",
        download="{}.get()",
        relayout="{}.transpose(0, 2, 3, 1).copy(order='C').transpose(0, 3, 1, 2)",
        cast="{}.astype('float32')",
        wait="({}, cupy.cuda.get_current_stream().synchronize())[0]",
    ),
    "torch": Framework(
        share="torch.from_dlpack({})",
        copy="{}.clone()",
        upload="torch.from_numpy({}).to('cuda')",
        download="{}.cpu().numpy()",
        relayout="{}.contiguous(memory_format=torch.channels_last)",
        cast="{}.float()",
        wait="({}, torch.cuda.synchronize())[0]",
    ),
    "jax": Framework(
        share="jax.numpy.from_dlpack({})",
        copy="{}.copy()",
        upload="jax.device_put({})",
        download="np.asarray({})",
        relayout="",  # its arrays have no layout to ask for
        cast="{}.astype('float32')",
        wait="{}.block_until_ready()",
    ),
}


class Table:
    """The rows. Each makes its own tensors, so that a failure costs only that row."""

    def __init__(self, frameworks: Mapping[str, Framework], device: str, **modules: Any) -> None:
        self._frameworks = frameworks
        self._names = {"np": np, "device": device, **modules}
        self._names |= {"convert": db.convert, "from_dlpack": db.from_dlpack}

    def rows(self) -> dict[str, Row]:
        return dict(
            itertools.chain(self._hand_offs(), self._transfers(), self._changes(), self._kernels())
        )

    def _hand_offs(self) -> Iterator[tuple[str, Row]]:
        for name in self._frameworks:
            yield f"from_dlpack({name})", partial(self._import, name)
        for name, to in itertools.permutations(self._frameworks, 2):
            own = self._frameworks[to]
            ours, direct = f"convert(x, {to!r}, assume_no_writes=True)", own.share.format("x")
            yield f"{name} to {to}, shared", partial(self._compare, ours, direct, name)
            if "jax" in (name, to):
                calls = f"convert(x, {to!r})", own.copy.format(direct)
                yield from self._by_size(f"{name} to {to}, copied", calls, name, own)

    def _transfers(self) -> Iterator[tuple[str, Row]]:
        for (name, own), (size, shape) in itertools.product(
            self._frameworks.items(), SIZES.items()
        ):
            calls = f"convert(x, {name!r}, device=device)", own.upload.format("x")
            waited = map(own.wait.format, calls)
            yield f"upload to {name}, {size}", partial(self._compare, *waited, None, shape)
            # JAX keeps what it has downloaded, so both calls start from a fresh copy.
            x = "jax.device_put(x, may_alias=False)" if name == "jax" else "x"
            calls = f"convert({x}, 'numpy', device='cpu')", own.download.format(x)
            yield f"download from {name}, {size}", partial(self._compare, *calls, name, shape)

    def _changes(self) -> Iterator[tuple[str, Row]]:
        for name, own in self._frameworks.items():
            if own.relayout:
                calls = f"convert(x, {name!r}, order='channels_last')", own.relayout.format("x")
                yield from self._by_size(f"relayout in {name}", calls, name, own)
            calls = f"convert(x, {name!r}, dtype='float32')", own.cast.format("x")
            yield from self._by_size(f"cast in {name}", calls, name, own, "int16")

    def _kernels(self) -> Iterator[tuple[str, Row]]:
        for name in self._frameworks:
            if name != "jax":  # it names no stream for a kernel to run on
                yield f"a kernel beside x - x in {name}", partial(self._kernel, name)

    def _by_size(
        self, label: str, calls: tuple[str, str], source: str, to: Framework, dtype: str = "float32"
    ) -> Iterator[tuple[str, Row]]:
        """A small tensor shows the host's time, and a large one, waited for, the device's."""
        for size, shape in SIZES.items():
            timed = calls if shape == SHAPE else map(to.wait.format, calls)
            yield f"{label}, {size}", partial(self._compare, *timed, source, shape, dtype)

    def _namespace(self, source: str | None, shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
        """Its `x` is a tensor of the source's, or else an array in pageable host memory."""
        values = np.resize(np.arange(251, dtype=dtype), shape)
        namespace = {**self._names, "x": values}
        if source:
            own = self._frameworks[source]
            namespace["x"] = eval(own.wait.format(own.upload.format("x")), namespace)
        return namespace

    def _import(self, source: str) -> Entry:
        namespace = self._namespace(source, SHAPE, "float32")
        seconds = min(seconds_by_round({"ours": "from_dlpack(x)"}, namespace)["ours"])
        verdict = "met" if seconds <= MOST_FOR_TORCH_IMPORT else "MISSED"
        return Entry(verdict if source == "torch" else "timed", f"{seconds * 1e6:9.1f} us")

    def _compare(
        self,
        ours: str,
        direct: str,
        source: str | None,
        shape: tuple[int, ...] = SHAPE,
        dtype: str = "float32",
        **names: object,
    ) -> Entry:
        namespace = self._namespace(source, shape, dtype) | names
        results = [eval(call, namespace) for call in (ours, direct)]
        if not (results[0].dtype == results[1].dtype and (results[0] == results[1]).all()):
            return Entry("FAILED", "the two calls give different results")
        del results
        calls, rounds = {"ours": ours, "direct": direct}, 50 if shape == SHAPE else 10
        mine, theirs = seconds_by_round(calls, namespace, rounds=rounds).values()
        ratio = median_ratio(mine, theirs)
        times = f"{min(mine) * 1e6:9.1f} us, direct{min(theirs) * 1e6:9.1f} us, ratio{ratio:6.2f}"
        return Entry("met" if ratio <= 1 else "MISSED", times)

    def _kernel(self, source: str) -> Entry:
        if not shutil.which("nvcc"):
            return Entry("skipped", "needs nvcc on the PATH")
        return self._compare("subtract(x, x)", "x - x", source, subtract=built_kernel())


@functools.cache
def built_kernel() -> Any:
    from tests.kernels import building

    with tempfile.TemporaryDirectory() as folder:
        built = building.build(KERNEL, folder, "-O2", building.LIMITED_API)
        return building.load(built).any_device_float32


def run_rows(rows: Mapping[str, Row], targets: Targets) -> None:
    """Under `make gpu`, it leaves out those that an earlier process has run."""
    journal = Journal.of_parent()
    left = journal.plan(list(rows)) if journal else rows
    for name in filter(left.__contains__, rows):
        if journal:
            journal.begin(name)
        try:
            entry = rows[name]()
        except Exception:
            entry = Entry("FAILED", details=traceback.format_exc())
        print(f"{line_of(name, entry)}\n{entry.details}".rstrip(), flush=True)
        targets.verdict(name, entry.verdict in GOOD)
        if journal:
            journal.end(name, entry)


def on_hardware(targets: Targets) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        db.from_dlpack(b"", device="cuda")
    except db.DeviceError as error:
        sys.exit(f"needs a GPU, or --stand-in: {error}")
    import cupy
    import jax
    import torch

    print(f"{torch.cuda.get_device_name()}; {machine()}")
    run_rows(Table(FRAMEWORKS, "cuda", cupy=cupy, jax=jax, torch=torch).rows(), targets)


class Producer:
    """A framework's tensor that costs the same on either device."""

    __module__ = "producers"

    def __init__(self, device: str) -> None:
        self._tensor = db.from_pointer(2**20, SHAPE, "float32", device=device)
        self._device = self._tensor.__dlpack_device__()

    def __dlpack__(self, *, stream: object = None, max_version: object = None) -> object:
        return _native.capsule_of(self._tensor, False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


class EagerProducer(Producer):
    """As PyTorch's is, it is exported before its device is known."""

    __module__ = "producers"


def register(name: str, stream: int | None, **attributes: object) -> None:
    common = {"name": name, "module": "numpy", "packages": ["none"], "devices": ["cuda"]}
    methods = {"current_stream": lambda self, device: stream, "wrap": lambda self, given: given}
    taking = {"takes": "capsule", "capsule": "versioned", "_wrap_check": None}
    db.register(type(name, (db.Adapter,), {**common, **methods, **taking, **attributes}))


def against_the_stand_in(targets: Targets) -> None:
    from tests.devices import stand_in

    if not (header := stand_in.cuda_header()):
        sys.exit("the stand-in needs cuda.h: pip install nvidia-cuda-runtime")
    with tempfile.TemporaryDirectory() as folder:
        stand_in.use_library(stand_in.build(folder, header))
        db.from_dlpack(b"", device="cuda")

    def as_source(self: object, cls: type) -> Source:
        return Source(exports_eagerly=cls is EagerProducer)

    register("producers", 0xA000, packages=["producers"], _as_source=as_source)
    register("same", 0xA000), register("other", 0xB000), register("legacy", 1)
    register("unnamed", None)
    calls = [
        "from_dlpack(x)",
        "from_dlpack(eager)",
        "from_dlpack(x, stream=stream)",
        "convert(x, 'same')",
        "convert(x, 'other')",
        "convert(eager, 'other')",
        "convert(x, 'legacy')",
        "convert(x, 'unnamed')",
        "convert(x, 'other', device=device)",
        "convert(tensor, 'other')",
        "tensor.__dlpack__(stream=stream)",
        "require(x, 'C')",
        "to_dlpack(x)",
    ]
    namespace = {
        name: getattr(db, name) for name in ("from_dlpack", "convert", "require", "to_dlpack")
    }
    for device, stream in ("cpu", None), ("cuda", 0xB000):
        own = {"x": Producer(device), "eager": EagerProducer(device), "device": device}
        own |= {"stream": stream, "tensor": db.from_dlpack(Producer(device))}
        namespace |= {f"{name}_{device}": value for name, value in own.items()}
    print(f"{machine()}\n{'call':38}{'host, ns':>9}{'CUDA, ns':>10}{'more':>7}")
    for call in calls:
        variants = {
            device: re.sub(r"\b(x|eager|tensor|device|stream)\b(?!=)", rf"\1_{device}", call)
            for device in ("cpu", "cuda")
        }
        host, cuda = seconds_by_round(variants, namespace, rounds=100).values()
        more = statistics.median(b - a for a, b in zip(host, cuda, strict=True))
        times = f"{min(host) * 1e9:9.0f}{min(cuda) * 1e9:10.0f}{more * 1e9:7.0f}"
        print(f"{call:38}{times}  {targets.verdict(call, more <= MOST_OVER_HOST)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="measure only our own time")
    targets = Targets()
    (against_the_stand_in if parser.parse_args().stand_in else on_hardware)(targets)
    targets.exit()


if __name__ == "__main__":
    main()
