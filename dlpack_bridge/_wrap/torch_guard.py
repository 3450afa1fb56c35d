"""Holds a PyTorch function to the rules of a trace, operator by operator. Loaded once PyTorch is.

Each storage that a guard meets gets a `Mark`, which says which run made it, and whether from that
run's inputs. Views share a storage, and a mark lives as long as its storage, so there is no table.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dlpack_bridge._adapters.torch.dynamo import COMPILER, Suspension
from dlpack_bridge._adapters.torch.operations import raw_bytes
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._trees import TreeDef
from dlpack_bridge._wrap.callee import NO_DIGEST, Callee, Digest, ImpurityError, Tensors, checksum
from dlpack_bridge._wrap.torch_schemas import OPERATORS, Generators, Operator, tensors_of

torch: Any = sys.modules["torch"]
_Tensor = torch.Tensor
# `with mode` also sets global flags, which two threads can leave set for good.
_push, _pop, _depth = Private.push_mode, Private.pop_mode, Private.mode_count
_MARK = "dlpack_bridge_mark"
_PLAIN = frozenset({_Tensor, torch.nn.Parameter})
_is_inferring = torch.is_inference_mode_enabled
_SCALARS = frozenset({bool, int, float, complex, str, type(None), torch.dtype, torch.memory_format})
_serial_numbers = itertools.count()
_suspension = Suspension()

# The run that may write it, or None; whether it depends on that run's inputs; and a digest of
# how it was made, if one has been needed.
Mark = tuple[object, bool, int | None]
_OUTSIDE: Mark = None, False, None


def home_of(x: Any) -> Any:
    try:
        return x.untyped_storage()
    except (NotImplementedError, RuntimeError):  # a sparse tensor has none
        return x


def mark_of(x: Any) -> Mark:
    return getattr(home_of(x), _MARK, _OUTSIDE)


def set_mark(x: Any, mark: Mark) -> None:
    setattr(home_of(x), _MARK, mark)


_Base: Any = Private.DispatchMode or object


class Mode(_Base):  # type: ignore[misc]
    """A dispatch mode that is on for one call, in this thread alone."""

    supports_higher_order_operators = True

    label: str
    _run: object

    def new_run(self) -> object:
        """A run inside another is a part of that one, which goes on to use its tensors."""
        outer = _depth() and Private.current_mode()
        return outer._run if isinstance(outer, Mode) else object()

    def on(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if _depth():  # an outer guard would refuse the generator of this one's key
            with Private.outside_modes():
                return self.on(function, args, kwargs)
        if has_compiler := COMPILER in sys.modules:
            _suspension.begin()  # so that the guard sees each operator
        _push(self)
        try:
            return function(*args, **kwargs)
        finally:
            _pop(None)
            if has_compiler:
                _suspension.end()

    def decomposed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """In inference mode a composite operator arrives whole, and hides the ones that it runs."""
        if not _is_inferring():
            return NotImplemented
        _push(self)
        try:
            return op.decompose(*args, **kwargs)
        finally:
            _pop(None)

    def cannot_write(self, facts: Operator) -> ImpurityError:
        return ImpurityError(
            f"{self.label}() writes, by {facts.name}, a tensor that is not its argument and that "
            "it did not make, such as a module's buffer. JAX may run it any number of times, so "
            "pass that tensor in, as with torch.func.functional_call, and return it"
        )


# Otherwise each subclass's method is hidden from Dynamo, which is slow, and not needed here.
setattr(Mode, Private.hides_from_dynamo, classmethod(lambda cls: False))


class Guard(Mode):
    """One run of the function. Without `checks`, it only redirects random numbers to the key."""

    _execute: Any = None  # a subclass may run the operators in its own way
    _nbytes = 0
    _lent: Sequence[Any] = ()  # the storages of inputs that it has promised not to write

    def __init__(
        self, callee: Callee, constants: Tensors, key: Any, checks: bool, digests: bool
    ) -> None:
        self.label, self._may_write, self._constants = callee.label, callee.may_write, constants
        self._generators = None if key is None else Generators(key)
        self._checks, self._digests = checks, digests
        self._run = self.new_run()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._checks:
            is_flat = not kwargs and _PLAIN.issuperset(map(type, args))
            inputs = args if is_flat else TreeDef(str).add(dict(enumerate(args)) | kwargs)
            constants = {*map(id, self._constants)} if self._constants else ()
            for at, x in enumerate(inputs):
                if self._may_write or id(x) not in constants:
                    setattr(home_of(x), _MARK, (self._run, id(x) not in constants, at))
            if not self._may_write:
                self._lent = [*map(home_of, inputs)]
        return self.on(function, args, kwargs)

    def digest_of(self, results: Tensors) -> Digest:
        if not self._checks:
            return NO_DIGEST
        parts: list[Any] = []
        self._read(results, parts)
        return Digest(hash(tuple(parts)), self._nbytes) if self._digests else NO_DIGEST

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        facts = OPERATORS.get(id(op)) or OPERATORS.of(op)
        # A view shares its storage's mark, and is checked where it is used.
        if facts.is_view and type(args[0]) in _PLAIN and not (self._execute or _is_inferring()):
            return facts.function(*args, **kwargs) if kwargs else facts.function(*args)
        function, written, is_derived, parts = facts.function, (), False, [facts.name]
        operands, kwargs = (*args, *kwargs.values()) if kwargs else args, kwargs or {}
        if not facts.is_plain:
            if (result := self.decomposed(op, args, kwargs)) is not NotImplemented:
                return result
            named = facts.named(args, kwargs)
            if self._checks:
                written = self._writable(facts, named)
            if is_derived := facts.draws(named):
                function, args, kwargs = self._seeded(facts, named, args, kwargs)
            if facts.takes_in and self._checks:
                set_mark(args[0], (self._run, False, _checksum(args[0]) if self._digests else None))
            if facts.is_factory:
                parts.append(operands[0].shape)
                operands = operands[1:]
        if not self._checks:
            return function(*args, **kwargs)
        is_derived |= self._read(operands, parts)
        if self._execute:
            result = self._execute(facts, is_derived, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        mark = self._run, is_derived, hash(tuple(parts)) if self._digests else None
        for x in (result,) if type(result) is _Tensor else tensors_of(result):
            if not hasattr(home := home_of(x), _MARK):  # otherwise it is a view of an operand
                setattr(home, _MARK, mark)
        for x in written:
            setattr(home_of(x), _MARK, mark)
        return result

    def _read(self, operands: Any, parts: list[Any]) -> bool:
        """Whether any depends on the inputs. Adds to `parts` what a digest needs of each."""
        is_derived = False
        for x in operands:
            if type(x) in _SCALARS or (type(x) is list and x and type(x[0]) is int):
                parts.append(repr(x))  # as the hash of a NaN varies, and -1 has that of -2
            elif type(x) in _PLAIN or isinstance(x, _Tensor):
                mark = getattr(home := home_of(x), _MARK, _OUTSIDE)
                if not mark[1]:
                    mark = self._constant(x, home, mark, parts)
                elif mark[0] is self._run:
                    is_derived = True
                else:
                    raise ImpurityError(
                        f"{self.label}() uses a tensor that was computed from the inputs of an "
                        "earlier run, as a cache or a running total does. JAX may run it any "
                        "number of times, so pass that state in as an argument, and return it"
                    )
                if self._digests:
                    self._nbytes += x.numel() * x.element_size()
                    parts += mark[2], x.shape, home is x or (x.storage_offset(), x.stride())
            elif isinstance(x, list | tuple):
                is_derived |= self._read(x, parts)
        return is_derived

    def _constant(self, x: Any, home: Any, mark: Mark, parts: list[Any]) -> Mark:
        """A table that is built on first use has the same digest in that run and in later ones."""
        if mark is _OUTSIDE and torch.nn.parameter.is_lazy(x):
            raise ImpurityError(
                f"{self.label}() uses a lazy module that has no parameters yet; call it once "
                "outside the trace"
            )
        if mark is _OUTSIDE or (self._digests and mark[2] is None):
            setattr(home, _MARK, mark := (mark[0], False, self._first_digest(x)))
        if self._digests and not x.is_inference():
            parts.append(getattr(x, Private.version, None))
        return mark

    def _first_digest(self, x: Any) -> int | None:
        """Another library may lend the same values anew in each run, so those count."""
        if not self._digests:
            return None
        is_lent = (home := home_of(x)) is not x and not home.resizable()
        return _checksum(x) if is_lent else next(_serial_numbers)

    def _writable(self, facts: Operator, named: dict[str, Any]) -> Any:
        written = facts.written(named)
        for home in map(home_of, written):
            if any(home is each for each in self._lent):
                raise ImpurityError(
                    f"{self.label}() writes an argument, by {facts.name}; drop assume_no_writes"
                )
            if getattr(home, _MARK, _OUTSIDE)[0] is not self._run:
                raise self.cannot_write(facts)
        return written

    def _seeded(self, facts: Operator, named: dict[str, Any], args: Any, kwargs: Any) -> Any:
        if named.get("generator") is not None:
            if not self._checks:
                return facts.op, args, kwargs
            raise ImpurityError(
                f"{self.label}() draws random numbers from a generator of its own, by "
                f"{facts.name}. JAX may run it any number of times, so drop generator=, and call "
                "it as wrapped.with_key(key)(...)"
            )
        if self._generators is None:
            raise ImpurityError(
                f"{self.label}() draws random numbers, by {facts.name}, and JAX may run it any "
                "number of times. Call it as wrapped.with_key(key)(...) with a JAX key, or call "
                "eval() on a module that has dropout"
            )
        devices = [named.get("device"), *(x.device for x in tensors_of(args))]
        generator = self._generators[next((each.type for each in devices if each), "cpu")]
        if (call := facts.with_generator(args, kwargs, generator)) is None:
            raise ImpurityError(
                f"{self.label}() draws random numbers by {facts.name}, which takes no generator "
                "and so no key. For attention, choose SDPBackend.MATH with sdpa_kernel; for a "
                "recurrent layer, apply dropout between separate layers"
            )
        return call


def _checksum(x: Any) -> int:
    return 0 if x.is_meta else checksum(raw_bytes(x).cpu().numpy())
