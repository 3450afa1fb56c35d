"""ONNX Runtime sessions that read and write tensors in any layout, from any framework."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.onnxruntime import ADAPTER, outputs_of
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.copyto import DESTINATION
from dlpack_bridge._convert.execute import execute
from dlpack_bridge._convert.requirements import AS_IT_IS, Requirements, check_copy_argument
from dlpack_bridge._model.dtype import DType, scalar_types
from dlpack_bridge._model.errors import DTypeError, LayoutError, copy_required, located
from dlpack_bridge._model.host_copy import copy_on_host
from dlpack_bridge._native import Tensor, copyto, share_an_element, tell_of_write
from dlpack_bridge.integrations._operands import check_on_host, element_alignment, host_input

__all__ = ["run"]

_MAPPINGS = dict, Mapping  # the first is much quicker to test
_DTYPES = {f"tensor({name.replace('_', '')})": dtype for name, dtype in scalar_types().items()} | {
    "tensor(float)": DType("float32"),
    "tensor(double)": DType("float64"),
    "tensor(float4e2m1)": DType("float4_e2m1fn"),
    "tensor(float8e8m0)": DType("float8_e8m0fnu"),
}


def _port(node: Any) -> Spec | str:
    """The Spec of a tensor that can be bound in place, or the type's name if DLPack lacks it."""
    kind: str = node.type
    dtype = _DTYPES.get(kind[9:-1] if kind.startswith("optional(") else kind)
    if dtype is None:
        return kind
    # An empty shape stands for both a scalar and an unknown rank.
    shape = [n if isinstance(n, int) and n >= 0 else None for n in node.shape] or None
    return Spec("C", dtype=dtype, shape=shape, align=element_alignment(dtype))


class _Signature:
    def __init__(self, session: Any) -> None:
        inputs = session.get_inputs()
        self.required = {node.name for node in inputs if not node.type.startswith("optional(")}
        self.inputs = {n.name: _port(n) for n in (*inputs, *session.get_overridable_initializers())}
        self.outputs = {node.name: _port(node) for node in session.get_outputs()}


_signatures: weakref.WeakKeyDictionary[Any, _Signature] = weakref.WeakKeyDictionary()


def _signature_of(session: Any) -> _Signature:
    if not hasattr(session, "io_binding"):
        raise TypeError(f"expected an onnxruntime.InferenceSession, found {type(session).__name__}")
    if (signature := _signatures.get(session)) is None:
        signature = _signatures[session] = _Signature(session)
    return signature


def _find(ports: dict[str, Spec | str], name: str) -> Spec:
    port = ports.get(name)
    if port is None:
        raise ValueError(f"the model has none of this name; it has {list(ports)}")
    if isinstance(port, str):
        raise DTypeError(f"it is a {port}, which DLPack cannot carry; use session.run")
    return port


def _destination(x: object, port: Spec, earlier: dict[str, Tensor]) -> Tensor:
    """Import the tensor that is to receive an output. A copy can fill it in any layout."""
    imported = DESTINATION.import_source(x)
    if port._requirements.find_mismatches(imported) & _native.MISMATCH_CONTRACT:
        raise port._requirements.contract.mismatch(imported)
    tensor: Tensor = execute(imported, DESTINATION)
    check_on_host(tensor)
    for name, other in earlier.items():
        if share_an_element(tensor, other):
            raise LayoutError(f"it shares memory with output {name!r}; give each its own")
    return tensor


def _is_rebound(x: object) -> bool:
    """Whether a write gives it new memory, as in MLX, instead of changing what it has."""
    return _native.dispatch_entry(x).source.rebind is not None


def _why_not_in_place(
    x: object, tensor: Tensor, port: Spec, inputs: dict[str, Tensor]
) -> str | None:
    if mismatch := port._requirements.contract.mismatch(tensor):
        return str(mismatch)
    if _is_rebound(x):
        return "other arrays of its framework may share its memory"
    for name, other in inputs.items():
        if share_an_element(tensor, other):
            return f"it shares memory with input {name!r}, which the model may still be reading"
    return None


