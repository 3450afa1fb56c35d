"""Validated, stride-exact, zero-copy tensor hand-off through DLPack.

>>> import numpy, dlpack_bridge as db
>>> db.convert(numpy.arange(3), "torch")
tensor([0, 1, 2])
"""

import typing as _typing

from dlpack_bridge import _ancestry, _loading
from dlpack_bridge._model.errors import (
    BridgeError,
    BridgeWarning,
    CopyRequiredError,
    DeviceError,
    DTypeError,
    InvalidTensorError,
    LayoutError,
    ReadOnlyError,
)
from dlpack_bridge._native import (
    Tensor,
    convert,
    copyto,
    empty,
    from_dlpack,
    from_pointer,
    require,
    to_dlpack,
)

__version__ = "0.3.0"

__all__ = [
    "Adapter",
    "BridgeError",
    "BridgeWarning",
    "CopyRequiredError",
    "DType",
    "DTypeError",
    "Device",
    "DeviceError",
    "Gradient",
    "Guard",
    "InvalidTensorError",
    "Layout",
    "LayoutError",
    "Plan",
    "ReadOnlyError",
    "Spec",
    "Tensor",
    "accepts",
    "convert",
    "convert_tree",
    "copyto",
    "empty",
    "explain",
    "from_dlpack",
    "from_pointer",
    "get_include",
    "get_num_threads",
    "inspect",
    "load",
    "load_metadata",
    "overlaps",
    "register",
    "require",
    "save",
    "set_num_threads",
    "share",
    "to_dlpack",
    "track_copies",
    "wrap",
]

# Everything else loads on first use, so that importing the package costs next to nothing.
_HOMES = {
    "Adapter": "_adapters.base",
    "DType": "_model.dtype",
    "Device": "_model.device",
    "Gradient": "_adapters.guards",
    "Guard": "_adapters.guards",
    "Layout": "_model.layout",
    "Plan": "_convert.explain",
    "Spec": "_contracts.spec",
    "accepts": "_contracts.accepts",
    "convert_tree": "_convert.trees",
    "explain": "_convert.explain",
    "get_include": "_include",
    "get_num_threads": "_model.host_copy",
    "inspect": "conformance",
    "load": "_storage.reader",
    "load_metadata": "_storage.reader",
    "overlaps": "_convert.overlap",
    "register": "_adapters.registry",
    "save": "_storage.writer",
    "set_num_threads": "_model.host_copy",
    "share": "_sharing.share",
    "track_copies": "_model.tracking",
    "wrap": "_wrap.wrapper",
}
_SUBMODULES = ("_hooks", "abi", "conformance", "devices", "integrations", "testing")

_ancestry.prepare_for_children()

if _typing.TYPE_CHECKING:
    from dlpack_bridge import abi as abi
    from dlpack_bridge import conformance as conformance
    from dlpack_bridge import devices as devices
    from dlpack_bridge import integrations as integrations
    from dlpack_bridge import testing as testing
    from dlpack_bridge._adapters.base import Adapter
    from dlpack_bridge._adapters.guards import Gradient, Guard
    from dlpack_bridge._adapters.registry import register
    from dlpack_bridge._contracts.accepts import accepts
    from dlpack_bridge._contracts.spec import Spec
    from dlpack_bridge._convert.explain import Plan, explain
    from dlpack_bridge._convert.overlap import overlaps
    from dlpack_bridge._convert.trees import convert_tree
    from dlpack_bridge._include import get_include
    from dlpack_bridge._model.device import Device
    from dlpack_bridge._model.dtype import DType
    from dlpack_bridge._model.host_copy import get_num_threads, set_num_threads
    from dlpack_bridge._model.layout import Layout
    from dlpack_bridge._model.tracking import track_copies
    from dlpack_bridge._sharing.share import share
    from dlpack_bridge._storage.reader import load, load_metadata
    from dlpack_bridge._storage.writer import save
    from dlpack_bridge._wrap.wrapper import wrap
    from dlpack_bridge.conformance import inspect
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _loading.load(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_loading.load(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_SUBMODULES})
