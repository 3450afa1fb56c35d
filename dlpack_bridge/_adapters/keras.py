"""Keras variables, as a source. Each stands for the tensor of its back end."""

from typing import Any

from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._model.private_names import PrivateNames


class Private(PrivateNames):
    framework, releases = "keras", "3.15 to 3.16"

    variables = "backend.common.variables"  # the module of the base class of every variable


class Keras(Adapter):
    name = "keras"
    _is_target = False

    def owns(self, cls: type) -> bool:
        # In Keras 3.15 a layer's weights are no instances of `keras.Variable`. In 3.16 they are.
        is_variable = any(base.__module__.endswith(Private.variables) for base in cls.__mro__)
        return is_variable or issubclass(cls, getattr(self.framework, "Variable", ()))

    def unwrap(self, x: Any) -> object:
        return x.value

    def _as_source(self, cls: type) -> Source:
        return super()._as_source(cls)._replace(is_proxy=True)


ADAPTER = Keras()
