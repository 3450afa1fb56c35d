"""Keras variables, as a source. Each stands for the tensor of its back end."""

from typing import Any

from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.source import Source


class Keras(Adapter):
    name = "keras"
    _is_target = False

    def owns(self, cls: type) -> bool:
        # In some releases a layer's weights are no instances of the public `keras.Variable`.
        return any(base.__module__.endswith("backend.common.variables") for base in cls.__mro__)

    def unwrap(self, x: Any) -> object:
        return x.value

    def _as_source(self, cls: type) -> Source:
        return super()._as_source(cls)._replace(is_proxy=True)


ADAPTER = Keras()
