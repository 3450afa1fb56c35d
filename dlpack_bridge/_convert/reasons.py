"""Why a call copies or refuses, in words."""

from dlpack_bridge import _native
from dlpack_bridge._convert.requirements import FIXED_BY_COPY, Requirements
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.layout import in_words, one_word
from dlpack_bridge._native import Tensor

COPY_WAS_ASKED_FOR = "copy=True was passed"


def why_cast(dtype: DType, required: DType, reqs: Requirements) -> str:
    if reqs.options.dtype or not reqs.target:
        return f"the tensor is {dtype}, and {required} was asked for"
    return f"{reqs.target.name} lacks {dtype}, so it is narrowed to {required}"


def why_moved(device: object, required: object) -> str:
    return f"the tensor is on {device}, and {required} was asked for"


def why_target_copies(reqs: Requirements, what: object = "a tensor") -> str:
    assert reqs.target
    return f"{reqs.target.name} takes {what} only by making its own copy"


def why_copied(found: int, tensor: Tensor, reqs: Requirements) -> list[str]:
    """A sentence for each of the mismatches `found` that a copy fixes."""
    if not found & FIXED_BY_COPY:
        return []
    target, reasons = reqs.target, []
    name = target.name if target else "a kernel"
    if found & _native.MISMATCH_UNCLEAN_BOOLS:
        reasons.append(f"some True is a byte other than 1, which {name} would take for a number")
    if found & _native.MISMATCH_CONTRACT_LAYOUT:
        reasons.append(str(reqs.contract.mismatch(tensor)))
    if target and found & _native.MISMATCH_LAYOUT:
        layout = tensor.layout
        if target.why_row_major and tensor.is_dense:
            fault = target.why_row_major
        elif target.layouts not in ("non_negative", "gapless"):
            fault = (
                f"{name} takes only {target.layouts} layouts, and this one is {one_word(layout)}"
            )
        elif tensor._span[0]:
            fault = f"{name} cannot take negative strides"
        else:
            fault = f"{name} would copy the gaps too"
        reasons.append(f"{fault} ({in_words(layout)})")
    if found & _native.MISMATCH_ALIGNMENT:
        needed = reqs.copy_alignment(tensor)
        reasons.append(f"{name} needs {needed}-byte alignment, found address {tensor.data_ptr:#x}")
    if target and found & _native.MISMATCH_READ_ONLY:
        reasons.append(str(target.unprotected))
    elif found & _native.MISMATCH_MUTABLE:
        reasons.append(
            f"the memory can change, and a {name} tensor must not "
            "(assume_no_writes=True promises that it will not)"
        )
    elif found & _native.MISMATCH_LENT and not reasons:
        reasons.append(
            f"{name} lets go of device memory before its kernels have run, so it needs its own"
        )
    return reasons or [COPY_WAS_ASKED_FOR]
