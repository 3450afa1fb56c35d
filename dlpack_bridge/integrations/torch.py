"""Layout contracts on PyTorch custom operators, in eager mode and under torch.compile.

The contract is met inside the dispatcher, at the BackendSelect key. That lies below autograd,
vmap and tracing, and above the kernels of every device: so it holds for every caller, sees only
real memory, and leaves the operator's gradient formula alone.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from dlpack_bridge._adapters.registry import BUILT_IN
from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._contracts.binding import Argument, Binding, check_specs
from dlpack_bridge._contracts.conform import conform
from dlpack_bridge._contracts.signatures import Parameter, Signature
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._model.errors import LayoutError
from dlpack_bridge._model.layout import check_non_overlapping
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import copyto

__all__ = ["enforce"]

_Op = TypeVar("_Op")
_ROW_MAJOR = Spec("C")
_libraries: dict[str, Any] = {}  # a registration lasts as long as its library


def _torch() -> Any:
    return BUILT_IN["torch"].framework


def _overload_of(op: Any) -> Any:
    torch = _torch()
    if isinstance(op, torch.library.CustomOpDef):
        op = Private.read(op, Private.operator_of_custom_op)
    elif isinstance(op, type(torch.ops.aten.add)):
        if len(names := op.overloads()) != 1:
            raise TypeError(f"{op} has the overloads {names}; pass one, such as {op}.{names[0]}")
        op = getattr(op, names[0])
    if not isinstance(op, type(torch.ops.aten.add.Tensor)):
        raise TypeError(
            f"expected a custom op or a torch.ops operator, found {type(op).__name__}; "
            "for a plain function, use dlpack_bridge.accepts"
        )
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        raise TypeError(
            f"{op} has a CompositeImplicitAutograd kernel, which runs before a contract could be "
            "met; register it for a device or as CompositeExplicitAutograd"
        )
    return op


def _holds_tensors(kind: Any) -> bool:
    return kind.kind() == "TensorType" or any(map(_holds_tensors, kind.containedTypes()))


def _under_tag(spec: Spec | None) -> Spec:
    if spec is None:
        return _ROW_MAJOR
    if spec._contract.order is None and spec._keywords["strides"] is None:
        return spec._with(order="C")
    return spec


def _specs_of(op: Any, schema: list[Any], specs: dict[str, Spec]) -> dict[str, Spec]:
    tensors = [argument.name for argument in schema if _holds_tensors(argument.type)]
    for name in specs:
        if name not in tensors:
            raise TypeError(f"{op} has no tensor parameter {name!r}; it has {tensors}")
    check_specs(specs, "enforce")
    if getattr(_torch().Tag, "needs_contiguous_strides", None) in op.tags:
        specs = {name: _under_tag(specs.get(name)) for name in tensors}
    if not specs:
        raise ValueError(
            f"nothing to enforce on {op}: give a Spec, or tag an operator that takes tensors "
            "with torch.Tag.needs_contiguous_strides"
        )
    return specs


def _layout_only(spec: Spec) -> Spec:
    """For a fake or meta tensor, whose sizes may be unknown. The real call makes the checks."""
    given = spec._keywords
    return Spec(given["order"], strides=given["strides"], copy=given["copy"] or None)


def _write_back(original: Any, replacement: Any) -> None:
    if original.is_meta or original.data_ptr() == replacement.data_ptr():
        return
    if original.is_cpu and not original.is_quantized:
        copyto(original.detach(), replacement.detach())
    else:
        original.detach().copy_(replacement)
        note_copy(original.numel() * original.element_size(), "the operator wrote to a copy")


class _Enforced(Binding):
    def __init__(self, op: Any, specs: dict[str, Spec]) -> None:
        schema = Private.read(op, Private.schema).arguments
        specs = _specs_of(op, schema, specs)
        signature = Signature(Parameter(argument.name) for argument in schema)
        super().__init__(op.name(), [signature], specs, trees=True)
        self._op, self._backend_select = op, _torch().DispatchKey.BackendSelect
        self._layouts: dict[object, Spec] = {name: _layout_only(specs[name]) for name in specs}
        aliases = {each.name: each.alias_info for each in schema if each.alias_info is not None}
        self._mutated = {name for name, alias in aliases.items() if alias.is_write}
        self._viewed = aliases.keys() - self._mutated  # the operator returns a view of these

    def _lay_out(self, argument: Argument, x: Any) -> Any:
        return x if argument.name in self._viewed else conform(x, self._layouts[argument.name], {})

    def conform(self, extents: dict[str, Any], argument: Argument, x: Any) -> Any:
        torch, spec = _torch(), argument.spec
        if x.is_meta:
            return self._lay_out(argument, x)
        if spec is _ROW_MAJOR and x.layout is torch.strided and (x.is_quantized or not x.is_cpu):
            result = x.contiguous()  # the tag also covers what DLPack or our copies cannot
            if result is not x:
                note_copy(x.numel() * x.element_size(), "the operator needs contiguous strides")
            return result
        plain = x.detach() if x.requires_grad and not torch.is_grad_enabled() else x
        result = conform(plain, spec, extents)
        return x if result is plain else result

    def _replaced_aliases(self, given: Any, met: Any) -> list[tuple[Argument, Any, Any]]:
        """Each mutated or viewed tensor that was replaced, and its replacement."""
        if met[0] is given[0] or not (self._mutated or self._viewed):
            return []
        before: list[Any] = []
        after: list[Any] = []
        self.visit(lambda argument, x: before.append((argument, x)), *given)
        self.visit(lambda argument, x: after.append(x), *met)
        return [
            (argument, x, y)
            for (argument, x), y in zip(before, after, strict=True)
            if y is not x and (argument.name in self._mutated or argument.name in self._viewed)
        ]

    def _check_copy(self, argument: Argument, x: Any, copy: Any) -> None:
        if not x.numel() or x.data_ptr() == copy.data_ptr():
            return
        if argument.name in self._viewed:
            raise LayoutError(
                f"found strides {x.stride()}, needed {copy.stride()}; the operator returns a "
                "view of it, so no copy is made"
            )
        check_non_overlapping((x.shape, x.stride()), "the operator writes to it")

    def run(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        keywords = dict(kwargs)
        values = self.meet(args, keywords)
        replaced = self._replaced_aliases((args, kwargs), (values, keywords))
        for argument, x, y in replaced:
            try:
                self._check_copy(argument, x, y)
            except Exception as error:
                self.locate(error, argument)
                raise
        result = self._op.redispatch(keys.remove(self._backend_select), *values, **keywords)
        for _, x, y in replaced:
            _write_back(x, y)
        return _with_originals(result, replaced) if self._mutated else result

    def trace(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Give the fake kernel the strides that the real one will get, so their results agree."""
        keywords = dict(kwargs or {})
        with mode:
            values = self.replace(self._lay_out, args, keywords)
        replaced = self._replaced_aliases((args, kwargs or {}), (values, keywords))
        result = mode.__torch_dispatch__(op, types, tuple(values), keywords)
        return _with_originals(result, replaced)


