"""The gradient that `wrap` is given as `vjp`. It runs on the caller's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.unstrided import unstrided
from dlpack_bridge._model.errors import BridgeError, LayoutError, located
from dlpack_bridge._trees import is_tensor, tensors_in
from dlpack_bridge._trees.nodes import check_depth, take_apart
from dlpack_bridge._wrap.applied import Applied
from dlpack_bridge._wrap.arguments import is_number
from dlpack_bridge._wrap.callee import Indices, Tensors
from dlpack_bridge._wrap.containers import Changed


class Named(Protocol):
    """A gradient, as errors speak of it."""

    @property
    def label(self) -> str: ...

    def path_to(self, index: int, /) -> str:
        """The name of one of the primals."""


class Vjp(Named, Protocol):
    """What a framework's autograd is given."""

    @property
    def reads_results(self) -> bool:
        """If not, it may be given None for each."""

    def __call__(
        self, primals: Tensors, results: Tensors, cotangents: Tensors, wrt: Indices
    ) -> list[Any]:
        """The gradient of each of the primals `wrt`, or None for zero."""


class TreeVjp:
    """For a function of trees. `constants` are the call's other tensors, as they were then."""

    reads_results = True

    def __init__(self, function: Callable[..., Any], applied: Applied, constants: Tensors) -> None:
        self._function, self._applied, self.constants = function, applied, constants
        self.label = f"the vjp of {applied.callee.label}()"

    def __call__(
        self, primals: Tensors, results: Tensors, cotangents: Tensors, wrt: Indices
    ) -> list[Any]:
        applied, like = self._applied, primals[0]
        constants = [
            x if is_number(x) or unstrided(x) else _in_framework_of(like, x) for x in self.constants
        ]
        args, kwargs = applied.structure.unflatten(primals, constants)
        result = applied.unflatten(results)
        if type(result) is Changed:
            raise BridgeError(f"{self.label} cannot follow a change to a container; return it")
        gradients = self._function(applied.unflatten(cotangents), result, *args, **kwargs)
        return self._summed(one_for_each(self, gradients, len(args)), primals, constants, wrt)

    def path_to(self, index: int) -> str:
        return self._applied.structure.path_to(index)

    def _summed(
        self, gradients: Any, primals: Tensors, constants: Tensors, wrt: Indices
    ) -> list[Any]:
        """One tensor may be in several places, and two may be one object, hence the markers."""
        markers = [np.empty(0) for _ in primals]
        places = {id(markers[at]): at for at in wrt}
        args, kwargs = self._applied.structure.unflatten(markers, constants)
        for name, value in kwargs.items():
            if any(id(x) in places for x in tensors_in(value)):
                raise BridgeError(
                    f"{self.label} gives no gradient for the keyword argument {name!r}; pass it "
                    "by position, or detach it"
                )
        found: dict[int, Any] = {}
        pending = [(x, gradient, 0) for x, gradient in zip(args, gradients, strict=True)]
        while pending:
            x, gradient, depth = pending.pop()
            if gradient is None:
                continue
            if (at := places.get(id(x))) is not None:
                gradient = fitted(self, gradient, primals[at], at)
                found[at] = found[at] + gradient if at in found else gradient
            elif node := take_apart(x):
                other = take_apart(gradient)
                if other is None or other.children.keys() != node.children.keys():
                    raise BridgeError(
                        f"{self.label} must give a {type(x).__name__} a gradient of the same "
                        f"structure, or None, and gave a {type(gradient).__name__}"
                    )
                check_depth(depth)
                pending += [(y, other.children[key], depth + 1) for key, y in node.children.items()]
        return [found.get(at) for at in wrt]


def one_for_each(vjp: Named, gradients: Any, count: int) -> Sequence[Any]:
    """What the user's function gave for `count` positional arguments."""
    if isinstance(gradients, (tuple, list)) and len(gradients) == count:
        return gradients
    if count == 1 and is_tensor(gradients):
        return (gradients,)
    raise BridgeError(
        f"{vjp.label} must return a tuple with a gradient or None for each of the {count} "
        "positional arguments"
    )


def fitted(vjp: Named, gradient: Any, primal: Any, index: int) -> Any:
    try:
        if type(gradient) is not type(primal):
            gradient = _in_framework_of(primal, gradient)
        if gradient.shape != primal.shape:
            raise LayoutError(
                f"found a gradient of shape {tuple(gradient.shape)}, "
                f"needed shape {tuple(primal.shape)}"
            )
    except (BridgeError, TypeError) as error:
        located(error, f"{vjp.label}, for {vjp.path_to(index)}")
        raise
    return gradient


def _in_framework_of(like: Any, x: Any) -> Any:
    adapter: Any = _native.dispatch_entry(like).adapter
    if _native.dispatch_entry(x).adapter is adapter:
        return x
    return _native.convert(x, adapter.name, narrow=True)
