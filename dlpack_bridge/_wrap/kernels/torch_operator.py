"""A declared kernel for a caller in PyTorch: an operator. Loaded once PyTorch is.

While nothing but plain autograd is watching, a call skips the dispatcher.
"""

import collections
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._adapters.torch.operations import OPERATIONS
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import is_jit_tracing, is_transforming
from dlpack_bridge._convert.declared import Parameter
from dlpack_bridge._model.errors import BridgeError, LayoutError, ReadOnlyError
from dlpack_bridge._wrap import torch_caller
from dlpack_bridge._wrap.callee import Tensors
from dlpack_bridge._wrap.kernels.call import Call
from dlpack_bridge._wrap.kernels.wrapped import Args, Results, Shortcut, WrappedKernel
from dlpack_bridge._wrap.torch_vjp import with_vjp

torch: Any = sys.modules["torch"]
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# Any other is a `Scalar`, which unlike a `float` may be a symbol.
_SCALAR_TYPES = {("bool",): "bool", ("int",): "SymInt", ("str",): "str"}
_WATCHERS = (
    Private.mode_count or (lambda: True),
    Private.has_function_mode or (lambda: True),
    is_transforming,
)

_library = torch.library.Library("dlpack_bridge", "FRAGMENT")
_lock = threading.Lock()
# An operator is never removed, as nothing says when the last graph that has it is gone. It holds
# the functions whose ids are in its key.
_operators: dict[object, "Operator"] = {}
_uses_of_name = collections.Counter[str]()


def side_of(wrapped: WrappedKernel) -> "Operator":
    """The digest is in the name, as Inductor's cache knows a gradient only by its operator."""
    options = wrapped.options
    key = wrapped.function, id(options.returns), id(options.vjp), options.batched, *wrapped.written
    with _lock:
        if key not in _operators:  # a deep copy has the very same functions
            uses = _uses_of_name[name := f"{wrapped.label}_{wrapped.digest}"]
            _uses_of_name[name] += 1
            _operators[key] = Operator(wrapped, f"{name}_{uses}" if uses else name)
    for cls in _PLAIN:
        wrapped.shortcuts.setdefault(cls, _operators[key].shortcut)
    return _operators[key]


def _is_differentiating() -> bool:
    """Whether one of the transforms that are under way takes a derivative."""
    stack = Private.transforms
    return not stack or any(each.key().name in ("Grad", "Jvp") for each in stack() or ())


def _is_plain(tensors: Tensors) -> bool:
    """Whether only autograd could follow them."""
    for x in tensors:
        if type(x) not in _PLAIN or not (x.is_cpu or x.is_cuda):
            return False
    return not (is_jit_tracing() or any(is_watching() for is_watching in _WATCHERS))


def _type_in_schema(overloads: Sequence[Parameter], alias: int) -> str:
    first, annotations = overloads[0], {each.annotation for each in overloads}
    if first.reqs:
        name = f"Tensor(a{alias}!)" if first.is_written else "Tensor"
    else:
        name = _SCALAR_TYPES.get(tuple(annotations), "Scalar")
    return name + "?" * first.is_optional


def _schema_of(wrapped: WrappedKernel) -> str:
    kernel = wrapped.function
    columns = [*zip(*(overload.parameters for overload in kernel.overloads), strict=True)]
    given = [
        f"{_type_in_schema(columns[at], at)} {columns[at][0].name}" for at in wrapped.positions
    ]
    made = ["Tensor" + "?" * kernel.parameters[at].is_optional for at in wrapped.result_positions]
    return f"({', '.join(given)}) -> ({', '.join(made)})"


def _packed(results: Results) -> Any:
    return results[0] if len(results) == 1 else results or None


@hidden_from_dynamo
def _backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
    wrapped, scalars = context.call
    args, saved, wanted = scalars.copy(), context.saved_tensors, []
    needed = context.needs_input_grad
    for index, at in enumerate(wrapped.tensor_places):
        args[at] = saved[index]
        if needed[1 + at]:
            wanted.append(at)
    return None, *wrapped.gradient.of(args, saved[-len(cotangents) :], cotangents, wanted)


