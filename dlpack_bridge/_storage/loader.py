"""Giving the tensors of a checked header their memory, and handing them to the target.

Each tensor is converted by the requirements that `convert_tree` would use. They are also asked
beforehand for its dtype and strides, so that it is read into memory that needs no further copy.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from dlpack_bridge import _native
from dlpack_bridge._convert import tree_casts
from dlpack_bridge._convert.reasons import why_cast
from dlpack_bridge._convert.requirements import FIXED_BY_COPY, WRONG_STRIDES, Requirements
from dlpack_bridge._convert.trees import convert_tree
from dlpack_bridge._model.casting import check_castable, value_type
from dlpack_bridge._model.device import CPU
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import InvalidTensorError, located
from dlpack_bridge._model.layout import row_major
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._model.views import meta_tensor
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.fields import brief
from dlpack_bridge._storage.files import File
from dlpack_bridge._storage.format import ALIGNMENT, Stored, TensorInfo, is_in_row_order
from dlpack_bridge._storage.header import Header
from dlpack_bridge._storage.tiles import OTHER_LAYOUT, fill_from_file
from dlpack_bridge.devices._backends import backend_for

_SMALL_BYTES = 1024 * 1024  # a second copy of such a tensor is cheaper than avoiding one
_KEYWORDS = frozenset(inspect.unwrap(convert_tree).__kwdefaults__)


class _Conversion(NamedTuple):
    """What the call does with the tensors of one dtype."""

    reqs: Requirements
    dtype: DType | None  # what they are cast to, if they are
    finish: Callable[[Tensor], Any]  # converts one whose memory we have allocated


class Loader:
    """The arguments of one call of `load`, which are checked before any file is opened."""

    def __init__(self, to: object, mmap: bool, keywords: dict[str, Any]) -> None:
        if not _KEYWORDS.issuperset(keywords):
            unknown = min(keywords.keys() - _KEYWORDS)
            raise TypeError(f"load() got an unexpected keyword argument {unknown!r}")
        dtype = keywords.pop("dtype", None)
        self._rule = None if dtype is None else tree_casts.rule_for(dtype)
        to = Tensor if to is None else to
        self._uncast = _native.requirements_of_convert(to, **keywords).now()
        options, target = self._uncast.options, self._uncast.target
        if options.stream is not None:
            backend_for(CPU.type).stream_for(CPU, options)
        self._mmap, self._alignment = mmap, ALIGNMENT
        if target:
            self._alignment = max(ALIGNMENT, target.alignment, *target.alignments.values())
        self._target_copies = bool(target and target.copies)
        self._is_immutable = bool(target and target.immutable)
        # A device may have no way to reorder a tensor, so then even a small one is read in order.
        self._small_bytes = _SMALL_BYTES if options.device in (None, CPU) else 0
        self._conversions: dict[DType, _Conversion] = {}

    def _conversion_of(self, dtype: DType) -> _Conversion:
        reqs = self._uncast
        if self._rule is not None:
            reqs = tree_casts.requirements_for(self._rule, reqs, dtype)
        required = value_type(reqs.dtype_for(dtype))
        # `finish` knows that nobody else has the memory, and `convert` imports it as the user's.
        is_private = reqs.options.copy or (reqs.target and reqs.options.copy is None)
        conversion = self._conversions[dtype] = _Conversion(
            reqs,
            None if required == value_type(dtype) else required,
            reqs.finish if is_private else reqs.convert,
        )
        return conversion

    def tensors_of(self, file: File, header: Header) -> dict[str, Any]:
        results: dict[str, Any] = {}
        unread: dict[int, Tensor] = {}
        waiting: list[tuple[str, _Conversion]] = []
        name: str | None = None
        dtype = None
        try:
            for name, stored in header.tensors.items():
                if stored.info.dtype is not dtype:
                    dtype = stored.info.dtype
                    conversion = self._conversions.get(dtype) or self._conversion_of(dtype)
                results[name] = self._load(file, header, stored, conversion, unread)
                if len(unread) > len(waiting):
                    waiting.append((name, conversion))
            if unread:
                name = None
                file.read_into(tuple(unread.values()), tuple(unread))
            for name, conversion in waiting:
                results[name] = conversion.finish(results[name])
        except Exception as error:
            if isinstance(error, MemoryError) and not self._mmap:
                error.add_note("With mmap=True, a row-major tensor is mapped and needs no memory.")
            if name is not None and not isinstance(error, InvalidTensorError):
                located(error, f"tensor {brief.repr(name)}")
            raise
        return results

    def _load(
        self,
        file: File,
        header: Header,
        stored: Stored,
        conversion: _Conversion,
        unread: dict[int, Tensor],
    ) -> Any:
        """The result, or else a Tensor that it adds to `unread`, to be read with the others.

        One that the conversion will copy cannot wait, as it would then be in memory twice.
        """
        (info, begin, end, reordered), (reqs, cast, finish) = stored, conversion
        position, nbytes = header.data_start + begin, end - begin
        if (reordered or nbytes > self._small_bytes) and (
            wanted := _wanted(stored, conversion)
        ) != info:
            tensor = _native.allocate(wanted.shape, wanted.strides, wanted.dtype, self._alignment)
            fill_from_file(tensor, info, file, position)
            is_cast = wanted.dtype != info.dtype
            note_copy(
                tensor.nbytes, why_cast(info.dtype, wanted.dtype, reqs) if is_cast else OTHER_LAYOUT
            )
            return finish(tensor)
        dtype, shape, strides = info
        # `save` cannot align every tensor, so the small ones that it left unaligned are read.
        least = _SMALL_BYTES if header.is_ours and position % ALIGNMENT else 0
        if self._mmap and not cast and nbytes > least:
            mapping = file.mapping()
            address = mapping.data_ptr + position
            tensor = _native.from_fields(address, 0, shape, strides, dtype, CPU, 0, mapping, None)
            # A copy of the mapping, as for JAX, would take more memory than reading the tensor.
            if not reqs.find_mismatches(tensor) & FIXED_BY_COPY or reqs.options.copy is False:
                return reqs.finish(tensor)
        if self._is_immutable and 1 in shape and is_in_row_order(shape, strides):
            strides = row_major(shape)  # JAX compiles again for others, even on axes of extent 1
        tensor = _native.allocate(shape, strides, dtype, self._alignment)
        if not nbytes:
            return finish(tensor)
        if self._target_copies or reqs.find_mismatches(tensor):
            file.read_into((tensor,), (position,))
            return finish(tensor)
        unread[position] = tensor
        return tensor


def _wanted(stored: Stored, conversion: _Conversion) -> TensorInfo:
    """The dtype and strides to read it into, which are those stored if no byte has to move.

    Whatever that leaves unmet is fixed or refused when the tensor is converted.
    """
    info, reqs, cast = stored.info, conversion.reqs, conversion.dtype
    saved = info._replace(strides=stored.reordered) if stored.reordered else info
    meta = meta_tensor(saved.shape, saved.dtype, strides=saved.strides)
    found = reqs.find_mismatches(meta)
    if found & _native.MISMATCH_CONTRACT or not (cast or found & WRONG_STRIDES):
        return saved
    strides = reqs.copy_strides(meta)
    if not cast and stored.reordered and is_in_row_order(info.shape, strides):
        return info
    # The rows of a packed tensor may end inside bytes, so it is not read in parts.
    if reqs.options.copy is False or info.dtype.bits < 8:
        return saved
    if cast:
        check_castable(info.dtype, cast)
    return TensorInfo(cast or info.dtype, info.shape, strides)
