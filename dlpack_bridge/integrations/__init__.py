"""Runtimes and kernels that assume a layout. Each module imports its framework when it is used."""

import typing as _typing

from dlpack_bridge import _loading

__all__ = ["executorch", "onnxruntime", "torch"]

if _typing.TYPE_CHECKING:
    from dlpack_bridge.integrations import executorch, onnxruntime, torch
else:
    __getattr__, __dir__ = _loading.lazy_submodules(globals())
