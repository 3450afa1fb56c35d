"""Finding where a PyTorch storage keeps its deleter, so that C can count who shares its bytes."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import torch, untraced

_WORD = ctypes.sizeof(ctypes.c_size_t)
_LEADING_WORDS = 6  # a StorageImpl starts with its counts, and then has its DataPtr
_SAMPLE_BYTES = 64
_STORAGE_BASE = torch.UntypedStorage.data_ptr.__objclass__  # the part that is written in C


def word(address: int, at: int) -> int:
    return ctypes.c_size_t.from_address(address + at * _WORD).value


def _words(address: int, count: int) -> list[int]:
    return [word(address, at) for at in range(count)]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """For our own tensors, which no mode, transform or subclass is to see."""
    no_dispatch = Private.no_dispatch or contextlib.nullcontext
    no_transforms = Private.no_transforms or contextlib.nullcontext
    with no_dispatch(), no_transforms(), torch.DisableTorchFunction():
        yield


def _probe() -> tuple[tuple[int, int, int, int], tuple[int, ...]]:
    """Where a storage keeps its C++ handle, address, deleter and context; and the deleters seen.

    Places count machine words. It raises unless all the samples agree on them.
    """
    plain, other = (torch.UntypedStorage(_SAMPLE_BYTES, device="cpu") for _ in range(2))
    borrowed = torch.frombuffer(bytearray(_SAMPLE_BYTES), dtype=torch.uint8).untyped_storage()
    samples = plain, other, borrowed, plain[1:]
    handles = [getattr(each, Private.handle) for each in samples]
    count = _STORAGE_BASE.__basicsize__ // _WORD
    pairs = zip(samples, handles, strict=True)
    (handle,) = {_words(id(each), count).index(address) for each, address in pairs}
    contents = [_words(address, _LEADING_WORDS) for address in handles]
    # The default allocator's context is the address of the bytes, so that stands there twice.
    data, context = (at for at, found in enumerate(contents[0]) if found == plain.data_ptr())
    (deleter,) = {data + 1, data + 2} - {context}
    deleters = [words[deleter] for words in contents]
    if [words[data] for words in contents] != [each.data_ptr() for each in samples]:
        raise ValueError("the address is in another word")
    if deleters[0] != deleters[1] or len(set(deleters) - {0}) != len(samples) - 1:
        raise ValueError("the deleter is in another word")
    return (handle, data, deleter, context), tuple(set(deleters))


@untraced
def _freeze(storage: Any) -> None:
    """Make it refuse resizes for good. `Tensor.numpy()` is the only call that does."""
    if not storage.resizable() or storage.device.type != "cpu":
        return
    with undisturbed():
        alias = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        # The call would move copy-on-write memory. Without that test, no such memory is imported.
        if not (Private.is_copy_on_write and Private.is_copy_on_write(alias)):
            alias.numpy()


def describe_to_extension() -> bool:
    """Whether the layout is known."""
    try:
        with undisturbed():
            words, deleters = _probe() if sys.platform == "linux" else (None, ())
    except Exception:  # an unknown layout; every shared storage is then frozen instead
        words, deleters = None, ()
    _native.describe_torch_storage(_STORAGE_BASE, _freeze, words, deleters)
    return words is not None
