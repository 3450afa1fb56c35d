"""`wrap`, and the object that it returns: how that is called, bound, copied and pickled."""

import copy
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from dlpack_bridge._adapters.torch.dynamo import COMPILER, hidden_from_dynamo
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._contracts.spec import Spec
from dlpack_bridge._convert.declared import Kernel
from dlpack_bridge._loading import load_framework
from dlpack_bridge._wrap.call import Options, Wrapped
from dlpack_bridge._wrap.kernels.wrapped import WrappedKernel


@hidden_from_dynamo
def _call_hidden(wrapped: Wrapped | WrappedKernel, *args: Any) -> Any:
    return wrapped(*args)


def wrap(
    function: Callable[..., Any],
    /,
    framework: object = None,
    *,
    inputs: Spec | Mapping[str, Spec] | None = None,
    returns: Callable[..., Any] | None = None,
    vjp: Callable[..., Any] | None = None,
    batched: bool = False,
    assume_pure: bool = False,
    narrow: bool = False,
    assume_no_writes: bool = False,
    device: object = None,
) -> "Wrapper":
    """Make a function that is written for `framework` take and return any framework's tensors.

    Arguments and results are trees. The answer is in the framework of the tensor that has a
    gradient or is traced, or else of the first. Gradients cross between PyTorch and JAX, and the
    call works under their transforms. A function that JAX traces must be pure, and takes its random
    numbers from `with_key`.

    A kernel that `dlb::def` has declared takes no `framework`. The tensors that it writes are the
    results, and it becomes an operator of PyTorch and a custom call of XLA.

    Parameters
    ----------
    function, framework
        The function, and the framework whose tensors it takes, named as for `convert`.
    inputs
        A `Spec` for every tensor, or a dict of them by parameter name.
    returns
        Maps the arguments to examples of the results, for a function that cannot be traced.
    vjp
        The gradient, as `vjp(cotangent, result, *args, **kwargs)` in the caller's framework. It
        returns a gradient or None for each positional argument.
    batched
        Promises that the function broadcasts over leading axes, so that `vmap` calls it once.
    assume_pure
        Promises that the function is pure, which spares the checks in each call.
    narrow, device
        As in `convert`.
    assume_no_writes
        Promises that the function neither changes nor keeps its inputs, which spares copies.

    Examples
    --------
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
    if framework is None and not isinstance(function, Kernel):
        raise TypeError(
            'wrap needs the framework that the function is written for, such as "torch"; only a '
            "kernel that dlb::def has declared has none"
        )
    if vjp is not None and not callable(vjp):
        raise TypeError(
            "vjp is a function from a cotangent, the result and the arguments to their gradients, "
            f"not {type(vjp).__name__}"
        )
    options = Options(inputs, returns, vjp, batched, assume_pure, narrow, assume_no_writes, device)
    wrapped: Wrapped | WrappedKernel
    if isinstance(function, Kernel) and framework is None:
        wrapped = WrappedKernel(function, options)
    else:
        wrapped = Wrapped(function, framework, options)
    wrapper = Wrapper(entry_to(wrapped))
    wrapper._wrapped = wrapped
    wrapper._made_by = functools.partial(wrap, function, framework, **options._asdict())
    functools.update_wrapper(wrapper, function, updated=())
    if isinstance(wrapped, WrappedKernel):
        vars(wrapper)["__signature__"] = wrapped.__signature__
    return wrapper


wrap.__module__ = "dlpack_bridge"  # a pickle then has the public path, which outlasts this module


def entry_to(wrapped: Wrapped | WrappedKernel) -> Callable[..., Any]:
    """The first function of ours that `torch.compile` or `tf.function` meets in a call."""
    key, run, is_kernel = wrapped.key, wrapped.__call__, isinstance(wrapped, WrappedKernel)

    def call(*args: Any, **kwargs: Any) -> Any:
        if COMPILER not in sys.modules:
            return run(args, kwargs)
        if not sys.modules["torch"].compiler.is_dynamo_compiling():
            is_watched = not (callback := Private.frame_callback) or callback()
            return _call_hidden(wrapped, args, kwargs) if is_watched else run(args, kwargs)
        if is_kernel:
            from dlpack_bridge._wrap.kernels.compiling import call_while_compiling
        else:
            from dlpack_bridge._wrap.dynamo import call_while_compiling

        return call_while_compiling(key, wrapped, args, kwargs)

    # torch.compile allows each code object only a few compilations, so each gets its own.
    call.__code__ = call.__code__.replace()
    vars(call)["autograph_info__"] = None  # or tf.function would rewrite all that this calls
    return functools.update_wrapper(call, wrapped.function, updated=())


class Wrapper(functools.partial[Any]):
    """What `wrap` returns.

    It is not a plain function, which would be pickled only by its name and shared by a deep copy.
    It is a `partial` with no arguments, because compilers see through one to its function.
    """

    _wrapped: Wrapped | WrappedKernel
    _made_by: functools.partial[Any]  # the call of `wrap`, which a copy or a pickle repeats

    def with_key(self, key: object, /) -> Callable[..., Any]:
        """The same PyTorch function, with its random numbers drawn from this JAX key."""
        wrapped = self._wrapped
        if isinstance(wrapped, WrappedKernel):
            raise TypeError(f"{wrapped.label}() is a kernel; pass it a seed as an argument")
        data = wrapped.key_data(key)
        return lambda *args, **kwargs: _call_hidden(wrapped, args, kwargs, data)

    def operator(self) -> Any:
        """The PyTorch operator of a declared kernel, as for `torch.library.opcheck`."""
        if not isinstance(wrapped := self._wrapped, WrappedKernel):
            raise TypeError(f"{wrapped.label}() is no kernel that dlb::def has declared")
        load_framework("torch")
        return wrapped.side("torch").op

    def __set_name__(self, owner: type, name: str) -> None:
        """In a class body it becomes an ordinary method."""
        setattr(owner, name, self.func)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Binds a wrapper that was assigned to a finished class, in a way that Dynamo can trace."""
        return self if instance is None else functools.partial(self.func, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Only the functions are copied: a framework's module or device may not allow it."""
        made_by = self._made_by
        function, framework = made_by.args
        others = {name: made_by.keywords[name] for name in ("returns", "vjp")}
        function, others = copy.deepcopy((function, others), memo)
        return made_by.func(function, framework, **made_by.keywords | others)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:  # it has taken the name by which the function would be pickled
            return name
        made_by = self._made_by
        function, framework = made_by.args
        if isinstance(framework, ModuleType):
            framework = _ModuleByName(framework.__name__)
        return functools.partial(made_by.func, **made_by.keywords), (function, framework)


# These make torch.compile(wrapper) compile `wrapper.func`. It would otherwise compile a function
# of its own, whose few allowed compilations all wrappers would share.
setattr(Wrapper, Private.original_callable, property(lambda self: self.func))
setattr(Wrapper, Private.wrapper_id, property(id))


class _ModuleByName:
    """It is unpickled as the module, which cannot be pickled itself."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[object, ...]:
        return importlib.import_module, (self._name,)
