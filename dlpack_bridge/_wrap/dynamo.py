"""A wrapped function under `torch.compile`. Loaded once the compiler is.

A function of another framework becomes one node of the graph. Whatever would not arrive as it left,
or would not do what it does eagerly, breaks the graph.
"""

# mypy: disable-error-code="untyped-decorator"

import sys
import types
import weakref
from enum import Enum
from typing import Any

import numpy as np

from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._adapters.torch.tracing import may_be_dual
from dlpack_bridge._contracts.compiling import Decision, in_graph, meet_in_graph, outside_graph
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._trees import is_tensor, tensors_in
from dlpack_bridge._wrap import torch_caller
from dlpack_bridge._wrap.arguments import Arguments, is_number
from dlpack_bridge._wrap.call import BY_KEY
from dlpack_bridge._wrap.crossing import WeakConstants
from dlpack_bridge._wrap.dynamo_packing import (
    PLAIN,
    TENSORS,
    cannot_pack,
    check_packed,
    holds_no_tensor,
    is_immutable_tensor,
    name_of,
    named,
    pack,
    unpack,
)

torch: Any = sys.modules["torch"]
_HOLD_NO_TENSOR = (*PLAIN, torch.nn.Module, types.FunctionType, types.BuiltinFunctionType, Enum)
# Before 2.9, Dynamo fails on an object that is passed to a function with a constant result.
_TAKES_OBJECTS = bool(torch.__version__ >= "2.9")
# Inductor 2.5 drops an operator whose results are unused, whatever it is told. 2.13 does not.
_KEEPS_EFFECTS = bool(torch.__version__ >= "2.13")


def _as_input(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf)
    return leaf if isinstance(leaf, (torch.Tensor, *PLAIN)) else (name_of(leaf, id(leaf)),)


def _from_input(x: Any) -> Any:
    """A function of another framework takes no symbol, so each number is compiled for."""
    for symbol, number in (torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool):
        if isinstance(x, symbol):
            return number(x)
    if not isinstance(x, tuple):
        return x
    found = named(x[0])
    return found() if isinstance(found, weakref.ref) and is_immutable_tensor(found()) else found


def _without_constants(wrapped: Any, treedef: Any, leaves: list[Any], arguments: Any) -> None:
    """Gives `arguments` a structure that holds no JAX array, as a class of the user's would."""
    stand_ins = {id(x): np.float32(0) for x in leaves if is_immutable_tensor(x)}
    args, kwargs = unpack(treedef, (stand_ins.get(id(x), x) for x in leaves))
    arguments.structure = Arguments(args, kwargs, wrapped.traced_arguments).structure


def _staged(wrapped: Any, arguments: Any) -> tuple[Any, Any]:
    """The crossing and the `Applied` of a node."""
    with Private.outside_modes():
        wrapped.callee  # noqa: B018 - it may make tensors as it loads, and those must be real
    crossing, applied = wrapped.crossing(arguments, torch_caller)
    crossing.is_staged = applied.is_traced = True
    if not all(map(is_number, arguments.constants)):
        crossing.constants = WeakConstants(arguments.constants, crossing.converted_constants)
        if crossing.vjp:
            crossing.vjp.constants = crossing.constants
    return crossing, applied


def _decide_to_call(key: str, treedef: Any, inputs: Any) -> Decision:
    """The answer is the results' treedef, and each leaf's index among the outputs, or its name."""
    wrapped, leaves = BY_KEY[key], [*map(_from_input, inputs)]
    args, kwargs = unpack(treedef, iter(leaves))
    check_packed((args, kwargs), tensors_in((args, kwargs)))
    for x in filter(is_tensor, leaves):
        if not (torch.is_tensor(x) or is_immutable_tensor(x)):
            raise TypeError(f"a graph would not see a change to a {type(x).__name__}")
    arguments = wrapped.arguments_of(args, kwargs)
    if not (arguments.tensors and torch.is_tensor(arguments.tensors[0])):
        raise TypeError("the caller is not PyTorch, as the first tensor is not its own")
    if may_be_dual(arguments.tensors):
        raise TypeError("a graph cannot follow this call in forward mode")
    if any(map(is_immutable_tensor, leaves)):
        _without_constants(wrapped, treedef, leaves, arguments)
    crossing, applied = _staged(wrapped, arguments)
    positions = {id(x): at for at, x in enumerate(leaves)}
    used = [positions[id(x)] for x in arguments.tensors]

    def run(inputs: Any) -> Any:
        return torch_caller.call(crossing, [inputs[at] for at in used])

    outputs = run(inputs)
    if not outputs and torch_caller.records_gradient(arguments.tensors):
        applied.refuse_number()
    if not (outputs or arguments.written or _KEEPS_EFFECTS):
        raise TypeError("it returns no tensor; declare what it writes with Spec(writable=True)")
    treedef, leaves = check_packed(applied.unflatten(outputs), outputs)
    positions = {id(x): at for at, x in enumerate(outputs)}
    sources = tuple(positions[id(x)] if id(x) in positions else name_of(x) for x in leaves)
    return Decision(outputs, run, (treedef, sources))


