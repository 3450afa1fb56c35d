"""Finding the adapter for a target or for a source's type. No framework is imported here."""

import functools
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType

from dlpack_bridge import _native
from dlpack_bridge._adapters import (
    cupy,
    jax,
    mlx,
    numpy,
    onnxruntime,
    opencl,
    paddle,
    pandas,
    pillow,
    pyarrow,
    tensorflow,
    torch,
    tvm_ffi,
    warp,
)
from dlpack_bridge._adapters.array_api import ArrayApiAdapter
from dlpack_bridge._adapters.base import Adapter, package_names, validate
from dlpack_bridge._loading import load_framework, loading
from dlpack_bridge.devices._request import Streams

_ENTRY_POINT_GROUP = "dlpack_bridge.adapters"
BUILT_IN: dict[str, Adapter] = {
    module.ADAPTER.name: module.ADAPTER
    for module in (
        *(cupy, jax, mlx, numpy, onnxruntime, opencl, paddle, pandas, pillow, pyarrow),
        *(tensorflow, torch, tvm_ffi, warp),
    )
}
_registered: dict[str, Adapter] = {}


def register(adapter: Adapter | type[Adapter]) -> None:
    """Add a framework, or replace the adapter of the same name.

    A package can instead name its adapter in the entry-point group "dlpack_bridge.adapters".
    """
    instance = _instantiate(adapter)
    vars(instance).pop("_target", None)  # its attributes may have changed since
    _registered[instance.name] = instance
    _native.forget()


def _instantiate(adapter: object) -> Adapter:
    if isinstance(adapter, type) and issubclass(adapter, Adapter):
        adapter = adapter()
    if not isinstance(adapter, Adapter):
        raise TypeError(f"expected an Adapter or a subclass of it, found {adapter!r}")
    validate(adapter)
    return adapter


@functools.cache
@loading()
def _installed() -> dict[str, Adapter]:
    entry_points = load_framework("importlib.metadata").entry_points
    adapters = {}
    for entry in entry_points(group=_ENTRY_POINT_GROUP):
        try:
            adapter = _instantiate(entry.load())
        except Exception as error:  # one broken package must not stop every conversion
            warnings.warn(f"cannot load adapter {entry.value}: {error!r}", stacklevel=2)
        else:
            adapters[adapter.name] = adapter
    return adapters


def _adapters(*, installed: bool) -> Iterator[Adapter]:
    """The latest first. Scanning for entry points is slow, so lookups try without them first."""
    return reversed({**(_installed() if installed else {}), **BUILT_IN, **_registered}.values())


def loaded_frameworks() -> list[Streams]:
    return [adapter._streams_record for name, adapter in BUILT_IN.items() if name in sys.modules]


def for_type(cls: type) -> Adapter | None:
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    for installed in (
        (False, True) if packages != {"builtins"} and cls is not _native.Tensor else ()
    ):
        for adapter in _adapters(installed=installed):
            if packages.intersection(package_names(adapter)):
                with adapter._blaming_old_release():
                    if adapter.owns(cls):
                        return adapter
    return None


def for_target(to: object) -> Adapter:
    if not isinstance(to, str | ModuleType):
        raise TypeError(f"the target is a framework's name or its module, not {to!r}")
    for installed in False, True:
        targets = [adapter for adapter in _adapters(installed=installed) if adapter._is_target]
        for adapter in targets:
            if isinstance(to, str):
                if to == adapter.name:
                    return adapter
            elif to.__name__.partition(".")[0] in package_names(adapter):
                return adapter
    if isinstance(to, ModuleType) and hasattr(to, "from_dlpack"):
        return ArrayApiAdapter(to)
    known = ", ".join(sorted(adapter.name for adapter in targets))
    raise ValueError(f"unknown target {to!r}; use one of {known}, or a module with from_dlpack")
