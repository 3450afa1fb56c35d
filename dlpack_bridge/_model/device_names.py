"""The frameworks' own devices, as our names for them. No framework is imported here."""

import contextlib
import copy
import re
import sys
from collections.abc import Callable
from typing import Any

_TYPES = {"gpu": "cuda", "hip": "rocm", "mps": "metal", "xpu": "oneapi"}
_BUILT_IN = frozenset(["cpu", "cuda", "rocm", *_TYPES])
_TENSORFLOW = re.compile(
    r"(?:/job:localhost)?(?:/replica:0)?(?:/task:0)?/?(?:(?:physical_)?device:)?"
    r"(cpu|gpu)(?::([0-9]+))?",
    re.IGNORECASE,
)
_MOST_CANONICAL = 256


def _is_torch_extension(kind: str) -> bool:
    """Whether it is the name that a back end outside PyTorch has given its devices."""
    torch = None if kind in _BUILT_IN else sys.modules.get("torch")
    return bool(torch and kind == torch.device("privateuseone").type)


def _named(kind: str, number: object = None) -> str:
    kind = "ext_dev" if _is_torch_extension(kind) else _TYPES.get(kind, kind)
    return kind if number is None else f"{kind}:{number}"


def from_string(text: str) -> str:
    """Our name for a framework's. A bare "gpu" is left alone, as it names no kind of GPU."""
    if (found := _TENSORFLOW.fullmatch(text)) and text != "gpu":
        return _named(found[1].lower(), found[2])
    kind, colon, number = text.partition(":")
    return text if kind == "gpu" else _named(kind, number if colon else None)


def _of_torch(device: Any) -> str:
    is_rocm = device.type == "cuda" and sys.modules["torch"].version.hip
    return _named("rocm" if is_rocm else device.type, device.index)


def _of_jax(device: Any) -> str | None:
    device, *others = getattr(device, "device_set", [device])  # a sharding may have only one
    if others:
        return None
    is_rocm = device.platform == "gpu" and "rocm" in device.client.platform_version
    return _named("rocm" if is_rocm else device.platform, device.local_hardware_id or 0)


def _of_tensorflow(device: Any) -> str:
    return from_string(getattr(device, "name", None) or device.to_string())


def _of_paddle(place: Any) -> str | None:
    if place.is_gpu_place():
        return _named("cuda", place.gpu_device_id())
    return "cpu" if place.is_cpu_place() else "cuda_host" if place.is_cuda_pinned_place() else None


def _of_mlx(device: Any) -> str:
    if getattr(device, "type", device).name == "cpu":
        return "cpu"
    return "metal" if sys.platform == "darwin" else "cuda"


def _of_onnxruntime(device: Any) -> str | None:
    if device.device_type() == 0:
        return "cpu"
    return _named("cuda", device.device_id()) if device.device_type() == 1 else None


def _of_cupy(device: Any) -> str:
    return _named("rocm" if sys.modules["cupy"].cuda.runtime.is_hip else "cuda", device.id)


_READERS: dict[str, Callable[[Any], str | None]] = {
    "cupy": _of_cupy,
    "jax": _of_jax,
    "jaxlib": _of_jax,
    "mlx": _of_mlx,
    "onnxruntime": _of_onnxruntime,
    "paddle": _of_paddle,
    "pyarrow": lambda device: _named(device.device_type.name.lower(), max(device.device_id, 0)),
    "tensorflow": _of_tensorflow,
    "torch": _of_torch,
    "tvm_ffi": lambda device: _named(device.type, device.index),
    "warp": lambda device: _named("cuda", device.ordinal) if device.is_cuda else "cpu",
}


def _is_device_type(cls: type) -> bool:
    return cls.__name__.lower().endswith(("device", "devicetype", "place", "sharding", "specv2"))


def from_object(device: object) -> str | None:
    """None unless it is one device of a framework that we know."""
    read = _READERS.get(str(type(device).__module__).partition(".")[0])
    return read(device) if read and _is_device_type(type(device)) else None


def lacks_number(device: object) -> bool:
    """Whether it names only a kind of accelerator, as "cuda" and `torch.device("cuda")` do."""
    name = from_string(device) if isinstance(device, str) else from_object(device)
    return name is not None and name != "cpu" and ":" not in name


def current_id(device: Any) -> int:
    """The id of a device that has no number: 0, or PyTorch's current one for a torch.device."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(device, torch.device)) or device.type == "cpu":
        return 0
    module = getattr(torch, device.type, None)
    # Asking would start a back end that nobody has used, and whose first device is current.
    if (
        not hasattr(module, "current_device")
        or not getattr(module, "is_initialized", lambda: True)()
    ):
        return 0
    return int(module.current_device())  # type: ignore[union-attr]


_canonical: dict[tuple[type, object], object] = {}


def canonical(device: Any) -> object:
    """The first device object seen that equals this one, so that caches can compare identity."""
    try:
        return _canonical[type(device), device]
    except KeyError:
        if _is_device_type(type(device)):
            if len(_canonical) >= _MOST_CANONICAL:
                _canonical.clear()
            # What the caller's own torch.device("cuda") means may change, so that one must not
            # count as constant. Calls that take the copy ask for the current device each time.
            is_shifting = type(device).__module__ == "torch" and device.index is None
            kept = copy.copy(device) if is_shifting and device.type != "cpu" else device
            return _canonical.setdefault((type(device), device), kept)
    except TypeError:  # it has no hash
        pass
    return device


def is_canonical(value: object) -> bool:
    with contextlib.suppress(TypeError):
        return _is_device_type(type(value)) and _canonical.get((type(value), value)) is value
    return False
