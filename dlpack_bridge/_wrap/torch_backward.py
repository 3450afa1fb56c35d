"""The backward pass of a PyTorch function that is guarded. Loaded once PyTorch is.

It may run the user's code too: a custom function, a hook or a checkpoint. PyTorch's own formulas
need no guard, and a guard would double their time. So the pass first runs without one, and starts
again under one if Python is about to call an operator.
"""

import sys
from typing import Any

from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._wrap.callee import ImpurityError, Tensors
from dlpack_bridge._wrap.torch_guard import Mode, home_of, mark_of, set_mark
from dlpack_bridge._wrap.torch_schemas import OPERATORS, Operator, tensors_of

torch: Any = sys.modules["torch"]
_edge_of = torch.autograd.graph.get_gradient_edge


class _PythonRan(BaseException):
    pass


class _Tripwire(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        self._outside = Private.current_backward_pass()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if Private.current_backward_pass() != self._outside:
            raise _PythonRan
        return function(*args, **(kwargs or {}))


class _BackwardGuard(Mode):
    def __init__(self, label: str, seeds: Tensors, *, checks: bool) -> None:
        self.label, self._checks, self._run = label, checks, self.new_run()
        self._seeds = [*map(home_of, seeds)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = OPERATORS.get(id(op)) or OPERATORS.of(op), kwargs or {}
        if not facts.is_plain:
            self._check(facts, facts.named(args, kwargs))
        result = facts.function(*args, **kwargs)
        if self._checks and (facts.takes_in or not facts.returns_aliases):
            for x in tensors_of(result):
                set_mark(x, (self._run, True, None))
        return result

    def _check(self, facts: Operator, named: dict[str, Any]) -> None:
        if facts.draws(named):
            raise ImpurityError(
                f"{self.label}() draws random numbers in its backward pass, by {facts.name}, as "
                "torch.utils.checkpoint does for dropout, and those cannot come from the key. "
                "Turn that checkpoint off, and use jax.checkpoint around the call"
            )
        for x in facts.written(named) if self._checks else ():
            if not (mark_of(x)[1] or any(home_of(x) is seed for seed in self._seeds)):
                raise self.cannot_write(facts)


def guarded_grad(
    callee: Any, outputs: Tensors, inputs: Tensors, seeds: Tensors, checks: bool, **keywords: bool
) -> Any:
    """`torch.autograd.grad`, which must retain the graph."""
    if not (callee.has_python_backward or keywords["create_graph"]):
        # Given tensors, `grad` would itself go to the mode, which would then be off inside it.
        edges = [*map(_edge_of, outputs)], [*map(_edge_of, inputs)]
        try:
            with _Tripwire():
                return torch.autograd.grad(*edges, seeds, **keywords)
        except _PythonRan:
            callee.has_python_backward = True
    guard = _BackwardGuard(callee.label, seeds, checks=checks)
    return guard.on(torch.autograd.grad, (outputs, inputs, seeds), keywords)
