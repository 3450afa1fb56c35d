"""`load`: giving the tensors of a checked header their memory."""

import contextlib
import errno
import functools
import io
import mmap
import os
import platform
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._model.device import CPU
from dlpack_bridge._model.errors import InvalidTensorError, located, warn
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.fields import brief, fault_in
from dlpack_bridge._storage.format import ALIGNMENT, DTYPES, check_byte_order
from dlpack_bridge._storage.header import Header, read_header
from dlpack_bridge._storage.index import check_unambiguous, checkpoint_in, is_index, read_index
from dlpack_bridge._storage.tiles import fill_from_rows
from dlpack_bridge._text import printable

_BYTE = DTYPES["U8"]
_SMALL_BYTES = 1024 * 1024


class _File(NamedTuple):
    path: str
    stream: io.BufferedReader
    nbytes: int
    modified: int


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


def _read_into(
    file: io.BufferedReader, start: int, offset: int, memory: memoryview | Tensor
) -> None:
    file.seek(start + offset)
    if file.readinto(memory) != memory.nbytes:
        raise InvalidTensorError("the file was truncated while it was being read")


def _is_worth_mapping(header: Header, position: int, nbytes: int) -> bool:
    """`save` cannot align every tensor, so the small ones that it left unaligned are read."""
    left_unaligned = header.is_ours and position % ALIGNMENT != 0
    return nbytes > (_SMALL_BYTES if left_unaligned else 0)


def _tensors_of(file: _File, header: Header, mapped: bool) -> dict[str, Tensor]:
    tensors, mapping, stream = {}, None, file.stream
    for name, ((dtype, shape, strides), begin, end, reordered) in header.tensors.items():
        position, nbytes = header.data_start + begin, end - begin
        if mapped and not reordered and _is_worth_mapping(header, position, nbytes):
            if mapping is None:
                mapping = _map_privately(stream.fileno(), file.nbytes)
            owner, address = mapping, mapping.data_ptr + position
        elif reordered:
            strides = reordered
            owner = _native.allocate(shape, strides, dtype, ALIGNMENT)
            fill_from_rows(owner, functools.partial(_read_into, stream, position))
            address = owner.data_ptr
        else:
            owner = _native.allocate((nbytes,), (1,), _BYTE, ALIGNMENT)
            _read_into(stream, position, 0, owner)
            address = owner.data_ptr
        tensors[name] = _native.from_fields(address, 0, shape, strides, dtype, CPU, 0, owner, None)
    return tensors


def _check_unchanged(file: _File) -> None:
    """A file that is overwritten in place during the read would give a mix of two versions."""
    status = os.fstat(file.stream.fileno())
    if (status.st_size, status.st_mtime_ns) != (file.nbytes, file.modified):
        raise InvalidTensorError("the file was changed while it was being read; load it again")


@contextlib.contextmanager
def _opened(path: str, mode: int | None = None) -> Iterator[_File]:
    """`mode` is that of `os.stat`, if the caller has it."""
    if not stat.S_ISREG(mode := mode or os.stat(path).st_mode) and not stat.S_ISDIR(mode):
        raise OSError(errno.EINVAL, "Only a regular file can be loaded", path)
    with open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        try:
            yield _File(path, stream, status.st_size, status.st_mtime_ns)
        except InvalidTensorError as error:
            located(error, printable(path))
            raise


def _visit_files(given: str, visit: Callable[[_File, Header], None]) -> list[str]:
    """Check each file of a checkpoint in turn. Returns the names in its index, if it has one."""
    check_byte_order()
    is_folder = stat.S_ISDIR(mode := os.stat(given).st_mode)
    path = checkpoint_in(given) if is_folder else given
    with _opened(path, None if is_folder else mode) as file:
        if not is_index(path, file.stream):
            visit(file, read_header(file.stream, file.nbytes))
            return []
        index = read_index(path, file.stream, file.nbytes)
    listed: dict[str, list[str]] = {}
    for name, shard in index.items():
        listed.setdefault(shard, []).append(name)
    if path != given:
        check_unambiguous(given, path, list(listed))
    homes: dict[str, str] = {}
    for shard, names in listed.items():
        with _opened(shard) as file:
            header = read_header(file.stream, file.nbytes)
            for name in names:
                if name not in header.tensors and name not in header.keys:
                    raise fault_in(
                        name, f"{printable(path)} lists it in this shard, but it is missing"
                    )
            for name in header.tensors:
                if homes.setdefault(name, shard) != shard:
                    other = printable(homes[name])
                    raise fault_in(name, f"it is in two shards, this one and {other}")
            visit(file, header)
    return list(index)


@hidden_from_dynamo
def load(path: str | os.PathLike[str], *, mmap: bool = False) -> dict[str, Tensor]:
    """Open any safetensors file. Tensors from `save` come back in their order, with their strides.

    Parameters
    ----------
    path
        A file, the index of a sharded checkpoint, or a folder with an index or one file.
    mmap
        Map the tensors copy-on-write instead of reading them into memory of their own. The file
        must then not be changed in place while they live. Tensors whose axes must be reordered are
        still read.

    Examples
    --------
    >>> save("weights.safetensors", {"w": numpy.ones((2, 3), order="F")})
    >>> load("weights.safetensors")["w"].strides
    (1, 2)
    """
    tensors: dict[str, Tensor] = {}

    def visit(file: _File, header: Header) -> None:
        if header.lost:
            raise InvalidTensorError(
                f"another tool has changed, renamed or replaced {brief.repr(header.lost)}. Such a "
                "key holds raw bytes or axes in memory order, and its record no longer says which "
                'tensor that is. Repeat the edit on a file saved with order="C", or read the '
                "entries as they are with the safetensors package"
            )
        try:
            tensors.update(_tensors_of(file, header, mmap))
        except MemoryError as error:
            error.add_note("With mmap=True, a row-major tensor is mapped and needs no memory.")
            raise
        _check_unchanged(file)

    listed = _visit_files(os.fsdecode(path), visit)
    return {name: tensors[name] for name in listed if name in tensors} | tensors


@hidden_from_dynamo
def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the `metadata` that a safetensors file was saved with. Only the header is read.

    Parameters
    ----------
    path
        As in `load`. The metadata of a checkpoint is that of all its shards together.

    Examples
    --------
    >>> save("weights.safetensors", {}, metadata={"epoch": "3"})
    >>> load_metadata("weights.safetensors")
    {'epoch': '3'}
    """
    metadata: dict[str, str] = {}
    disputed: set[str] = set()

    def visit(_: _File, header: Header) -> None:
        for key, value in header.metadata.items():
            if metadata.setdefault(key, value) != value:
                disputed.add(key)

    _visit_files(path := os.fsdecode(path), visit)
    if disputed:
        warn(
            f"the shards of {printable(path)} disagree on the metadata "
            f"{brief.repr(sorted(disputed))}, which is left out; call load_metadata on one shard "
            "to read it"
        )
    return {key: value for key, value in metadata.items() if key not in disputed}