@functools.cache
def _in_place() -> Requirements:
    """Makes an `OrtValue` without a copy, even of read-only memory or bools other than 0 and 1."""
    return Requirements(AS_IT_IS.options, ADAPTER._target)


def _deliver(
    results: dict[str, Tensor],
    staged: dict[str, Tensor],
    inputs: dict[str, Tensor],
    given: Mapping[str, object],
) -> None:
    """Copy into the destinations that were not bound, all of them or none."""
    for name, destination in staged.items():
        if results[name].shape != destination.shape:
            raise LayoutError(
                f"output {name!r}: found shape {destination.shape}, "
                f"needed shape {results[name].shape}"
            )
    for name in results.keys() & inputs.keys():
        results[name] = copy_on_host(results[name], reason="the model returned an input itself")
    for name, destination in staged.items():
        copyto(given[name] if _is_rebound(given[name]) else destination, results[name])


def run(
    session: Any,
    inputs: Mapping[str, object],
    outputs: Mapping[str, object] | Iterable[str] | None = None,
    *,
    copy: bool | None = None,
    run_options: Any = None,
) -> dict[str, Tensor]:
    """Run an `InferenceSession` on host tensors, binding each in place if it is row-major.

    Parameters
    ----------
    session, run_options
        ONNX Runtime's own objects.
    inputs
        Maps each input's name to a tensor.
    outputs
        The names of the results (all, by default), or a mapping of each name to the tensor that
        receives it, or to None for new memory.
    copy
        With False, a tensor that would be copied is a `CopyRequiredError` before the model runs.

    Examples
    --------
    >>> import onnx.parser, onnxruntime
    >>> model = onnx.parser.parse_model(
    ...     '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) { y = Neg(x) }'
    ... )
    >>> session = onnxruntime.InferenceSession(model.SerializeToString())
    >>> numpy.asarray(run(session, {"x": numpy.float32([1, 2])[::-1]})["y"]).tolist()
    [-2.0, -1.0]
    """
    check_copy_argument(copy)
    signature = _signature_of(session)
    if not isinstance(inputs, _MAPPINGS):
        raise TypeError(f"inputs must map names to tensors, found {type(inputs).__name__}")
    if isinstance(outputs, str):
        raise TypeError(f"outputs is a list of names or a mapping; pass [{outputs!r}]")
    if outputs is None or not isinstance(outputs, _MAPPINGS):
        outputs = dict.fromkeys(signature.outputs if outputs is None else outputs)
    if not outputs:
        raise ValueError(f"no output was asked for; the model has {list(signature.outputs)}")

    binding = session.io_binding()
    bound: dict[str, Tensor] = {}
    destinations: dict[str, Tensor] = {}
    staged: dict[str, Tensor] = {}
    side = "input"
    try:
        for name, x in inputs.items():
            spec = _find(signature.inputs, name)
            bound[name] = spec.require(host_input(x, copy), copy=copy)
            binding.bind_ortvalue_input(name, _in_place().convert(bound[name]))
        side = "output"
        for name, x in outputs.items():
            port = _find(signature.outputs, name)
            if x is not None:
                tensor = destinations[name] = _destination(x, port, destinations)
                reason = _why_not_in_place(x, tensor, port, bound)
                if reason and copy is False:
                    raise copy_required([reason])
                if not (reason or copy or name in bound):
                    binding.bind_ortvalue_output(name, _in_place().convert(tensor))
                    continue
                staged[name] = tensor
            binding.bind_output(name)
    except Exception as error:
        located(error, f"{side} {name!r}")
        raise
    if missing := signature.required - bound.keys():
        raise ValueError(f"the model also needs the inputs {sorted(missing)}")

    session.run_with_iobinding(binding, run_options)
    results = dict(zip(outputs, map(_native.from_dlpack, outputs_of(binding)), strict=True))
    _deliver(results, staged, bound, outputs)
    for name in destinations:
        tell_of_write(outputs[name])
        if _is_rebound(outputs[name]):
            destinations[name] = _native.from_dlpack(outputs[name])
    return results | destinations
