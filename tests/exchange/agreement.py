"""Random calls whose answers must agree, however they are spelled and whichever door they use.

The oracle for values and addresses is the NumPy array that each source is built from.
"""

import contextlib
import random
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import dlpack_bridge as db
from dlpack_bridge import _native
from dlpack_bridge._convert.execute import execute
from dlpack_bridge.conformance import Forged, inspect
from tests.support import aligned, read_only

DTYPES = ["bool", "uint8", "int16", "int32", "float16", "float32", "float64", "complex64"]
TABLE = vars(Forged.with_table())["__dlpack_c_exchange_api__"]
CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


def draw_array(rng, dtypes):
    shape = [rng.choice([0, 1, 1, 2, 2, 3, 4, 4]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
    dtype = np.dtype(rng.choice(dtypes))
    steps = [rng.choice([1, 1, 1, 1, -1, 2]) for _ in shape]
    stored = [max(n, 1) * abs(step) for n, step in zip(shape, steps, strict=True)]
    values = (np.arange(int(np.prod(stored))) % 3).astype(dtype).reshape(stored)
    if dtype.kind in "iufc" and dtype.isbuiltin == 1 and rng.random() < 0.05:
        values = values.astype(dtype.newbyteorder())
    array = aligned(values, rng.choice([0, 0, 0, dtype.itemsize]))
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    array = array[(*(slice(n) for n in shape), ...)]
    if rng.random() < 0.4:
        array = array.transpose(rng.sample(range(array.ndim), array.ndim))
    if rng.random() < 0.1:
        array = np.lib.stride_tricks.as_strided(array, (2, *array.shape), (0, *array.strides))
    return array if rng.random() < 0.75 else read_only(array)


def draw_keywords(rng, ndim):
    """Every value of `draw_array` fits each of these dtypes."""
    return {
        "dtype": rng.choice([None, None, None, "float32", "uint8"]),
        "order": rng.choice([None, None, "C", "F", "dense", tuple(rng.sample(range(ndim), ndim))]),
        "assume_no_writes": rng.random() < 0.3,
    }


class Producer:
    """Exports an array's own memory, with the flags that it is told to."""

    __module__ = "unadapted"

    def __init__(self, array, flags=0):
        self.array = array
        self.forged = Forged(
            data=array.ctypes.data,
            shape=array.shape,
            strides=[stride // array.itemsize for stride in array.strides],
            dtype=(CODES[array.dtype.kind], 8 * array.itemsize, 1),
            flags=flags | (not array.flags.writeable),
        )
        self._table_export = self.forged._table_export

    def __dlpack__(self, **keywords):
        return self.forged.capsule()

    def __dlpack_device__(self):
        return 1, 0


class TableFirst(Producer):
    __module__ = "unadapted"
    __dlpack_c_exchange_api__ = TABLE

    def __dlpack__(self, **keywords):
        raise BufferError("only through the table")


class Adapted(Producer):
    __module__ = "adapted"


class Failing(Adapted):
    __module__ = "adapted"

    def __dlpack__(self, **keywords):
        raise RuntimeError("not today")


class Boxed(NamedTuple("Fields", [("inner", Any)])):
    __module__ = "boxed"


class Box(db.Adapter):
    name, module, packages = "box", "numpy", ("boxed",)

    def owns(self, cls):
        return cls is Boxed

    def unwrap(self, x):
        return x.inner

    def wrap(self, source):
        return Boxed(db.from_dlpack(source))


def small_strides(self, tensor):
    if tensor.size and max(tensor.strides, default=0) > 8:
        raise db.LayoutError("too wide a stride")


ANYTHING = {"layouts": "any", "alignment": 1, "capsule": "versioned", "honours_read_only": True}
ANYTHING["dtypes"] = (*db.Adapter.dtypes, "bfloat16", "float8_e4m3fn")
ADAPTERS = {
    "box": {},
    "open_box": ANYTHING,
    "capsule_box": {"takes": "capsule", "layouts": "dense", "ranks": (1, 2), "alignment": 4},
    "frozen_box": {"immutable": True, "layouts": "non_negative", "dtypes": ("uint8", "float32")},
    "legacy_box": {"honours_read_only": True, "layouts": "any", "alignment": 1},
    "checking_box": {"check": small_strides, "layouts": "non_negative", "alignment": 1},
}


def register_adapters():
    for name, attributes in ADAPTERS.items():
        packages = ("boxed",) if name == "open_box" else ("no_such_package",)
        db.register(type(name, (Box,), {"name": name, "packages": packages, **attributes}))
    db.register(type("Plain", (Box,), {**ANYTHING, **PLAIN}))


PLAIN = {
    "name": "adapted",
    "packages": ("adapted",),
    "owns": db.Adapter.owns,
    "unwrap": db.Adapter.unwrap,
}


def empty_the_caches():
    db.register(type("Idle", (db.Adapter,), {"name": "idle", "packages": ("no_such_package",)}))


def describable(make):
    return lambda array: (
        make(array) if array.dtype.isnative and array.dtype.isbuiltin == 1 else None
    )


def again(x):
    return lambda: x


def interface(array):
    return types.SimpleNamespace(__array_interface__=array.__array_interface__)


# Each gives a function that returns the source anew, or None if it cannot hold the array.
SOURCES = {
    "ndarray": again,
    "subclass": lambda array: again(array.view(type("Subclass", (np.ndarray,), {}))),
    "tensor": lambda array: again(db.from_dlpack(array)),
    "boxed": lambda array: again(Boxed(array)),
    "memoryview": describable(lambda array: again(memoryview(array))),
    "interface": describable(lambda array: again(interface(array))),
    "capsule": describable(lambda array: Producer(array).forged.capsule),
    "producer": describable(lambda array: again(Producer(array))),
    "table": describable(lambda array: again(TableFirst(array))),
    "adapted": describable(lambda array: again(Adapted(array))),
    "failing": describable(lambda array: again(Failing(array))),
    "copying": describable(lambda array: again(Producer(array, flags=2))),
    "adapted copying": describable(lambda array: again(Adapted(array, flags=2))),
    "boxed copying": describable(lambda array: again(Boxed(Producer(array, flags=2)))),
}
READERS = {
    "numpy": lambda result: result,
    **dict.fromkeys(ADAPTERS, lambda result: np.asarray(result.inner)),
}


class Outcome(NamedTuple):
    kind: object  # "shared", "copied", or the type of the error
    strides: object = None
    readonly: object = None


class Trial:
    def __init__(self, seed, sources, readers, dtypes):
        self.rng = rng = random.Random(seed)
        self.source: Callable[[], object] | None = None
        while self.source is None:
            self.array, self.kind = draw_array(rng, dtypes), rng.choice(list(sources))
            self.source = sources[self.kind](self.array)
        self.to = rng.choice(list(readers))
        self.read = readers[self.to]
        self.copy = rng.choice([None, None, False, True])
        self.address, self.has_passed = None, False
        with contextlib.suppress(db.BridgeError):
            self.held = db.from_dlpack(self.source())
            copied = self.held.is_copy and "copying" not in self.kind
            self.address = None if copied else self.held.data_ptr

    def __str__(self):
        array = self.array
        layout = array.dtype, array.shape, array.strides, array.flags.writeable
        return f"{self.kind} {layout} to {self.to}, copy={self.copy}"

    def outcome(self, call, read=np.asarray, dtype=None):
        try:
            result = call(self.source())
        except BufferError as error:
            return Outcome(type(error))
        if type(result).__name__ == "PyCapsule":
            assert inspect(result).problems == ()
            result = db.from_dlpack(result)
        values = read(result)
        assert (values.shape, values.tolist()) == (self.array.shape, self.array.tolist())
        assert dtype in (None, values.dtype.name)
        self.has_passed = True
        if not values.size:
            return Outcome("empty")
        tensor = db.from_dlpack(result)
        used = tuple(s for s, n in zip(tensor.strides, tensor.shape, strict=True) if n > 1)
        shared = tensor.data_ptr == self.address
        return Outcome("shared" if shared else "copied", used, tensor.readonly)

    def convert(self, **keywords):
        return self.outcome(lambda x: db.convert(x, self.to, **keywords), self.read)

    def explain_foretells_convert(self):
        keywords = {"copy": self.copy, "assume_no_writes": self.rng.choice([False, True, 0, 1])}
        action = db.explain(self.source(), self.to, **keywords).action
        done = self.convert(**keywords).kind
        # A producer that says it has copied is believed, whatever the address.
        shared = "copy" if "copying" in self.kind else "share"
        foretold = {"shared": [shared], "copied": ["copy"], "empty": ["share", "copy"]}
        assert action in foretold.get(done, ["refuse"])
        assert action != {True: "share", False: "copy"}.get(self.copy)

    def idle_keywords_change_nothing(self):
        idle = {"device": self.rng.choice(["cpu", (1, 0), db.Device(1, 0)]), "stream": None}
        keywords = dict(self.rng.sample([*idle.items(), ("assume_no_writes", 0)], 2))
        assert self.convert(copy=self.copy, **keywords) == self.convert(copy=self.copy)
        for call in db.from_dlpack, db.require:
            plain = self.outcome(lambda x, call=call: call(x, copy=self.copy))
            assert self.outcome(lambda x, call=call: call(x, copy=self.copy, **idle)) == plain
        terms = {"shape": [None] * self.array.ndim, "dtype": self.array.dtype.name, "align": 1}
        assert self.outcome(lambda x: db.require(x, copy=self.copy, **terms)) == plain

    def the_first_call_and_a_cached_one_agree(self):
        empty_the_caches()
        assert self.convert(copy=self.copy) == self.convert(copy=self.copy)

    def c_and_python_agree_tracked_or_not(self):
        keywords = {"copy": self.copy, **draw_keywords(self.rng, self.array.ndim)}
        reqs = _native.requirements_of_convert(self.to, **keywords)
        if _native.dispatch_entry(self.source()).adapter is reqs.adapter:
            return  # it may stay in its framework, which test_one_planner.py covers

        def in_c(x):
            return db.convert(x, self.to, **keywords)

        def in_python(x):
            return execute(reqs.import_source(x), reqs, x)

        def tracked(call):
            copies = []

            def watched(x):
                with db.track_copies() as seen:
                    result = call(x)
                copies.extend((copy.nbytes, re.sub(r"0x\w+", "", copy.reason)) for copy in seen)
                return result

            return self.outcome(watched, self.read, keywords["dtype"]), copies

        outcome, copies = tracked(in_c)
        assert tracked(in_python) == (outcome, copies)
        assert self.outcome(in_c, self.read) == outcome
        assert self.outcome(in_python, self.read) == outcome
        if outcome.kind in ("shared", "copied") and "copying" not in self.kind:
            assert bool(copies) == (outcome.kind == "copied")

    def the_doors_agree(self):
        copy = self.copy
        imported = self.outcome(lambda x: db.from_dlpack(x, copy=copy))
        for door in db.to_dlpack, db.require, db.Spec().require:
            assert self.outcome(lambda x, door=door: door(x, copy=copy)) == imported
        assert self.outcome(lambda x: db.convert(x, "open_box", copy=copy).inner) == imported
        assert not (copy and imported.readonly)

        writable = not copy and self.rng.random() < 0.3
        order = self.rng.choice([None, "C", "F", "dense"])
        terms = {"order": order, "writable": writable, "copy": copy}
        required = self.outcome(lambda x: db.require(x, **terms))
        assert self.outcome(db.Spec(**terms).require) == required
        assert not (writable and "copying" in self.kind and isinstance(required.kind, str))
        if writable and self.kind == "mlx":  # only MLX itself writes to it, as under accepts
            assert not isinstance(required.kind, str) or required.kind == "empty"
            return
        accepted = self.outcome(db.accepts(x=db.Spec(**terms))(lambda x: db.from_dlpack(x)))
        # The caller's framework may lack the layout, and may copy what it is given.
        if isinstance(required.kind, str) and accepted.kind is not db.LayoutError:
            assert accepted.strides == required.strides
            assert accepted.kind == required.kind
        elif not isinstance(required.kind, str):
            assert accepted == required


PROPERTIES = [
    Trial.explain_foretells_convert,
    Trial.idle_keywords_change_nothing,
    Trial.the_first_call_and_a_cached_one_agree,
    Trial.c_and_python_agree_tracked_or_not,
    Trial.the_doors_agree,
]


def check(holds, seeds, sources=SOURCES, readers=READERS, dtypes=DTYPES):
    register_adapters()
    working_sources, working_targets = {"failing"}, set()
    for seed in seeds:
        trial = Trial(seed, sources, readers, dtypes)
        try:
            holds(trial)
        except Exception as error:
            error.add_note(f"seed {seed}: {trial}")
            raise
        if trial.has_passed:
            working_sources.add(trial.kind)
            working_targets.add(trial.to)
    # Calls also agree if all of them are refused.
    assert set(sources) - working_sources == set()
    assert set(readers) - working_targets == set()
