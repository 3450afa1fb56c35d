"""What an operator of PyTorch writes and draws, from its schema. Loaded once PyTorch is."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any

from dlpack_bridge._adapters.torch.private import Private

torch: Any = sys.modules["torch"]
aten = torch.ops.aten

_STATISTICS = "running_mean", "running_var"
_LEAVES_STATISTICS = "backward", "functional", "no_training", "no_update", "functionalize"
_SWITCHES = "train", "training", "use_input_stats"
_RATES = "dropout", "dropout_p"


def tensors_of(x: Any) -> Any:
    """Those in an operator's argument or result."""
    if isinstance(x, torch.Tensor):
        return (x,)
    if isinstance(x, list | tuple):
        return [tensor for each in x for tensor in tensors_of(each)]
    return ()


class Operator:
    """`is_plain` if it only computes from its arguments, as a higher-order one is taken to."""

    def __init__(self, op: Any) -> None:
        self.op, self.name = op, str(op)
        self.function = getattr(op, Private.bare_operator, op)  # which spares a Python call
        schema = Private.read(op, Private.schema) if hasattr(op, "overloadpacket") else None
        arguments = schema.arguments if schema else ()
        self._names = [each.name for each in arguments]
        self._defaults = {each.name: each.default_value for each in arguments}
        self._written = [x.name for x in arguments if x.alias_info and x.alias_info.is_write]
        # Batch norm writes its statistics, and its schema does not say so.
        is_left = any(word in self.name for word in _LEAVES_STATISTICS)
        self._statistics = [] if is_left else [x for x in _STATISTICS if x in self._names]
        tags, short = getattr(op, "tags", ()), self.name.removeprefix("aten.").partition(".")[0]
        self._may_draw = "backward" not in short and (
            torch.Tag.nondeterministic_seeded in tags or "generator" in self._names
        )
        self._changes_a_view = torch.Tag.inplace_view in tags and short not in ("resize_", "set_")
        # Its result does not depend on the values of its first argument.
        self.is_factory = self.name.startswith("aten.") and (
            short.startswith("new_") or short.endswith("_like")
        )
        self.returns_aliases = any(x.alias_info for x in (schema.returns if schema else ()))
        self.takes_in = short == "lift_fresh"  # as in `torch.tensor`, of what Python has just made
        self.is_view = bool(schema) and op.is_view and not (self._written or self.takes_in)
        acts = self._written or self._statistics or self._may_draw
        self.is_plain = not (acts or self.is_factory or self.takes_in)

    def named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return self._defaults | dict(zip(self._names, args, strict=False)) | kwargs

    def written(self, named: dict[str, Any]) -> list[Any]:
        names = self._written + (self._statistics if _is_switched_on(named) else [])
        found = tensors_of([named[name] for name in names])
        if self._changes_a_view:  # such as `t_`, which is harmless to the tensor that is viewed
            return [x for x in found if getattr(x, Private.view_base, None) is None]
        return [*found]

    def draws(self, named: dict[str, Any]) -> bool:
        """Attention and recurrent layers are marked as random even with no dropout."""
        rates = [named[name] for name in _RATES if name in named]
        return self._may_draw and all(rates) and _is_switched_on(named)

    def with_generator(self, args: Any, kwargs: dict[str, Any], generator: Any) -> Any:
        """A function, arguments and keywords that draw from it. None if there is no such way."""
        if "generator" in self._names[: len(args)]:
            at = self._names.index("generator")
            return self.op, (*args[:at], generator, *args[at + 1 :]), kwargs
        function = self.op if "generator" in self._names else self._seedable()
        return function and (function, args, kwargs | {"generator": generator})

    def _seedable(self) -> Any:
        packet = self.op.overloadpacket
        if packet in _REWRITTEN:
            return _REWRITTEN[packet]
        own = _signature(self.op)
        for name in packet.overloads():
            other = _signature(overload := getattr(packet, name))
            if other.pop("generator", None) and [*other.items()] == [*own.items()]:
                return overload
        return None


def _is_switched_on(named: dict[str, Any]) -> bool:
    return all(named.get(name) is not False for name in _SWITCHES)


def _signature(op: Any) -> dict[str, str]:
    return {each.name: str(each.type) for each in Private.read(op, Private.schema).arguments}


def _filled(method: str, *bounds: Any) -> Callable[..., Any]:
    def draw(x: Any, *given: Any, generator: Any, **keywords: Any) -> Any:
        fill = getattr(torch.empty_like(x, **keywords), method)
        return fill(*(*bounds, *given)[-2:], generator=generator)

    return draw


def _dropout(x: Any, rate: float, train: object, *, generator: Any) -> tuple[Any, Any]:
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate, generator=generator)
    return x * mask * (1 / (1 - rate) if rate < 1 else 0), mask


# In some releases these have no overload that takes a generator.
_REWRITTEN = {
    aten.rand_like: _filled("uniform_"),
    aten.randn_like: _filled("normal_"),
    aten.randint_like: _filled("random_", 0),
    aten.native_dropout: _dropout,
}


class _Operators(dict[int, Operator]):
    """By the id of the operator, whose own hash is a call into Python."""

    def of(self, op: Any) -> Operator:
        return self.setdefault(id(op), Operator(op))


OPERATORS = _Operators()


class Generators(dict[Any, Any]):
    """A generator for each type of device, seeded from the data of one JAX key."""

    def __init__(self, key: Any) -> None:
        self._key = key

    def __missing__(self, device: Any) -> Any:
        # All the bits must reach the low ones, as the CPU's generator uses only 32.
        mixed = hashlib.blake2b(repr(self._key.tolist()).encode(), digest_size=8).digest()
        self[device] = torch.Generator(device).manual_seed(int.from_bytes(mixed))
        return self[device]
