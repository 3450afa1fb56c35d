"""Files, pickles and comparisons, each beside its fastest peer.

    python -m bench.storage [FOLDER]

Files go to FOLDER, or to the temporary folder, and stay in the page cache. The exit status is 1 if
a target is missed. Peak memory is measured on Linux only.
"""

import functools
import itertools
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import dlpack_bridge as db
from bench._timing import Targets, best_seconds, machine

MIB = 2**20
SAVE_TARGET = 1.2  # times safetensors' time
LOAD_TARGET = 1.1  # likewise
OPEN_TARGET = 1.5  # the largest file's time over the smallest's
MEMORY_TARGET = 8 * MIB
targets = Targets()


def verdict(label: str, value: float, target: float | None) -> str:
    return "" if target is None else f"  {targets.verdict(label, value <= target)}"


def compare(
    label: str,
    ours: Callable[[], object],
    peers: Mapping[str, Callable[[], object]],
    target: float | None = None,
) -> float:
    seconds = best_seconds({"ours": ours, **peers}, rounds=9)
    peer = min(peers, key=seconds.__getitem__)
    ratio = seconds["ours"] / seconds[peer]
    print(
        f"  {label:40}{seconds['ours'] * 1e3:9.3f} ms {ratio:7.2f}x {peer}"
        f" ({seconds[peer] * 1e3:.3f} ms){verdict(label, ratio, target)}"
    )
    return seconds["ours"]


def floats(*shape: int) -> Any:
    return np.random.default_rng(0).random(shape, np.float32)


def encoder() -> dict[str, Any]:
    """The shapes of a six-layer BERT of width 384."""
    layer = [(384, 384)] * 4 + [(1536, 384), (384, 1536), (1536,)] + [(384,)] * 9
    return {f"weight.{n}": floats(*shape) for n, shape in enumerate([(30522, 384), *layer * 6])}


def savers(ours: Path, tensors: dict[str, Any], peer_save: Any) -> tuple[Any, Any]:
    """The last file goes first: to save over one, ext4 waits for the disk, and hides the rest."""

    def anew(path: Path, save: Callable[[Path], None]) -> None:
        path.unlink(missing_ok=True)
        save(path)

    theirs = ours.with_name("theirs")
    return lambda: anew(ours, lambda path: db.save(path, tensors)), {
        "safetensors": lambda: anew(theirs, lambda path: peer_save(tensors, path))
    }


def saving(path: Path) -> None:
    print("Saving")
    as_torch = {name: torch.from_numpy(array) for name, array in encoder().items()}
    for label, tensors, peer in [
        ("1 x 128 MiB", {"x": floats(8192, 4096)}, safetensors.numpy),
        ("encoder, 97 tensors, 85 MiB", encoder(), safetensors.numpy),
        ("the same from PyTorch", as_torch, safetensors.torch),
        ("1000 x 64 KiB", {str(n): floats(128, 128) for n in range(1000)}, safetensors.numpy),
        ("2000 x 1 KiB", {str(n): floats(256) for n in range(2000)}, safetensors.numpy),
        ("2000 shapes, up to 8 KiB", {str(n): floats(n) for n in range(2000)}, safetensors.numpy),
        ("1 x 1 KiB", {"x": floats(256)}, safetensors.numpy),
    ]:
        compare(label, *savers(path, tensors, peer.save_file), SAVE_TARGET)

    def save_contiguous(tensors: dict[str, Any], path: Path) -> None:
        safetensors.numpy.save_file({"x": np.ascontiguousarray(tensors["x"])}, path)

    print("Saving what safetensors must first make contiguous")
    image = {"x": floats(32, 128, 128, 32).transpose(0, 3, 1, 2)}
    compare("channels-last, 64 MiB", *savers(path, image, save_contiguous), SAVE_TARGET)
    wide = {"x": floats(65536, 256).T}
    compare("transposed, 64 MiB", *savers(path, wide, save_contiguous), SAVE_TARGET)
    compare("gapped, 64 MiB", *savers(path, {"x": floats(8192, 4096)[:, ::2]}, save_contiguous))


def peak_growth(call: Callable[[], object]) -> int:
    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    call()
    return peak() - before


