"""The cost of a hand-off, beside the frameworks' own calls: python -m bench.exchange [SEED]"""

import gc
import resource
import subprocess
import sys
import time
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
import tvm_ffi

import dlpack_bridge as db
from bench._timing import Targets, best_seconds, machine, median_ratio, seconds_by_round


class Row(NamedTuple):
    ours: str
    peers: tuple[str, ...]  # the fastest of these is the one to beat
    most: float | None  # our time over the peer's; None for a row that is only reported


TO_JAX = Row("convert(array, 'jax')", ("jnp_asarray(array).block_until_ready()",), 0.9)
SHARING = [
    Row("from_dlpack(array)", ("np_from_dlpack(array)", "tvm_from_dlpack(array)"), 1 / 3),
    Row("from_dlpack(tensor)", ("tvm_from_dlpack(tensor)",), 0.8),
    Row("convert(tensor, 'numpy')", ("np_from_dlpack(tensor)",), 1 / 6),
    Row("convert(tensor, 'numpy')", ("tensor.numpy()",), 0.4),
    Row("convert(array, 'torch')", ("torch_from_dlpack(array)",), 1 / 2.7),
    Row("convert(array, 'torch')", ("torch_from_numpy(array)",), 1 / 1.1),
    Row("contiguous.require(array)", ("np_from_dlpack(array)",), 1),
    Row("convert(array, 'jax', copy=False)", ("jnp_from_dlpack(array)",), 0.4),
    TO_JAX,
    Row("ours.__dlpack__(max_version=(1, 3))", ("array.__dlpack__(max_version=(1, 3))",), 1.1),
    Row("to_dlpack(array)", ("array.__dlpack__(max_version=(1, 3))",), 1.6),
    Row("to_dlpack(tensor)", ("torch_to_dlpack(tensor)",), 1.2),
    Row("convert(tensor, 'torch')", ("as_tensor(tensor)",), 1),
    Row("convert(subclass, 'numpy')", ("subclass.numpy()",), 1.5),
    Row("convert(intercepting, 'numpy')", ("intercepting.numpy()",), None),
    Row("convert(jax_array, 'numpy')", ("np_asarray(jax_array)",), 1.2),
    Row("from_dlpack(view)", ("np_frombuffer(view, uint8)",), 1),
    Row(
        "from_pointer(address, shape, 'float32', owner=array)",
        ("ndarray(shape, 'float32', array)",),
        2,
    ),
    Row(
        "from_pointer(start, shape, float32, owner=buffer)", ("ndarray(shape, float32, buffer)",), 2
    ),
    Row("checked(tensor, second, third)", ("checked_by_hand(tensor, second, third)",), 1),
    Row("written(tensor, second, third)", ("checked(tensor, second, third)",), None),
]
ALLOCATING = [
    Row("copyto(out, array)", ("np_copyto(out, array)",), 1),
    Row("copyto(out, permuted)", ("np_copyto(out, permuted)",), 1),
    Row("empty(shape, like=tensor)", ("tensor.new_empty(shape)",), 1.3),
    Row("empty(shape, like=array)", ("np_empty(shape, float32)",), 2),
]
IDLE_KEYWORDS = [
    *("device='cpu'", "device=(1, 0)", "copy=False", "assume_no_writes=True"),
    "device='cpu', copy=None, stream=None",
    "dtype='float32', narrow=True, detach=True",
]
KEYWORDS = [
    Row(f"convert({pair}, {keywords})", (f"convert({pair})",), 1.15)
    for pair in ("tensor, 'numpy'", "array, 'torch'", "array, 'numpy'")
    for keywords in IDLE_KEYWORDS
]
LIKES = [
    Row(f"convert({x}, {like})", (f"convert({x}, {name!r})",), 1.15)
    for x, like, name in [
        ("array", "tensor", "torch"),
        ("tensor", "array", "numpy"),
        ("array", "out", "numpy"),
        ("array", "jax_array", "jax"),
    ]
]
SPELLINGS = [
    Row("convert(array, to='torch')", ("convert(array, 'torch')",), 1.15),
    Row("convert(array, 'torch', device=tensor.device)", ("convert(array, 'torch')",), None),
]
TERMS = [
    *("dtype='float32'", "dtype=float32", "dtype=torch_float32", "dtype=float32, shape=shape"),
    "dtype='float32', shape=('n', 3, None, None), device='cpu', align=4, writable=True",
    "dtype='float32', shape=extents, copy=False",
]
SMALL = (2, 3, 4, 5)
targets = Targets()


