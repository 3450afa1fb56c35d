"""ExecuTorch programs that take tensors in any layout, from any framework."""

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any

from dlpack_bridge._convert.requirements import READING, check_copy_argument
from dlpack_bridge._model.errors import BridgeError, located
from dlpack_bridge._model.layout import Layout
from dlpack_bridge.integrations._bundles import Case, read_bundle, write_bundle
from dlpack_bridge.integrations._ports import at_each_port, normalise_all, port_for
from dlpack_bridge.integrations._pte import label
from dlpack_bridge.integrations._pte_runtime import Runtime
from dlpack_bridge.integrations._verification import mismatches

__all__ = ["Method", "Program", "load"]

_MinShapes = tuple[tuple[int, ...] | None, ...]
_FAILURES_SHOWN = 10


class Method:
    """One method of a `Program`, made by `Program.method`. Call it as you would `forward`.

    Examples
    --------
    >>> (y,) = load("model.pte").method("forward")(numpy.ones((2, 3), "float32"))
    """

    def __init__(
        self, runtime: Runtime, name: str, copy: bool | None, min_shapes: _MinShapes | None
    ) -> None:
        inputs, outputs, _, has_delegate, problem = runtime.signatures[name]
        self._runtime, self._label, self._copy = runtime, label(name), copy
        if problem:
            raise BridgeError(f"cannot run {self._label} of {runtime.path}: {problem}")
        if min_shapes is not None and len(min_shapes) != len(inputs):
            raise ValueError(
                f"found {len(min_shapes)} minimum shape(s), needed a shape or None for each of "
                f"the {len(inputs)} input(s) of {self._label}"
            )
        self._inputs = [
            port_for(declared, is_input=True, min_shape=least, delegated=has_delegate)
            for declared, least in zip(inputs, min_shapes or [None] * len(inputs), strict=True)
        ]
        self._outputs = [port_for(declared, is_input=False) for declared in outputs]
        self._method = runtime.load_method(name)

    @property
    def input_layouts(self) -> tuple[Layout | None, ...]:
        """Each input's declared layout, at its largest if it is dynamic. None for a non-tensor."""
        return tuple(port.layout for port in self._inputs)

    @property
    def output_layouts(self) -> tuple[Layout | None, ...]:
        """Each output's declared layout, as in `input_layouts`."""
        return tuple(port.layout for port in self._outputs)

    def __call__(self, *inputs: object, copy: bool | None = None) -> list[Any]:
        """Run the method.

        Parameters
        ----------
        *inputs, copy
            As in `Program.forward`.
        """
        check_copy_argument(copy)
        return self._run(inputs, self._copy if copy is None else copy)

    def _run(self, inputs: Sequence[object], copy: bool | None) -> list[Any]:
        where = f"{self._label} input"
        values = normalise_all(self._inputs, inputs, copy, where)
        arguments = at_each_port(lambda port, x: port.for_runtime(x), self._inputs, values, where)
        try:
            outputs = self._runtime.execute(self._method, arguments)
        except RuntimeError as error:
            shapes = [getattr(x, "shape", x) for x in values]
            raise RuntimeError(
                f"ExecuTorch failed in {self._label} of {self._runtime.path} on inputs {shapes} "
                f"({error}); its log on stderr names the operator"
            ) from error
        return [
            y if port.layout is None else READING.convert(y)
            for port, y in zip(self._outputs, outputs, strict=True)
        ]

    def _case(self, number: int, case: object, copy: bool | None) -> Case:
        if not isinstance(case, tuple | list) or len(case) != 2:
            raise TypeError(f"case {number} must be a pair: (inputs, expected outputs)")
        inputs, outputs = (side if isinstance(side, tuple | list) else [side] for side in case)
        return Case(
            normalise_all(self._inputs, inputs, copy, f"case {number} input"),
            normalise_all(self._outputs, outputs, copy, f"case {number} expected output"),
        )

    def __repr__(self) -> str:
        return f"<ExecuTorch method {self._label} of {self._runtime.path}>"


