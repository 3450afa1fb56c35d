"""A kernel that `dlb::def` has declared: its signature, and which overload suits a call."""

import inspect
import keyword
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._convert.abstract import meta_tensor_of
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DTypeError, NotATensorError, located
from dlpack_bridge._model.layout import dim_order_of


class Parameter(NamedTuple):
    name: str
    annotation: str  # of a scalar: "bool", "int", "float" or "str"
    is_optional: bool
    reqs: Requirements | None  # of a tensor

    @property
    def is_written(self) -> bool:
        return bool(self.reqs and self.reqs.contract.writable)

    def dim_order(self, ndim: int) -> tuple[int, ...] | None:
        """The one that its terms ask for, if any."""
        order = self.reqs and self.reqs.contract.order
        return dim_order_of(order, ndim) if order else None

    def role(self) -> str:
        kind = "an output" if self.is_written else "an input" if self.reqs else "a scalar"
        return f"{self.name}: {kind}{' or None' * self.is_optional}"


class Overload(NamedTuple):
    capsule: object
    parameters: tuple[Parameter, ...]
    doc: str

    def __str__(self) -> str:
        return ", ".join(f"{p.name}: {_shown(p)}" for p in self.parameters)


def _shown(parameter: Parameter) -> str:
    text = parameter.annotation
    return (text.split('"')[1] if parameter.reqs else text) + " | None" * parameter.is_optional


def declare(module: Any, name: str, doc: str, capsule: object, fields: Sequence[Any]) -> None:
    """Adds an overload to the module's kernel of that name."""
    # C++ has other keywords than Python.
    parameters = tuple(
        Parameter(f"{n}_" if keyword.iskeyword(n) else n, *rest) for n, *rest in fields
    )
    overloads = [Overload(capsule, parameters, doc)]
    if isinstance(earlier := getattr(module, name, None), Kernel):
        roles = [", ".join(map(Parameter.role, each)) for each in (earlier.parameters, parameters)]
        if roles[0] != roles[1]:
            raise TypeError(
                f"the overloads of {name} may differ only in their types and terms, and take "
                f"({roles[0]}) and ({roles[1]})"
            )
        overloads[:0] = earlier.overloads
    elif earlier is not None:
        raise TypeError(f"{module.__name__} already has a {name}, which dlb::def did not declare")
    setattr(module, name, Kernel(module.__name__, name, overloads))


def as_scalar(x: object) -> object:
    """A NumPy scalar or a tensor of no axes as Python's number. Its gradient would be cut."""
    if isinstance(x, np.floating):
        return float(x)
    try:
        tensor = _native.from_dlpack(x)
    except NotATensorError:
        return x
    if tensor.ndim:
        raise TypeError(f"found a tensor of shape {tensor.shape}, needed a number")
    return tensor.item()


def signature_of(parameters: Sequence[Parameter]) -> inspect.Signature:
    """The optional ones at the end may be left out."""
    required = max((at + 1 for at, p in enumerate(parameters) if not p.is_optional), default=0)
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        [
            inspect.Parameter(p.name, kind, default=empty if at < required else None)
            for at, p in enumerate(parameters)
        ]
    )


