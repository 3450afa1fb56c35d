"""Files, pickles and comparisons, each beside its fastest peer.

    python -m bench.storage [FOLDER]

Files go to FOLDER, or to the temporary folder, and stay in the page cache. The exit status is 1 if
a target is missed. Peak memory is measured on Linux only.
"""

import itertools
import json
import pickle
import re
import shutil
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.flax
import safetensors.numpy
import safetensors.torch
import torch

import dlpack_bridge as db
from bench._timing import Targets, best_seconds, machine

MIB = 2**20
SAVE_TARGET = 1.2  # times safetensors' time
LOAD_TARGET = 1.0  # times that of its loader and a copy of each tensor; if mapped, its loader alone
SCALING_TARGET = 13  # at ten times the size
OPEN_TARGET = 1.5  # the largest file's time over the smallest's
MEMORY_TARGET = 8 * MIB
INDEX = "model.safetensors.index.json"
LOADERS: dict[str, Any] = {
    "torch": safetensors.torch,
    "jax": safetensors.flax,
    "numpy": safetensors.numpy,
}
COPIES: dict[str, Callable[[Any], Any]] = {
    "torch": torch.clone,
    "jax": partial(jax.device_put, may_alias=False),
    "numpy": np.ndarray.copy,
}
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
        f"  {label:48}{seconds['ours'] * 1e3:9.3f} ms {ratio:7.2f}x {peer}"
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
    loads: list[tuple[str, Any, str, dict[str, Any]]] = [
        ("load", array, "torch", {}),
        ("load, transposed", array.T, "torch", {}),
        ("load for JAX", array, "jax", {}),
        ("load for JAX, narrowed", array.astype("f8"), "jax", {"narrow": True}),
        (
            "load, cast, column-major",
            array.astype("f2"),
            "numpy",
            {"dtype": "float32", "order": "F"},
        ),
    ]
    for label, saved, to, keywords in loads:
        db.save(path, {"x": saved})
        db.convert(array[0], to)  # the framework starts
        growth = peak_growth(partial(db.load, path, to, **keywords))
        growths[f"{label}, beyond the tensor"] = growth - array.nbytes
    for label, growth in growths.items():
        print(f"  {label:48}{growth / MIB:9.1f} MiB{verdict(label, growth, MEMORY_TARGET)}")
    print(f"  {'one copy, as a control':48}{peak_growth(array.copy) / MIB:9.1f} MiB")


def mapping(path: Path) -> None:
    print("Mapping 16 tensors")
    files = {f"{mib} MiB in all": (mib, path.with_name(str(mib))) for mib in (2, 32, 512)}
    for mib, file in files.values():
        db.save(file, dict.fromkeys(map(str, range(16)), floats(mib, MIB // 64)))
    seconds = best_seconds(
        {label: partial(db.load, file, mmap=True) for label, (_, file) in files.items()}
    )
    for label, (_, file) in files.items():
        ratio = seconds[label] / next(iter(seconds.values()))
        note = verdict(label, ratio, OPEN_TARGET)
        print(f"  {label:48}{seconds[label] * 1e3:9.3f} ms {ratio:7.2f}x the smallest{note}")
        file.unlink()


def small_tensors(count: int) -> dict[str, Any]:
    return dict.fromkeys((f"layers.{n}.weight" for n in range(count)), floats(256))


def write_checkpoint(folder: Path, tensors: dict[str, Any], shards: int = 1) -> Path:
    """The path of the one file, or else the folder."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if shards == 1:
        safetensors.numpy.save_file(tensors, path := folder / "model.safetensors")
        return path
    names, weight_map = list(tensors), {}
    for number in range(shards):
        shard, part = f"model-{number + 1:05}-of-{shards:05}.safetensors", names[number::shards]
        safetensors.numpy.save_file({name: tensors[name] for name in part}, folder / shard)
        weight_map |= dict.fromkeys(part, shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def by_safetensors(path: Path, to: str, then: Callable[[Any], Any] | None = None) -> object:
    load_file = LOADERS[to].load_file
    if path.suffix:
        tensors = load_file(path)
    else:
        tensors = {}
        for shard in set(json.loads((path / INDEX).read_bytes())["weight_map"].values()):
            tensors |= load_file(f"{path}/{shard}")
    if then:
        tensors = {name: then(x) for name, x in tensors.items()}
    return jax.block_until_ready(tensors) if to == "jax" else tensors


def loading(folder: Path) -> None:
    for label, tensors, shards in [
        ("4 x 32 MiB", dict.fromkeys("abcd", floats(4096, 2048)), 1),
        ("the encoder", encoder(), 1),
        ("the encoder in 8 shards", encoder(), 8),
        ("1000 x 64 KiB", dict.fromkeys(map(str, range(1000)), floats(128, 128)), 1),
        ("2000 x 1 KiB", small_tensors(2000), 1),
        ("2000 x 1 KiB in 100 shards", small_tensors(2000), 100),
        ("2000 shapes, up to 8 KiB", {str(n): floats(n) for n in range(2000)}, 1),
        ("1 x 1 KiB", small_tensors(1), 1),
    ]:
        print(f"Loading {label}")
        path = write_checkpoint(folder, tensors, shards)
        for to, copy in COPIES.items():
            ours, theirs = partial(db.load, path, to), partial(by_safetensors, path, to)
            compare(f"{label}, to {to}", ours, {"and a copy": partial(theirs, copy)}, LOAD_TARGET)
            compare(
                f"{label}, to {to}, mapped",
                partial(ours, mmap=True),
                {"alone": theirs},
                LOAD_TARGET,
            )

    print("Loading into a layout or a dtype, for PyTorch")
    db.save(path, {"x": floats(32, 128, 128, 32).transpose(0, 3, 1, 2)})
    ours, theirs = partial(db.load, path, "torch"), partial(by_safetensors, path, "torch")
    relayout = partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
    compare("channels-last, 64 MiB", ours, {"safetensors": partial(theirs, relayout)}, LOAD_TARGET)
    db.save(path, {"x": floats(8192, 4096)})
    cast = {"safetensors": partial(theirs, torch.Tensor.bfloat16)}
    compare("128 MiB to bfloat16", partial(ours, dtype="bfloat16"), cast, LOAD_TARGET)


def heap_peak(call: Callable[[], object]) -> int:
    """Of Python's objects, which are all the memory that a mapped checkpoint takes at first."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scaling(folder: Path) -> None:
    print("At ten times the size, as a multiple of the time and of the memory of Python's objects")
    for label, count, shards, more_shards in [
        ("5,000 tensors", 5000, 1, 1),
        ("200 shards of 10 tensors", 2000, 200, 2000),
    ]:
        paths = [
            write_checkpoint(folder, small_tensors(count), shards),
            write_checkpoint(folder.with_name("larger"), small_tensors(10 * count), more_shards),
        ]
        for mmap in False, True:
            few, many = (partial(db.load, path, "torch", mmap=mmap) for path in paths)
            seconds = best_seconds({"few": few, "many": many}, rounds=5)
            ratios = seconds["many"] / seconds["few"], heap_peak(many) / heap_peak(few)
            row = f"{label}, mapped" if mmap else label
            print(
                f"  {row:48}{seconds['few'] * 1e3:9.3f} ms {ratios[0]:7.2f}x {ratios[1]:7.2f}x"
                f"{verdict(row, max(ratios), SCALING_TARGET)}"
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
        loading(Path(folder, "model"))
        scaling(Path(folder, "model"))
    in_memory()
    targets.exit()


if __name__ == "__main__":
    main()
