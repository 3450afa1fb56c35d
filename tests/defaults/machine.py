"""Conversions with default keywords, writes, moves and drops in any order, beside a plain model.

Every element of a tensor has one value, so the model of some memory is a `Cell` with a number.
Each framework reads its own tensors. Run it in a child process, with freed memory overwritten.
"""

import ctypes
import gc
import os
import random
import weakref
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pandas as pd
import tensorflow as tf
import torch

import dlpack_bridge as db
from tests.support import aligned, read_only

LENGTH = 2**18
NBYTES = 4 * LENGTH
MOST_HANDLES = 8
MAKERS = {
    "numpy": lambda value: aligned(np.full(LENGTH, value, "f")),
    "torch": lambda value: torch.full((LENGTH,), value),
    "jax": lambda value: jnp.full(LENGTH, value, "float32"),
    "tensorflow": lambda value: tf.fill([LENGTH], value),
    "mlx": lambda value: mx.array(np.full(LENGTH, value, "f")),
    "pandas": lambda value: pd.Series(np.full(LENGTH, value, "f")),
}
TARGETS = [name for name in MAKERS if name != "pandas"]
donating = jax.jit(lambda x: x + 1, donate_argnums=0)


@dataclass
class Cell:
    value: float
    can_change: bool  # through some handle, for all that share it


@dataclass
class Handle:
    tensor: object
    framework: str
    cell: Cell
    is_writable: bool
    is_resizable: bool = False


def extremes(handle):
    x = handle.tensor
    if handle.framework == "tensorflow":
        return float(tf.reduce_min(x)), float(tf.reduce_max(x))
    return x.min().item(), x.max().item()


class Machine:
    def __init__(self, seed):
        self.rng, self.handles, self.history = random.Random(seed), [], []
        self.count, self.ever_made = 0, []

    def fresh_value(self):
        self.count += 1
        return float(self.count)

    def add(self, handle):
        self.handles.append(handle)
        self.ever_made.append(weakref.ref(handle.tensor))

    def some(self, *frameworks):
        found = [each for each in self.handles if not frameworks or each.framework in frameworks]
        handle = self.rng.choice(found) if found else None
        self.history[-1] += f" {handle.framework}" if handle else " nothing"
        return handle

    def make(self):
        name, value = self.rng.choice([*MAKERS, "torch"]), self.fresh_value()
        writable = name in ("numpy", "torch")
        self.add(
            Handle(MAKERS[name](value), name, Cell(value, writable), writable, name == "torch")
        )

    def convert(self):
        if not (source := self.some()):
            return
        to = self.rng.choice(TARGETS)
        self.history[-1] += f" to {to}"
        result = db.convert(source.tensor, to)
        if result is source.tensor:
            return
        if to == "numpy" and source.cell.can_change:
            handle = Handle(result, to, source.cell, source.is_writable)
        elif to == "torch" and source.is_writable:
            handle = Handle(result, to, source.cell, True)
        else:
            handle = Handle(result, to, Cell(source.cell.value, to == "torch"), to == "torch")
        if to == "numpy":
            assert result.flags.writeable == handle.is_writable
        if source.framework == "torch" and self.rng.random() < 0.3:
            source.tensor.cache = result
        self.add(handle)

    def view_read_only(self):
        if source := self.some("numpy"):
            self.add(Handle(read_only(source.tensor), "numpy", source.cell, False))

    def write(self):
        if not (handle := self.some()):
            return
        x, value = handle.tensor, self.fresh_value()
        if handle.is_writable:
            x[:] = handle.cell.value = value
        elif handle.framework == "pandas":
            x.iloc[:] = value
            handle.cell = Cell(value, False)
        elif handle.framework == "mlx":
            x += value - handle.cell.value
            mx.eval(x)
            handle.cell = Cell(value, False)
        elif handle.framework == "tensorflow":  # a slice of all of it shares the memory
            tf.Variable(tf.expand_dims(x, 0)[0]).assign_add(tf.ones(LENGTH))
        elif handle.framework == "jax":
            self.handles = [each for each in self.handles if each is not handle]
            donating(x).block_until_ready()

    def resize(self):
        if (handle := self.some("torch")) and handle.is_resizable:
            x, longer = handle.tensor, handle.tensor.untyped_storage().nbytes() // 4 + 1
            if self.rng.random() < 0.5:
                x.resize_(longer)
            else:
                torch.cat([torch.full((longer,), handle.cell.value)], out=x.resize_(0))
            x.resize_(LENGTH)
            handle.cell = Cell(handle.cell.value, True)

    def move_to_shared_memory(self):
        if (handle := self.some("torch")) and not handle.tensor.is_shared():
            handle.tensor.share_memory_()
            handle.cell, handle.is_resizable = Cell(handle.cell.value, True), False

    def drop(self):
        if handle := self.some():
            self.handles = [each for each in self.handles if each is not handle]

    def step(self):
        rules = [self.make, *[self.convert] * 4, *[self.write] * 2, self.view_read_only]
        rules += [self.resize, self.move_to_shared_memory, self.drop]
        rule = self.drop if len(self.handles) >= MOST_HANDLES else self.rng.choice(rules)
        self.history.append(rule.__name__)
        rule()
        for handle in self.handles:
            found, value = extremes(handle), handle.cell.value
            assert found == (value, value), (handle.framework, found, value, self.history[-12:])


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field_{at}", ctypes.c_size_t) for at in range(10)]


def resources():
    """The bytes that malloc has given out, and the open files, which shared memory needs."""
    for _ in range(3):  # JAX lets go of what it borrowed only at a collection or a call
        jnp.zeros(1).block_until_ready()
        gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    mapped, in_use = info.field_4, info.field_7
    return mapped + in_use, len(os.listdir("/proc/self/fd"))


def run(seed, steps):
    machine = Machine(seed)
    for _ in range(steps):
        machine.step()
    machine.handles.clear()
    found = resources()
    alive = [type(each()) for each in machine.ever_made if each() is not None]
    assert not alive, alive
    return found


def main(seeds, steps):
    mx.set_cache_limit(0)
    gc.freeze()
    before = run("warm-up", 4 * steps)
    for seed in seeds:
        after = run(seed, steps)
        assert after[0] - before[0] < NBYTES, f"seed {seed} left {after[0] - before[0]} bytes"
        assert after[1] <= before[1], f"seed {seed} left a file open"
        before = after
    print("passed")