def memory(path: Path) -> None:
    print("Growth of peak memory, with a tensor of 128 MiB")
    array = floats(8192, 4096)
    calls: dict[str, Callable[[], object]] = {
        "save": lambda: db.save(path, {"x": array}),
        "save, transposed": lambda: db.save(path, {"x": array.T}),
        "save, reversed": lambda: db.save(path, {"x": array[::-1]}),
        "load, mapped": lambda: db.load(path, mmap=True),
    }
    growths = {label: peak_growth(call) for label, call in calls.items()}
    for label, saved in {"load": array, "load, transposed": array.T}.items():
        db.save(path, {"x": saved})
        growths[f"{label}, beyond the tensor"] = peak_growth(lambda: db.load(path)) - array.nbytes
    for label, growth in growths.items():
        print(f"  {label:40}{growth / MIB:9.1f} MiB{verdict(label, growth, MEMORY_TARGET)}")
    print(f"  {'one copy, as a control':40}{peak_growth(array.copy) / MIB:9.1f} MiB")


def mapping(path: Path) -> None:
    print("Mapping 16 tensors")
    files = {f"{mib} MiB in all": (mib, path.with_name(str(mib))) for mib in (2, 32, 512)}
    for mib, file in files.values():
        db.save(file, dict.fromkeys(map(str, range(16)), floats(mib, MIB // 64)))
    seconds = best_seconds(
        {label: functools.partial(db.load, file, mmap=True) for label, (_, file) in files.items()}
    )
    for label, (_, file) in files.items():
        ratio = seconds[label] / next(iter(seconds.values()))
        note = verdict(label, ratio, OPEN_TARGET)
        print(f"  {label:40}{seconds[label] * 1e3:9.3f} ms {ratio:7.2f}x the smallest{note}")
        file.unlink()

    safetensors.numpy.save_file(encoder(), path)
    compare(
        "the encoder, as PyTorch tensors",
        lambda: {name: db.convert(x, "torch") for name, x in db.load(path, mmap=True).items()},
        {"safetensors": lambda: safetensors.torch.load_file(path)},
    )


def loading(path: Path) -> None:
    def ours(framework: str) -> Callable[[], object]:
        return lambda: {name: db.convert(x, framework) for name, x in db.load(path).items()}

    print("Reading, as NumPy arrays")
    peer = {"safetensors": lambda: safetensors.numpy.load_file(path)}
    for label, tensors, target in [
        ("1 x 128 MiB", {"x": floats(8192, 4096)}, LOAD_TARGET),
        ("encoder", encoder(), LOAD_TARGET),
        ("1000 x 64 KiB", {str(n): floats(128, 128) for n in range(1000)}, LOAD_TARGET),
        ("2000 x 1 KiB", {str(n): floats(256) for n in range(2000)}, None),
    ]:
        db.save(path, tensors)
        compare(f"read {label}", ours("numpy"), peer, target)

    def channels_last() -> object:
        return safetensors.torch.load_file(path)["x"].contiguous(memory_format=torch.channels_last)

    print("Reading into a layout, as PyTorch tensors")
    db.save(path, {"x": floats(32, 128, 128, 32).transpose(0, 3, 1, 2)})
    compare(
        "read channels-last, 64 MiB", ours("torch"), {"safetensors": channels_last}, LOAD_TARGET
    )


def out_of_band(x: object) -> object:
    buffers: list[pickle.PickleBuffer] = []
    return pickle.loads(pickle.dumps(x, 5, buffer_callback=buffers.append), buffers=buffers)


def in_memory() -> None:
    array = floats(8, 128, 128, 32).transpose(0, 3, 1, 2)
    tensor, in_torch = db.from_dlpack(array), torch.from_numpy(array)
    print("A channels-last tensor of 16 MiB")
    compare(
        "pickled out of band, and back",
        lambda: out_of_band(tensor),
        {"numpy": lambda: out_of_band(array), "torch": lambda: out_of_band(in_torch)},
    )
    others = {"equal": array.copy(), "close": array + np.float32(1e-6)}
    for (label, other), order in itertools.product(others.items(), ["C", "channels_last"]):
        expected = db.convert(db.require(other, order), "numpy")
        compare(f"assert_close, {label}, against {order}", *comparers(array, expected))


def comparers(actual: Any, expected: Any) -> tuple[Any, Any]:
    in_torch = torch.from_numpy(actual), torch.from_numpy(expected)
    return lambda: db.testing.assert_close(actual, expected), {
        "numpy": lambda: np.testing.assert_allclose(actual, expected, rtol=1.3e-6, atol=1e-5),
        "torch": lambda: torch.testing.assert_close(*in_torch),
    }


def main() -> None:
    print(f"{machine()}, safetensors {safetensors.__version__}")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as folder:
        path = Path(folder, "ours")
        saving(path)
        if sys.platform == "linux":
            memory(path)
        mapping(path)
        loading(path)
    in_memory()
    targets.exit()


if __name__ == "__main__":
    main()