class Subclass(torch.Tensor):
    pass


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


HOST_FLOATS = db.Spec("C", dtype="float32", device="cpu")


@db.accepts(x=HOST_FLOATS, y=HOST_FLOATS, z=HOST_FLOATS)
def checked(x, y, z):
    pass


@db.accepts(x=HOST_FLOATS, y=HOST_FLOATS, z=db.Spec("C", dtype="float32", writable=True))
def written(x, y, z):
    pass


def checked_by_hand(*tensors):
    for x in tensors:
        if x.dtype is not torch.float32 or not x.is_cpu:
            raise TypeError("needs float32 on the host")
        x = x.contiguous()


def namespace(shape: tuple[int, ...]) -> dict[str, object]:
    # Bound to plain names, so that no side pays for a module's attribute lookup.
    array, tensor = torch.rand(shape).numpy(), torch.rand(shape)  # torch aligns as JAX needs
    buffer = bytearray(array.nbytes)
    calls = (
        "convert",
        "copyto",
        "empty",
        "from_dlpack",
        "from_pointer",
        "require",
        "to_dlpack",
    )
    return {
        **{name: getattr(db, name) for name in calls},
        "array": array,
        "permuted": np.asfortranarray(array),
        "out": np.empty_like(array),
        "tensor": tensor,
        "second": tensor.clone(),
        "third": tensor.clone(),
        "subclass": tensor.as_subclass(Subclass),
        "intercepting": tensor.as_subclass(Intercepting),
        "jax_array": jnp.array(array),
        "ours": db.from_dlpack(array),
        "buffer": buffer,
        "view": memoryview(buffer),
        "shape": shape,
        "extents": list(shape),
        "address": array.ctypes.data,
        "start": np.frombuffer(buffer).ctypes.data,
        "float32": np.float32,
        "uint8": np.uint8,
        "torch_float32": torch.float32,
        "contiguous": db.Spec("C", dtype="float32", shape=(None,) * 4),
        "checked": checked,
        "written": written,
        "checked_by_hand": checked_by_hand,
        "ndarray": np.ndarray,
        "np_asarray": np.asarray,
        "np_empty": np.empty,
        "as_tensor": torch.as_tensor,
        "np_copyto": np.copyto,
        "np_frombuffer": np.frombuffer,
        "np_from_dlpack": np.from_dlpack,
        "tvm_from_dlpack": tvm_ffi.from_dlpack,
        "torch_from_dlpack": torch.from_dlpack,
        "torch_from_numpy": torch.from_numpy,
        "torch_to_dlpack": torch.utils.dlpack.to_dlpack,
        "jnp_asarray": jnp.asarray,
        "jnp_from_dlpack": jnp.from_dlpack,
    }


def report(
    row: Row,
    names: dict[str, object],
    large: dict[str, object] | None = None,
    rounds: int = 150,
    remark: str = "",
) -> None:
    by_round = seconds_by_round(
        {call: call for call in (row.ours, *row.peers)}, names, rounds=rounds
    )
    times = {call: min(seconds) for call, seconds in by_round.items()}
    at_size = large and best_seconds({row.ours: row.ours}, large, rounds=30)[row.ours]
    peer = min(row.peers, key=times.__getitem__)
    ratio = median_ratio(by_round[row.ours], by_round[peer])
    verdict = f"{row.most:6.2f} {targets.verdict(row.ours, ratio <= row.most)}" if row.most else ""
    print(
        f"{times[row.ours] * 1e9:7.0f}{f'{at_size * 1e9:.0f}' if at_size else '':>9}"
        f"{times[peer] * 1e9:7.0f}{ratio:7.2f}{verdict:14}"
        f"{row.ours}  beside  {peer}{remark}"
    )


