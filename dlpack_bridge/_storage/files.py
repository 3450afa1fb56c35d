"""An open file, and the two ways to its bytes: reading them into place, and mapping them."""

import errno
import mmap
import os
import stat
import sys
from collections.abc import Iterator
from typing import Any, Self

from dlpack_bridge import _native
from dlpack_bridge._model.errors import InvalidTensorError, located
from dlpack_bridge._model.views import span_of
from dlpack_bridge._native import Tensor
from dlpack_bridge._text import printable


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

    def read_into(self, tensors: tuple[Tensor, ...], positions: tuple[int, ...]) -> None:
        """Fill new, dense tensors. With n positions for each, it is stored in n equal runs."""
        if not _read_runs(self.stream, tensors, positions):
            raise _truncated()

    def mapping(self) -> Tensor:
        """All its bytes, copy-on-write."""
        if self._mapping is None:
            self.check_unchanged()
            try:
                self._mapping = _map_file(self.stream.fileno(), self.nbytes)
            except OSError as error:
                error.add_note("The file could not be mapped; mmap=False reads it instead.")
                raise
        return self._mapping


def runs_of(tensor: Tensor, count: int) -> Iterator[memoryview]:
    """The memory of a dense tensor, in equal parts."""
    memory = memoryview(span_of(tensor))
    length = len(memory) // count
    return (memory[number * length : (number + 1) * length] for number in range(count))


if sys.platform == "win32":

    def _read_runs(stream: Any, tensors: tuple[Tensor, ...], positions: tuple[int, ...]) -> bool:
        runs = (run for x in tensors for run in runs_of(x, len(positions) // len(tensors)))
        for position, run in zip(positions, runs, strict=True):
            stream.seek(position)
            if stream.readinto(run) < len(run):
                return False
        return True

    def _map_file(descriptor: int, nbytes: int) -> Tensor:
        return _native.from_dlpack(mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_COPY))

else:

    def _read_runs(stream: Any, tensors: tuple[Tensor, ...], positions: tuple[int, ...]) -> bool:
        return _native.read_runs(stream.fileno(), tensors, positions)

    _map_file = _native.map_file
