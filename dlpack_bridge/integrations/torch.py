"""Layout contracts on PyTorch custom operators, in eager mode and under torch.compile.

The contract is met inside the dispatcher, at the BackendSelect key. That lies below autograd,
vmap and tracing, and above the kernels of every device: so it holds for every caller, sees only
real memory, and leaves the operator's gradient formula alone.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from dlpack_bridge._adapters.registry import BUILT_IN
from dlpack_bridge._contracts.conform import conform
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._contracts.tracers import required_layout
from dlpack_bridge._convert.overlap import check_exclusive
from dlpack_bridge._model.errors import LayoutError, located
from dlpack_bridge._model.layout import check_non_overlapping
from dlpack_bridge._model.patterns import completed_strides
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import copyto

__all__ = ["enforce"]

_Op = TypeVar("_Op")
_ROW_MAJOR = Spec("C")
_libraries: dict[str, Any] = {}  # a registration lasts as long as its library


class _Parameter(NamedTuple):
    name: str
    position: int
    spec: Spec
    mutated: bool
    viewed: bool  # the operator returns a view of it


def _torch() -> Any:
    return BUILT_IN["torch"].framework


def _overload_of(op: Any) -> Any:
    torch = _torch()
    if isinstance(op, torch.library.CustomOpDef):
        op = op._opoverload
    elif isinstance(op, torch._ops.OpOverloadPacket):
        if len(names := op.overloads()) != 1:
            raise TypeError(f"{op} has the overloads {names}; pass one, such as {op}.{names[0]}")
        op = getattr(op, names[0])
    if not isinstance(op, torch._ops.OpOverload):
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


def _parameters(op: Any, specs: dict[str, Spec]) -> list[_Parameter]:
    tagged = getattr(_torch().Tag, "needs_contiguous_strides", None) in op.tags
    tensors = {a.name: (i, a) for i, a in enumerate(op._schema.arguments) if _holds_tensors(a.type)}
    for name, given in specs.items():
        if name not in tensors:
            raise TypeError(f"{op} has no tensor parameter {name!r}; it has {list(tensors)}")
        if not isinstance(given, Spec):
            raise TypeError(f"enforce needs a Spec for {name}, found {given!r}")
    parameters = []
    for name, (position, argument) in tensors.items():
        if spec := _under_tag(specs.get(name)) if tagged else specs.get(name):
            alias = argument.alias_info
            mutated = alias is not None and alias.is_write
            viewed = alias is not None and not mutated
            parameters.append(_Parameter(name, position, spec, mutated, viewed))
    if not parameters:
        raise ValueError(
            f"nothing to enforce on {op}: give a Spec, or tag an operator that takes tensors "
            "with torch.Tag.needs_contiguous_strides"
        )
    return parameters


def _restride(x: Any, spec: Spec) -> Any:
    """What `spec` makes of a tensor without memory. The real call makes the checks."""
    torch, wanted = _torch(), required_layout(spec, x.ndim)
    if wanted.dense:
        return torch.empty_like(x)
    if wanted.dim_order is not None:
        return torch.empty_permuted(x.shape, wanted.dim_order, dtype=x.dtype, device=x.device)
    if wanted.strides is None:
        return x
    strides, axes = wanted.strides, range(x.ndim)
    if not wanted.copy and all(
        strides[axis] in (None, x.stride(axis)) or x.shape[axis] < 2 for axis in axes
    ):
        strides = tuple(x.stride(axis) if strides[axis] is None else strides[axis] for axis in axes)
    return x.new_empty_strided(x.shape, completed_strides(x.shape, strides))


def _conform(x: Any, parameter: _Parameter, extents: dict[str, int]) -> Any:
    torch, spec = _torch(), parameter.spec
    if x.is_meta:
        return x if parameter.viewed else _restride(x, spec)
    if spec is _ROW_MAJOR and x.layout is torch.strided and (x.is_quantized or not x.is_cpu):
        result = x.contiguous()  # the tag also covers what DLPack or our copies cannot
        if result is not x:
            note_copy(x.numel() * x.element_size(), "the operator needs contiguous strides")
    else:
        plain = x.detach() if x.requires_grad and not torch.is_grad_enabled() else x
        if (result := conform(plain, spec, extents)) is plain:
            return x
    if result.data_ptr() != x.data_ptr() and x.numel():
        if parameter.viewed:
            raise LayoutError(
                f"found strides {x.stride()}, needed {result.stride()}; the operator returns a "
                "view of it, so no copy is made"
            )
        if parameter.mutated:
            check_non_overlapping((x.shape, x.stride()), "the operator writes to it")
    return result


def _write_back(original: Any, replacement: Any) -> None:
    if original.is_meta or original.data_ptr() == replacement.data_ptr():
        return
    if original.is_cpu and not original.is_quantized:
        copyto(original.detach(), replacement.detach())
    else:
        original.detach().copy_(replacement)
        note_copy(original.numel() * original.element_size(), "the operator wrote to a copy")


def _replaced(
    meet: Callable[[Any, _Parameter], Any],
    mutated: list[tuple[Any, Any]],
    x: Any,
    parameter: _Parameter,
) -> Any:
    # As a closure this would form a cycle, and torch 2.8 loses track of a traced tensor in one.
    if isinstance(x, list | tuple):
        return [_replaced(meet, mutated, item, parameter) for item in x]
    if not hasattr(x, "stride"):
        return x  # None, or a number given for a tensor
    result = meet(x, parameter)
    if parameter.mutated and result is not x:
        mutated.append((x, result))
    return result


class _Contract:
    def __init__(self, op: Any, specs: dict[str, Spec]) -> None:
        self._op, self._parameters = op, _parameters(op, specs)
        self._backend_select = _torch().DispatchKey.BackendSelect
        self._exclusive = {name for name, spec in specs.items() if spec._keywords["exclusive"]}

    def _replace(
        self, args: list[Any], kwargs: dict[str, Any], meet: Callable[[Any, _Parameter], Any]
    ) -> list[tuple[Any, Any]]:
        """Replace the arguments in place. Returns (original, replacement) of the mutated ones."""
        mutated: list[tuple[Any, Any]] = []
        replaced = functools.partial(_replaced, meet, mutated)
        for parameter in self._parameters:
            try:
                if parameter.position < len(args):
                    args[parameter.position] = replaced(args[parameter.position], parameter)
                elif parameter.name in kwargs:
                    kwargs[parameter.name] = replaced(kwargs[parameter.name], parameter)
            except Exception as error:
                located(error, f"{self._op.name()}() argument {parameter.name!r}")
                raise
        return mutated

    def _check_exclusive(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = (argument.name for argument in self._op._schema.arguments)
        given = [
            (name, item)
            for name, x in (*zip(names, args, strict=False), *kwargs.items())
            for item in (x if isinstance(x, list | tuple) else [x])
        ]
        for at, (name, x) in enumerate(given):
            try:
                if name in self._exclusive:
                    check_exclusive(x, given[:at] + given[at + 1 :])
            except Exception as error:
                located(error, f"{self._op.name()}() argument {name!r}")
                raise

    def run(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        values, extents = list(args), dict[str, int]()
        if self._exclusive:
            self._check_exclusive(args, kwargs)
        mutated = self._replace(values, kwargs, lambda x, at: _conform(x, at, extents))
        result = self._op.redispatch(keys.remove(self._backend_select), *values, **kwargs)
        for original, replacement in mutated:
            _write_back(original, replacement)
        return _with_originals(result, mutated)

    def trace(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Give the fake kernel the strides that the real one will get, so their results agree."""
        values, keywords = list(args), dict(kwargs or {})
        with mode:
            mutated = self._replace(
                values, keywords, lambda x, at: x if at.viewed else _restride(x, at.spec)
            )
        return _with_originals(mode.__torch_dispatch__(op, types, tuple(values), keywords), mutated)


