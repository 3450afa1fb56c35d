"""The `vjp` of a declared kernel. It runs on the caller's tensors."""

import dis
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dlpack_bridge._convert.declared import Parameter
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._wrap.callee import Tensors
from dlpack_bridge._wrap.vjp import fitted, one_for_each


def _may_read(function: object, position: int) -> bool:
    """False if its code shows that it never uses that argument."""
    if not isinstance(function, types.FunctionType):
        return function is not None
    return _is_used(function.__code__, position)


@functools.lru_cache(maxsize=256)
def _is_used(code: types.CodeType, position: int) -> bool:
    if position >= code.co_argcount or {"locals", "vars", "eval", "exec"} & {*code.co_names}:
        return True
    used = [each.argval for each in dis.get_instructions(code)]
    name = code.co_varnames[position]
    return any(name in x if isinstance(x, tuple) else name == x for x in used)


class Gradient:
    def __init__(
        self, name: str, vjp: Callable[..., Any] | None, parameters: Sequence[Parameter]
    ) -> None:
        self._name, self._vjp, self._parameters = name, vjp, parameters
        self.label = f"the vjp of {name}()"
        # What autograd does not save may change before the backward pass, as with `y += residual`.
        self.reads_results = _may_read(vjp, 1)

    def reads_argument(self, place: int) -> bool:
        return _may_read(self._vjp, 2 + place)

    def path_to(self, place: int) -> str:
        return f"argument {self._parameters[place].name!r}"

    def of(
        self, args: Sequence[Any], results: Tensors, cotangents: Tensors, wanted: Iterable[int]
    ) -> list[Any]:
        """For each argument, its gradient if its place is `wanted`. None stands for zero."""
        if self._vjp is None:
            raise BridgeError(
                f"{self._name}() is a kernel with no gradient. Give wrap one as vjp=, or, if none "
                "is meant, detach its inputs or use stop_gradient"
            )
        if len(results) == 1:
            cotangents, results = cotangents[0], results[0]
        given = one_for_each(self, self._vjp(cotangents, results, *args), len(args))
        found = [None] * len(args)
        for at in wanted:
            if given[at] is not None:
                found[at] = fitted(self, given[at], args[at], at)
            elif self._parameters[at].reqs is None:
                raise BridgeError(
                    f"{self.label} gives None for {self.path_to(at)}, a number that is being "
                    "differentiated; return its gradient, or use stop_gradient on it"
                )
        return found
