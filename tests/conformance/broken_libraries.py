"""A sound library, and for each rule a copy of it with one deliberate fault.

`target("SOUND")` and `target("consumer.byte-offset")` name them for `check`.
"""

import ctypes
import os
import threading
import time
from dataclasses import replace

import numpy as np

import dlpack_bridge as db
from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import Forged, Library, inspect
from dlpack_bridge.conformance._facts import SLOTS, row_major
from tests.conformance.capsules import (
    CLEARS_ERROR,
    NEEDS_GIL,
    OBJECT,
    POINTER,
    address,
    api,
    callback,
    get_name,
    get_pointer,
    keep,
    new_capsule,
    set_destructor,
    set_name,
    struct,
)


def refuse(kind=BufferError):
    raise kind("refused")


# The sound library: dlpack_bridge behind a class that can be changed.


def unwrapping(slot):
    def call(pointer, out):
        array = ctypes.cast(address(pointer), OBJECT).value
        function = ctypes.PYFUNCTYPE(ctypes.c_int, OBJECT, POINTER)(address(getattr(REAL, slot)))
        return function(array.tensor, address(out))

    return call


def table_capsule(**slots):
    table = keep(ffi.new("DLPackExchangeAPI *", REAL[0]))
    for slot in SLOTS[1], SLOTS[3]:
        setattr(table, slot, callback("int(void *, void *)", unwrapping(slot)))
    for slot, function in slots.items():
        setattr(table, slot, ffi.cast("void *", function))
    return new_capsule(address(table), keep(b"dlpack_exchange_api"), None)


REAL = ffi.cast(
    "DLPackExchangeAPI *", get_pointer(db.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
)


class Array:
    def __init__(self, tensor, truth=None):
        self.tensor, self.truth = tensor, truth

    def __dlpack__(self, **keywords):
        return self.tensor.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.tensor) if self.truth is None else self.truth


def library(**members):
    kind = type("Array", (Array,), {"__dlpack_c_exchange_api__": table_capsule(), **members})
    return Library(
        name="toy",
        version="1.0",
        from_dlpack=db.from_dlpack,
        from_numpy=lambda source: kind(db.from_dlpack(source)),
        samples={"plain": lambda: kind(db.from_dlpack(np.ones(3)))},
    )


SOUND = library()
TYPE = type(SOUND.samples["plain"]())


# Faults of producers.


def exporting(function):
    return library(__dlpack__=lambda self, **keywords: function(self.tensor, keywords))


def overriding(**forced):
    return exporting(lambda tensor, keywords: tensor.__dlpack__(**keywords | forced))


def refusing(condition, kind=BufferError):
    return exporting(lambda t, k: refuse(kind) if condition(t, k) else t.__dlpack__(**k))


def then(change):
    def export(tensor, keywords):
        capsule = tensor.__dlpack__(**keywords)
        changed = change(capsule)
        return capsule if changed is None else changed

    return exporting(export)


def edit(**fields):
    """Overwrite fields of a capsule's structs. A function is given the DLTensor."""

    def change(capsule):
        managed = struct(capsule)
        for name, value in fields.items():
            owner = managed.dl_tensor if hasattr(managed.dl_tensor, name) else managed
            value = value(managed.dl_tensor) if callable(value) else value
            if isinstance(value, list):
                value = keep(ffi.new("int64_t[]", value))
            if name in ("data", "deleter"):
                value = ffi.cast("void *", value)
            if hasattr(owner, name):
                setattr(owner, name, value)

    return change


def destructor(function):
    def change(capsule):
        set_destructor(capsule, function)

    return change


def deleted_with_the_capsule(inner):
    held = [inner]
    release = keep(ctypes.CFUNCTYPE(None, POINTER)(lambda _: held.clear()))
    return new_capsule(address(struct(inner)), keep(get_name(inner)), ctypes.cast(release, POINTER))


def unowned(tensor, keywords):
    return db.from_pointer(tensor.data_ptr, tensor.shape, tensor.dtype).__dlpack__(**keywords)


def cached(self, **keywords):
    return self.__dict__.setdefault("capsule", self.tensor.__dlpack__(**keywords))


