"""Finding the adapter for a target or for a source's type. No framework is imported here."""

import contextlib
import functools
import reprlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters import (
    cupy,
    jax,
    keras,
    mlx,
    numpy,
    onnxruntime,
    opencl,
    paddle,
    pillow,
    pyarrow,
    tensorflow,
    torch,
    tvm_ffi,
    warp,
)
from dlpack_bridge._adapters.array_api import ArrayApiAdapter
from dlpack_bridge._adapters.base import Adapter, module_name, package_names, validate
from dlpack_bridge._loading import load_framework, loading
from dlpack_bridge._model.device import parse_device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import warn
from dlpack_bridge._model.streams import Streams

_ENTRY_POINT_GROUP = "dlpack_bridge.adapters"
BUILT_IN: dict[str, Adapter] = {
    module.ADAPTER.name: module.ADAPTER
    for module in (
        *(cupy, jax, keras, mlx, numpy, onnxruntime, opencl, paddle, pillow),
        *(pyarrow, tensorflow, torch, tvm_ffi, warp),
    )
}
_SHORT_NAMES = {
    "np": "numpy",
    "pt": "torch",
    "tf": "tensorflow",
    "jnp": "jax",
    "jax.numpy": "jax",
    "cp": "cupy",
    "mlx.core": "mlx",
}
_registered: dict[str, Adapter] = {}


def register(adapter: Adapter | type[Adapter]) -> None:
    """Add a framework, or replace the adapter of the same name.

    A package can instead name its adapter in the entry-point group "dlpack_bridge.adapters".

    Parameters
    ----------
    adapter : Adapter or type
        An instance, or a subclass that takes no arguments.

    Examples
    --------
    >>> class Buffers(Adapter):
    ...     name, module, packages = "buffers", "numpy", ["buffers"]
    ...     def wrap(self, source):
    ...         return memoryview(source)
    >>> register(Buffers)
    >>> convert(numpy.arange(3), "buffers").tolist()
    [0, 1, 2]
    """
    instance = _instantiate(adapter)
    for derived in "_target", "_worker", "_wrap_check":  # its attributes may have changed since
        vars(instance).pop(derived, None)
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
            warn(f"cannot load adapter {entry.value}: {error!r}")
        else:
            adapters[adapter.name] = adapter
    return adapters


def _adapters(*, installed: bool) -> Iterator[Adapter]:
    """The latest first. Scanning for entry points is slow, so lookups try without them first."""
    return reversed({**(_installed() if installed else {}), **BUILT_IN, **_registered}.values())


def is_current(adapter: Adapter) -> bool:
    return adapter in _adapters(installed=False) or adapter in _adapters(installed=True)


def loaded_frameworks() -> list[Streams]:
    """Those that are imported, the earliest adapter first. This never scans for entry points."""
    is_scanned = bool(_installed.cache_info().currsize)
    adapters = [*_adapters(installed=is_scanned)][::-1]
    return [each._streams_record for each in adapters if module_name(each) in sys.modules]


def for_type(cls: type) -> Adapter | None:
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    if packages == {"builtins"} or cls is _native.Tensor:  # not worth a scan for entry points
        return None
    for installed in False, True:
        for adapter in _adapters(installed=installed):
            if packages.intersection(package_names(adapter)):
                with adapter._blaming_old_release():
                    if adapter.owns(cls):
                        return adapter
    # These come last, so that a user's adapter for such a class is not passed over.
    for adapter in _adapters(installed=False):
        is_near = packages.intersection([*package_names(adapter), *adapter._sparse_packages])
        if is_near and adapter._unstrided_operations(cls):
            return adapter
    return None


def namespace_of(x: Any) -> object:
    """The array-API namespace of an array, or of its class, if that takes DLPack."""
    is_class = isinstance(x, type)
    if not is_class and hasattr(x, "__array_namespace__"):
        namespace = x.__array_namespace__()
    else:
        namespace = sys.modules.get(str((x if is_class else type(x)).__module__).partition(".")[0])
    return namespace if hasattr(namespace, "from_dlpack") else None


def _is_named(adapter: Adapter, to: object) -> bool:
    """Whether `to` is its name or its module. array_api_compat.torch counts as torch."""
    if isinstance(to, str):
        return to == adapter.name
    package, *inner = getattr(to, "__name__", "").split(".")
    if inner and "array_api_compat" in [package, *inner][-2]:
        return inner[-1] == adapter.name
    return package in package_names(adapter)


def _fronted_by(namespace: Any) -> Adapter | None:
    """The built-in adapter whose framework's own `from_dlpack` the namespace offers."""
    for adapter in _adapters(installed=False):
        module = sys.modules.get("jax.numpy" if adapter.name == "jax" else module_name(adapter))
        own = getattr(module, "from_dlpack", None)
        if own is namespace.from_dlpack and adapter.name in BUILT_IN and adapter._is_target:
            return adapter
    return None


def _for_class(cls: type) -> Adapter:
    adapter = for_type(cls)
    if adapter and adapter._is_target and adapter.owns(cls):
        return adapter
    if not adapter and hasattr(cls, "__dlpack__") and (namespace := namespace_of(cls)):
        return for_target(namespace)
    raise TypeError(f"{cls.__name__} is no tensor type of a framework that takes tensors")


def _likely_fix(to: object) -> str:
    """For a dtype or a device that was given as the target."""
    for parse, keyword in (DType, "dtype"), (parse_device, "device"):
        with contextlib.suppress(TypeError, ValueError, BufferError):
            parse(to)
            return f"; pass a {keyword} as {keyword}="
    return ""


def for_target(to: object) -> Adapter:
    """From a name, a namespace or a tensor type."""
    if isinstance(to, type):
        return _for_class(to)
    if not isinstance(to, str | ModuleType) and not hasattr(to, "from_dlpack"):
        raise TypeError(
            "the target is a framework's name or its module, a tensor type or a tensor, "
            f"not {reprlib.repr(to)}{_likely_fix(to)}"
        )
    for installed in False, True:
        targets = [adapter for adapter in _adapters(installed=installed) if adapter._is_target]
        for adapter in targets:
            if _is_named(adapter, to):
                return adapter
    if isinstance(to, str) and to in _SHORT_NAMES:  # an adapter may have taken the name
        return for_target(_SHORT_NAMES[to])
    if hasattr(to, "from_dlpack"):
        return _fronted_by(to) or ArrayApiAdapter(to)
    known = ", ".join(sorted(adapter.name for adapter in targets))
    raise ValueError(
        f"unknown target {to!r}; use one of {known}, or a module with from_dlpack{_likely_fix(to)}"
    )
