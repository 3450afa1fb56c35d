"""The CUDA driver API, loaded through cffi on first use."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._loading import load, loading
from dlpack_bridge._model.errors import DeviceError

# Handles are declared as integers of pointer size, which is how DLPack passes streams.
_DECLARATIONS = """
int cuInit(unsigned);
int cuGetErrorName(int, const char **);
int cuDeviceGetCount(int *);
int cuDeviceGet(int *, int);
int cuDevicePrimaryCtxRetain(uintptr_t *, int);
int cuCtxGetCurrent(uintptr_t *);
int cuCtxGetDevice(int *);
int cuCtxPushCurrent_v2(uintptr_t);
int cuCtxPopCurrent_v2(uintptr_t *);
int cuCtxSynchronize(void);
int cuThreadExchangeStreamCaptureMode(int *);
int cuStreamCreate(uintptr_t *, unsigned);
int cuStreamGetCtx(uintptr_t, uintptr_t *);
int cuStreamIsCapturing(uintptr_t, int *);
int cuStreamQuery(uintptr_t);
int cuLaunchHostFunc(uintptr_t, void *, void *);
int cuStreamSynchronize(uintptr_t);
int cuStreamWaitEvent(uintptr_t, uintptr_t, unsigned);
int cuEventCreate(uintptr_t *, unsigned);
int cuEventRecord(uintptr_t, uintptr_t);
int cuEventQuery(uintptr_t);
int cuEventSynchronize(uintptr_t);
int cuEventDestroy_v2(uintptr_t);
int cuMemAlloc_v2(uintptr_t *, size_t);
int cuMemFree_v2(uintptr_t);
int cuMemcpyHtoDAsync_v2(uintptr_t, uintptr_t, size_t, uintptr_t);
int cuMemcpyDtoHAsync_v2(uintptr_t, uintptr_t, size_t, uintptr_t);
int cuMemcpyDtoDAsync_v2(uintptr_t, uintptr_t, size_t, uintptr_t);
int cuMemHostRegister_v2(uintptr_t, size_t, unsigned);
int cuMemHostUnregister(uintptr_t);
int cuMemHostGetDevicePointer_v2(uintptr_t *, uintptr_t, unsigned);
int cuPointerGetAttribute(void *, int, uintptr_t);
"""

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
STREAM_NON_BLOCKING = 1
REGISTER_PORTABLE, REGISTER_DEVICE_MAP, REGISTER_READ_ONLY = 1, 2, 8
ATTRIBUTE_IS_MANAGED, ATTRIBUTE_DEVICE_ORDINAL = 8, 9
_OUT_OF_MEMORY = 2


class Driver:
    def __init__(self) -> None:
        self._ffi = load("cffi").FFI()
        self._ffi.cdef(_DECLARATIONS)
        try:
            self._library = self._ffi.dlopen(LIBRARY)
        except OSError as error:
            raise DeviceError(f"no CUDA driver: cannot load {LIBRARY}") from error
        self.call("cuInit", 0)

    def check(self, name: str, status: int) -> None:
        if status:
            text = self._ffi.new("const char **")
            known = self._library.cuGetErrorName(status, text) == 0
            error = self._ffi.string(text[0]).decode() if known else f"CUDA error {status}"
            kind = MemoryError if status == _OUT_OF_MEMORY else DeviceError
            raise kind(f"the CUDA driver's {name} failed with {error}")

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            self.check(name, status)

    def get(self, name: str, *arguments: Any, kind: str = "uintptr_t *") -> int:
        """Call a function that writes its result through its first parameter."""
        result = self._ffi.new(kind)
        self.call(name, result, *arguments)
        return int(result[0])

    @functools.cache  # noqa: B019 - the one Driver lasts as long as the process
    def primary_context(self, device_id: int) -> int:
        count = self.get("cuDeviceGetCount", kind="int *")
        if device_id >= count:
            raise DeviceError(f"no CUDA device {device_id}: the driver sees {count}")
        device = self.get("cuDeviceGet", device_id, kind="int *")
        return self.get("cuDevicePrimaryCtxRetain", device)

    @contextlib.contextmanager
    def current(self, device_id: int, stream: int = LEGACY_STREAM) -> Iterator[int]:
        """Make the stream's context current."""
        context = self.primary_context(device_id)
        if stream > PER_THREAD_STREAM:
            own = self._ffi.new("uintptr_t *")
            self.call("cuStreamGetCtx", stream, own)
            context = own[0]
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield context
        finally:
            self.call("cuCtxPopCurrent_v2", self._ffi.NULL)

    def is_pinned(self, address: int) -> bool:
        mapped = self._ffi.new("uintptr_t *")
        return bool(self._library.cuMemHostGetDevicePointer_v2(mapped, address, 0) == 0)

    def finalizer(self, *calls: tuple[str, int], keep: object = None) -> _native.Finalizer:
        """An object that makes these calls when it is freed, and holds `keep` until then."""
        return _native.Finalizer(
            tuple((self.address_of(name), value) for name, value in calls), keep
        )

    @functools.cache  # noqa: B019
    def address_of(self, name: str) -> int:
        return int(self._ffi.cast("uintptr_t", getattr(self._library, name)))


@functools.cache
def _attempt() -> Driver | str:
    """The driver, or why it cannot be loaded. A failure is cached too."""
    try:
        with loading():  # cffi imports its parser on first use
            return Driver()
    except DeviceError as error:
        return str(error)


def driver() -> Driver:
    if isinstance(loaded := _attempt(), str):
        raise DeviceError(loaded)
    return loaded


def address_if_installed(name: str) -> int | None:
    """It does not start the driver, which would make a later fork unsafe."""
    ctypes = load("ctypes")
    try:
        return int(ctypes.cast(getattr(ctypes.CDLL(LIBRARY), name), ctypes.c_void_p).value)
    except OSError:
        return None


def has_driver() -> bool:
    return not isinstance(_attempt(), str)
