"""A declared kernel for a caller in PyTorch: an operator. Loaded once PyTorch is.

While nothing but plain autograd is watching, a call skips the dispatcher.
"""

import collections
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._adapters.torch.dynamo import COMPILER
from dlpack_bridge._adapters.torch.operations import OPERATIONS
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import is_jit_tracing, is_transforming, transform_names
from dlpack_bridge._convert.declared import Parameter
from dlpack_bridge._model.errors import DeviceError, LayoutError
from dlpack_bridge._wrap import torch_caller
from dlpack_bridge._wrap.callee import Tensors
from dlpack_bridge._wrap.kernels.torch_autograd import with_gradient, with_plain_gradient
from dlpack_bridge._wrap.kernels.torch_schema import schema_of
from dlpack_bridge._wrap.kernels.wrapped import Args, Results, Shortcut, WrappedKernel, packed

torch: Any = sys.modules["torch"]
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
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


def _is_plain(tensors: Tensors) -> bool:
    """Whether only autograd could follow them."""
    for x in tensors:
        if type(x) not in _PLAIN or not (x.is_cpu or x.is_cuda):
            return False
    return not (is_jit_tracing() or any(is_watching() for is_watching in _WATCHERS))


def _as_function(op: Any) -> Callable[..., Any]:
    def call_operator(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    return call_operator


class Operator:
    def __init__(self, wrapped: WrappedKernel, name: str) -> None:
        self._wrapped, self._places, self._run = wrapped, wrapped.tensor_places, wrapped.run
        self._result_count = len(wrapped.result_positions)
        self.shortcut = Shortcut(_WATCHERS, self._with_state)
        # An argument that is written must keep its strides. Any other is copied if it must be.
        strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
        _library.define(name + schema_of(wrapped), tags=(torch.Tag.pt2_compliant_tag, strides))
        _library.impl(name, self._on_memory, "CompositeExplicitAutograd")
        _library.impl(name, self._under_autograd, "Autograd")
        self.op = getattr(torch.ops.dlpack_bridge, name).default
        self._as_function = _as_function(self.op)
        torch.library.register_fake(self.op, self._on_fakes, lib=_library)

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
        wrapped = self._wrapped
        return (
            None
            if wrapped.written or not self._result_count
            else with_plain_gradient(wrapped, *args)
        )

    def call(self, args: Args) -> Results:
        tensors = self._wrapped.tensors_in(args)
        if _is_plain(tensors):
            if torch_caller.records_gradient(tensors):
                return with_gradient(self._wrapped, args, self._run)
            return self._run(args)
        args = self._arranged(args)
        # A transform must meet the autograd function before the operator. Functionalize takes none.
        if is_transforming() and "Functionalize" not in transform_names():
            return with_gradient(self._wrapped, args, self._dispatched)
        return self._dispatched(args)

    def _dispatched(self, args: Args) -> Results:
        found = self.op(*args)
        return (found,) if self._result_count == 1 else tuple(found or ())

    def _arranged(self, given: Args) -> Args:
        """Puts the kernel's layouts into a trace, so that a compiler can make them with no copy."""
        wrapped = self._wrapped
        args: list[Any] = [bool(x) if type(x) is torch.SymBool else x for x in given]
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
                wrapped.refuse(
                    at,
                    LayoutError(
                        f"found strides {x.stride()}, needed the dim order {order}; writes to a "
                        "copy would be lost, so none is made"
                    ),
                )
        return tuple(args)

    def _values(self, args: Sequence[Any]) -> list[Any]:
        """As `choose` takes them. The range of a symbol is checked when the graph runs."""
        values = [_SYMBOLS[type(x)]() if type(x) in _SYMBOLS else x for x in args]
        for at in self._places:
            if (x := args[at]) is not None:
                values[at] = OPERATIONS.describe(x) or TensorMeta(x.shape, x.dtype)
        return values

    # The operator's own kernels.

    def _on_memory(self, *args: Any) -> Any:
        return packed(self._run(args))

    def _below_autograd(self, args: Args) -> Results:
        if _is_plain(self._wrapped.tensors_in(args)):
            return self._run(args)
        with Private.below_autograd():
            return self._dispatched(args)

    def _under_autograd(self, *args: Any) -> Any:
        if (results := self._wrapped.try_run(args)) is not None:
            return packed(results)
        if torch_caller.records_gradient(self._wrapped.tensors_in(args)):
            self._keep_from_cache()
            return packed(with_gradient(self._wrapped, args, self._below_autograd))
        return packed(self._below_autograd(args))

    def _keep_from_cache(self) -> None:
        """Dynamo may meet the operator itself, as in an exported graph.

        No digest sees all that a `vjp` does, so that node gets a function, which is never cached.
        """
        current = COMPILER in sys.modules and Private.node_in_dynamo
        if current and (node := current()) and node.target in (self.op, self.op.overloadpacket):
            node.target = self._as_function

    def _on_fakes(self, *args: Any) -> Any:
        wrapped, values = self._wrapped, self._values(args)
        first, *others = wrapped.tensors_in(args)
        if any(x.is_meta != first.is_meta for x in others):  # the result would hold no values
            raise DeviceError(f"{wrapped.label}() has tensors both on and off the meta device")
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
        return packed(tuple(results))


def _empty(like: Any, meta: TensorMeta, parameter: Parameter) -> Any:
    shape: Any = meta.shape
    order = parameter.dim_order(len(shape)) or [*range(len(shape))]
    dtype = getattr(torch, str(meta.dtype))
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)
