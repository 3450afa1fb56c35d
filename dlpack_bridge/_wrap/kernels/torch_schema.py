"""The schema of a declared kernel's operator in PyTorch."""

from collections.abc import Sequence

from dlpack_bridge._convert.declared import Parameter
from dlpack_bridge._wrap.kernels.wrapped import WrappedKernel

# Any other is a `Scalar`, which unlike a `float` may be a symbol.
_SCALAR_TYPES: dict[object, str] = {("bool",): "bool", ("int",): "SymInt", ("str",): "str"}


def _type_in_schema(overloads: Sequence[Parameter], alias: int) -> str:
    first, annotations = overloads[0], {each.annotation for each in overloads}
    if first.reqs:
        name = f"Tensor(a{alias}!)" if first.is_written else "Tensor"
    else:
        name = _SCALAR_TYPES.get(tuple(annotations), "Scalar")
    return name + "?" * first.is_optional


def schema_of(wrapped: WrappedKernel) -> str:
    kernel = wrapped.function
    columns = [*zip(*(overload.parameters for overload in kernel.overloads), strict=True)]
    given = [
        f"{_type_in_schema(columns[at], at)} {columns[at][0].name}" for at in wrapped.positions
    ]
    # An optional result is an undefined tensor. With `Tensor?`, a compiler would refuse a write.
    made = ["Tensor"] * len(wrapped.result_positions)
    return f"({', '.join(given)}) -> ({', '.join(made)})"
