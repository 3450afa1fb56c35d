"""Running our ordinary code from inside `torch.compile`. Loaded once the compiler is.

Dynamo, the compiler's front end, traces Python and cannot enter our extension. So it traces none of
our rules. `in_graph` adds one node to its graph instead. Dynamo runs each new node on fake tensors,
and in that run our ordinary code checks the arguments and decides what the node will do.
"""

# mypy: disable-error-code="untyped-decorator"

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dlpack_bridge._model import errors

torch: Any = sys.modules["torch"]


class Decision(NamedTuple):
    """What the first run of a node found."""

    outputs: Sequence[Any] = ()  # the tensors that it computed
    run: Callable[[Any], Sequence[Any]] = lambda inputs: ()  # computes them in each later run
    answer: Any = None  # a constant for the traced code
    error: tuple[str, str] | None = None  # the name of the exception's class, and its message


# A function to make the decision, and then that decision. Nothing says when a graph has gone.
_nodes: dict[str, Callable[[Any], Decision] | Decision] = {}


@torch.compiler.assume_constant_result
def _new_node(decide: Callable[..., Decision], constants: tuple[Any, ...]) -> str:
    """No name is used twice, even by another process, so no cache has an old graph for it."""
    name = os.urandom(12).hex()
    _nodes[name] = functools.partial(decide, *constants)
    return name


@torch.compiler.allow_in_graph
def _run_node(name: str, inputs: Any) -> tuple[Any, ...]:
    """Back ends run it again, on their own fake tensors or on the real ones."""
    node = _nodes[name]
    if isinstance(node, Decision):
        return tuple(node.run(inputs))
    try:
        decision = node(inputs)
    except Exception as error:  # Dynamo would turn it into an error of its own
        decision = Decision(error=(type(error).__name__, str(error)))
    _nodes[name] = decision._replace(outputs=())
    return tuple(decision.outputs)


@torch.compiler.assume_constant_result
def _outcome_of(name: str) -> Any:
    decision: Any = _nodes[name]
    return decision.answer, decision.error


def in_graph(decide: Callable[..., Decision], constants: tuple[Any, ...], inputs: Any) -> Any:
    """Calls `decide(*constants, inputs)` on fake tensors. Returns its outputs, answer and error."""
    if not torch.compiler.is_dynamo_compiling():  # it has given up on this frame
        return (), None, ("RuntimeError", "not compiling")
    name = _new_node(decide, constants)
    # A tensor subclass would otherwise intercept the node, and give its class to every output.
    with torch.DisableTorchFunctionSubclass():
        outputs = _run_node(name, inputs)
    answer, error = _outcome_of(name)
    return outputs, answer, error


@torch.compiler.disable
def _call_eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@torch.compiler.assume_constant_result
def _announce(reason: str) -> None:
    """Under `fullgraph=True`, Dynamo's error gives only the name of the function that it met."""
    _call_eagerly.__qualname__ = reason


def outside_graph(reason: str, function: Callable[..., Any], *args: Any) -> Any:
    """Breaks the graph, and calls the function as if nothing were being compiled."""
    _announce(reason)
    return _call_eagerly(function, *args)


@torch.compiler.assume_constant_result
def _is_ours(name: str) -> bool:
    return issubclass(getattr(errors, name, object), errors.BridgeError)


def _decide_to_meet(key: str, keywords: tuple[str, ...], groups: Any) -> Decision:
    """The answer says which leaves of which groups are replaced by the outputs."""
    from dlpack_bridge._contracts.binding import BINDINGS

    binding, count = BINDINGS[key], len(groups) - len(keywords)

    def met(groups: Any) -> list[Any]:
        values = [tuple(group) if binding.trees else group[0] for group in groups]
        args, kwargs = values[:count], dict(zip(keywords, values[count:], strict=True))
        values = [*binding.meet(args, kwargs), *kwargs.values()]
        return values if binding.trees else [[x] for x in values]

    first = met(groups)
    changed = tuple(
        (group, at)
        for group, leaves in enumerate(groups)
        for at, x in enumerate(leaves)
        if first[group][at] is not x
    )

    def outputs(groups: Any) -> list[Any]:
        return [groups[group][at] for group, at in changed]

    if not changed:
        return Decision(answer=changed)
    return Decision(outputs(first), lambda groups: outputs(met(groups)), changed)


def meet_in_graph(key: str, keywords: tuple[str, ...], groups: list[list[Any]]) -> Any:
    """Makes the tensors in `groups`, which has each argument's leaves, meet a `Binding`.

    Returns the indices of the groups that it changed in place, and any reason to break the graph.
    """
    inputs = [[_as_input(x) for x in leaves] for leaves in groups]
    outputs, changed, error = in_graph(_decide_to_meet, (key, keywords), inputs)
    if error is not None:
        if _is_ours(error[0]):
            raise getattr(errors, error[0])(error[1])
        return [], error[1]
    for (group, at), y in zip(changed, outputs):  # noqa: B905 - both have one length
        groups[group][at] = y.type_as(groups[group][at])  # which gives it a subclass's class
    return [group for group, _ in changed], None


def _as_input(x: Any) -> Any:
    """A string is no tensor either, and unlike most objects it can be in a graph."""
    return x if x is None or isinstance(x, torch.Tensor) else "not a PyTorch tensor"


def meet_while_compiling(
    binding: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequence[Any]:
    """`Binding.meet`, as Dynamo traces it for `accepts`, whose arguments are single tensors."""
    keywords = tuple(kwargs.keys())
    groups = [[x] for x in (*args, *kwargs.values())]
    _, reason = meet_in_graph(binding.key, keywords, groups)
    if reason is not None:
        return outside_graph(reason, binding.meet, args, kwargs)  # type: ignore[no-any-return]
    for at, name in enumerate(keywords):
        kwargs[name] = groups[len(args) + at][0]
    return [leaves[0] for leaves in groups[: len(args)]]
