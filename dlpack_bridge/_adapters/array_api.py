"""The adapter for an array-API module that has none of its own."""

import contextlib
from typing import Any

from dlpack_bridge._adapters.base import STANDARD, Adapter, dtype_set
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._adapters.wrap_check import WrapCheck
from dlpack_bridge._model.device import CPU, Device, known_device
from dlpack_bridge._model.errors import DTypeError, LayoutError
from dlpack_bridge._native import Tensor


class ArrayApiAdapter(Adapter):
    """Keeps every cautious default, and checks what comes back."""

    def __init__(self, module: Any) -> None:
        self.name = getattr(module, "__name__", type(module).__name__)
        self.framework = module
        self.dtypes = [name for name in STANDARD if hasattr(module, name)] or STANDARD
        # It gives no warning of a copy, as its user has no adapter on which to set `wrap_copies`.
        self._wrap_check = WrapCheck(self.name, None)

    def wrap(self, source: Tensor) -> Any:
        return self._checked(self.framework.from_dlpack(source), source)

    def _checked(self, result: Any, source: Tensor) -> Any:
        expected = getattr(self.framework, str(source.dtype), None)
        if expected is not None and result.dtype != expected:
            raise DTypeError(f"{self.name} turned {source.dtype} into {result.dtype}")
        if tuple(result.shape) != source.shape:
            raise LayoutError(f"{self.name} turned shape {source.shape} into {result.shape}")
        return result

    def _target_on(self, device: object) -> tuple[Target, Device | None]:
        """A device that we do not know is the library's own, and it is given host memory."""
        if device is None or isinstance(device, tuple) or known_device(device):
            return super()._target_on(device)

        def wrap(source: Tensor) -> Any:
            try:
                result = self.framework.from_dlpack(source, device=device)
            except TypeError:  # the standard had no such keyword before 2023
                result = self.framework.from_dlpack(source).to_device(device)
            return self._checked(result, source)

        target = self._target[0]
        with contextlib.suppress(AttributeError):
            held = self.framework.__array_namespace_info__().dtypes(device=device)
            # The standard lists only its own dtypes, which float16 is not.
            lacked = dtype_set(*(name for name in STANDARD if name not in (*held, "float16")))
            target = target._replace(dtypes=target.dtypes - lacked)
        return target._replace(wrap=wrap), CPU
