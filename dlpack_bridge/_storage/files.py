"""An open file, and the two ways to its bytes: reading them into place, and mapping them."""

import ctypes
import errno
import functools
import mmap
import os
import platform
import stat
import sys
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._model.errors import InvalidTensorError, located
from dlpack_bridge._model.views import span_of
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.threads import in_parallel
from dlpack_bridge._text import printable

Buffer: TypeAlias = "memoryview | Tensor"  # row-major, and of whole bytes

_RUN_BYTES = 4 * 1024 * 1024  # for one call, and so for one thread at a time
_RUN_BUFFERS = 1024  # IOV_MAX
_MAP_FIXED = 0x10  # on each of the systems below
_CAN_REMAP = sys.platform in ("linux", "darwin") and sys.maxsize > 2**32


def _truncated() -> InvalidTensorError:
    return InvalidTensorError("the file was truncated while it was being read")


class File:
    """A context manager, which puts the path into any `InvalidTensorError`."""

    __slots__ = ("_mapping", "_modified", "nbytes", "path", "stream")

    def __init__(self, path: str, mode: int | None = None) -> None:
        """`mode` is that of `os.stat`, if the caller has it."""
        if not stat.S_ISREG(mode := mode or os.stat(path).st_mode) and not stat.S_ISDIR(mode):
            raise OSError(errno.EINVAL, "Only a regular file can be loaded", path)
        self.path, self.stream = path, open(path, "rb", buffering=4096)  # noqa: SIM115
        status = os.fstat(self.stream.fileno())
        self.nbytes, self._modified = status.st_size, status.st_mtime_ns
        self._mapping: Tensor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stream.close()
        if isinstance(error, InvalidTensorError):
            located(error, printable(self.path))

    def check_unchanged(self) -> None:
        """A file that is overwritten in place during the read would give a mix of two versions."""
        status = os.fstat(self.stream.fileno())
        if status.st_size < self.nbytes:
            raise _truncated()
        if (status.st_size, status.st_mtime_ns) != (self.nbytes, self._modified):
            raise InvalidTensorError("the file was changed while it was being read; load it again")

    def threads_for(self, nbytes: int) -> int:
        """How many may read that much at once. Without `preadv` they would share one position."""
        if nbytes < 2 * _RUN_BYTES or not hasattr(os, "preadv"):
            return 1
        return min(nbytes // _RUN_BYTES, _native.threads())

    def read_run(self, position: int, buffers: list[Buffer], nbytes: int) -> None:
        """Fill buffers of `nbytes` in all, whose contents follow one another in the file."""
        if not hasattr(os, "preadv"):
            self.stream.seek(position)
            if sum(map(self.stream.readinto, buffers)) < nbytes:
                raise _truncated()
            return
        while (count := os.preadv(self.stream.fileno(), buffers, position)) < nbytes:
            if not count:
                raise _truncated()
            position, nbytes, buffers = position + count, nbytes - count, _after(buffers, count)

    def read_tensors(self, tensors: dict[int, Tensor]) -> None:
        """Fill each dense tensor, which is not empty, with the bytes at its position."""
        runs: list[tuple[int, list[Buffer], int]] = []
        buffers: list[Buffer] = []
        start = end = total = 0
        for position in sorted(tensors):
            tensor = tensors[position]
            total += (nbytes := tensor.nbytes)
            if nbytes > _RUN_BYTES:
                memory = memoryview(span_of(tensor))
                for offset in range(0, nbytes, _RUN_BYTES):
                    part = memory[offset : offset + _RUN_BYTES]
                    runs.append((position + offset, [part], len(part)))
                continue
            if position != end or end - start >= _RUN_BYTES or len(buffers) == _RUN_BUFFERS:
                if buffers:
                    runs.append((start, buffers, end - start))
                start, buffers = position, []
            end = position + nbytes
            is_buffer = tensor._is_row_major and tensor.dtype.bits >= 8
            buffers.append(tensor if is_buffer else span_of(tensor))
        if buffers:
            runs.append((start, buffers, end - start))
        in_parallel(self.read_run, runs, self.threads_for(total))

    def mapping(self) -> Tensor:
        """All its bytes, copy-on-write."""
        if self._mapping is None:
            self.check_unchanged()
            try:
                self._mapping = _native.from_dlpack(_map(self.stream.fileno(), self.nbytes))
            except ValueError:
                raise _truncated() from None
            except OSError as error:
                error.add_note("The file could not be mapped; mmap=False reads it instead.")
                raise
        return self._mapping


def _after(buffers: list[Buffer], count: int) -> list[Buffer]:
    """What a short read of `count` bytes has left to fill. A network file system may make one."""
    first = 0
    while count >= buffers[first].nbytes:
        count, first = count - buffers[first].nbytes, first + 1
    cut = buffers[first]
    flat = memoryview(span_of(cut)) if isinstance(cut, Tensor) else cut
    return [flat[count:], *buffers[first + 1 :]]


@functools.cache
def _no_reserve_flag() -> int:
    """Without it Linux refuses a private mapping that is larger than memory and swap."""
    known = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return getattr(mmap, "MAP_NORESERVE", 0x4000 if known else 0)  # Python names it from 3.13


@functools.cache
def _mmap_of_libc() -> Callable[..., Any]:
    pointer, number = ctypes.c_void_p, ctypes.c_int
    parameters = pointer, ctypes.c_size_t, number, number, number, ctypes.c_int64
    return ctypes.CFUNCTYPE(pointer, *parameters, use_errno=True)(("mmap", ctypes.CDLL(None)))


def _map(descriptor: int, length: int) -> mmap.mmap:
    """The result holds no file descriptor, as there may be more shards than a process can open."""
    if sys.platform == "win32":
        return mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY)
    flags = mmap.MAP_PRIVATE | _no_reserve_flag()
    if sys.version_info >= (3, 13):
        return mmap.mmap(descriptor, length, flags, trackfd=False)
    if not _CAN_REMAP:
        return mmap.mmap(descriptor, length, flags)
    # Older Pythons keep a descriptor for each mapped file. So the file is mapped over an anonymous
    # mapping, which then unmaps it.
    memory, access = mmap.mmap(-1, length, flags), mmap.PROT_READ | mmap.PROT_WRITE
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if _mmap_of_libc()(address, length, access, flags | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return memory
