"""The adapter for an array-API module that has none of its own."""

from types import ModuleType
from typing import Any

from dlpack_bridge._adapters.base import STANDARD, Adapter
from dlpack_bridge._model.errors import DTypeError, LayoutError
from dlpack_bridge._native import Tensor


class ArrayApiAdapter(Adapter):
    """Keeps every cautious default, and checks what comes back."""

    def __init__(self, module: ModuleType) -> None:
        self.name = module.__name__
        self.framework = module
        self.dtypes = [name for name in STANDARD if hasattr(module, name)] or STANDARD

    def wrap(self, source: Tensor) -> Any:
        result = self.framework.from_dlpack(source)
        expected = getattr(self.framework, str(source.dtype), None)
        if expected is not None and result.dtype != expected:
            raise DTypeError(f"{self.name} turned {source.dtype} into {result.dtype}")
        if tuple(result.shape) != source.shape:
            raise LayoutError(f"{self.name} turned shape {source.shape} into {result.shape}")
        return result
