"""A declared kernel and the options of `wrap`: its arguments, its results and who calls it."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import TensorMeta
from dlpack_bridge._contracts.binding import Binding
from dlpack_bridge._contracts.signatures import signatures_of
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.declared import Kernel, as_scalar, bound, signature_of
from dlpack_bridge._loading import load
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._wrap.applied import has_shape_and_dtype
from dlpack_bridge._wrap.call import BY_KEY, Options
from dlpack_bridge._wrap.inputs import checked_inputs
from dlpack_bridge._wrap.kernels.digest import digest_of
from dlpack_bridge._wrap.kernels.gradient import Gradient

Args = tuple[Any, ...]
Results = tuple[Any, ...]  # one for each result of the kernel. An optional one may be None.
SCALARS = frozenset[type]({bool, int, float, str, type(None)})
# JAX comes first, as a tracer could be no constant of PyTorch, but a parameter can be one of JAX.
_SIDES = {"jax": "custom_call", "torch": "torch_operator"}
_ONLY_WRITABLE = Spec(writable=True)


class Shortcut(NamedTuple):
    """For plain tensors of one framework, and Python's scalars. runner.c reads it by position."""

    questions: tuple[Callable[[], object], ...]  # a yes to any means that something is watching
    # For tensors that have more than their values. None leaves the call to the whole procedure.
    with_state: Callable[[Args], Results | None]


def packed(results: Results) -> Any:
    """As a function returns them."""
    return results[0] if len(results) == 1 else results or None


