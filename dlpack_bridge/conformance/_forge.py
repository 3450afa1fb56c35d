"""A producer whose capsules hold exactly the fields it is given, right or wrong."""

import functools
import hashlib
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt

from dlpack_bridge.abi import ffi
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _probe
from dlpack_bridge.conformance._geometry import landmarks
from dlpack_bridge.conformance._pointers import address_of, managed_at, static_name

_CHOICES = {
    "version": ("legacy",),
    "strides": ("row-major",),
    "data": ("buffer", "misaligned"),
    "fill": ("pattern", "bool"),
    "returns": ("capsule", "none", "raise"),
    "deleter": ("clears-error",),
}


class Forged:
    """A DLPack producer with any field set to any value. None stands for a NULL pointer.

    Nothing is validated, and nothing negotiated: `__dlpack__` notes its keywords in `requests`
    and returns what was specified. The buffer lives until this object and every export have gone.

    Parameters
    ----------
    version
        (major, minor), or "legacy" for the struct that has no version and no flags.
    flags, device, dtype, shape, strides, ndim, byte_offset
        The struct's fields. `device` is (type, id), and `dtype` (code, bits, lanes). `ndim` is by
        default the length of `shape`.
    data, data_shift
        "buffer" (256-byte aligned), "misaligned" (one byte further), None or an address; and bytes
        to add to it, which leave room for negative strides.
    deleter, manager_ctx
        False for NULL. A "clears-error" deleter also discards any pending exception, as one written
        with ctypes does.
    name
        The capsule's name; by default, the right one for `version`.
    nbytes, fill
        The buffer's size and contents: "pattern" is finite in every float type; "bool" is 0 and 1.
    sparse
        Map the buffer without touching it, so that it can be far larger than the machine's memory.
        It holds zeros, except in the tensor's elements or, if there are over 4096, in about 70 of
        them. The tensor must be valid and lie inside it.
    returns
        "none" or "raise" makes `__dlpack__` return None or raise BufferError.

    Attributes
    ----------
    memory, address, data
        The buffer as a writable uint8 array, its address, and the `data` field (0 for NULL).
    requests
        The keywords of the latest `__dlpack__` calls.
    table_calls
        How often the C exchange table (see `with_table`) was asked for this tensor.

    Examples
    --------
    >>> inspect(Forged(data=None)).problems
    ('data is NULL although there are 6 elements.',)
    """

    def __init__(
        self,
        *,
        version: Sequence[int] | Literal["legacy"] = (1, 3),
        flags: int = 0,
        device: Sequence[int] = facts.CPU,
        dtype: Sequence[int] = (2, 32, 1),
        shape: Sequence[int] | None = (2, 3),
        strides: Sequence[int] | Literal["row-major"] | None = "row-major",
        ndim: int | None = None,
        byte_offset: int = 0,
        data: int | Literal["buffer", "misaligned"] | None = "buffer",
        data_shift: int = 0,
        deleter: bool | Literal["clears-error"] = True,
        manager_ctx: bool = True,
        name: str | None = None,
        nbytes: int = 4096,
        fill: Literal["pattern", "bool"] = "pattern",
        sparse: bool = False,
        returns: Literal["capsule", "none", "raise"] = "capsule",
    ) -> None:
        words = (version, strides, data, fill, returns, deleter)
        for (keyword, choices), word in zip(_CHOICES.items(), words, strict=True):
            if isinstance(word, str) and word not in choices:
                raise ValueError(f"{keyword} is {word!r}; the words it takes are {choices}")
        self._block = _probe.Block(nbytes, deleter == "clears-error", sparse)
        self.memory: npt.NDArray[np.uint8] = np.asarray(memoryview(self._block))
        self.address: int = self.memory.ctypes.data
        if isinstance(data, str):
            data = self.address + (data == "misaligned")
        self.data: int = ((data or 0) + data_shift) % 2**64
        self.requests: deque[dict[str, Any]] = deque(maxlen=16)
        self.table_calls = 0

        self.version = None if isinstance(version, str) else tuple(version)
        self.flags, self.device, self.dtype = flags, tuple(device), tuple(dtype)
        self.shape = None if shape is None else tuple(shape)
        self.ndim = len(shape or ()) if ndim is None else ndim
        if isinstance(strides, str):
            strides = facts.row_major((2, 3) if shape is None else shape)
        self.strides = None if strides is None else tuple(strides)
        self.byte_offset = byte_offset
        self._deleter, self._manager_ctx = bool(deleter), manager_ctx
        self._name, self._returns = name, returns
        # Filling a DLTensor now refuses values that do not fit their fields.
        self._arrays = ffi.new("int64_t[]", self._words())
        self._plain = ffi.new("DLTensor *")
        self._describe(self._plain, self._arrays)
        if sparse:
            self._fill_landmarks(fill)
        else:
            self.memory[:] = _filling(nbytes, fill)

    @property
    def deleter_calls(self) -> int:
        """How often the deleter has run, over all exports."""
        return self._block.deleter_calls()

    def capsule(self) -> Any:
        """Make a fresh capsule. Unless a consumer renames it, its destructor runs the deleter."""
        return self._capsule(self.version)

    def __dlpack__(self, **keywords: Any) -> Any:
        self.requests.append(keywords)
        if self._returns == "raise":
            raise BufferError("the forged producer refuses")
        return None if self._returns == "none" else self.capsule()

    def __dlpack_device__(self) -> tuple[int, ...]:
        return self.device

    @classmethod
    def with_table(
        cls,
        version: Sequence[int] = (1, 3),
        *,
        older: Sequence[int] | None = None,
        missing: Collection[str] = (),
    ) -> type[Self]:
        """Make a subclass that has a C exchange table.

        The two exporting slots work; the allocator and the importing slot refuse; the stream is
        NULL. Under a major version other than 1, calling any slot ends the process.

        Parameters
        ----------
        version, older
            The table's version, and that of a table to chain through `prev_api`.
        missing
            The names of the slots that are NULL.

        Examples
        --------
        >>> producer = Forged.with_table(missing=["current_work_stream"])(shape=(4,))
        """
        if unknown := set(missing) - set(facts.SLOTS):
            raise ValueError(f"no slot is named {sorted(unknown)}; the slots are {facts.SLOTS}")
        table = _table(version, missing)
        if older is not None:
            table.header.prev_api = ffi.addressof(_table(older, missing).header)
        name = static_name(facts.TABLE_NAME)
        capsule = _probe.make_capsule(address_of(table), name, 0)
        return type(f"{cls.__name__}WithTable", (cls,), {"__dlpack_c_exchange_api__": capsule})

    def _fill_landmarks(self, fill: str) -> None:
        shape, width = self.shape or (), facts.element_bits(self.dtype, self.flags)
        strides = self.strides or facts.row_major(shape)
        first = 8 * (self.data + self.byte_offset - self.address)
        low, high = (first + width * end for end in facts.reach(shape, strides))
        if min(shape, default=1) < 0 or low < 0 or high + width > 8 * len(self.memory):
            raise ValueError(f"a sparse tensor must lie inside its {len(self.memory)} bytes")
        starts = first + landmarks(shape) @ np.array(strides, np.int64) * width
        places = (np.concatenate([starts, starts + width - 1]) if width % 8 else starts) // 8
        places = (places[:, None] + np.arange(max(width // 8, 1))).ravel()
        # A read from the wrong place finds zero, so the first element and most others are not zero.
        is_bool = fill == "bool"
        self.memory[places] = np.arange(len(places)) % 3 != 1 if is_bool else _filling(len(places))

    def _words(self) -> int:
        # An ndim that overstates the shape reads zeros, as far as the reader would follow it.
        readable = self.ndim if self.ndim <= facts.MAX_READABLE_NDIM else 0
        return 2 * max(len(self.shape or ()), len(self.strides or ()), readable, 1)

    def _describe(self, tensor: Any, words: Any) -> None:
        tensor.data = ffi.cast("void *", self.data)
        tensor.device, tensor.dtype = self.device, self.dtype
        tensor.ndim, tensor.byte_offset = self.ndim, self.byte_offset
        for field, start in ("shape", 0), ("strides", self._words() // 2):
            if (values := getattr(self, field)) is not None:
                words[start : start + len(values)] = values
                setattr(tensor, field, words + start)

    def _export(self, version: tuple[int, ...] | None) -> int:
        address = self._block.export(version is not None, self._words())
        managed = managed_at(address, version is not None)
        if version is not None:
            managed.version, managed.flags = version, self.flags
        self._describe(managed.dl_tensor, ffi.cast("int64_t *", managed + 1))
        managed.manager_ctx = managed if self._manager_ctx else ffi.NULL
        managed.deleter = ffi.cast("void *", _probe.DELETER if self._deleter else 0)
        return address

    def _capsule(self, version: tuple[int, ...] | None) -> Any:
        usual = facts.LEGACY_NAME if version is None else facts.VERSIONED_NAME
        name = static_name(usual if self._name is None else self._name)
        return _probe.make_capsule(self._export(version), name, _probe.DESTROY_FORGED)

    # The table's C slots call these two.
    def _table_borrow(self) -> int:
        self.table_calls += 1
        if self._returns == "raise":
            raise BufferError("the forged producer refuses")
        return address_of(self._plain)

    def _table_export(self) -> int:
        self._table_borrow()
        return 0 if self._returns == "none" else self._export(self.version or (1, 3))


def _noise(nbytes: int, fill: str) -> npt.NDArray[np.uint8]:
    noise = np.frombuffer(hashlib.shake_128().digest(nbytes), np.uint8)
    return np.asarray(noise & 1 if fill == "bool" else 0x20 + noise % 0x28, np.uint8)


_remembered_noise = functools.cache(_noise)


def _filling(nbytes: int, fill: str = "pattern") -> npt.NDArray[np.uint8]:
    """A buffer's contents. A shorter filling is the start of a longer one, so it is cut from it."""
    if nbytes > 2**23:
        return _noise(nbytes, fill)
    return _remembered_noise(1 << (nbytes - 1).bit_length(), fill)[:nbytes]


def _table(version: Sequence[int], missing: Collection[str]) -> Any:
    size = ffi.sizeof("DLPackExchangeAPI")
    table = ffi.cast("DLPackExchangeAPI *", _probe.immortal(bytes(size)))
    table.header.version = tuple(version)
    for slot, function in zip(facts.SLOTS, _probe.SLOTS, strict=True):
        if slot not in missing:
            setattr(table, slot, ffi.cast("void *", function if version[0] == 1 else _probe.TRAP))
    return table
