"""Why shared memory could not be had, or a message not be read, in words."""

import errno
import os
from typing import NamedTuple, NoReturn

from dlpack_bridge import _native
from dlpack_bridge._ancestry import FOLDER
from dlpack_bridge._model.errors import BridgeError, InvalidTensorError


class _Usage(NamedTuple):
    held: int
    unread: int
    free: int
    capacity: int


def _in_mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"


def _full(nbytes: int, usage: _Usage | None) -> BridgeError:
    what = f"{nbytes:,} bytes of shared memory" if nbytes else "the table of shared memory"
    if usage:
        what += (
            f": it has {_in_mib(usage.free)} free of {_in_mib(usage.capacity)}, and this program "
            f"has {_in_mib(usage.held)} in live tensors and {_in_mib(usage.unread)} in unread "
            "messages"
        )
    return BridgeError(
        f"{FOLDER} has no room for {what}; enlarge it (in Docker with --shm-size, in Kubernetes "
        "with an emptyDir of medium Memory), or keep fewer tensors in flight: bound the queue, or "
        "give a DataLoader fewer workers, a lower prefetch_factor and persistent_workers=True"
    )


def _system_error(code: int) -> BridgeError:
    cures = {
        errno.EMFILE: "close some files, or raise ulimit -n",
        errno.ENOMEM: "free some memory, or raise ulimit -v",
        errno.EFBIG: "raise ulimit -f",
        errno.EACCES: f"it needs a writable {FOLDER}, and the user who first shared",
        errno.EBADF: "this process has closed its descriptor, so share the tensor again",
    }
    cure = cures.get(code, f"it needs /proc, and a writable tmpfs at {FOLDER}")
    return BridgeError(f"cannot use shared memory ({os.strerror(code)}); {cure}")


def refuse(code: int, nbytes: int, usage: tuple[int, ...] | None) -> NoReturn:
    """For an errno of the C code. `nbytes` is the size of the block that was asked for, if any."""
    if code in (errno.ENOSPC, errno.EDQUOT):
        raise _full(nbytes, _Usage(*usage) if usage else None)
    if code == errno.EMLINK:
        raise BridgeError(
            f"the table of shared memory has only {_native.ROW_LIMIT:,} rows, one for each "
            "process, block, holder of a block and unread message; share many tensors in one "
            "call, and read each message"
        )
    if code == errno.ESTALE:
        raise BridgeError(
            "the shared memory of this message has been released: either it was read before, or "
            "its sender ended over a minute ago and the space was needed; send it once for each "
            "reader, and read it sooner"
        )
    if code == errno.EPROTO:
        raise InvalidTensorError(
            "this shared memory is of another program, or of another release of dlpack_bridge; "
            "use pickle.dumps to store tensors, or to send them to another machine"
        )
    raise _system_error(code)


def no_file(error: OSError) -> BridgeError:
    return _full(0, None) if error.errno == errno.ENOSPC else _system_error(error.errno or 0)


def unreachable(pid: int, error: OSError) -> BridgeError:
    if isinstance(error, PermissionError):
        return BridgeError(
            f"this message is in the shared memory of process {pid}, which only its own user can "
            "open; use pickle.dumps to send the values"
        )
    if not isinstance(error, FileNotFoundError | ProcessLookupError):
        return no_file(error)
    return BridgeError(
        f"this message was in the shared memory of process {pid}, which has ended or is on "
        "another machine; for a message to outlive its sender, import dlpack_bridge in the main "
        "process before it starts workers, and to store tensors use pickle.dumps"
    )
