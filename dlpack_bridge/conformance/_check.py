"""The two calls that run rules: on a library, and on an adapter."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from types import ModuleType

import dlpack_bridge as db
from dlpack_bridge.conformance._report import Report, Result
from dlpack_bridge.conformance._runner import EXAMPLES, MEMORY, TIMEOUT, Runner, select


def check(
    target: str | os.PathLike[str],
    /,
    *,
    only: Iterable[str] = ("*",),
    seed: int = 0,
    examples: int = EXAMPLES,
    timeout: float = TIMEOUT,
    memory: int = MEMORY,
    fork: bool = True,
    known_failures: str | os.PathLike[str] | None = None,
    progress: Callable[[Result], object] | None = None,
) -> Report:
    """Run the rules on a library, in child processes.

    A wrong argument, or a target that cannot be loaded, is a ValueError.

    Parameters
    ----------
    target
        A known name such as "torch", "module:object" for a `Library`, or the path of a shared
        object that exports the functions of `dlpack_bridge/conformance.h`.
    only
        Rule ids or shell-style patterns.
    seed, examples
        The seed and the number of cases of each random rule.
    timeout, memory
        The seconds after which a case counts as hung, and the MiB that the child may allocate after
        importing the library (Linux only).
    fork
        False for a library that cannot be forked after its import. Crashes then cost more.
    known_failures
        A file with one rule id a line; `#` starts a comment.
    progress
        Called with each result as it comes.

    Examples
    --------
    >>> check("numpy", only=["consumer.plain"]).failures()
    ()
    """
    chosen = select(only, target)
    runner = Runner(
        target,
        seed=seed,
        examples=examples,
        timeout=timeout,
        memory=memory,
        fork=fork,
        known_failures=known_failures,
    )
    with closing(runner):
        for report in runner.reports(chosen):
            if progress and report.results:
                progress(report.results[-1])
    return report


def _name_of(adapter: object) -> str:
    """The name by which a child process can import the adapter."""
    if isinstance(adapter, str):
        return adapter
    if isinstance(adapter, ModuleType):
        return f"{adapter.__name__}:"
    kind = adapter if isinstance(adapter, type) else type(adapter)
    if not issubclass(kind, db.Adapter):
        raise TypeError(f"expected an Adapter, its class or its name, found {adapter!r}")
    if adapter is kind:
        homes = [(kind.__module__, kind.__qualname__)]
    else:  # An instance may differ from its class, so look for a variable that holds it.
        modules = [(name, getattr(m, "__dict__", {})) for name, m in [*sys.modules.items()]]
        homes = [(m, key) for m, names in modules for key, v in [*names.items()] if v is adapter]
        if not vars(adapter):  # A new instance would be the same.
            homes.append((kind.__module__, kind.__qualname__))
    for module, name in homes:
        if module != "__main__" and "<" not in name:
            return f"{module}:{name}"
    raise ValueError(
        f"the rules run in another process, which cannot import this {kind.__name__}; "
        "define it at the top level of a module other than the main script"
    )


def check_adapter(
    adapter: str | db.Adapter | type[db.Adapter] | ModuleType,
    /,
    *,
    library: str | None = None,
    only: Iterable[str] = ("*",),
    timeout: float = TIMEOUT,
    memory: int = MEMORY,
    fork: bool = True,
    known_failures: str | os.PathLike[str] | None = None,
    progress: Callable[[Result], object] | None = None,
) -> Report:
    """Test what an adapter claims against its framework, in child processes.

    Parameters
    ----------
    adapter
        An `Adapter` or its class from a module that can be imported, "module:object" for one, the
        name of a built-in or installed one, or an array-API module that has none.
    library
        "module:object" for a `Library`, whose `to_numpy` reads the results and whose `from_numpy`
        and `samples` give arrays to `unwrap`.
    only, timeout, memory, fork, known_failures, progress
        As in `check`.

    Examples
    --------
    >>> check_adapter("numpy", only=["adapter.ranks"]).failures()
    ()
    """
    target = f"adapter {_name_of(adapter)}"
    return check(
        f"{target} with {library}" if library else target,
        only=only,
        timeout=timeout,
        memory=memory,
        fork=fork,
        known_failures=known_failures,
        progress=progress,
    )