def extents(tensor):
    return list(tensor.shape[0 : tensor.ndim]) if tensor.ndim else []


IGNORE_STRIDES = edit(strides=lambda t: list(row_major(extents(t))))
RANK_1 = edit(shape=lambda t: [0 if t.ndim else 1], strides=[1], ndim=1)
UNSIGNED = edit(dtype=lambda t: (t.dtype.code or 1, t.dtype.bits, t.dtype.lanes))


def cut(field, bits):
    return edit(**{field: lambda t: [getattr(t, field)[i] % 2**bits for i in range(t.ndim)]})


def slip(*_, **__):
    raise NameError("a slip")


SHORT_PAST_RANK_20 = edit(shape=lambda t: [min(n, 2) if t.ndim > 20 else n for n in extents(t)])
NO_OP = callback("void(void *)", lambda _: None)
NEGATED = replace(SOUND, samples={"negated": lambda: TYPE(db.from_dlpack(np.ones(3)), -np.ones(3))})
UNSWAPPED = replace(
    SOUND, from_numpy=lambda a: TYPE(db.from_dlpack(a.view(a.dtype.newbyteorder("="))), a)
)

# Rule to the library that breaks it, and words that the finding must contain ("|" is "or").
PRODUCERS = {
    "capsule": (library(__dlpack__=cached), "same capsule"),
    "declared": (replace(refusing(lambda t, _: t.ndim > 2), ranks=(0, 3)), "is declared"),
    "ranks": (then(SHORT_PAST_RANK_20), "rank=21"),
    "long-axes": (then(cut("shape", 16)), "(65542,) as (6,)"),
    "large-counts": (then(cut("shape", 32)), "(4294967302,) as (6,)"),
    "far-strides": (then(cut("strides", 32)), "wrong values"),
    "any-large": (then(cut("shape", 8)), "exported shape"),
    "errors": (exporting(lambda t, k: slip() if k.get("copy") else t.__dlpack__(**k)), "NameError"),
    "device": (library(__dlpack_device__=lambda _: (1, 1)), "says (1, 1)"),
    "keywords": (refusing(lambda _, keywords: "copy" in keywords, TypeError), "copy=None"),
    "keyword-only": (library(__dlpack__=lambda self, _: self.tensor.__dlpack__()), "positional"),
    "legacy": (overriding(max_version=(1, 0)), "to a legacy consumer"),
    "versioned": (overriding(max_version=None), "gave the legacy struct"),
    "strides": (then(IGNORE_STRIDES), "wrong values"),
    "dtypes": (then(UNSIGNED), "int8 as uint8"),
    "zero-d": (then(RANK_1), "() as (1,)"),
    "empty": (then(RANK_1), "(0, 3) as (0,)"),
    "inexpressible": (UNSWAPPED, "wrong values"),
    "any-layout": (then(IGNORE_STRIDES), "wrong values"),
    "samples": (NEGATED, "wrong values"),
    "refusal-type": (refusing(lambda t, _: min(t.strides) < 0, RuntimeError), "RuntimeError"),
    "null-strides": (then(edit(strides=lambda _: ffi.NULL)), "NULL strides"),
    "empty-data": (then(edit(data=256)), "not NULL"),
    "copy-true": (overriding(copy=None), "did not copy"),
    "copy-false": (overriding(copy=True), "different memory"),
    "copied-flag": (then(edit(flags=2)), "set on shared memory"),
    "cpu-request": (refusing(lambda _, keywords: keywords.get("dl_device")), "refused"),
    "device-request": (overriding(dl_device=None), "gave (1, 0)"),
    "cpu-stream": (overriding(stream=None), "accepted stream=1"),
    "read-only": (then(edit(flags=0)), "as writable"),
    "lifetime": (exporting(unowned), "freed the data"),
    "consumed": (then(deleted_with_the_capsule), "freed the data"),
    "unconsumed": (then(destructor(None)), "never freed"),
    "deleter-frees": (then(edit(deleter=address(NO_OP))), "never freed"),
    "deleter-thread": (then(edit(deleter=NEEDS_GIL)), "GIL"),
    "deleter-shutdown": (then(edit(deleter=NEEDS_GIL)), "PyThreadState_Get"),
    "deleter-exception": (then(edit(deleter=CLEARS_ERROR)), "lost the pending"),
    "destructor-exception": (then(destructor(CLEARS_ERROR)), "lost the pending"),
}


