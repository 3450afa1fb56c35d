"""What the runtime integrations ask of every tensor that they hand over."""

from dlpack_bridge._adapters.records import GRADIENT
from dlpack_bridge._exchange.needs import AS_IT_IS, Need
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge._native import OBSTACLE_UNCLEAN_BOOLS, Tensor

_INPUT = Need(AS_IT_IS.request, watched=OBSTACLE_UNCLEAN_BOOLS, leaves=GRADIENT)
_IN_PLACE = Need(
    AS_IT_IS.request._replace(copy=False),
    watched=OBSTACLE_UNCLEAN_BOOLS,
    hazards=OBSTACLE_UNCLEAN_BOOLS,
    leaves=GRADIENT,
)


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
    """`x` for reading only, so its gradient is left behind. A requested copy is not made yet."""
    tensor: Tensor = (_IN_PLACE if copy is False else _INPUT).exchange(x)
    check_on_host(tensor)
    return tensor
