"""Keeping `torch.compile` out of our code, without importing it."""

import sys
from collections.abc import Callable
from typing import Any


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Calls the function where Dynamo cannot see it.

    Once Dynamo has given up on a function, it tries to compile each one that this calls. It fails
    on much of our code, and not always by breaking the graph.
    """
    if "torch._dynamo" not in sys.modules:
        return function(*args)
    import dlpack_bridge._contracts.compiling as compiling

    return compiling.call_untraced(function, *args)