class Program:
    """A loaded .pte file, made by `load`. It may be called from several threads.

    Examples
    --------
    >>> load("model.pte").method_names
    ('forward',)
    """

    def __init__(self, runtime: Runtime, copy: bool | None) -> None:
        self._runtime, self._copy = runtime, copy
        self._methods: dict[str, Method] = {}

    @property
    def method_names(self) -> tuple[str, ...]:
        """The names that `method` takes."""
        return tuple(self._runtime.signatures)

    def method(
        self, name: str, *, min_shapes: Iterable[Sequence[int] | None] | None = None
    ) -> Method:
        """The method of this name, which is loaded on first use.

        Parameters
        ----------
        name
            One of `method_names`.
        min_shapes
            The smallest shape, or None, for each input, as a .pte file records only the largest.
            From then on the program enforces it too. Until then, a method with a delegate, such as
            XNNPACK, takes only the largest shape.

        Examples
        --------
        >>> load("model.pte").method("forward").input_layouts
        (Layout(shape=(2, 3), strides=(3, 1)),)
        """
        if min_shapes is None and name in self._methods:
            return self._methods[name]
        if name not in self._runtime.signatures:
            raise ValueError(
                f"{self._runtime.path} has no method {name!r}; it has {self.method_names}"
            )
        least = None if min_shapes is None else tuple(map(_parse_min_shape, min_shapes))
        method = self._methods[name] = Method(self._runtime, name, self._copy, least)
        return method

    def forward(self, *inputs: object, copy: bool | None = None) -> list[Any]:
        """Run the method "forward", with each input brought to its declared dim order.

        Returns a list of `Tensor`s that own their memory; a number or None stays as it is.

        Parameters
        ----------
        *inputs
            Tensors of any framework, numbers or None, in the order of the export.
        copy
            If given, it replaces that of `load` for this call.

        Examples
        --------
        >>> (y,) = load("model.pte").forward(numpy.ones((2, 3), "float32"), copy=False)
        """
        return self.method("forward")(*inputs, copy=copy)

    def save_cases(
        self,
        path: str | os.PathLike[str],
        cases: Iterable[tuple[object, object]],
        *,
        method: str = "forward",
    ) -> None:
        """Write a test bundle, with each tensor in its declared dim order. Nothing is run.

        Parameters
        ----------
        path, method
            The file to write, and the method that it tests.
        cases
            Pairs of inputs and expected outputs. Each half is a tuple or list, or else one value.

        Examples
        --------
        >>> x = numpy.ones((2, 3), "float32")
        >>> load("model.pte").save_cases("cases.safetensors", [(x, -x)])
        """
        target = self.method(method)
        copy = None if isinstance(cases, Sequence) else True  # an iterator may reuse its buffers
        checked = [target._case(number, case, copy) for number, case in enumerate(cases)]
        if not checked or all(value is None for value in checked[0].outputs):
            raise ValueError("a bundle needs at least one case with an expected value")
        write_bundle(path, method, checked)

    def verify(
        self,
        path: str | os.PathLike[str],
        *,
        rtol: float | None = None,
        atol: float | None = None,
        equal_nan: bool = False,
    ) -> None:
        """Run a bundle's cases in order, and raise `AssertionError` if any output differs.

        Parameters
        ----------
        path
            A file from `save_cases`.
        rtol, atol, equal_nan
            As in `testing.assert_close`, which compares the values whatever their layouts.

        Examples
        --------
        >>> program, x = load("model.pte"), numpy.ones((2, 3), "float32")
        >>> program.save_cases("cases.safetensors", [(x, -x)])
        >>> program.verify("cases.safetensors")
        """
        name, cases = read_bundle(path)
        method, failures = self.method(name), []
        for number, (inputs, expected) in enumerate(cases):
            try:
                actual = method._run(inputs, None)
            except Exception as error:
                located(error, f"case {number} of {os.fsdecode(path)}")
                raise
            if faults := list(mismatches(actual, expected, rtol, atol, equal_nan)):
                failures.append("\n".join(f"case {number}, {fault}" for fault in faults))
        if failures:
            summary = (
                f"{label(name)} of {self._runtime.path} fails {len(failures)} of the {len(cases)} "
                f"case(s) in {os.fsdecode(path)}"
            )
            raise AssertionError("\n".join([summary, *failures[:_FAILURES_SHOWN]]))

    def __repr__(self) -> str:
        methods = ", ".join(map(label, self.method_names))
        return f"<ExecuTorch program {self._runtime.path} with {methods}>"


def _parse_min_shape(shape: Sequence[int] | None) -> tuple[int, ...] | None:
    if shape is not None and not isinstance(shape, Sequence):
        raise TypeError(f"min_shapes has a shape or None for each input, found {shape!r}")
    return None if shape is None else tuple(map(operator.index, shape))


def load(path: str | os.PathLike[str], *, copy: bool | None = None) -> Program:
    """Load a .pte file.

    Parameters
    ----------
    path
        The file, which is read at once.
    copy
        As in `convert`. With False, an input in another layout is a `CopyRequiredError`.

    Examples
    --------
    >>> (y,) = load("model.pte").forward(numpy.ones((3, 2), "float32").T)
    """
    check_copy_argument(copy)
    return Program(Runtime(os.fsdecode(path)), copy)
