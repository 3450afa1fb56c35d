"""The mismatches that C finds, in words."""

from dlpack_bridge import _native
from dlpack_bridge._convert.requirements import FIXED_BY_COPY, Requirements
from dlpack_bridge._model.errors import CopyRequiredError, DTypeError, LayoutError
from dlpack_bridge._model.layout import check_dense, check_non_overlapping, in_words, one_word
from dlpack_bridge._native import Tensor


def refuse_source(found: int, tensor: Tensor, reqs: Requirements) -> None:
    """Raise for what describes the source itself, so that no step may mend it."""
    advice = 'require(x, "dense") makes a copy that has it'
    if found & _native.MISMATCH_OVERLAP:
        check_non_overlapping((tensor.shape, tensor.strides), advice)
    if found & _native.MISMATCH_NOT_DENSE:
        check_dense((tensor.shape, tensor.strides), advice)
    if found & _native.MISMATCH_CONTRACT:
        raise reqs.contract.mismatch(tensor)


def why_not_shared(found: int, tensor: Tensor, reqs: Requirements) -> list[str]:
    """A sentence for each mismatch that a copy mends. Raises for a rank, which it does not."""
    target, reasons = reqs.target, []
    name = target.name if target else "a kernel"
    if found & _native.MISMATCH_UNCLEAN_BOOLS:
        reasons.append(f"some True is a byte other than 1, which {name} would take for a number")
    if found & _native.MISMATCH_CONTRACT_LAYOUT:
        reasons.append(str(reqs.contract.mismatch(tensor)))
    if target is None:
        return reasons
    if found & _native.MISMATCH_RANK:
        fewest, most = target.ranks
        raise LayoutError(
            f"{name} takes {fewest} to {most} dimensions, found {tensor.ndim}; reshape it first"
        )
    if found & _native.MISMATCH_LAYOUT:
        layout = tensor.layout
        if target.layouts in ("non_negative", "gapless"):
            fault = "cannot take negative strides" if tensor._span[0] else "would copy the gaps too"
        else:
            fault = f"takes only {target.layouts} layouts, and this one is {one_word(layout)}"
        reasons.append(f"{name} {fault} ({in_words(layout)})")
    if found & _native.MISMATCH_PERMUTED:
        fault = target.misreads_permuted or f"code that is written for {name} assumes row-major"
        reasons.append(f"{fault} ({in_words(tensor.layout)})")
    if found & _native.MISMATCH_ALIGNMENT:
        needed = reqs.copy_alignment(tensor)
        reasons.append(f"{name} needs {needed}-byte alignment, found address {tensor.data_ptr:#x}")
    if found & _native.MISMATCH_READ_ONLY:
        reasons.append(str(target.unprotected))
    elif found & _native.MISMATCH_MUTABLE:
        reasons.append(
            f"the memory can change, and a {name} tensor must not "
            "(assume_no_writes=True promises that it will not)"
        )
    return reasons


def refuse_bools(found: int, tensor: Tensor, reqs: Requirements) -> None:
    """Raise if only its bools would cost a copy of what may be an output."""
    if not (reqs.target and reqs.target.unclean_bools == "refuse"):
        return
    may_be_output = not (tensor.readonly or tensor.is_copy or reqs.options.assume_no_writes)
    if may_be_output and found & FIXED_BY_COPY == _native.MISMATCH_UNCLEAN_BOOLS:
        kind = CopyRequiredError if reqs.options.copy is False else DTypeError
        raise kind(
            f"{why_not_shared(found, tensor, reqs)[0]}; pass copy=True for an input, "
            "or zero an output first"
        )