# Faults of consumers.


def importing(function):
    return replace(SOUND, from_dlpack=function)


def ask(x):
    return x.__dlpack__(max_version=(1, 3)) if hasattr(x, "__dlpack__") else x


def misreading(change):
    def from_dlpack(x):
        change(capsule := ask(x))
        return db.from_dlpack(capsule)

    return importing(from_dlpack)


def when(condition, fault):
    """Import soundly, unless the condition holds for what the capsule shows."""

    def from_dlpack(x):
        capsule = ask(x)
        return fault(capsule) if condition(inspect(capsule)) else db.from_dlpack(capsule)

    return importing(from_dlpack)


def blind_to(words):
    return when(lambda seen: words in " ".join(seen.problems), lambda _: np.ones(1))


def declining(condition):
    return when(condition, lambda _: refuse())


def aborting(condition):
    return when(condition, lambda _: os.abort())


def leak(capsule):
    set_destructor(capsule, None)
    return np.ones(1)


def delete_twice(capsule):
    managed = struct(capsule)
    managed.deleter(managed)
    return np.ones(1)


def unnamed(x):
    name = keep(get_name(capsule := ask(x)))
    tensor = db.from_dlpack(capsule)
    set_destructor(capsule, None)
    set_name(capsule, name)
    return tensor


def borrowed(x):
    tensor = db.from_dlpack(keep(x))
    return db.from_pointer(tensor.data_ptr, tensor.shape, tensor.dtype)


def translating(x):
    try:
        return db.from_dlpack(x)
    except (BufferError, AttributeError, TypeError) as error:
        raise RuntimeError("cannot import") from error


class Live(Array):
    """Reads its shape from the producer's struct, each time."""

    def __init__(self, x):
        self.shape = struct(capsule := ask(x)).dl_tensor.shape
        super().__init__(db.from_dlpack(capsule))

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.tensor)[: self.shape[0]]


def chained(x):
    # NumPy releases a chain by recursion.
    return np.from_dlpack(x) if isinstance(x, np.ndarray) else np.array(db.from_dlpack(x))


def main_thread_only(x):
    tensor = db.from_dlpack(x)
    return tensor if threading.current_thread() is threading.main_thread() else keep(tensor)


def crash_at_exit(x):
    api("Py_AtExit", ctypes.c_int, POINTER)(NEEDS_GIL)
    return db.from_dlpack(x)


def through_table(own=True, check_version=True, check_null=True):
    def from_dlpack(x):
        capsule = getattr(type(x), "__dlpack_c_exchange_api__", None)
        table = capsule and ffi.cast("DLPackExchangeAPI *", get_pointer(capsule, get_name(capsule)))
        slot = table and getattr(table, SLOTS[1])
        if not table or (check_version and table.header.version.major != 1):
            return db.from_dlpack(ask(x))
        if check_null and not slot:
            return db.from_dlpack(ask(x))
        out = ffi.new("void **")
        function = ctypes.PYFUNCTYPE(ctypes.c_int, OBJECT, POINTER)(address(slot))
        function(x, address(out))
        tensor = db.from_dlpack(new_capsule(address(out[0]), keep(b"dltensor_versioned"), None))
        return tensor if own else db.from_pointer(tensor.data_ptr, tensor.shape, tensor.dtype)

    return importing(from_dlpack)


def negative(seen):
    return any(n > 1 and step < 0 for n, step in zip(seen.shape, seen.strides, strict=True))


def hang(_):
    time.sleep(60)