class WrappedKernel:
    """Its arguments are the kernel's parameters without the results. A place is one of those."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        self.function, self.options, self.label = kernel, options, kernel.__name__
        specs = self._specs()
        is_result = [
            p.is_written and not (p.name in specs and specs[p.name]._contract.writable)
            for p in kernel.parameters
        ]
        # The kernel's own position of each argument and of each result.
        self.positions = [at for at, found in enumerate(is_result) if not found]
        self.result_positions = [at for at, found in enumerate(is_result) if found]
        self._result_bits = sum(1 << at for at in self.result_positions)
        self.parameters = [kernel.parameters[at] for at in self.positions]
        self.tensor_places = [at for at, p in enumerate(self.parameters) if p.reqs]
        self.written = [at for at, p in enumerate(self.parameters) if p.is_written]
        self._count = len(self.positions)
        self.__signature__ = signature_of(self.parameters)
        self._check_options()
        # The kernel's own terms already say that a tensor is written.
        specs = {name: spec for name, spec in specs.items() if spec != _ONLY_WRITABLE}
        self._inputs = (
            Binding(self.label, signatures_of(self), specs, trees=False) if specs else None
        )
        self.digest = digest_of(kernel, options.returns, options.vjp, options.batched, is_result)
        self.gradient = Gradient(self.label, options.vjp, self.parameters)
        self.shortcuts: dict[type, Shortcut] = {}
        runner = _native.Runner(
            kernel=kernel,
            results=self._result_bits,
            returns=options.returns,
            owner=self,
            shortcuts=self.shortcuts,
        )
        self.run, self.run_for, self.try_run = runner.run, runner.run_for, runner.try_run
        self.examples = runner.examples
        self.shortcuts[np.ndarray] = Shortcut((), self.run)
        self._sides: dict[str, Any] = {}
        self.key = os.urandom(12).hex()
        BY_KEY[self.key] = self
        for name in _SIDES.keys() & sys.modules.keys():  # a saved program may be loaded next
            with contextlib.suppress(Exception):  # only a call from that framework needs it
                self.side(name)

    def _specs(self) -> Mapping[str, Spec]:
        if self.options.inputs is None:
            return {}
        inputs, parameters = checked_inputs(self.options.inputs), self.function.parameters
        if isinstance(inputs, Spec):
            writes = inputs._contract.writable
            return {p.name: inputs for p in parameters if p.reqs and (writes or not p.is_written)}
        tensors = [p.name for p in parameters if p.reqs]
        if unknown := [name for name in inputs if name not in tensors]:
            raise TypeError(
                f"{self.label} has no tensor named {unknown[0]}; it has {', '.join(tensors)}"
            )
        return inputs

    def _result_names(self) -> str:
        return ", ".join(self.function.parameters[at].name for at in self.result_positions)

    def _check_options(self) -> None:
        options, label = self.options, self.label
        if options.device is not None:
            raise TypeError(f"{label} runs where its tensors are, so wrap takes no device for it")
        if self.result_positions and not options.returns:
            raise TypeError(
                f"{label} writes {self._result_names()}, so wrap needs returns, a function from "
                "the other arguments to examples of those; for one that is changed in place, give "
                "inputs a Spec(writable=True)"
            )
        if not self.result_positions and (options.returns or options.vjp):
            raise TypeError(f"{label} has no results, so wrap takes neither returns nor vjp for it")

    def side(self, name: str) -> Any:
        """What serves a caller in PyTorch or JAX."""
        if (found := self._sides.get(name)) is None:
            made = load(f"{__package__}.{_SIDES[name]}").side_of(self)
            found = self._sides.setdefault(name, made)
        return found

    def __call__(self, args: Args, kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != self._count:
            args = bound(self.label, self.parameters, args, kwargs)
        if self._inputs:
            args = self._met(self._inputs, args)
        if (results := self.try_run(args)) is None:
            results = self._call(args)
        return packed(results)

    def _met(self, inputs: Binding, args: Args) -> Args:
        if not (self.written and any(map(is_reference, args))):
            return tuple(inputs.meet(args, {}))
        met = inputs.meet([None if is_reference(x) else x for x in args], {})
        return tuple(x if found is None else found for x, found in zip(args, met, strict=True))

    def _call(self, args: Args) -> Results:
        """If a gradient or a trace follows one argument, the rest join it in its framework."""
        names = [None if type(x) in SCALARS else _framework_of(x) for x in args]
        of_tensors = {names[at] for at in self.tensor_places if args[at] is not None}
        for name in _SIDES:
            if name in names:
                own = [x for x, each in zip(args, names, strict=True) if each == name]
                if of_tensors == {name} or self.side(name).follows(own):
                    return self._call_in(name, args, names)
        return self.run(args)

    def _call_in(self, name: str, args: Args, names: list[str | None]) -> Results:
        side = self.side(name)
        values = [*args]
        for at, x in enumerate(args):
            try:
                if at not in self.tensor_places:
                    values[at] = x if type(x) in SCALARS or side.is_traced(x) else as_scalar(x)
                elif x is not None and names[at] != name:
                    copy = False if at in self.written else None
                    values[at] = _native.convert(x, name, narrow=self.options.narrow, copy=copy)
            except Exception as error:
                self.refuse(at, error)
        return side.call(tuple(values))  # type: ignore[no-any-return]

    def tensors_in(self, args: Sequence[Any]) -> list[Any]:
        return [x for at in self.tensor_places if (x := args[at]) is not None]

    def refuse(self, place: int, error: Exception) -> NoReturn:
        self.function.locate(error, self.positions[place])
        raise error

    def refuse_count(self, count: int) -> NoReturn:
        raise TypeError(
            f"{self.label}() writes {self._result_names()}, so returns must give "
            f"{len(self.result_positions)} examples, and gave {count}"
        )

    def blame_arguments(self, failure: Exception, args: Sequence[Any]) -> None:
        """A wrong argument is a better cause than what it made `returns` raise."""
        self.choose([self._meta_if_any(at, x) for at, x in enumerate(args)])

    def _meta_if_any(self, place: int, x: Any) -> Any:
        if x is None or place not in self.tensor_places:
            return x if type(x) in SCALARS else ...
        return TensorMeta(x.shape, x.dtype) if has_shape_and_dtype(x) else ...

    def described(self, examples: Results) -> list[TensorMeta | None]:
        metas = []
        for at, x in zip(self.result_positions, examples, strict=True):
            try:
                metas.append(None if x is None else TensorMeta(tuple(x.shape), DType(x.dtype)))
            except Exception as error:
                self.function.locate(error, at, True)
                raise
        return metas

    def choose(self, values: Sequence[Any], results: Sequence[Any] = ()) -> int:
        """The overload for these arguments and results, which are given as to `Kernel.choose`."""
        found = dict(zip(self.positions, values, strict=True))
        found |= dict(zip(self.result_positions, results, strict=False))
        every = [found.get(at, ...) for at in range(len(self.function.parameters))]
        return self.function.choose(every, self._result_bits)

    def takes_batch(self, args: Args, mapped: set[int], results: Sequence[Any]) -> bool:
        """Whether one call serves a batch, whose axis is in front at the places in `mapped`.

        `results` are those of one element. A kernel does not broadcast unless it is written to, so
        a tensor that the elements share must be one that it could not take for an element.
        """
        if not (self.options.batched and mapped <= {*self.tensor_places}) or self.written:
            return False
        size, ndim = args[min(mapped)].shape[0], args[min(mapped)].ndim
        try:
            whole = self.described(self.examples(args))
            index = self.choose([*map(self._meta_if_any, range(len(args)), args)], whole)
        except Exception:  # one element passed, so the batch axis is the cause
            return False
        parameters = self.function.overloads[index].parameters
        for at in self.tensor_places:
            has_fixed_rank = parameters[self.positions[at]].reqs.contract.shape is not None  # type: ignore[union-attr]
            if at in mapped and args[at].ndim != ndim:
                return False
            if not (at in mapped or args[at] is None or has_fixed_rank or args[at].ndim < ndim - 1):
                return False
        shapes = [each and (size, *each.shape) for each in results]
        return [each and each.shape for each in whole] == shapes


def is_reference(x: object) -> bool:
    """JAX's mutable array, which is no source."""
    return isinstance(x, getattr(sys.modules.get("jax"), "Ref", ()))


def _framework_of(x: object) -> str | None:
    if is_reference(x):
        return "jax"
    return getattr(_native.dispatch_entry(x).adapter, "name", None)