class _Differentiated(torch.autograd.Function):  # type: ignore[misc]
    """For reverse mode alone, in half the time of `with_vjp`. It takes the arguments as they are."""

    @staticmethod
    def forward(context: Any, wrapped: WrappedKernel, *args: Any) -> Results:
        results, scalars, tensors = wrapped.run(args), [*args], []
        for at in wrapped.tensor_places:
            tensors.append(args[at])
            scalars[at] = None
        context.call = wrapped, scalars
        context.save_for_backward(*tensors, *results)
        return results

    backward = staticmethod(_backward)


# The base's own method. That of `Function` first looks for transforms, which are ruled out here.
_differentiated = super(torch.autograd.Function, _Differentiated).apply
if _node := getattr(_Differentiated, Private.node_class, None):
    _node.apply = _backward  # its own method only looks this up, in a tenth of a small call's time


class Operator:
    def __init__(self, wrapped: WrappedKernel, name: str) -> None:
        self._wrapped, self._places, self._run = wrapped, wrapped.tensor_places, wrapped.run
        self._result_count = len(wrapped.result_positions)
        self.shortcut = Shortcut(_WATCHERS, self._with_state)
        # An argument that is written must keep its strides. Any other is copied if it must be.
        strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
        _library.define(name + _schema_of(wrapped), tags=(torch.Tag.pt2_compliant_tag, strides))
        _library.impl(name, self._on_memory, "CompositeExplicitAutograd")
        _library.impl(name, self._under_autograd, "Autograd")
        self.op = getattr(torch.ops.dlpack_bridge, name).default
        torch.library.register_fake(self.op, self._on_fakes, lib=_library)
        torch.library.register_vmap(self.op, self._over_batch, lib=_library)

    @staticmethod
    def is_traced(scalar: object) -> bool:
        return type(scalar) in _SYMBOLS

    follows = staticmethod(torch_caller.follows)

    def _with_state(self, args: Args) -> Results | None:
        """Nothing is watching, so on an ordinary device that state is a gradient."""
        for at in self._places:
            if (x := args[at]) is not None and not (x.is_cpu or x.is_cuda):
                return None
        if not torch.is_grad_enabled():
            return self._run(args)
        return None if self._wrapped.written else _differentiated(self._wrapped, *args)

    def call(self, args: Args) -> Results:
        tensors = self._wrapped.tensors_in(args)
        if _is_plain(tensors):
            if torch_caller.records_gradient(tensors):
                return self._with_gradient(args, tensors, self._run)
            return self._run(args)
        args = self._arranged(args)
        # A transform must meet the autograd function before the operator.
        if is_transforming() and _is_differentiating():
            return self._with_gradient(args, self._wrapped.tensors_in(args), self._dispatched)
        return self._dispatched(args)

    def _dispatched(self, args: Args) -> Results:
        found = self.op(*args)
        return (found,) if self._result_count == 1 else tuple(found or ())

    def _with_gradient(
        self, args: Args, tensors: Tensors, run: Callable[[Args], Results]
    ) -> Results:
        wrapped, places = self._wrapped, self._places
        if wrapped.written:
            self._refuse_followed_write(args)
        if not self._result_count:
            return run(args)
        if len(tensors) < len(places):
            places = [at for at in places if args[at] is not None]
        call = Call(wrapped, args, places)
        return call.results(with_vjp(call, lambda x: call.present(run(call.arguments(x))), tensors))

    def _refuse_followed_write(self, args: Args) -> None:
        """Beside results, what is changed in place is state, and takes no gradient from inputs."""
        wrapped = self._wrapped
        for at in wrapped.written if self._result_count else self._places:
            if args[at] is not None and torch_caller.is_followed(args[at]):
                error = (ReadOnlyError if at in wrapped.written else BridgeError)(
                    "it has a gradient or is under a transform, which a change in place would "
                    "cut; detach it, use no_grad, or have the kernel write a result"
                )
                wrapped.locate(error, at)
                raise error

    def _arranged(self, given: Args) -> Args:
        """Puts the kernel's layouts into a trace, so that a compiler can make them with no copy."""
        wrapped = self._wrapped
        args = [bool(x) if type(x) is torch.SymBool else x for x in given]
        if not any(map(OPERATIONS.describe, wrapped.tensors_in(args))):
            return tuple(args)
        parameters = wrapped.function.overloads[wrapped.choose(self._values(args))].parameters
        arrange: Any = OPERATIONS.arrange
        for at in self._places:
            x = args[at]
            if x is None or (order := parameters[wrapped.positions[at]].dim_order(x.ndim)) is None:
                continue
            if at not in wrapped.written:
                args[at] = arrange(x, order)
            elif not x.permute(order).is_contiguous():
                error = LayoutError(
                    f"found strides {x.stride()}, needed the dim order {order}; writes to a copy "
                    "would be lost, so none is made"
                )
                wrapped.locate(error, at)
                raise error
        return tuple(args)

    def _values(self, args: Sequence[Any]) -> list[Any]:
        """As `choose` takes them. The range of a symbol is checked when the graph runs."""
        return [
            OPERATIONS.describe(x) or TensorMeta(x.shape, x.dtype)
            if isinstance(x, torch.Tensor)
            else _SYMBOLS[type(x)]()
            if type(x) in _SYMBOLS
            else x
            for x in args
        ]

    # The operator's own kernels.

    def _on_memory(self, *args: Any) -> Any:
        return _packed(self._run(args))

    def _below_autograd(self, args: Args) -> Results:
        if _is_plain(self._wrapped.tensors_in(args)):
            return self._run(args)
        with Private.below_autograd():
            return self._dispatched(args)

    def _under_autograd(self, *args: Any) -> Any:
        if (results := self._wrapped.try_run(args)) is not None:
            return _packed(results)
        if torch_caller.records_gradient(tensors := self._wrapped.tensors_in(args)):
            return _packed(self._with_gradient(args, tensors, self._below_autograd))
        return _packed(self._below_autograd(args))

    def _on_fakes(self, *args: Any) -> Any:
        wrapped, values = self._wrapped, self._values(args)
        first = wrapped.tensors_in(args)[0]
        like = next(each for each in values if isinstance(each, TensorMeta))
        metas = [
            each and like._replace(shape=each.shape, dtype=each.dtype, strides=None)
            for each in wrapped.described(wrapped.examples(args))
        ]
        parameters = wrapped.function.overloads[wrapped.choose(values, metas)].parameters
        results = [
            meta and _empty(first, meta, parameters[at])
            for at, meta in zip(wrapped.result_positions, metas, strict=True)
        ]
        return _packed(tuple(results))

    def _over_batch(self, info: Any, axes: Sequence[Any], *given: Any) -> Any:
        wrapped = self._wrapped
        if wrapped.written:
            raise ReadOnlyError(
                f"{wrapped.label}() changes a tensor in place, which vmap rules out"
            )
        mapped = {at for at, axis in enumerate(axes) if axis is not None}
        args = tuple(x.movedim(axes[at], 0) if at in mapped else x for at, x in enumerate(given))
        element = [x.new_empty(x.shape[1:]) if at in mapped else x for at, x in enumerate(args)]
        if wrapped.takes_batch(args, mapped, wrapped.described(wrapped.examples(tuple(element)))):
            results = self.call(args)
        else:
            call = Call(wrapped, args, ())
            results = call.results(
                torch_caller.looped(lambda row: call.present(self.call(tuple(row))), args, mapped)
            )
        return _packed(results), _packed(tuple(None if x is None else 0 for x in results))


def _empty(like: Any, meta: TensorMeta, parameter: Parameter) -> Any:
    shape: Any = meta.shape
    order = parameter.dim_order(len(shape)) or [*range(len(shape))]
    dtype = getattr(torch, str(meta.dtype))
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