CONSUMERS = {
    "plain": (importing(lambda _: refuse()), "refused"),
    "declared": (
        replace(declining(lambda seen: seen.dtype[1] == 8), dtypes=["int32", "int8"]),
        "{'dtype': 'int8'} is declared",
    ),
    "versions": (when(lambda seen: seen.flags, lambda _: np.ones(1)), "flags=1"),
    "far-offset": (misreading(edit(byte_offset=lambda t: t.byte_offset % 2**32)), "wrong values"),
    "ranks": (misreading(SHORT_PAST_RANK_20), "rank=21"),
    "long-axes": (misreading(cut("shape", 16)), "(65542,) as (6,)"),
    "large-counts": (misreading(cut("shape", 32)), "(4294967302,) as (6,)"),
    "far-strides": (misreading(cut("strides", 32)), "wrong values"),
    "any-large": (misreading(cut("shape", 8)), "imported shape"),
    "errors": (when(lambda seen: seen.data % 4, slip), "data_shift=1: raised NameError"),
    "asks-version": (importing(lambda x: db.from_dlpack(x.__dlpack__())), "legacy struct"),
    "legacy": (importing(lambda x: db.from_dlpack(ask(x))), "max_version"),
    "minor-version": (declining(lambda seen: seen.version > (1, 4)), "(1, 99)"),
    "major-version": (misreading(edit(version=(1, 0))), "accepted major version 2"),
    "cpu-stream": (importing(lambda x: db.from_dlpack(x.__dlpack__(stream=-1))), "stream=-1"),
    "strides": (misreading(IGNORE_STRIDES), "wrong values"),
    "negative-strides": (aborting(negative), "SIGABRT"),
    "null-strides": (misreading(edit(strides=[1, 2])), "wrong values"),
    "byte-offset": (misreading(edit(byte_offset=0)), "wrong values"),
    "zero-d": (misreading(RANK_1), "() as (1,)"),
    "empty": (misreading(RANK_1), "(2, 0, 3) as (0,)"),
    "extended-dtypes": (misreading(edit(dtype=(2, 16, 1))), "bfloat16 as float16"),
    "sub-byte": (misreading(edit(flags=0)), "wrong values"),
    "lanes": (misreading(edit(dtype=lambda t: (t.dtype.code, t.dtype.bits, 1))), "wrong values"),
    "alignment": (aborting(lambda seen: seen.data % 64), "SIGABRT"),
    "dtypes": (misreading(UNSIGNED), "int8 as uint8"),
    "any-tensor": (aborting(negative), "SIGABRT"),
    "device": (misreading(edit(device=(1, 0))), "took memory of device (9, 0)"),
    "producer-error": (importing(translating), "RuntimeError"),
    "not-a-producer": (importing(translating), "RuntimeError"),
    "copy": (importing(lambda x, copy: db.from_dlpack(x)), "shares"),
    "read-only": (declining(lambda seen: seen.flags), "refused"),
    "forwards-flags": (misreading(edit(flags=0)), "lost READ_ONLY"),
    "renames": (importing(unnamed), "named b'dltensor'"),
    "deletes-once": (when(bool, delete_twice), "ran 2 times"),
    "keeps-alive": (importing(borrowed), "while the array is in use"),
    "null-deleter": (aborting(lambda seen: not seen.has_deleter), "SIGABRT"),
    "null-context": (when(lambda seen: not seen.has_manager_ctx, leak), "ran 0 times"),
    "refusal-deletes": (when(bool, lambda capsule: [leak(capsule), refuse()]), "ran 0 times"),
    "used-capsule": (blind_to("consumed"), "accepted a capsule named used_dltensor"),
    "sub-byte-bits": (blind_to("code 17"), "accepted"),
    "bad-ndim": (blind_to("ndim -1"), "accepted"),
    "bad-shape": (blind_to("negative extent"), "accepted"),
    "overflow": (blind_to("overflows"), "accepted"),
    "null-data": (blind_to("data is NULL"), "accepted"),
    "bad-dtype": (blind_to("No data type"), "accepted"),
    "bad-device": (blind_to("Device type"), "accepted"),
    "bad-flags": (blind_to("flag bits"), "accepted"),
    "not-a-capsule": (importing(ask), "accepted"),
    "any-malformed": (blind_to("Device id"), "Device id -1"),
    "own-shape": (importing(Live), "followed"),
    "pending-exception": (when(bool, lambda c: destructor(CLEARS_ERROR)(c) or c), "lost"),
    "releases-producer": (importing(lambda x: db.from_dlpack(keep(x))), "leaked"),
    "threads": (importing(main_thread_only), "ran 0 times"),
    "long-chain": (importing(chained), "SEGV|stack-overflow"),
    "shutdown": (importing(crash_at_exit), "PyThreadState_Get"),
    "table": (through_table(own=False), "only borrowed"),
    "table-version": (through_table(check_version=False), "major version"),
    "table-null-slot": (through_table(check_null=False), "SEGV"),
    "table-subclass": (through_table(), "bypassed"),
}


