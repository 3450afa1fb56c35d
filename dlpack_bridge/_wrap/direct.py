"""What was decided for a call with no containers, kept for later ones with the same types."""

import operator
from collections.abc import Callable
from typing import Any

from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._native import requirements_of_convert
from dlpack_bridge._trees import is_tensor
from dlpack_bridge._trees.leaves import is_always_tensor
from dlpack_bridge._wrap.applied import note_framework
from dlpack_bridge._wrap.arguments import is_number

DECLINED = object()


def _as_it_is(x: Any) -> Any:
    return x


class Direct:
    """The arguments are numbers, and distinct tensors of one framework.

    `reqs` refuses a tensor that has a gradient or a trace. So a call whose conversions pass has
    nothing else to decide, and any other is left to the whole procedure, with its messages.
    """

    def __init__(
        self,
        wrapped: Any,
        args: tuple[Any, ...],
        reqs: Requirements,
        is_recording: Callable[[], Any],
    ) -> None:
        self._function, self._name = wrapped.function, wrapped.name
        self._narrow, self._is_recording = reqs.options.narrow, is_recording
        self._converters = [_as_it_is if is_number(x) else reqs.convert for x in args]
        self._places = [at for at, x in enumerate(args) if not is_number(x)]
        self._first = self._places[0]
        self._is_sure = len(self._places) == 1 and is_always_tensor(args[self._first])

    def _fits(self, args: tuple[Any, ...]) -> bool:
        tensors = {id(x) for at in self._places if is_tensor(x := args[at])}
        return len(tensors) == len(self._places)

    def call(self, args: tuple[Any, ...], finish: Callable[..., Any]) -> Any:
        """The result, or `DECLINED` before the function has run. `finish` converts any result."""
        if self._is_recording() or not (self._is_sure or self._fits(args)):
            return DECLINED
        try:
            inputs = tuple(map(operator.call, self._converters, args))
        except Exception:
            return DECLINED
        try:
            result = self._function(*inputs)
        except BaseException as error:
            note_framework(error, self._name)
            raise
        if is_tensor(result):
            try:
                reqs = requirements_of_convert(args[self._first], narrow=self._narrow, detach=True)
                return reqs.convert(result)
            except Exception:  # it is raised again, with the name of the result
                pass
        return finish(args, result)