def report_calls() -> None:
    small, large = namespace(SMALL), namespace((16, 64, 128, 128))
    print(f"{'ns':>7}{'64 MB':>9}{'peer':>7}{'ratio':>7}{'most':>6}")
    for row in SHARING:
        report(row, small, large)
    for row in ALLOCATING + KEYWORDS + LIKES + SPELLINGS:
        report(row, small)
    for terms in TERMS:
        spec = eval(f"Spec('C', {terms})", {**small, "Spec": db.Spec})
        row = Row(f"require(array, 'C', {terms})", ("spec.require(array)",), 1.5)
        report(row, {**small, "spec": spec})


def report_sizes(seed: int) -> None:
    """A copy for JAX, at a size drawn from each of six ranges up to 100 MB."""
    for power in np.arange(2, 7.4, 0.9) + np.random.default_rng(seed).uniform(0, 0.9, 6):
        names = {
            "convert": db.convert,
            "jnp_asarray": jnp.asarray,
            "array": np.ones(int(10**power), "f"),
        }
        report(TO_JAX, names, rounds=30, remark=f", {names['array'].nbytes:,} bytes")


def report_fresh_tensors() -> None:
    """A data loader's tensors are each seen once, so PyTorch must first make a storage object."""
    calls = {
        "from_dlpack(x)": db.from_dlpack,
        "tvm_from_dlpack(x)": tvm_ffi.from_dlpack,
        "convert(x, 'numpy')": lambda x: db.convert(x, "numpy"),
        "x.numpy()": lambda x: x.numpy(),
    }
    best = dict.fromkeys(calls, float("inf"))
    gc.disable()  # as timeit does
    for _ in range(100):
        for name, call in calls.items():
            batch = [torch.empty(SMALL) for _ in range(500)]
            start = time.perf_counter()
            while batch:
                call(batch.pop())
            best[name] = min(best[name], (time.perf_counter() - start) / 500)
    gc.enable()
    names = list(best)
    for ours, peer in zip(names[::2], names[1::2], strict=True):
        print(
            f"{best[ours] * 1e9:7.0f}{best[peer] * 1e9:14.0f}{best[ours] / best[peer]:7.2f}"
            f"{'':14}{ours}  beside  {peer}, each on a fresh tensor that is then freed"
        )


def report_import_time() -> None:
    program = (
        "import time, numpy; start = time.perf_counter(); import dlpack_bridge; "
        "print(time.perf_counter() - start)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", program]) for _ in range(7)]
    added = min(map(float, runs)) * 1e3
    verdict = targets.verdict("import time", added < 20)
    print(f"import adds {added:.1f} ms to NumPy's; target under 20 ms {verdict}")


def report_memory() -> None:
    def resident_after(trips: int) -> int:
        for _ in range(trips):
            capsule = db.to_dlpack(db.convert(db.convert(array, "torch"), "numpy"))
            db.from_dlpack(capsule)
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * resource.getpagesize()

    array = np.zeros((2, 3, 4, 5), np.float32)
    before = resident_after(10_000)
    growth = (resident_after(1_000_000) - before) / 1024
    verdict = targets.verdict("memory", growth < 512)
    print(f"a million round trips add {growth:.0f} KiB; target flat {verdict}")


def main() -> None:
    print(f"{machine()}; NumPy {np.__version__}, PyTorch {torch.__version__}")
    report_calls()
    report_sizes(int(sys.argv[1]) if sys.argv[1:] else 0)
    report_fresh_tensors()
    report_import_time()
    if sys.platform == "linux":
        report_memory()
    targets.exit()


if __name__ == "__main__":
    main()