# Faults of tables.


def table(index, signature, function):
    slot = callback(signature, function) if function else 0
    return library(__dlpack_c_exchange_api__=table_capsule(**{SLOTS[index]: slot}))


def exports_then(index, signature, change):
    def call(pointer, out):
        status = unwrapping(SLOTS[index])(pointer, out)
        change(out[0])
        return status

    return table(index, signature, call)


def imports_after(change):
    def call(managed, out):
        change(managed)
        function = ctypes.PYFUNCTYPE(ctypes.c_int, POINTER, POINTER)(
            address(getattr(REAL, SLOTS[2]))
        )
        return function(address(managed), address(out))

    return table(2, IMPORT, call)


def allocate_flat(prototype, *rest):
    prototype.ndim = min(prototype.ndim, 1)
    return getattr(REAL, SLOTS[0])(prototype, *rest)


def disowning(managed):
    managed.deleter = ffi.NULL


def refusing_without_deleting():
    """The slot must be C to leave an exception set, so the tensor loses its deleter on the way."""

    def from_numpy(source):
        export = Forged._export
        Forged._export = lambda *arguments: disowned(export(*arguments))
        return SOUND.from_numpy(source)

    def disowned(managed):
        disowning(ffi.cast("DLManagedTensorVersioned *", managed))
        return managed

    return replace(SOUND, from_numpy=from_numpy)


EXPORT, BORROW = "int(void *, DLManagedTensorVersioned **)", "int(void *, DLTensor *)"
IMPORT = "int(DLManagedTensorVersioned *, void **)"
ALLOCATE = ffi.typeof(getattr(REAL, SLOTS[0]))

TABLES = {
    "header": (table(4, None, None), "current_work_stream"),
    "export": (exports_then(1, EXPORT, lambda m: setattr(m.dl_tensor, "byte_offset", 4)), "values"),
    "borrow": (exports_then(3, BORROW, lambda t: setattr(t, "byte_offset", 4)), "values"),
    "samples": (NEGATED, "wrong values"),
    "export-frees": (exports_then(1, EXPORT, disowning), "never freed"),
    "import": (imports_after(disowning), "ran 0 times"),
    "import-error": (table(2, IMPORT, lambda *_: -1), "returned -1 and raised None"),
    "import-refusal": (refusing_without_deleting(), "ran 0 times"),
    "allocate": (table(0, ALLOCATE, allocate_flat), "asked for ((2, 3)"),
    "allocate-error": (table(0, ALLOCATE, lambda *_: -1), "after 0 SetError calls"),
    "stream": (table(4, "int(int, int, void **)", lambda *_: 1), "returned 1"),
}

BROKEN = {
    f"{role}.{name}": entry
    for role, entries in [("producer", PRODUCERS), ("consumer", CONSUMERS), ("table", TABLES)]
    for name, entry in entries.items()
}
BROKEN["run.exercised"] = replace(CONSUMERS["plain"][0], from_numpy=None), "no valid tensor"


def target(rule):
    return f"{__name__}:{rule.replace('.', '_').replace('-', '_')}"


globals().update({target(rule).partition(":")[2]: entry[0] for rule, entry in BROKEN.items()})

# For the runner's own tests.
DECLARING = replace(SOUND, ranks=(0, 64), dtypes=["float32", "bool"], layouts="any")
HANGS = when(lambda seen: seen.byte_offset, hang)
GREEDY = importing(lambda x: [np.ones(1 << 30, np.uint8), db.from_dlpack(x)][1])
NOISY = importing(lambda x: [print("('pass', '')", flush=True), os._exit(7)])
COPIES_AND_LEAKS = replace(SOUND, from_numpy=lambda a: keep(TYPE(db.from_dlpack(a.copy()))))
ONLY_CONSUMES = replace(SOUND, from_numpy=None, samples={})
ONLY_PRODUCES = replace(SOUND, from_dlpack=None)
