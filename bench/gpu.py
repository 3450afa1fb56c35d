"""Hand-offs on a GPU, beside the frameworks' own calls: python -m bench.gpu

With --stand-in it needs no GPU. A driver that does nothing leaves only our own time, which is set
beside that of the same call on host memory.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
from typing import Any

import dlpack_bridge as db
from bench._timing import Targets, machine, median_ratio, seconds_by_round
from dlpack_bridge import _native
from dlpack_bridge._adapters.source import Source

SHAPE = (2, 3, 4, 5)
MOST_FOR_TORCH_IMPORT, MOST_OVER_HOST = 3e-6, 1e-6


def on_hardware(targets: Targets) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        db.from_dlpack(b"", device="cuda")
    except db.DeviceError as error:
        sys.exit(f"needs a GPU, or --stand-in: {error}")
    import cupy
    import jax.numpy as jnp
    import torch

    sources = {
        "cupy": cupy.ones(SHAPE, "f"),
        "torch": torch.ones(SHAPE).cuda(),
        "jax": jnp.ones(SHAPE),
    }
    direct = {"cupy": cupy.from_dlpack, "torch": torch.from_dlpack, "jax": jnp.from_dlpack}
    print(f"{torch.cuda.get_device_name()}; {machine()}")
    beside_direct_calls(targets, sources, direct)


def beside_direct_calls(targets: Targets, sources: dict[str, Any], direct: dict[str, Any]) -> None:
    print(f"{'host time per call':24}{'ours, us':>9}{'direct, us':>12}{'ratio':>7}")
    for name, x in sources.items():
        for to in [each for each in direct if each != name]:
            namespace = {"x": x, "to": to, "convert": db.convert, "direct": direct[to]}
            calls = {"ours": "convert(x, to, assume_no_writes=True)", "direct": "direct(x)"}
            ours, theirs = seconds_by_round(calls, namespace, rounds=50).values()
            ratio, pair = median_ratio(ours, theirs), f"{name} to {to}"
            times = f"{min(ours) * 1e6:9.1f}{min(theirs) * 1e6:12.1f}"
            print(f"{pair:24}{times}{ratio:7.2f}  {targets.verdict(pair, ratio <= 1)}")
        label, namespace = f"from_dlpack({name})", {"x": x, "load": db.from_dlpack}
        alone = min(seconds_by_round({"ours": "load(x)"}, namespace)["ours"])
        verdict = targets.verdict(label, alone <= MOST_FOR_TORCH_IMPORT) if name == "torch" else ""
        print(f"{label:24}{alone * 1e6:9.1f}{verdict:>24}")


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
