"""A framework as its adapter presents it, seen only through the public calls."""

import functools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import dlpack_bridge as db
from dlpack_bridge._harness.channel import StartError
from dlpack_bridge.conformance._known import ORACLES
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._rule import Inapplicable


@dataclass(frozen=True, kw_only=True)
class Adapted(Library):
    named: Any  # the adapter's name, or an array-API module that has no adapter
    adapter: db.Adapter | None  # if it was given as an object

    @functools.cached_property
    def to(self) -> Any:
        """What `convert` takes. A framework without host memory is named by one of its arrays.

        Asking may start the framework's threads, so it is left to a worker.
        """
        probe = np.zeros((2, 3), np.float32)
        try:
            plan = db.explain(probe, self.named)
        except ValueError:
            raise Inapplicable("the adapter is only a source") from None
        if plan.action == "refuse" and self.from_numpy:
            with suppress(Exception):
                return self.from_numpy(probe)
        return self.named

    def inner(self, x: Any) -> Any:
        """What a wrapper holds, or `x` itself."""
        return self.adapter.unwrap(x) if self.adapter and self.adapter.owns(type(x)) else x


def _view(x: Any, adapter: db.Adapter | None) -> Any:
    """Read the values without the adapter if that is possible, since it is what is tested."""
    packages = {kind.__module__.partition(".")[0] for kind in type(x).__mro__}
    for driver in ORACLES.values():
        if driver.module.partition(".")[0] in packages:
            return driver.to_numpy(x)
    if hasattr(x, "__array__") or hasattr(x, "__array_interface__"):
        return np.asarray(x)
    if adapter and (inner := adapter.unwrap(x)) is not x:
        return _view(inner, None)
    return db.convert(x, "numpy", device="cpu")


def adapted(found: Any, library: Library | None) -> Adapted:
    """`found` is the name of an adapter, an adapter, or an array-API module without one."""
    adapter = found if isinstance(found, db.Adapter) else None
    if adapter:
        db.register(adapter)
    to = adapter.name if adapter else found
    name = to if isinstance(to, str) else to.__name__
    if not adapter and name in ORACLES:
        library = library or ORACLES[name].library()
    elif isinstance(found, str):
        try:
            db.explain(np.zeros(1), found)
        except ValueError as error:
            raise StartError(str(error)) from None
    version = getattr(adapter.framework if adapter else to, "__version__", "")
    return Adapted(
        name=f"the adapter for {name}",
        version=str(version or (library.version if library else "")),
        from_numpy=library.from_numpy if library else None,
        to_numpy=library.to_numpy if library else lambda x: _view(x, adapter),
        samples=library.samples if library else {},
        named=to,
        adapter=adapter,
    )
