"""How to import a type that no built-in adapter knows."""

import dis
import re
import sys
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.guards import Gradient, Guard
from dlpack_bridge._adapters.source import Source

Unwrap = Callable[[Any], object]


def own_table(cls: type) -> object:
    """A subclass may change what its tensors mean, so an inherited table is not used."""
    return vars(cls).get("__dlpack_c_exchange_api__")


def source_for(cls: type, unwrap: Unwrap | None = None) -> Source:
    will_write = unwrap and partial(_tell_inner_of_write, unwrap)
    return Source(unwrap=unwrap, table=own_table(cls), export_may_copy=True, will_write=will_write)


def _tell_inner_of_write(unwrap: Unwrap, written: object) -> None:
    inner = unwrap(written)
    if _native.dispatch_entry(inner).source.unwrap != unwrap:
        _native.tell_of_write(inner)


def with_guessed_gradient(cls: type, source: Source) -> tuple[Source, list[Guard]]:
    """For a type that has declared none: Dr.Jit's, or any that may have a `requires_grad`."""
    if any(str(base.__module__).partition(".")[0] == "drjit" for base in cls.__mro__):
        test = sys.modules["drjit"].grad_enabled
    elif cls.__dictoffset__ or hasattr(cls, "requires_grad") or hasattr(cls, "__getattr__"):
        test = partial(_requires_grad, source.unwrap) if source.unwrap else _requires_own_grad
    else:
        return source, []
    # Its `detach` may do nothing, so it only serves an import, and never makes a result.
    gradient = Gradient(test, _detached, cure="a detached tensor")
    operations = source.operations._replace(relayout=gradient._relayout)
    return source._replace(operations=operations), [gradient._guard("after")]


def _requires_own_grad(x: Any) -> bool:
    try:
        if getattr(x, "requires_grad", None) is not True:  # a frame may have a column of that name
            return False
    except LookupError:  # it takes any attribute for a key
        return False
    return not _leaves_it_to(getattr(getattr(x, "__dlpack__", None), "__self__", x), x)


def _requires_grad(unwrap: Unwrap, x: Any) -> bool:
    return _requires_own_grad(x) and not _leaves_it_to(unwrap(x), x)


def _leaves_it_to(inner: object, x: object) -> bool:
    """Whether `x` only shows the flag of a tensor inside it, which has guards of its own."""
    is_known = inner is not x and _native.dispatch_entry(inner).adapter is not None
    return is_known and getattr(inner, "requires_grad", None) is True


def _detached(x: Any) -> object:
    return x.detach() if hasattr(x, "detach") else x


def type_rejects_version(x: Any, error: Exception) -> bool:
    """Whether `error`, from `x.__dlpack__(max_version=...)`, would come from all of its type.

    If so, the type is no longer asked with that keyword. Open3D's error prints the whole tensor.
    A wrong yes would cost another instance its read-only flag, so a proxy always gets a no.
    """
    if not re.search("max_version|keyword|incompatible function arguments", str(error)):
        return False
    if getattr(x.__dlpack__, "__self__", None) is not x:
        return False
    if error.__traceback__ is None:  # no Python ran, so the method's signature rejected it
        return True
    return error.__context__ is None and _is_raised_for_any_instance(error.__traceback__)


def _is_raised_for_any_instance(traceback: TracebackType) -> bool:
    """Whether the method's own `raise` did it, with no branch or variable that came from `self`."""
    code = traceback.tb_frame.f_code
    if not code.co_argcount:
        return False
    steps = [step for step in dis.get_instructions(code) if step.offset <= traceback.tb_lasti]
    of_self, deciding = set(), set()  # line numbers
    for step in steps:
        line = step.positions and step.positions.lineno
        if "LOAD" in step.opname and code.co_varnames[0] in step.argrepr.split(", "):
            of_self.add(line)
        if re.search("JUMP|STORE_FAST|STORE_DEREF", step.opname):
            deciding.add(line)
    return steps[-1].opname == "RAISE_VARARGS" and of_self.isdisjoint(deciding)
