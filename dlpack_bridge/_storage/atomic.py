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


def _sync_folder(folder: str) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: str, *, durable: bool) -> Iterator[BinaryIO]:
    """A new file, which takes the place, owner and permissions of `path` if the block succeeds."""
    target, old = _resolve(path)
    folder = os.path.dirname(target) or os.curdir
    draft = os.path.join(folder, f".dlpack_bridge-{os.urandom(8).hex()}.tmp")

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, 0o666 if old is None else stat.S_IMODE(old.st_mode))

    try:
        with open(draft, "xb", _BUFFER_BYTES, opener=create) as file:
            if old is not None:
                _inherit_access(file.fileno(), target, old)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, target)
        if durable:
            _sync_folder(folder)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, path) from error
        raise
