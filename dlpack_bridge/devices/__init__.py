"""Helpers for particular accelerators. The private modules hold all that differs by device."""

import typing as _typing

from dlpack_bridge import _loading

__all__ = ["cuda"]

if _typing.TYPE_CHECKING:
    from dlpack_bridge.devices import cuda
else:
    __getattr__, __dir__ = _loading.lazy_submodules(globals())
