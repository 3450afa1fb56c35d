"""From the text that names what is to be checked, to its description."""

import importlib
import re
from pathlib import Path
from typing import Any

import dlpack_bridge as db
from dlpack_bridge._harness.channel import StartError
from dlpack_bridge.conformance._adapted import Adapted, adapted
from dlpack_bridge.conformance._known import KNOWN
from dlpack_bridge.conformance._library import Library

_SHARED_OBJECT = re.compile(r".*[/\\].*|.*\.(so(\.\d+)*|dylib|dll)", re.IGNORECASE | re.DOTALL)
# The target that `check_adapter` gives to `check`.
ADAPTER = re.compile(r"adapter (?P<adapter>[^/\\]+?)( with (?P<library>\S+))?")


def _find(target: str) -> Any:
    name, _, path = target.partition(":")
    found: Any = importlib.import_module(name)
    for attribute in filter(None, path.split(".")):
        found = getattr(found, attribute)
    return found


def _load_adapter(adapter: str, library: str | None) -> Adapted:
    found = _find(adapter) if ":" in adapter else adapter
    if isinstance(found, type) and issubclass(found, db.Adapter):
        found = found()
    if not (isinstance(found, str | db.Adapter) or hasattr(found, "from_dlpack")):
        raise StartError(f"{adapter} is {type(found)}, not an Adapter or a module with from_dlpack")
    return adapted(found, _load_library(library) if library else None)


def _load_library(target: str) -> Library:
    if target in KNOWN:
        return KNOWN[target].library()
    if ":" not in target:
        raise StartError(
            f"{target!r} is not module:object, nor one of {', '.join(KNOWN)}, "
            "nor the path of a shared object"
        )
    if isinstance(found := _find(target), Library):
        return found
    if not hasattr(found, "from_dlpack"):
        raise StartError(f"{target} is {type(found)}, not a Library or a module with from_dlpack")
    return Library(
        name=target,
        version=str(getattr(found, "__version__", "")),
        from_dlpack=found.from_dlpack,
        from_numpy=getattr(found, "asarray", None),
    )


def load(target: str) -> Library:
    """Import a target: a known name, `module:object`, a shared object's path, or an adapter."""
    if found := ADAPTER.fullmatch(target):
        return _load_adapter(**found.groupdict())
    if _SHARED_OBJECT.fullmatch(target):
        from dlpack_bridge.conformance._shared_object import load_shared_object

        return load_shared_object(Path(target))
    library = _load_library(target)
    if not (library.from_dlpack or library.from_numpy):
        raise StartError(f"{target} has neither from_dlpack nor from_numpy: nothing to check")
    return library