def _with_originals(result: Any, mutated: list[tuple[Any, Any]]) -> Any:
    """An in-place operator must return the caller's tensor, not our copy of it."""
    if mutated and isinstance(result, tuple):
        return tuple(_with_originals(item, mutated) for item in result)
    return next((original for original, copy in mutated if result is copy), result)


@overload
def enforce(op: None = None, /, **specs: Spec) -> Callable[[_Op], _Op]: ...
@overload
def enforce(op: _Op, /, **specs: Spec) -> _Op: ...
def enforce(op: Any = None, /, **specs: Spec) -> Any:
    """Make an operator's kernels get the layouts they need, however the operator is called.

    Each named tensor parameter meets its `Spec`. If the operator has the tag
    `needs_contiguous_strides`, the others arrive row-major. `op` is a `torch.library.custom_op`
    or a `torch.ops` operator, and is returned; a second call replaces the first.

    >>> @enforce(image=Spec("channels_last", dtype="float32"))
    ... @torch.library.custom_op("demo::blur", mutates_args=())
    ... def blur(image: torch.Tensor) -> torch.Tensor: ...
    """
    if op is None:
        return functools.partial(enforce, **specs)
    torch, operator = _torch(), _overload_of(op)
    contract = _Contract(operator, specs)
    if previous := _libraries.pop(operator.name(), None):
        previous._destroy()
    library = _libraries[operator.name()] = torch.library.Library(operator.namespace, "FRAGMENT")
    library.impl(operator, torch.compiler.disable(contract.run), "BackendSelect", with_keyset=True)
    fake_mode = torch._subclasses.FakeTensorMode
    torch.library.register_torch_dispatch(operator, fake_mode, contract.trace, lib=library)
    return op
