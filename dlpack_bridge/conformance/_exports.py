"""Tools for the rules: arrays to export, and a careful consumer to read the exports with."""

import gc
import importlib
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _memory as memory
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._forge import Forged
from dlpack_bridge.conformance._geometry import placed
from dlpack_bridge.conformance._library import Library, completed, lifted, ordinary_shape
from dlpack_bridge.conformance._pointers import address_of, static_name
from dlpack_bridge.conformance._reader import (
    NULL_STRIDES,
    Inspection,
    inspect,
    newest_capsule,
    read_managed,
)
from dlpack_bridge.conformance._rule import (
    Inapplicable,
    Refused,
    Skipped,
    attempt,
    expect,
    only_if,
)
from dlpack_bridge.conformance._values import (
    Values,
    expect_equal,
    first_address,
    of_array,
    of_tensor,
)

if TYPE_CHECKING:
    from dlpack_bridge.conformance._probe import _How

Array: TypeAlias = npt.NDArray[Any]

NUMPY_RANKS = 32 if np.__version__.startswith("1.") else 64
STRUCTS = ("legacy", "versioned")


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name in facts.STANDARD_DTYPES:
        return np.dtype(name)
    only_if(name in facts.EXTENDED_DTYPES, "NumPy has no packed types to give to from_numpy")
    try:
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
    except (ImportError, AttributeError):
        raise Skipped("NumPy needs a recent ml_dtypes for this type") from None
    return np.dtype(scalar)


def array_over(forged: Forged) -> Array:
    """The forged tensor as a NumPy array, whose `base` is the forged memory."""
    shape, dtype = forged.shape or (), _numpy_dtype(str(facts.dtype_name(forged.dtype)))
    only_if(len(shape) <= NUMPY_RANKS, f"this NumPy holds only {NUMPY_RANKS} dimensions")
    steps = [step * dtype.itemsize for step in forged.strides or facts.row_major(shape)]
    start = forged.data + forged.byte_offset - forged.address
    return np.ndarray(shape, dtype, forged.memory, start, steps)


def source_array(library: Library, **case: Any) -> Array:
    """By default, the library's ordinary tensor."""
    spec = completed(library, lifted(library, case))
    return array_over(Forged(**placed({**spec, "sparse": False})))


def inexpressible_array(library: Library, dtype: str = "float32", spacing: int = 0) -> Array:
    """One that DLPack cannot describe. `spacing` is the bytes from one element to the next."""
    shape = ordinary_shape(library, 1, 4)
    steps = [step * (spacing or np.dtype(dtype).itemsize) for step in facts.row_major(shape)]
    return np.ndarray(shape, dtype, Forged().memory, 0, steps)


def adopt(library: Library, source: Array, call: Callable[..., Any] = attempt) -> Any:
    if library.from_numpy is None:
        raise Inapplicable("the library is described without from_numpy")
    try:
        return call(library.from_numpy, source)
    except Refused as refusal:
        refusal.args = (f"from_numpy {refusal}",)
        raise


def make(library: Library, **case: Any) -> Any:
    return adopt(library, source_array(library, **case))


def values_of(library: Library, array: Any) -> Values:
    return of_array(library.to_numpy(array))


def export(array: Any, struct: str = "newest", **keywords: Any) -> Any:
    """Ask for a "legacy" or "versioned" capsule, or the "newest" that the producer has."""
    only_if(hasattr(array, "__dlpack__"), "the array has no __dlpack__")
    if struct == "newest":
        return attempt(newest_capsule, array)
    if struct == "versioned":
        keywords["max_version"] = facts.NEWEST
    return attempt(array.__dlpack__, **keywords)


def exports_of(array: Any) -> Iterator[Inspection]:
    """In each struct that the array gives. Raises Refused if it gives none."""
    capsules = []
    for struct in STRUCTS:
        with suppress(Refused):
            capsules.append(export(array, struct))
    for capsule in capsules or [export(array)]:
        yield opened(capsule)


def copy_of(array: Any) -> Iterator[Inspection]:
    """Nothing, if the array refuses."""
    with suppress(Refused):
        capsule = export(array, "versioned", copy=True)
        yield opened(capsule)


def sound(seen: Inspection) -> Inspection:
    problems = [problem for problem in seen.problems if problem != NULL_STRIDES]
    expect(not problems, f"exported a malformed tensor: {' '.join(problems)}")
    return seen


def opened(capsule: Any) -> Inspection:
    expect(_probe.open_capsule(capsule), f"__dlpack__ returned {type(capsule)}, not a capsule")
    return sound(inspect(capsule))


def lies_in(seen: Inspection, base: Any) -> bool:
    return bool(0 <= first_address(seen) - base.ctypes.data < base.nbytes)


def expect_same(seen: Inspection, values: Values) -> None:
    expect_equal(of_tensor(seen), values, "exported", f" (strides {seen.strides})")


class Owned:
    """A managed tensor that the suite has taken over, and whose deleter it must call."""

    def __init__(self, address: int, name: str = facts.VERSIONED_NAME) -> None:
        self.address, self.seen = address, sound(read_managed(address, name))
        struct = "DLManagedTensor *" if name == facts.LEGACY_NAME else "DLManagedTensorVersioned *"
        self._deleter = address_of(ffi.cast(struct, address).deleter)

    @classmethod
    def consume(cls, capsule: Any) -> "Owned":
        name, contents = opened(capsule).name, _probe.open_capsule(capsule)
        assert name
        assert contents
        _probe.rename_capsule(capsule, static_name(f"used_{name}"))
        return cls(contents[1], name)

    def delete(self, how: "_How" = "held") -> bool:
        """Call the deleter. With "pending", say whether the exception survived it."""
        return not self._deleter or _probe.call_deleter(self._deleter, self.address, how)


def eventually(condition: Callable[[], object]) -> bool:
    """Give a library that defers its releases, to the collector or to a thread, time for them."""
    for pause in 0.0, 0.001, 0.01, 0.1, 0.4:
        time.sleep(pause)
        gc.collect()
        if condition():
            return True
    return False


def _resident_bytes() -> int:
    if (resident := memory.resident()) is None:
        raise Skipped("memory use cannot be measured on this system")
    return resident


def expect_no_leak(
    library: Library, cycle: Callable[[Any], Inspection], stepped: bool = False
) -> None:
    """Run `cycle`, which exports an array and lets it go, on many arrays of 2 MiB."""
    count, size = 32, 2 << 20
    shape = ordinary_shape(library, 1024, size // 1024 // source_array(library).itemsize)
    strides = tuple(step * (1 + stepped) for step in facts.row_major(shape))

    def once() -> "weakref.ref[Any] | None":
        source = source_array(library, shape=shape, strides=strides)
        shared = lies_in(cycle(adopt(library, source)), source.base)
        return weakref.ref(source.base) if shared else None

    # Shared memory is watched directly. Memory of the library's own shows only in the total.
    if once():
        bases = [once() for _ in range(count)]

        def leaked() -> int:
            return sum(base is not None and base() is not None for base in bases)
    else:
        for _ in range(count // 4):
            once()
        before = _resident_bytes()
        for _ in range(count):
            once()
            gc.collect()

        def leaked() -> int:
            return (_resident_bytes() - before) // size

    freed = eventually(lambda: leaked() < count * 3 // 4)
    expect(freed, f"the memory of about {min(leaked(), count)} of {count} arrays was never freed")
