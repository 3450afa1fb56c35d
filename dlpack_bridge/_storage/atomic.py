"""Replacing a file all at once, or not at all."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO

_BUFFER_BYTES = 1024 * 1024
_ACCESS_LIST = "system.posix_acl_access"
_DESCRIPTORS = "/proc/self/fd"


def _resolve(path: str) -> tuple[str, os.stat_result | None]:
    """The file to replace, so that a symbolic link stays one, and its status if it exists."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            status = os.stat(path := os.path.realpath(path))
    except FileNotFoundError:
        return path, None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Only a regular file can be replaced", path)
    return path, status


def _inherit_access(descriptor: int, path: str, old: os.stat_result) -> None:
    """Each step may fail alone: a user may lack that right, or the file system that feature."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.fchown(descriptor, -1, old.st_gid)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(path, _ACCESS_LIST))
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        with contextlib.suppress(OSError):  # last, as the file is then no longer ours to change
            os.fchown(descriptor, old.st_uid, -1)


@contextlib.contextmanager
def _syncing(folder: str) -> Iterator[None]:
    """The folder is opened first, so that one that cannot be read fails before anything changes."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError as error:
        reason = f"{error.strerror}: durable=True must read the folder, to sync it"
        raise OSError(error.errno, reason) from None
    try:
        yield
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (
                errno.EINVAL,
                errno.ENOTSUP,
            ):  # these mean that folders cannot be synced
                reason = f"{error.strerror}: the file was replaced, but may not be on the disk"
                raise OSError(error.errno, reason) from None
    finally:
        os.close(descriptor)


def _create_unnamed(folder: str, mode: int) -> int | None:
    """A file that vanishes if the process is killed. None where the system has no such files."""
    if sys.platform == "linux" and hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


@contextlib.contextmanager
def _drafting(
    folder: str, target: str, old: os.stat_result | None, durable: bool
) -> Iterator[BinaryIO]:
    draft = os.path.join(folder, f".dlpack_bridge-{os.urandom(8).hex()}.tmp")
    mode = 0o666 if old is None else stat.S_IMODE(old.st_mode)
    unnamed = _create_unnamed(folder, mode)

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, mode) if unnamed is None else unnamed

    try:
        with open(draft, "xb", _BUFFER_BYTES, opener=create) as file:
            if old is not None:
                _inherit_access(file.fileno(), target, old)
            yield file
            file.flush()
            if unnamed is not None:
                # Before Python 3.13, link follows a symbolic link only if it is given a descriptor.
                os.link(f"{_DESCRIPTORS}/{unnamed}", draft, src_dir_fd=unnamed)
            if durable:
                os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


@contextlib.contextmanager
def replacing(path: str, *, durable: bool) -> Iterator[BinaryIO]:
    """A new file, which takes the place, owner and permissions of `path` if the block succeeds."""
    target, old = _resolve(path)
    folder = os.path.dirname(target) or os.curdir
    syncing = _syncing(folder) if durable and os.name == "posix" else contextlib.nullcontext()
    try:
        with syncing, _drafting(folder, target, old, durable) as file:
            yield file
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, error.strerror, path) from error
        raise