def bound(name: str, parameters: Sequence[Parameter], args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Every argument by position. `Signature.bind` would take several times as long as a call."""
    if len(args) > len(parameters):
        names = ", ".join(p.name for p in parameters)
        raise TypeError(f"{name}({names}) takes {len(parameters)} arguments, and got {len(args)}")
    left, values = dict(kwargs or ()), [*args]
    for parameter in parameters[len(args) :]:
        if not (parameter.name in left or parameter.is_optional):
            raise TypeError(f"{name}() lacks the argument {parameter.name!r}")
        values.append(left.pop(parameter.name, None))
    if left:
        raise TypeError(f"{name}() got an unknown or repeated argument {next(iter(left))!r}")
    return tuple(values)


class Kernel(_native.Kernel):
    """Its overloads have the same parameters, in all but their types and terms."""

    __name__: str
    __qualname__: str
    __signature__: inspect.Signature
    overloads: Sequence[Overload]
    parameters: tuple[Parameter, ...]  # those of the first overload

    def __new__(cls, module: str, name: str, overloads: Sequence[Overload]) -> Self:
        kernel = super().__new__(cls, *(each.capsule for each in overloads))
        kernel.overloads, kernel.parameters = overloads, overloads[0].parameters
        kernel.__module__, kernel.__name__, kernel.__qualname__ = module, name, name
        kernel.__signature__ = signature_of(kernel.parameters)
        lines = "\n".join(f"{name}({each})" for each in overloads)
        kernel.__doc__ = "\n\n".join(
            filter(None, dict.fromkeys([lines, *(o.doc for o in overloads)]))
        )
        return kernel

    def __repr__(self) -> str:
        return f"<kernel {self.__module__}.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__

    @property
    def __nb_signature__(self) -> str:
        """What `nanobind.stubgen` writes for it. It imports nothing for this, hence `object`."""
        parameters = []
        for at, each in enumerate(self.__signature__.parameters.values()):
            found = [overload.parameters[at] for overload in self.overloads]
            types = [*dict.fromkeys("object" if p.reqs else _shown(p) for p in found)]
            parameters.append(
                f"{each.name}: {' | '.join(types)}{' = None' * (each.default is None)}"
            )
        return f"def {self.__name__}({', '.join(parameters)}) -> None:\n    {self.__doc__!r}"

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> tuple[Any, ...]:
        return bound(self.__name__, self.parameters, args, kwargs)

    def locate(self, error: Exception, at: int, is_result: int = 0) -> None:
        name = repr(self.parameters[at].name)
        what = f"result {name}, as returns gives it" if is_result else f"argument {name}"
        located(error, f"{self.__name__}() {what}")

    def choose(self, values: Sequence[Any], results: int = 0) -> int:
        """The first overload that suits, or an error for the first value that none of them takes.

        A tensor is a `Tensor` or a `TensorMeta`, and `...` is passed over. `results` has a bit for
        each value that is the example of a result.
        """
        candidates: list[int] = [*range(len(self.overloads))]
        decisive = None
        for at in sorted(range(len(values)), key=lambda at: results >> at & 1):
            errors = {index: self._refusal(index, at, values[at]) for index in candidates}
            if not (left := [index for index in candidates if errors[index] is None]):
                error = self._merged(errors, at, values[at], decisive)
                self.locate(error, at, results >> at & 1)
                raise error
            if left != candidates:
                candidates, decisive = left, self.parameters[at].name
        return candidates[0]

    def _refusal(self, index: int, at: int, value: Any) -> Exception | None:
        parameter = self.overloads[index].parameters[at]
        reqs = parameter.reqs
        if value is ... or (value is None and parameter.is_optional):
            return None
        try:
            if reqs is None:
                self.encode(index, at, value)
            elif value is None:
                return TypeError("found None, needed a tensor")
            elif isinstance(value, TensorMeta):
                meta_tensor_of(value, reqs, 0)
            elif reqs.find_mismatches(value) & _native.MISMATCH_CONTRACT:
                return reqs.contract.mismatch(value)  # type: ignore[no-any-return]
        except (BridgeError, TypeError, ValueError, OverflowError) as error:
            return error.with_traceback(None)
        return None

    def _merged(self, errors: Any, at: int, value: Any, decisive: str | None) -> Exception:
        """An overload of the right dtype says best what is wrong. Otherwise each is listed."""
        for error in errors.values():
            if not isinstance(error, DTypeError):
                return error  # type: ignore[no-any-return]
        contracts = [self.overloads[index].parameters[at].reqs.contract for index in errors]
        needed = " or ".join(dict.fromkeys(str(each.keywords["dtype"]) for each in contracts))
        reason = f" to go with {decisive!r}" if decisive else ""
        return DTypeError(
            f"found dtype {_name_of(value.dtype)}, needed {needed}{reason}; a kernel never casts"
        )


def _name_of(dtype: object) -> str:
    try:
        return str(DType(dtype))
    except (TypeError, ValueError, DTypeError):  # as for a random key
        return str(dtype)