def _call_other_framework(key: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str | None]:
    """The result, or a reason to break the graph."""
    leaves: list[Any] = []
    refusals: list[str] = []
    treedef = pack((args, kwargs), leaves, refusals)
    if refusals:
        return None, refusals[0]
    if not (_TAKES_OBJECTS or all(isinstance(x, (*TENSORS, *PLAIN)) for x in leaves)):
        return None, "an object as an argument needs PyTorch 2.9"
    tensors = [x for x in leaves if isinstance(x, TENSORS)]
    if tensors and isinstance(tensors[0], np.ndarray):
        return None, "the first tensor is not PyTorch's"
    inputs = [_as_input(x) for x in leaves]
    outputs, answer, error = in_graph(_decide_to_call, (key, treedef), inputs)
    if error is not None:
        return None, f"{error[0]}: {error[1]}"
    leaves = [named(at) if isinstance(at, str) else outputs[at] for at in answer[1]]
    return unpack(answer[0], iter(leaves)), None


def _meet_inputs(
    inputs: Any, values: list[Any], keywords: tuple[str, ...], copies: list[Any]
) -> str | None:
    """Changes a PyTorch function's arguments in place, or returns a reason to break the graph.

    Each container that it makes is added to `copies`, with its treedef and its leaves.
    """
    refusals: list[str] = []
    groups: list[list[Any]] = [[] for _ in values]
    treedefs = [pack(value, groups[at], refusals) for at, value in enumerate(values)]
    if refusals:
        return refusals[0]
    for leaves in groups:
        for x in leaves:
            if isinstance(x, np.ndarray):
                return "a NumPy array must be converted for the function"
            if isinstance(x, (torch.Tensor, *_HOLD_NO_TENSOR)):
                continue
            if not (_TAKES_OBJECTS and holds_no_tensor(x)):
                return cannot_pack(type(x))  # type: ignore[no-any-return]
    if inputs is None:
        return None
    changed, reason = meet_in_graph(inputs.key, keywords, groups)
    for at in range(len(values)):
        if at in changed:
            values[at] = unpack(treedefs[at], iter(groups[at]))
            if treedefs[at] is not None:
                copies.append((values[at], treedefs[at], groups[at]))
    return reason  # type: ignore[no-any-return]


def _refuse_lost_changes(copies: list[Any], result: Any) -> None:
    """Dynamo answers an exception by running the call as usual, where a change is passed on."""
    returned = [result, *result] if isinstance(result, (tuple, list)) else [result]
    for container, treedef, before in copies:
        after: list[Any] = []
        is_same = pack(container, after, []) == treedef and all(
            [x is y or (isinstance(x, PLAIN) and x == y) for x, y in zip(before, after)]  # noqa: B905, C419
        )
        if not (is_same or any([x is container for x in returned])):  # noqa: C419
            raise BridgeError("the function changed the copy of a container. Return the container")


@torch.compiler.assume_constant_result
def _reason_to_stay_outside(key: str) -> str | None:
    wrapped = BY_KEY[key]
    if wrapped.name == "torch" and (wrapped.options.device is not None or wrapped.options.vjp):
        return "a PyTorch function that is wrapped with device= or vjp= is not traced"
    if not wrapped.knows_shapes:
        return f"outside_the_graph_for_want_of_returns: give wrap returns= for {wrapped.label}()"
    return None


def call_while_compiling(key: str, wrapped: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A PyTorch function is traced like any other. One of another framework becomes one node."""
    is_traced = torch.compiler.is_dynamo_compiling()  # not if it has given up on this frame
    reason = _reason_to_stay_outside(key) if is_traced else "not compiling"
    if reason is None and wrapped.name == "torch":
        values, keywords = [*args, *kwargs.values()], tuple(kwargs.keys())
        copies: list[Any] = []
        reason = _meet_inputs(wrapped.inputs, values, keywords, copies)
        if reason is None:
            by_name = {name: values[len(args) + at] for at, name in enumerate(keywords)}
            result = wrapped.function(*values[: len(args)], **by_name)
            _refuse_lost_changes(copies, result)
            return result
    elif reason is None:
        result, reason = _call_other_framework(key, args, kwargs)
        if reason is None:
            return result
    return outside_graph(reason, wrapped, args, kwargs)
