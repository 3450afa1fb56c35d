"""Keeping `torch.compile` out of our code, without importing it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Makes the function run where Dynamo cannot see it.

    Once Dynamo has given up on a function, it tries to compile each one that this calls. It fails
    on much of our code, and not always by breaking the graph.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        import dlpack_bridge._contracts.compiling as compiling

        return compiling.call_untraced(function, *args, **kwargs)

    return cast(Function, call)
