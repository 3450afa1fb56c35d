"""The public calls, and why some of them are timed with no peer or not at all."""

import importlib
from collections.abc import Iterator

from bench.width.row import Row

_MODULES = (
    *("", "abi", "testing", "conformance", "devices.cuda"),
    *("integrations.executorch", "integrations.onnxruntime", "integrations.torch"),
)
# Python's machinery, and what prints or hashes an object.
_NO_CALLS = {
    *("__new__", "__init__", "__getnewargs__", "__reduce__", "__release_buffer__"),
    *("__repr__", "__str__", "__hash__", "__replace__"),
    *("__annotate__", "__annotate_func__", "__dict__", "__weakref__"),
}

_ONCE = "it is called once in a program, and no framework has its like"
_ONLY_OURS = "no framework has its like"
_FIELDS = "it only holds fields"

# A name also stands for the names below it, unless they have a row with a peer.
NO_PEER = {
    **dict.fromkeys(("Adapter", "Gradient", "Guard", "register", "get_include"), _ONCE),
    **dict.fromkeys(("get_num_threads", "set_num_threads"), "it is a setting of our engine"),
    **dict.fromkeys(("explain", "inspect", "track_copies", "Layout.__eq__"), _ONLY_OURS),
    **dict.fromkeys(("DType.code", "DType.lanes", "DType.padded"), _ONLY_OURS),
    **dict.fromkeys(("Tensor.is_opaque", "Tensor.is_non_overlapping"), _ONLY_OURS),
    "Spec.__eq__": _ONLY_OURS,
    "Tensor.is_non_overlapping_and_dense": "it is another name for is_dense",
    **dict.fromkeys(("Plan", "Device.type", "Device.id"), _FIELDS),
    **dict.fromkeys(
        (
            "integrations.executorch.Program.method",
            "integrations.executorch.Program.method_names",
            "integrations.executorch.Method.input_layouts",
            "integrations.executorch.Method.output_layouts",
        ),
        "it looks up what the program declares",
    ),
    **dict.fromkeys(
        ("devices.cuda.map_host", "Tensor.__cuda_array_interface__"),
        "it needs a GPU; see bench.gpu",
    ),
    "share": "it needs a second process; see bench.sharing",
    "conformance": "it is a test suite, whose time is that of the library under test",
}


def _members(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        if not base.__module__.startswith("dlpack_bridge"):
            continue
        for name, member in vars(base).items():
            is_public = not name.startswith("_") or name.endswith("__")
            if is_public and name not in _NO_CALLS and hasattr(member, "__get__"):
                yield name


def public_calls() -> set[str]:
    calls = set()
    for path in _MODULES:
        module = importlib.import_module(f"dlpack_bridge.{path}".rstrip("."))
        for name in module.__all__:
            found, call = getattr(module, name), f"{path}.{name}".lstrip(".")
            if isinstance(found, type) and not issubclass(found, Exception):
                calls |= {f"{call}.{member}" for member in _members(found)}
            elif callable(found) and not isinstance(found, type):
                calls.add(call)
    return calls


def uncovered(rows: list[Row]) -> list[str]:
    """The public calls that have neither a row with a peer nor a reason."""
    compared = {row.call for row in rows if row.peers}
    return sorted(
        call
        for call in public_calls() - compared
        if not any(f"{call}.".startswith(f"{name}.") for name in NO_PEER)
    )
