"""Asking PyTorch from C, through the functions that its libraries export.

Those are no promised ABI. So on first use they are tested against PyTorch's answers in Python, and
on any difference every question is asked in Python.
"""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.guards import as_function
from dlpack_bridge._adapters.torch import storage
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import is_jit_tracing, torch, untraced
from dlpack_bridge._model.dtype import DType

SWITCH = "DLPACK_BRIDGE_NO_TORCH_SYMBOLS"
_TENSOR_BASE = torch.Tensor.is_neg.__objclass__  # the part that is written in C
_MOST_WORDS = 16  # that are searched in a C++ object


def _exports() -> tuple[int, ...]:
    """The addresses, in the order of the fields in reader.c."""
    library = ctypes.CDLL(Private.extension_file)  # a look-up also searches what it has loaded
    shims = "dim", "sizes", "strides", "dtype", "device_type", "data_ptr"
    names = (
        Private.impl_vtable,
        Private.impl_requires_grad,
        Private.native_is_neg,
        Private.native_is_conj,
        Private.native_is_inference,
        Private.bump_version,
        Private.tracing_state,
        *(f"aoti_torch_get_{name}" for name in shims),
    )
    return tuple(ctypes.addressof(ctypes.c_char.in_dll(library, name)) for name in names)


def _word_where(test: Callable[..., bool], *addresses: int, most: int = _MOST_WORDS) -> int:
    """The first place at which the words of these objects pass the test."""
    return next(at for at in range(most) if test(*(storage.word(a, at) for a in addresses)))


def _words() -> tuple[int, ...]:
    """The places that reader.c reads. It raises if one is not found."""
    x, other = _values(), _values()[:5].clone()
    with torch.inference_mode():
        inference = _values()
    tensors = x, other, x.detach(), x.data, inference
    impls = [getattr(each, Private.handle) for each in tensors]
    storages = x.untyped_storage(), other.untyped_storage()
    handles = [getattr(each, Private.handle) for each in storages]
    count = _TENSOR_BASE.__basicsize__ // ctypes.sizeof(ctypes.c_size_t)

    def holding(*values: int) -> Callable[..., bool]:
        return lambda *words: words == values

    def is_counter(own: int, others: int, shared: int, fresh: int, lacking: int) -> bool:
        return own == shared and len({own, others, fresh, 0}) == 4 and not lacking

    return (
        _word_where(holding(*impls), *map(id, tensors), most=count),
        _word_where(holding(*handles), *impls[:2]),
        _word_where(is_counter, *impls),
        _word_where(holding(*map(len, storages)), *handles),
        _word_of_owned_object(),
    )


def _word_of_owned_object() -> int:
    """Where a StorageImpl holds a reference to its Python object, or 0 if it does not.

    In PyTorch 2.5 the two take turns to own each other, and that word may even be stale.
    """
    x = _values()
    own = x.untyped_storage()
    handle, address = getattr(own, Private.handle), id(own)
    at = _word_where(lambda found: found == address, handle)
    unowned = object()
    is_counted = sys.getrefcount(own) > sys.getrefcount(unowned)
    del own
    return at if is_counted and storage.word(handle, at) == address else 0


def _values() -> Any:
    return torch.arange(24.0, dtype=torch.float32, device="cpu")


def _described(x: Any) -> tuple[object, ...] | None:
    found = _native.read_torch_tensor(x)
    return None if found is None else (found.data_ptr, found.shape, found.strides, found.dtype)


def _asked(name: str, *args: object) -> Any:
    """It raises if C does not answer by itself. Only a storage may be left to Python."""
    otherwise = torch.Tensor.untyped_storage if name == "storage" else None
    return _native.torch_question(name, otherwise)(*args)


def _version_is_raised(x: Any) -> bool:
    before = getattr(x, Private.version)
    _asked("increment_version", x)
    return bool(getattr(x, Private.version) == before + 1)


def _storage_is_revived() -> bool:
    """Whether a storage object that Python has let go of comes back, and keeps its bytes alive."""
    x = _values()
    before = id(x.untyped_storage())
    kept = _asked("storage", x)
    alive = weakref.ref(kept)
    del x
    is_whole = id(kept) == before and kept.tolist() == _values().untyped_storage().tolist()
    del kept
    return is_whole and alive() is None


def _sees_a_trace() -> bool:
    seen = []

    def traced(x: Any) -> Any:
        seen.append((_asked("is_jit_tracing"), is_jit_tracing()))
        return x

    Private.graph_by_tracing(traced, (_values(),), lambda x: "", False, False)
    return seen == [(True, True)] and not _asked("is_jit_tracing")


def _agreements(typed: Collection[Any]) -> Iterator[bool]:
    """For each comparison with an answer in Python, whether it holds."""
    x, z = _values(), _values().view(torch.complex64)
    with torch.inference_mode():
        inference = _values()
    followed = torch.ones(3, dtype=torch.float32, device="cpu", requires_grad=True)
    views = x[3], x[5::2], x.view(2, 3, 4).permute(2, 0, 1)[1:], x[:1].expand(3, 1)
    for each in *typed, *views, inference, followed[2:], z.conj(), z.conj().imag:
        own = each.untyped_storage()
        yield _described(each) == (each.data_ptr(), each.shape, each.stride(), DType(each.dtype))
        yield _asked("storage", each) is own
        for name in "requires_grad", "is_neg", "is_conj", "is_cpu":
            yield _asked(name, each) is as_function(getattr(torch.Tensor, name))(each)
    yield _storage_is_revived()
    yield _version_is_raised(x)
    yield _asked("increment_version", inference) is None
    yield _sees_a_trace()


@untraced
def _passes_self_test(dtypes: Collection[DType]) -> bool:
    # The first use may come under any mode or transform, which must not see these tensors.
    with storage.undisturbed(), torch.inference_mode(False), torch.enable_grad():
        typed = {_values().view(getattr(torch, str(dtype))): dtype for dtype in dtypes}
        _native.describe_torch(_TENSOR_BASE, _words(), _exports(), tuple(typed.items()))
        return all(_agreements(typed))


def start(dtypes: Collection[DType]) -> bool:
    """Whether C asks the questions from now on. `dtypes` are those that PyTorch exports."""
    try:
        works = not os.environ.get(SWITCH) and _passes_self_test(dtypes)
    except Exception:  # a name is gone, or the layout is another
        works = False
    if not works:
        _native.describe_torch()
    return works
