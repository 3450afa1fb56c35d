"""What the runtime integrations ask of every tensor that they hand over."""

from dlpack_bridge._convert.requirements import READING, Requirements
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge._native import MISMATCH_UNCLEAN_BOOLS, Tensor


def _reading(copy: bool | None) -> Requirements:
    options = READING.options._replace(copy=copy, only_reads=False)
    return Requirements(options, watched=MISMATCH_UNCLEAN_BOOLS, may_discard=READING.may_discard)


_INPUT, _IN_PLACE = _reading(None), _reading(False)


def element_alignment(dtype: DType) -> int:
    """Kernels dereference typed pointers, and so assume this much."""
    return max(dtype.bits // 8, 1)


def check_on_host(tensor: Tensor) -> None:
    if not tensor._on_host:
        raise DeviceError(
            f"found a tensor on {tensor.device}, needed host memory; "
            'move it with from_dlpack(x, device="cpu")'
        )


def host_input(x: object, copy: bool | None) -> Tensor:
    """The values of `x`, without its gradient or trace. `copy=True` is left to the caller."""
    tensor: Tensor = (_IN_PLACE if copy is False else _INPUT).convert(x)
    check_on_host(tensor)
    return tensor
