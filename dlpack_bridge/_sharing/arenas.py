"""The shared files that this process has open, and how a message finds its own. Linux only."""

import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

from dlpack_bridge import _ancestry, _native
from dlpack_bridge._ancestry import Address, Identity
from dlpack_bridge._sharing import refusals

# For this long, a dead sender's message is safe whatever else needs the space.
GRACE_SECONDS = 60.0

_arenas: dict[Identity, _native.Arena] = {}


def home() -> _native.Arena:
    """Where this process puts new blocks."""
    own = _ancestry.last_program_file()
    if own and (arena := _arenas.get(own.identity)) and arena.is_open():
        return arena
    try:
        return _attach(_ancestry.program_file())
    except OSError as error:
        raise refusals.no_file(error) from None


def receive(handle: bytes) -> _native.Block:
    pid, fd, identity = _native.sender_of(handle)
    return (_arenas.get(identity) or _find(Address(pid, fd, identity))).redeem(handle)


def _find(sender: Address) -> _native.Arena:
    """The sender may have ended, so the program's own file is tried first."""
    address = next((own for own in _ancestry.known() if own.identity == sender.identity), sender)
    try:
        return _attach(address)
    except OSError as error:
        raise refusals.unreachable(sender.pid, error) from None


def _attach(address: Address) -> _native.Arena:
    fd = address.open()
    try:
        arena = _native.Arena(fd, GRACE_SECONDS)
    except BaseException:
        os.close(fd)
        raise
    # Unrelated senders each bring a file, which must not be kept open for ever.
    own = {each.identity for each in _ancestry.known()}
    for identity, other in [*_arenas.items()]:
        if identity not in own and other.is_deserted():
            _arenas.pop(identity, None)
    found = _arenas.setdefault(address.identity, arena)  # another thread may have been quicker
    if not found.is_open():
        found = _arenas[address.identity] = arena
    return found


def _reduce_block(block: _native.Block) -> tuple[Callable[[bytes], _native.Block], tuple[bytes]]:
    return receive, (block.handle(),)


# Every block comes from this module, so no shared tensor can be sent before these lines have run.
ForkingPickler.register(_native.Tensor, _native.reduce_for_sending)
ForkingPickler.register(_native.Block, _reduce_block)
