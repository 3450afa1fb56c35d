"""`wrap`, and the checks of its arguments."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from dlpack_bridge._exchange.contracts import Spec
from dlpack_bridge._functions.wrapped import Wrapped
from dlpack_bridge._functions.wrapper import Wrapper, entry_to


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
    keywords: dict[str, Any] = {
        "narrow": narrow,
        "assume_no_writes": assume_no_writes,
        "device": device,
    }
    wrapper = Wrapper(entry_to(Wrapped(function, framework, inputs, returns, keywords)))
    wrapper._made_by = functools.partial(
        wrap, function, framework, inputs=inputs, returns=returns, **keywords
    )
    return functools.update_wrapper(wrapper, function, updated=())


wrap.__module__ = "dlpack_bridge"  # a pickle then has the public path, which outlasts this module
