"""A declared kernel under `torch.compile`. Loaded once the compiler is.

The node that Dynamo sees has a new name in each process. So the cache that is keyed by Dynamo's
graph, which cannot know what a `vjp` does, never serves it. Inductor's own cache still does.
"""

import sys
from typing import Any

from dlpack_bridge._adapters.torch.tracing import may_be_dual
from dlpack_bridge._contracts.compiling import Decision, in_graph, outside_graph
from dlpack_bridge._wrap.call import BY_KEY
from dlpack_bridge._wrap.kernels.wrapped import SCALARS

torch: Any = sys.modules["torch"]
_IN_A_GRAPH: tuple[type, ...] = (torch.Tensor, *SCALARS)


def _decide_to_call(key: str, keywords: tuple[str, ...], inputs: Any) -> Decision:
    """The answer has the index among the outputs of each result, or None."""
    wrapped, count = BY_KEY[key], len(inputs) - len(keywords)
    if may_be_dual(filter(torch.is_tensor, inputs)):
        raise TypeError("a graph cannot follow this call in forward mode")

    def results(inputs: Any) -> tuple[Any, ...]:
        found = wrapped(tuple(inputs[:count]), dict(zip(keywords, inputs[count:], strict=True)))
        return found if isinstance(found, tuple) else (found,)

    def present(results: Any) -> list[Any]:
        return [x for x in results if x is not None]

    first = results(inputs)
    sources = [None if x is None else len(present(first[:at])) for at, x in enumerate(first)]
    return Decision(present(first), lambda inputs: present(results(inputs)), tuple(sources))


def call_while_compiling(key: str, wrapped: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = [*args, *kwargs.values()]
    reason = "a kernel stays in the graph only with PyTorch's tensors and Python's scalars"
    has_tensor = any([isinstance(x, torch.Tensor) for x in inputs])  # noqa: C419
    if has_tensor and all([isinstance(x, _IN_A_GRAPH) for x in inputs]):  # noqa: C419
        outputs, sources, error = in_graph(_decide_to_call, (key, tuple(kwargs.keys())), inputs)
        if error is None:
            results = tuple([None if at is None else outputs[at] for at in sources])
            return results[0] if len(results) == 1 else results
        reason = f"{error[0]}: {error[1]}"
    return outside_graph(reason, wrapped, args, kwargs)
