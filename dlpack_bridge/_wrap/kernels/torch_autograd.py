"""A declared kernel under PyTorch's autograd and `torch.func`. Loaded once PyTorch is."""

import sys
from collections.abc import Callable
from typing import Any

from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import is_transforming
from dlpack_bridge._model.errors import BridgeError, ReadOnlyError
from dlpack_bridge._wrap import torch_caller
from dlpack_bridge._wrap.callee import Tensors
from dlpack_bridge._wrap.kernels.call import Call
from dlpack_bridge._wrap.kernels.wrapped import Args, Results, WrappedKernel
from dlpack_bridge._wrap.torch_vjp import Run, Transformed, batch_in_front, with_vjp

torch: Any = sys.modules["torch"]


def with_gradient(wrapped: WrappedKernel, args: Args, run: Callable[[Args], Results]) -> Results:
    """In either mode, and under any transform."""
    written = [at for at in wrapped.written if args[at] is not None]
    places = [at for at in wrapped.tensor_places if args[at] is not None and at not in written]
    # Beside results, what is changed in place is state, and takes no gradient from the inputs.
    for at in written if wrapped.result_positions else [*places, *written]:
        if torch_caller.is_followed(args[at]):
            kind = ReadOnlyError if at in written else BridgeError
            wrapped.refuse(
                at,
                kind(
                    "it has a gradient or is under a transform, which a change in place would "
                    "cut; detach it, use no_grad, or have the kernel write a result"
                ),
            )
    if not (wrapped.result_positions and places):
        return run(args)
    call = Call(wrapped, args, places)
    given = Call(wrapped, args, places) if written else call
    for at in written:  # the vjp gets its value from before the call
        call.args[at] = args[at].clone() if wrapped.gradient.reads_argument(at) else None

    def flat(tensors: Tensors) -> Any:
        return call.present(run(given.arguments(tensors)))

    differentiate = _transformed if is_transforming() else with_vjp
    return call.results(differentiate(call, flat, [args[at] for at in places]))


def _transformed(call: Call, run: Run, tensors: Tensors) -> Any:
    return _Transformed.apply(call, run, *tensors)


class _Transformed(Transformed):
    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], call: Any, run: Run, *tensors: Any) -> Any:
        """A rule that is registered for the operator would lose the gradient on PyTorch 2.5."""
        wrapped, axes = call.wrapped, axes[2:]
        if wrapped.written:
            raise ReadOnlyError(
                f"{wrapped.label}() changes a tensor in place, which vmap rules out"
            )
        mapped = {at for at, axis in zip(call.places, axes, strict=True) if axis is not None}
        args = call.arguments(batch_in_front(tensors, axes))
        element = tuple(
            x.new_empty(x.shape[1:]) if at in mapped else x for at, x in enumerate(args)
        )

        def one_call(args: Tensors) -> Any:
            return call.present(wrapped.side("torch").call(tuple(args)))

        if wrapped.takes_batch(args, mapped, wrapped.described(wrapped.examples(element))):
            results = one_call(args)
        else:
            results = torch_caller.looped(one_call, args, mapped)
        return tuple(results), (0,) * len(results)


@hidden_from_dynamo
def _backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
    wrapped, scalars = context.call
    args, saved, wanted = scalars.copy(), context.saved_tensors, []
    needed, gradient = context.needs_input_grad, wrapped.gradient
    for index, at in enumerate(wrapped.tensor_places):
        args[at] = saved[index]
        if needed[1 + at]:
            wanted.append(at)
    results = saved[-len(cotangents) :] if gradient.reads_results else [None] * len(cotangents)
    return None, *gradient.of(args, results, cotangents, wanted)


class _Plain(torch.autograd.Function):  # type: ignore[misc]
    """For reverse mode alone, with nothing changed in place. It takes half of `with_vjp`'s time."""

    @staticmethod
    def forward(context: Any, wrapped: WrappedKernel, *args: Any) -> Results:
        results, scalars, saved = wrapped.run(args), [*args], []
        for at in wrapped.tensor_places:
            saved.append(args[at])
            scalars[at] = None
        context.call = wrapped, scalars
        context.save_for_backward(*saved, *(results if wrapped.gradient.reads_results else ()))
        return results

    backward = staticmethod(_backward)


# The base's own method. That of `Function` first looks for transforms, which the caller rules out.
with_plain_gradient = super(torch.autograd.Function, _Plain).apply
if _node := getattr(_Plain, Private.node_class, None):
    _node.apply = _backward  # its own method only looks this up, which takes a microsecond
