"""The public face of a wrapped function."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from dlpack_bridge._exchange.contracts import Spec
from dlpack_bridge._functions.wrapped import Wrapped


def wrap(
    function: Callable[..., Any],
    /,
    framework: object,
    *,
    inputs: Spec | Mapping[str, Spec] | None = None,
    returns: Callable[..., Any] | None = None,
    narrow: bool = False,
    assume_no_writes: bool = False,
    device: object = None,
) -> Callable[..., Any]:
    """Make a function that is written for `framework` take and return any framework's tensors.

    Arguments and results are trees, and the answer is in the framework of the first tensor.
    Gradients cross between PyTorch and JAX, and the call works under their transforms.

    `inputs` is a `Spec` for every tensor, or a dict of them by parameter name. `returns` maps the
    arguments to examples of the results, for a function that cannot be traced. `narrow` and
    `device` are those of `convert`. `assume_no_writes` promises that the function neither changes
    nor keeps its inputs, which spares copies.

    >>> wrap(numpy.cumsum, "numpy")(convert(numpy.arange(4), "torch"))
    tensor([0, 1, 3, 6])
    """
    if not callable(function):
        raise TypeError(f"wrap takes a function and then its framework, and found {function!r}")
    if returns is not None and not callable(returns):
        raise TypeError(
            "returns is a function from the arguments to examples of the results, such as "
            f"lambda x: x, not {type(returns).__name__}"
        )
    keywords = {"narrow": narrow, "assume_no_writes": assume_no_writes, "device": device}
    wrapped = Wrapped(function, framework, inputs, returns, keywords)
    key = wrapped.key

    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return wrapped(args, kwargs)
        if not sys.modules["torch"].compiler.is_dynamo_compiling():
            return wrapped.hidden_from_dynamo(args, kwargs)
        from dlpack_bridge._functions.from_dynamo import call_while_compiling

        return call_while_compiling(key, wrapped, args, kwargs)

    # torch.compile allows each code object only a few compilations.
    call.__code__ = call.__code__.replace()
    vars(call)["autograph_info__"] = None  # or tf.function would rewrite all that it calls
    return functools.update_wrapper(call, function, updated=())
