"""`load`: giving the tensors of a checked header their memory."""

import contextlib
import errno
import io
import mmap
import os
import platform
import stat
import sys
from collections.abc import Iterator
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._model.device import CPU
from dlpack_bridge._model.errors import InvalidTensorError, located
from dlpack_bridge._model.views import IS_COPY, span_of, view
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.format import ALIGNMENT, SMALL_BYTES, Form, check_byte_order
from dlpack_bridge._storage.header import Header, read_header


def _no_reserve_flag() -> int:
    """Without it Linux refuses a private mapping that is larger than memory and swap."""
    known = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return getattr(mmap, "MAP_NORESERVE", 0x4000 if known else 0)  # Python names it from 3.13


def _map_privately(descriptor: int, length: int) -> Tensor:
    options: dict[str, Any] = {"access": mmap.ACCESS_COPY}
    if sys.platform != "win32":
        options = {"flags": mmap.MAP_PRIVATE | _no_reserve_flag()}
        if sys.version_info >= (3, 13):
            options["trackfd"] = False
    try:
        return _native.from_dlpack(mmap.mmap(descriptor, length, **options))
    except (ValueError, OSError) as error:
        if isinstance(error, ValueError) or os.fstat(descriptor).st_size < length:
            raise InvalidTensorError("the file was truncated while it was being read") from None
        error.add_note("The file could not be mapped; mmap=False reads it instead.")
        raise


def _read(file: io.BufferedReader, name: str, form: Form, position: int) -> Tensor:
    tensor = _native.allocate(form.shape, form.strides, form.dtype, ALIGNMENT)
    file.seek(position)
    if file.readinto(span_of(tensor)) != tensor.nbytes:
        raise InvalidTensorError(f"tensor {name!r}: the file was truncated while it was being read")
    return view(tensor, remove=IS_COPY)


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[io.BufferedReader, int, Header]]:
    check_byte_order()
    path = os.fsdecode(path)
    if not stat.S_ISREG(mode := os.stat(path).st_mode) and not stat.S_ISDIR(mode):
        raise OSError(errno.EINVAL, "Only a regular file can be loaded", path)
    with open(path, "rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        try:
            yield file, file_bytes, read_header(file, file_bytes)
        except InvalidTensorError as error:
            located(error, path)
            raise


def load(path: str | os.PathLike[str], *, mmap: bool = True) -> dict[str, Tensor]:
    """Open any safetensors file. Tensors from `save` come back in their order, with their strides.

    The tensors are writable, and no write reaches the file. They are mapped copy-on-write, so the
    file must not be changed in place while they live; `mmap=False` reads them into memory instead.

    >>> save("weights.safetensors", {"w": numpy.ones((2, 3), order="F")})
    >>> load("weights.safetensors")["w"].strides
    (1, 2)
    """
    tensors, mapping = {}, None
    with _opened(path) as (file, file_bytes, header):
        for name, (form, begin, end) in header.tensors.items():
            position = header.data_start + begin
            left_unaligned = header.is_ours and position % ALIGNMENT and end - begin <= SMALL_BYTES
            if not mmap or left_unaligned or begin == end:
                tensors[name] = _read(file, name, form, position)
                continue
            if mapping is None:
                mapping = _map_privately(file.fileno(), file_bytes)
            dtype, shape, strides = form
            tensors[name] = _native.from_fields(
                mapping.data_ptr + position, 0, shape, strides, dtype, CPU, 0, mapping, None
            )
    return tensors


def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the `metadata` that a safetensors file was saved with. Only the header is read."""
    with _opened(path) as (_, _, header):
        return header.metadata
