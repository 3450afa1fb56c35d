"""Shows each must-rule that the scoreboard calls broken, with the library, NumPy and ctypes alone.

    python -m tests.conformance.confirm

Each finding runs in its own process, and returns whether it saw the fault.
"""

import ctypes as c
import gc
import importlib
import mmap
import os
import signal
import subprocess
import sys
import weakref

import numpy as np


class DLTensor(c.Structure):
    _fields_ = (
        *[("data", c.c_void_p), ("device", c.c_int32 * 2), ("ndim", c.c_int32)],
        *[("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16)],
        *[("shape", c.POINTER(c.c_int64)), ("strides", c.POINTER(c.c_int64))],
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = ("tensor", DLTensor), ("context", c.c_void_p), ("deleter", c.c_void_p)


class Versioned(c.Structure):
    _fields_ = (
        *[("version", c.c_uint32 * 2), ("context", c.c_void_p), ("deleter", c.c_void_p)],
        *[("flags", c.c_uint64), ("tensor", DLTensor)],
    )


def api(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


name_of = api("PyCapsule_GetName", c.c_char_p, c.py_object)
pointer_of = api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
new_capsule = api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
LEGACY, VERSIONED, TABLE = b"dltensor", b"dltensor_versioned", b"dlpack_exchange_api"
KEPT = []


def opened(capsule):
    KEPT.append(capsule)
    name = name_of(capsule)
    return (Legacy if name == LEGACY else Versioned).from_address(pointer_of(capsule, name))


def floats_at(address, count):
    return list((c.c_float * count).from_address(address))


class Producer:
    """It exports the float32 numbers 0, 1, 2 and so on, unless its struct is changed."""

    def __init__(self, shape=(8,), *, major=None, flags=0, offset=0, **fields):
        KEPT.append(self)
        self.memory = np.frombuffer(mmap.mmap(-1, offset + 4096), np.float32)
        self.memory[offset // 4 :] = np.arange(1024)
        self.deleted, self.name = 0, VERSIONED if major else LEGACY
        self.callback = c.CFUNCTYPE(None, c.c_void_p)(self.delete)
        self.managed = Versioned((major, 0), flags=flags) if major else Legacy()
        self.managed.context, self.managed.deleter = 1, c.cast(self.callback, c.c_void_p)
        self.arrays = [(c.c_int64 * len(shape))(*shape), (c.c_int64 * 1)(1)]
        self.managed.tensor = DLTensor(self.memory.ctypes.data, (1, 0), len(shape), 2, 32, 1)
        tensor = self.managed.tensor
        tensor.shape, tensor.strides, tensor.byte_offset = *self.arrays, offset
        for name, value in fields.items():
            setattr(tensor if hasattr(tensor, name) else self.managed, name, value)

    def delete(self, _):
        self.deleted += 1

    def __dlpack__(self, max_version=None, **_):
        if self.name == VERSIONED and not max_version:
            raise BufferError("only the versioned struct")
        self.capsule = new_capsule(c.addressof(self.managed), self.name, None)
        return self.capsule

    def __dlpack_device__(self):
        return 1, 0


def slot(kind, index):
    table = pointer_of(kind.__dlpack_c_exchange_api__, TABLE)
    return c.c_void_p.from_address(table + 16 + 8 * index).value


def table_import(kind, producer):
    made = c.py_object()
    function = c.PYFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)(slot(kind, 2))
    function(c.addressof(producer.managed), c.byref(made))
    return made.value


def raised(function, **keywords):
    try:
        function(**keywords)
    except Exception as error:
        return type(error)
    return None


def takes(importer, **fields):
    return not raised(lambda: importer(Producer(**fields)))


def keeps_the_name(importer):
    KEPT.append(importer(producer := Producer()))
    return name_of(producer.capsule) == LEGACY


def ignores_offsets(read):
    return all(read(Producer(offset=n)).tolist() != [*range(8)] for n in (256, 2**16 + 256))


def refuses_wrongly(array):
    return raised(array.__dlpack__, dl_device=(9, 0)) not in (None, BufferError)


# Each function takes the module. A crash is expected where the name says so.
FINDINGS = {}


def finding(module, *rules):
    def register(function):
        FINDINGS[function.__name__] = module, rules, function

    return register


RANDOM = "consumer.any-tensor", "consumer.any-large"
OFFSETS = "consumer.byte-offset", "consumer.far-offset", *RANDOM


@finding("torch", "producer.samples")
def torch_exports_a_lazy_negation_unnegated(torch):
    x = torch.tensor([1 + 2j]).conj().imag
    return (x.item(), np.from_dlpack(x).item()) == (-2, 2)


@finding("torch", "table.samples")
def torchs_table_exports_a_lazy_conjugate_unconjugated(torch):
    x, managed = torch.tensor([1 + 2j]).conj(), c.POINTER(Versioned)()
    c.PYFUNCTYPE(c.c_int, c.py_object, c.c_void_p)(slot(torch.Tensor, 1))(x, c.byref(managed))
    return (x.item(), floats_at(managed[0].tensor.data, 2)) == (1 - 2j, [1, 2])


@finding("torch", "producer.copied-flag")
def torch_does_not_flag_a_copy(torch):
    managed = opened((x := torch.ones(3)).__dlpack__(max_version=(1, 0), copy=True))
    return managed.tensor.data != x.data_ptr() and not managed.flags & 2


@finding("torch", "consumer.negative-strides", *RANDOM)
def torch_crashes_on_a_negative_stride(torch):
    torch.from_dlpack(np.arange(4.0)[::-1])


@finding("torch", "table.import")
def torchs_table_crashes_on_a_negative_stride(torch):
    producer = Producer(major=1, offset=256, strides=(c.c_int64 * 1)(-1))
    table_import(torch.Tensor, producer)


@finding("jax", "consumer.dtypes")
def jax_narrows_int64(jax):
    return jax.dlpack.from_dlpack(np.array([2**40 + 1])).tolist() == [1]


@finding("jax", "consumer.copy")
def jax_shares_despite_copy(jax):
    array = jax.dlpack.from_dlpack(producer := Producer(), copy=True)
    return array.unsafe_buffer_pointer() == producer.memory.ctypes.data


@finding("jax", "consumer.null-deleter")
def jax_crashes_on_a_null_deleter(jax):
    jax.dlpack.from_dlpack(Producer(deleter=None))
    gc.collect()


@finding("tensorflow", "producer.device-request")
def tensorflow_refuses_a_device_wrongly(tf):
    return refuses_wrongly(tf.ones(3))


@finding("tensorflow", "consumer.lanes")
def tensorflow_drops_lanes(tf):
    return tf.experimental.dlpack.from_dlpack(Producer(lanes=2).__dlpack__()).numpy().size == 8


@finding("mlx.core", "consumer.major-version", "consumer.renames", "consumer.dtypes")
def mlx_takes_version_2_keeps_the_name_and_narrows(mx):
    is_narrowed = mx.from_dlpack(np.ones(2)).dtype == mx.float32
    return takes(mx.from_dlpack, major=2) and keeps_the_name(mx.from_dlpack) and is_narrowed


@finding("onnxruntime", "producer.lifetime", "producer.consumed")
def onnxruntimes_export_does_not_hold_its_array(ort):
    source = np.ones(4, np.float32)
    watch, address = weakref.ref(source), source.ctypes.data
    view = np.from_dlpack(ort.OrtValue.ortvalue_from_numpy(source))
    del source
    gc.collect()
    return view.ctypes.data == address and watch() is None


@finding("paddle", "producer.device", "producer.device-request")
def paddle_has_no_device_id_and_refuses_wrongly(paddle):
    return paddle.ones([3]).__dlpack_device__()[1] is None and refuses_wrongly(paddle.ones([3]))


@finding("paddle", *OFFSETS)
def paddle_ignores_byte_offset(paddle):
    return ignores_offsets(lambda producer: paddle.from_dlpack(producer).numpy())


@finding("paddle", "consumer.negative-strides")
def paddle_takes_a_negative_stride_and_cannot_read_it(paddle):
    tensor = paddle.from_dlpack(np.arange(9.0)[::-1])
    return raised(tensor.numpy) is MemoryError


@finding("paddle", "table.import")
def paddles_table_ignores_byte_offset(paddle):
    return table_import(paddle.Tensor, Producer(major=1, offset=256)).tolist() != [*range(8)]


@finding("paddle", "consumer.null-context")
def paddle_needs_a_context_to_delete(paddle):
    producers = Producer(), Producer(context=None)
    for producer in producers:
        paddle.from_dlpack(producer)
    gc.collect()
    return [producer.deleted for producer in producers] == [1, 0]


@finding("pyarrow", *(f"producer.{name}" for name in (
    "strides", "long-axes", "far-strides", "any-layout", "any-large")))  # fmt: skip
def pyarrows_copy_of_a_stepped_tensor_is_wrong(pa):
    def is_wrong(length, step):
        values = np.arange(1.0, length * step + 1)[::step]
        copy = np.from_dlpack(pa.Tensor.from_numpy(values), copy=True)
        return copy.strides == values.strides and copy[-1] != values[-1]

    return is_wrong(3, 2) and is_wrong(3, 259) and is_wrong(2**16 + 6, 2)


def odd_strides():
    values = np.ndarray((4,), np.float32, bytearray(32), 0, (5,))
    values[:] = 1, 2, 3, 4
    return values


@finding("pyarrow", "producer.inexpressible")
def pyarrow_rounds_odd_strides(pa):
    tensor = pa.Tensor.from_numpy(values := odd_strides())
    return tensor.to_numpy().tolist() == values.tolist() != np.from_dlpack(tensor).tolist()


@finding("tvm_ffi", "producer.legacy", "producer.copy-true", "producer.device-request")
def tvm_ffi_mishandles_keywords(tvm_ffi):
    export = tvm_ffi.from_dlpack(source := np.ones(3)).__dlpack__
    return (
        raised(export, max_version=(0, 8)) is AttributeError
        and opened(export(copy=True)).tensor.data == source.ctypes.data
        and opened(export(dl_device=(9, 0))).tensor.device[0] == 1
    )


@finding("tvm_ffi", "consumer.major-version", "consumer.sub-byte-bits")
def tvm_ffi_takes_version_2_and_float4_of_8_bits(tvm_ffi):
    KEPT.append(tvm_ffi.from_dlpack(Producer(major=2).__dlpack__(max_version=(2, 0))))
    return takes(tvm_ffi.from_dlpack, code=17, bits=8)


@finding("tvm_ffi", "consumer.table-version")
def tvm_ffi_crashes_in_a_table_of_version_2(tvm_ffi):
    abort = c.cast(c.CDLL(None).abort, c.c_void_p).value
    table = (c.c_uint64 * 7)(2, 0, *[abort] * 5)
    members = {"__dlpack_c_exchange_api__": new_capsule(c.addressof(table), TABLE, None)}
    tvm_ffi.from_dlpack(type("WithTable", (Producer,), members)())


@finding("warp", "producer.inexpressible")
def warp_rounds_odd_strides(wp):
    values = odd_strides()
    array = wp.array(ptr=values.ctypes.data, dtype=wp.float32, shape=4, strides=(5,), device="cpu")
    return array.numpy().tolist() == values.tolist() != np.from_dlpack(array).tolist()


@finding("warp", "consumer.lanes", *OFFSETS)
def warp_ignores_byte_offset_and_misreads_lanes(wp):
    wp.init()
    pairs = wp.from_dlpack(Producer(lanes=2)).numpy().ravel().tolist()
    return pairs != [*range(16)] and ignores_offsets(lambda x: wp.from_dlpack(x).numpy())


@finding("drjit", "consumer.major-version", "consumer.renames")
def drjit_takes_version_2_and_keeps_the_name(dr):
    return takes(dr.scalar.TensorXf, major=2) and keeps_the_name(dr.scalar.TensorXf)


@finding("nanoarrow", "producer.dtypes")
def nanoarrow_exports_bool_as_uint8(na):
    view = na.c_buffer(np.ones(3, bool)).view()
    return (np.asarray(view).dtype, np.from_dlpack(view).dtype) == (bool, np.uint8)


@finding("nanoarrow", "consumer.lanes", "consumer.null-strides", "consumer.zero-d")
def nanoarrow_miscounts_elements(na):
    producers = Producer(lanes=2), Producer((3, 3, 2), strides=None), Producer((), strides=None)
    counts = [len(na.c_buffer(producer)) for producer in producers]
    return all(found != right for found, right in zip(counts, (16, 18, 1), strict=True))


@finding("nanoarrow", "consumer.renames")
def nanoarrow_keeps_the_name(na):
    return keeps_the_name(na.c_buffer)


@finding("tests.conformance.with_nanobind", "consumer.major-version", "consumer.renames",
         "consumer.sub-byte-bits", "consumer.sub-byte")  # fmt: skip
def nanobind_checks_neither_version_nor_bits_nor_padding(module):
    padded = module.take(Producer(major=1, flags=4, code=17, bits=4))
    return (
        takes(module.take, major=2)
        and takes(module.take, code=17, bits=8)
        and keeps_the_name(module.take)
        and not opened(padded.__dlpack__(max_version=(1, 0))).flags & 4
    )


def confirmed():
    """Pairs of a library, as the scoreboard names it, and a rule."""
    return {
        (module.removesuffix(".core").rpartition("with_")[2], rule)
        for module, rules, _ in FINDINGS.values()
        for rule in rules
    }


def is_shown(name):
    command = [sys.executable, "-m", "tests.conformance.confirm", name]
    child = subprocess.run(command, capture_output=True, text=True)
    if "crashes" in name:
        return child.returncode == -signal.SIGABRT
    return child.stdout.endswith("True\n")


if __name__ == "__main__":
    if names := sys.argv[1:]:
        module, _, function = FINDINGS[names[0]]
        print(function(importlib.import_module(module)), flush=True)
        os._exit(0)  # The deleters here are Python, which is gone at shutdown.
    shown = [is_shown(name) for name in FINDINGS]
    for name, seen in zip(FINDINGS, shown, strict=True):
        print("confirmed" if seen else "NOT SEEN ", name.replace("_", " "))
    sys.exit(not all(shown))
