"""Known values in a framework's device memory, and what the framework itself says of a result.

The frameworks are imported late, as only a child process may set up their devices.
"""

import contextlib
import importlib
from typing import NamedTuple

import numpy as np

import dlpack_bridge as db

HOST = "cpu"
SHAPE = (16, 12)


class Case(NamedTuple):
    owner: str
    layout: str
    dtype: str = "float32"
    imported: bool = False  # the source is a db.Tensor that was imported from the owner's tensor

    def __str__(self):
        return "-".join([self.owner, self.layout, self.dtype]) + (
            "-Tensor" if self.imported else ""
        )


class Seen(NamedTuple):
    kind: str
    device: object
    values: np.ndarray
    orders: set  # which of "C" and "F" it is in
    memory: list  # a range of addresses for each shard

    def overlaps(self, other):
        return any(a.start < b.stop and b.start < a.stop for a in self.memory for b in other.memory)


def numpy_dtype(name):
    importlib.import_module("ml_dtypes")  # it teaches NumPy the name bfloat16
    return np.dtype(name)


def see(tensor):
    """Describe a tensor by asking its framework, and never the bridge."""
    import jax
    import torch

    if isinstance(tensor, db.Tensor):
        return see(torch.from_dlpack(tensor))._replace(kind="Tensor")
    if isinstance(tensor, jax.Array):
        shards = [torch.from_dlpack(shard.data) for shard in tensor.addressable_shards]
        device = HOST if tensor.devices() == {jax.devices()[0]} else tensor.sharding
        return _seen("jax", device, np.array(tensor), map(_layout_of, shards))
    if type(tensor) is torch.Tensor:
        host, name = tensor.detach().cpu(), str(tensor.dtype).removeprefix("torch.")
        values = np.array(host.tolist(), numpy_dtype(name)).reshape(host.shape)
        device = HOST if tensor.is_cpu else tensor.device
        return _seen("torch", device, values, [_layout_of(tensor)])
    assert type(tensor) is np.ndarray, f"got a {type(tensor)}"
    layout = tensor.ctypes.data, tensor.shape, tensor.strides, tensor.itemsize
    return _seen("numpy", HOST, tensor.copy(), [layout])


def _layout_of(tensor):
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return tensor.data_ptr(), tensor.shape, strides, tensor.itemsize


def _seen(kind, device, values, layouts):
    orders, memory = {"C", "F"}, []
    for address, shape, strides, itemsize in layouts:
        if 0 in shape:
            continue
        orders = {o for o in orders if np.empty(shape, f"V{itemsize}", o).strides == strides}
        steps = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        start = address + sum(step for step in steps if step < 0)
        memory.append(range(start, start + sum(map(abs, steps)) + itemsize))
    return Seen(kind, device, values, orders, memory)


class Source:
    """`x` holds `values` on `device`. `planted` replaces the values from index (0, 5) on."""

    def __init__(self, case, planted=()):
        values = np.arange(1, 1 + np.prod(SHAPE)).reshape(SHAPE)
        if case.dtype == "bool":
            values = values % 5 == 1
        values = values.astype(numpy_dtype(case.dtype))
        values[0, 5 : 5 + len(planted)] = planted
        self.values = {
            "broadcast": np.tile(values[0], (len(values), 1)),
            "0-d": values[0, 0, ...],
            "empty": values[:, :0],
        }.get(case.layout, values)
        self.native = self.place(case.layout)
        self.seen = see(self.native)
        self.device = self.seen.device
        self.x = db.from_dlpack(self.native) if case.imported else self.native
        self.kind = "Tensor" if case.imported else self.own
        self.plans = []

    def convert(self, x, to, **keywords):
        """`db.convert`, with a note of what `explain` foretold."""
        self.plans.append(db.explain(x, to, **keywords))
        return db.convert(x, to, **keywords)


class OnTorchDevice(Source):
    own, other = "torch", "jax"

    def place(self, layout):
        import torch

        from tests.devices.python_backend import DEVICE

        dtype = getattr(torch, self.values.dtype.name)
        host = torch.tensor(self.values.tolist(), dtype=dtype).reshape(self.values.shape)
        if layout == "broadcast":
            return host[0].to(DEVICE).expand(SHAPE)
        strides, offset = {
            "transposed": ((1, SHAPE[0]), 0),
            "stepped": ((4 * SHAPE[1], 2), 0),
            "offset": (host.stride(), 7),
            "0-d": ((), 3),
        }.get(layout, (host.stride(), 0))
        memory = torch.zeros(4 * np.prod(SHAPE), dtype=dtype, device=DEVICE)
        return memory.as_strided(host.shape, strides, offset).copy_(host)

    @contextlib.contextmanager
    def spending(self, *, allocations=None, up=0, down=0):
        """The block makes so many allocations on the device, and moves at most so many bytes."""
        from tests.devices.python_backend import counting

        with counting() as usage:
            yield
        assert usage.uploaded <= up, f"{usage}, but at most {up} bytes may go up"
        assert usage.downloaded <= down, f"{usage}, but at most {down} bytes may come down"
        if allocations is not None:
            expected = allocations if self.values.size else 0
            assert len(usage.allocations) == expected, f"{usage}, but expected {expected}"


class ShardedByJax(Source):
    own, other = "jax", "torch"

    def place(self, layout):
        import jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
        axes = {"split": ["x", "y"], "split-and-replicated": [None, "y"]}
        sharding = NamedSharding(mesh, PartitionSpec(*axes.get(layout, [])))
        return jax.device_put(self.values.copy(), sharding)

    def spending(self, **_):
        """JAX does not count transfers from its CPU devices."""
        return contextlib.nullcontext()


SOURCES = {"torch": OnTorchDevice, "jax": ShardedByJax}
