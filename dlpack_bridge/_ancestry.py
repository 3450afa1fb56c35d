"""The one nameless file in which a program's processes share memory, and how children find it.

A message outlives its sender only if an ancestor has that file open. So it is made, empty, when a
process first starts another. This module loads with the package, and so imports next to nothing.
"""

import errno
import os
import sys
from typing import Any, TypeAlias

FOLDER = "/dev/shm"

Identity: TypeAlias = tuple[int, int]  # a device and an inode
_KEY = "dlpack_bridge"


def _identity_of(file: int | str) -> Identity:
    status = os.stat(file)
    return status.st_dev, status.st_ino


class Address:
    """Where some process has a file open. A `pid` of 0 is this process, even after a fork."""

    def __init__(self, pid: int, fd: int, identity: Identity) -> None:
        self.pid, self.fd, self.identity = pid, fd, identity

    def open(self) -> int:
        """A new descriptor. Pids and descriptors are reused, so it may lead to any other file."""
        path = f"/proc/{self.pid or 'self'}/fd/{self.fd}"
        if _identity_of(path) == self.identity:
            fd = os.open(path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
            if _identity_of(fd) == self.identity:
                return fd
            os.close(fd)
        raise FileNotFoundError(errno.ENOENT, "another file is open there", path)

    def is_usable_here(self) -> bool:
        """A daemon closes every descriptor, and a server's worker becomes another user."""
        try:
            return (
                _identity_of(self.fd) == self.identity and os.stat(self.fd).st_uid == os.geteuid()
            )
        except OSError:
            return False


class _Heritage:
    """Lies in the settings that `multiprocessing` gives each child, and pickles for a spawned one.

    It arrives there as a plain tuple, so a child that never shares does not import us.
    """

    def __init__(self, ancestors: tuple[Any, ...]) -> None:
        self.ancestors = ancestors

    def __reduce__(self) -> tuple[type, tuple[object]]:
        addresses = [*self.ancestors]
        if own := _file_if_possible():
            addresses.append((os.getpid(), own.fd, own.identity))
        return tuple, (addresses,)


def _ancestors() -> tuple[Any, ...]:
    """The addresses that this process was spawned with. It also sees that they are passed on."""
    module = sys.modules.get("multiprocessing.process")
    settings = getattr(getattr(module, "_current_process", None), "_config", {})
    if not isinstance(heritage := settings.get(_KEY, ()), _Heritage):
        heritage = settings[_KEY] = _Heritage(heritage)
    return heritage.ancestors


# A spawned child gets its settings only after its imports, so its ancestors can change.
_files: dict[tuple[Any, ...], Address] = {}


def last_program_file() -> Address | None:
    """What `program_file` last gave, with no system call. It may have been closed since."""
    return _files.get(_ancestors())


def program_file() -> Address:
    """That of the oldest ancestor that lives, or else a new one."""
    ancestors = _ancestors()
    if (own := _files.get(ancestors)) and own.is_usable_here():
        return own
    if own:
        _files.pop(ancestors, None)
    fd = _open_inherited_or_new(ancestors)
    own = _files.setdefault(ancestors, Address(0, fd, _identity_of(fd)))
    if own.fd != fd:  # another thread was quicker
        os.close(fd)
    return own


def _open_inherited_or_new(ancestors: tuple[Any, ...]) -> int:
    for ancestor in ancestors:
        try:
            return Address(*ancestor).open()
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
    return os.open(FOLDER, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600)


def _file_if_possible() -> Address | None:
    """A program that never shares must not fail here. One that does gets the error from `share`."""
    try:
        return program_file()
    except OSError:
        return None


def known() -> list[Address]:
    """The files of this program, without making one."""
    if _ancestors():
        _file_if_possible()
    return [own for own in [*_files.values()] if own.is_usable_here()]


class _Watcher:
    """A finder of no modules. It learns when `multiprocessing` loads, which takes milliseconds."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("multiprocessing."):
            _ancestors()


def prepare_for_children() -> None:
    if sys.platform != "linux":
        return
    os.register_at_fork(before=_file_if_possible)
    _ancestors()
    if "multiprocessing.reduction" not in sys.modules:
        sys.meta_path.insert(0, _Watcher)
