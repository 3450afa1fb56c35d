"""Bringing values to what an ExecuTorch method declares for its inputs and outputs."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._model.errors import LayoutError, located
from dlpack_bridge._model.layout import Layout
from dlpack_bridge._model.views import view
from dlpack_bridge._native import Tensor
from dlpack_bridge.integrations._operands import element_alignment, host_input
from dlpack_bridge.integrations._pte import Declared, DeclaredTensor, Scalar, release

_CHANNELS_LAST = (0, 2, 3, 1)
# These ExecuTorch releases read an input in the declared dim order, whatever its strides say.
_RELEASES_THAT_IGNORE_STRIDES = ("1.4.", "1.5.")


def _within(smaller: Sequence[int], larger: Sequence[int]) -> bool:
    return all(map(operator.le, smaller, larger))


class TensorPort:
    """A tensor input or output of a method."""

    def __init__(
        self, declared: DeclaredTensor, min_shape: tuple[int, ...] | None, *, delegated: bool
    ) -> None:
        dtype, sizes, dim_order, self._dynamic = declared
        if min_shape is not None and not (
            len(min_shape) == len(sizes) and _within(min_shape, sizes)
        ):
            raise ValueError(f"the minimum shape {min_shape} does not fit in the shape {sizes}")
        self._least, self._most = min_shape or (0,) * len(sizes), sizes
        # The portable kernels check their operands. A delegate trusts the bounds of the export.
        self._lacks_bounds = delegated and min_shape is None
        self.layout: Layout | None = Layout.from_dim_order(sizes, dim_order)
        shape = [None] * len(sizes) if self._dynamic else sizes
        self._spec = Spec(dim_order, dtype=dtype, shape=shape, align=element_alignment(dtype))
        self._row_major = tuple(range(len(sizes)))
        unusual = dim_order not in (self._row_major, _CHANNELS_LAST)
        self._hides_strides = unusual and release().startswith(_RELEASES_THAT_IGNORE_STRIDES)

    def normalise(self, x: object, copy: bool | None) -> Tensor:
        tensor = host_input(x, copy)
        if self._dynamic and tensor.ndim == len(self._most):
            # The runtime compares only the total size, not each extent.
            if not _within(tensor.shape, self._most):
                raise LayoutError(
                    f"found shape {tensor.shape}, needed at most {self._most}; "
                    "export the program with larger bounds"
                )
            if not _within(self._least, tensor.shape):
                raise LayoutError(f"found shape {tensor.shape}, needed at least {self._least}")
        return self._spec.require(tensor, copy=copy)

    def for_runtime(self, tensor: Any) -> Any:
        if self._lacks_bounds and tensor.shape != self._most:
            raise LayoutError(
                f"found shape {tensor.shape}, below the declared {self._most}; the file does not "
                "say how small it may be, and a delegate misreads one that is too small, so give "
                "the smallest shapes of the export with program.method(name, min_shapes=[...])"
            )
        # ExecuTorch 1.4 takes only row-major and channels-last strides, and aborts on an empty
        # tensor that is not row-major. So such an input is given row-major strides.
        if self._hides_strides or not tensor.size:
            strides = _native.canonical_strides(tensor.shape, self._row_major)
            tensor = view(tensor, geometry=(tensor.shape, strides))
        return _native.convert(tensor, "torch", assume_no_writes=True)


def _as_scalar(x: object) -> Scalar:
    if x is None:
        return None
    if isinstance(x, bool | np.bool_):
        return bool(x)
    if isinstance(x, numbers.Real):
        return int(x) if isinstance(x, numbers.Integral) else float(x)
    raise TypeError(f"found {type(x).__name__}, needed a number or None, as in the export")


class ScalarPort:
    """An input or output that is a number or None. The export fixes an input's value."""

    layout: Layout | None = None

    def __init__(self, declared: Scalar, *, fixed: bool) -> None:
        self._declared, self._fixed = declared, fixed

    def normalise(self, x: object, copy: bool | None) -> Scalar:
        found, declared = _as_scalar(x), self._declared
        if found == declared or (found != found and declared != declared):  # or both are NaN
            return declared
        if self._fixed or found is None or declared is None:
            raise ValueError(
                f"found {found!r}, needed {declared!r}, which the export fixed; "
                "export it as a tensor to let it vary"
            )
        return found

    def for_runtime(self, value: Any) -> Any:
        return value


Port = TensorPort | ScalarPort


def port_for(
    declared: Declared,
    *,
    is_input: bool,
    min_shape: tuple[int, ...] | None = None,
    delegated: bool = False,
) -> Port:
    if isinstance(declared, DeclaredTensor):
        return TensorPort(declared, min_shape, delegated=delegated)
    if min_shape is not None:
        raise ValueError(f"found the minimum shape {min_shape} for a non-tensor, needed None")
    return ScalarPort(declared.value, fixed=is_input)


def normalise_all(
    ports: Sequence[Port], values: Sequence[object], copy: bool | None, where: str
) -> list[Tensor | Scalar]:
    """`where` is a phrase such as "forward() input"."""
    if len(values) != len(ports):
        raise TypeError(
            f"{where}s: found {len(values)}, needed {len(ports)}; "
            "give each tensor or number by itself, in the order of the export"
        )
    return at_each_port(lambda port, x: port.normalise(x, copy), ports, values, where)


def at_each_port(
    action: Callable[[Port, Any], Any], ports: Sequence[Port], values: Sequence[object], where: str
) -> list[Any]:
    """Apply the action to each port and its value. An error says which position failed."""
    results: list[Any] = []
    try:
        for port, x in zip(ports, values, strict=True):
            results.append(action(port, x))
    except Exception as error:
        located(error, f"{where} {len(results)}")
        raise
    return results