def _with_originals(result: Any, replaced: list[tuple[Argument, Any, Any]]) -> Any:
    """An in-place operator must return the caller's tensor, not our copy of it."""
    if replaced and isinstance(result, tuple):
        return tuple(_with_originals(item, replaced) for item in result)
    return next((original for _, original, copy in replaced if result is copy), result)


@overload
def enforce(op: None = None, /, **specs: Spec) -> Callable[[_Op], _Op]: ...
@overload
def enforce(op: _Op, /, **specs: Spec) -> _Op: ...
def enforce(op: Any = None, /, **specs: Spec) -> Any:
    """Make an operator's kernels get the layouts they need, however the operator is called.

    If the operator has the tag `needs_contiguous_strides`, each tensor whose layout no `Spec` gives
    arrives row-major. A second call for one operator replaces the first.

    Parameters
    ----------
    op
        A `torch.library.custom_op` or a `torch.ops` operator, which is returned. Without it, the
        result is a decorator.
    **specs
        A `Spec` for each tensor parameter to check. It holds for each tensor of a list.

    Examples
    --------
    >>> import torch
    >>> @enforce(x=Spec("C"))
    ... @torch.library.custom_op("example::strides", mutates_args=())
    ... def strides(x: torch.Tensor) -> torch.Tensor:
    ...     return torch.tensor(x.stride())
    >>> strides(torch.zeros(3, 2).T)
    tensor([3, 1])
    """
    if op is None:
        return functools.partial(enforce, **specs)
    torch, operator = _torch(), _overload_of(op)
    contract = _Enforced(operator, specs)
    fake_mode = Private.FakeTensorMode or Private.FakeTensorMode()  # which raises if it is gone
    _libraries.pop(operator.name(), None)
    library = _libraries[operator.name()] = torch.library.Library(operator.namespace, "FRAGMENT")
    library.impl(operator, hidden_from_dynamo(contract.run), "BackendSelect", with_keyset=True)
    torch.library.register_torch_dispatch(operator, fake_mode, contract.trace, lib=library)
    return op
