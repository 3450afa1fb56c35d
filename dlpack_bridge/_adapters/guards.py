"""`Guard` and `Gradient`: how an adapter says when an export would not tell the whole truth."""

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, NoReturn

from dlpack_bridge import _native
from dlpack_bridge._adapters.operations import Relayout
from dlpack_bridge._adapters.source import GRADIENT, Source, StateCheck, TracingState
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._model.public import public

MOST_GUARDS = 30  # C keeps a set of guards in one word, and the gradient takes a place
_MOMENTS = ("after", "before", "failure")
DETACH = "detach=True to convert, as in convert(x, db.Tensor, detach=True)"


def as_function(test: Any) -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = test if callable(test) else test.__get__
    return function


def _check_test(test: object) -> None:
    if not (callable(test) or hasattr(type(test), "__get__")):
        raise TypeError(f"test is a function of the tensor, or a property, not {test!r}")


@public
@dataclass(frozen=True)
class Guard:
    """A kind of tensor whose export would be wrong or would fail, and what to do about it.

    Parameters
    ----------
    test : callable or property
        True for such a tensor. A method or an attribute that is written in C, such as
        `torch.Tensor.is_neg`, is called without running any Python.
    remedy : callable or str
        Returns the source to import in place of the tensor, or raises. A string is the message of
        a `BridgeError`.
    when : {"after", "before", "failure"}
        Ask after the export, before one that would crash, or only once one has failed. After a
        failure every guard is asked, and a remedy that returns its argument lets the failure stand.
    dtypes : collection, optional
        After an export, ask only if it has one of these dtypes.
    negate : bool
        `test` is false for such a tensor.
    copies : bool
        `remedy` returns a private copy, so `copy=False` and writes are refused.

    Examples
    --------
    >>> Guard(lambda x: x.is_sparse, "it is sparse; pass x.to_dense()", when="before").when
    'before'
    """

    test: Any
    remedy: Callable[[Any], object] | str
    _: KW_ONLY
    when: Literal["after", "before", "failure"] = "after"
    dtypes: Collection[str | DType] | None = None
    negate: bool = False
    copies: bool = False

    # C reads these too. Only the private subclasses set them.
    _state: ClassVar[int] = 0
    _detach: ClassVar[object] = None
    _below_address: ClassVar[int] = 0  # after an export, ask only if its data lies below this

    def __post_init__(self) -> None:
        _check_test(self.test)
        if not (callable(self.remedy) or isinstance(self.remedy, str)):
            raise TypeError(f"remedy is a function of the tensor, or a message: {self.remedy!r}")
        if self.when not in _MOMENTS:
            raise ValueError(f"when is {self.when!r}; use one of {[*_MOMENTS]}")
        if self.dtypes is None:
            return
        if self.when != "after":
            raise ValueError('dtypes needs when="after", as only an export shows the dtype')
        names = [self.dtypes] if isinstance(self.dtypes, str) else self.dtypes
        object.__setattr__(self, "dtypes", tuple(map(DType, names)))


@dataclass(frozen=True, kw_only=True)
class StateGuard(Guard):
    """Refuses to drop a gradient or a mask. A call that may drop it gets `_detach` as remedy."""

    _state: int  # type: ignore[misc]
    _detach: Callable[[Any], object]  # type: ignore[misc]


@public
@dataclass(frozen=True)
class Gradient:
    """How to tell that a tensor has a gradient, which no export can keep, and how to cut it.

    Such a tensor passes unchanged to its own framework. A call that would cut its gradient is
    refused, unless it is given `detach=True`.

    Parameters
    ----------
    test, negate
        As in `Guard`. `test` is true for a tensor that has a gradient.
    detach : callable
        Returns a tensor of the same framework, over the same memory, that has no gradient.
    is_recording : callable, optional
        Takes no arguments. While it is false, as under `torch.no_grad()`, nothing is refused.
    cure : str, optional
        What the error tells the user to pass instead, such as "tensor.detach()".

    Examples
    --------
    >>> Gradient(lambda x: x.tape is not None, lambda x: x.untaped(), cure="x.untaped()").cure
    'x.untaped()'
    """

    test: Any
    detach: Callable[[Any], object]
    _: KW_ONLY
    negate: bool = False
    is_recording: Callable[[], object] | None = None
    cure: str | None = None

    def __post_init__(self) -> None:
        _check_test(self.test)
        if not callable(self.detach):
            raise TypeError(f"detach is a function of the tensor, not {self.detach!r}")
        if not (self.is_recording is None or callable(self.is_recording)):
            raise TypeError(f"is_recording is a function or None, not {self.is_recording!r}")

    def _applied(self, source: Source) -> tuple[Source, list[Guard]]:
        """`source` with this gradient, and the guards that refuse to cut it."""
        # What `unwrap` gives may have the gradient too, so it is given a tensor that is detached.
        guard = self._guard("before" if source.unwrap else "after")
        if source.operations.has_state:  # the adapter has operations that keep the gradient
            return source, [guard]

        operations = source.operations._replace(
            has_state=self._is_attached,
            detach=self.detach,
            device_of=lambda x: _native.convert(x, _native.Tensor, detach=True).device,
            relayout=self._relayout,
        )
        return source._replace(operations=operations), [guard]

    def _guard(self, when: Literal["before", "after"]) -> Guard:
        return StateGuard(
            self.test,
            self._refuse,
            when=when,
            negate=self.negate,
            _state=GRADIENT,
            _detach=self.detach,
        )

    def _is_attached(self, x: Any) -> bool:
        return bool(as_function(self.test)(x)) != bool(self.negate)

    def _refuse(self, x: Any) -> object:
        if self.is_recording and not self.is_recording():
            return self.detach(x)
        refuse_gradient(ways_to_detach(self.cure))

    def _relayout(self, x: Any, change: Relayout) -> Any:
        if self._is_attached(x):
            refuse_gradient("it in the required layout")
        return change.by_engine()


@dataclass(frozen=True, kw_only=True)
class TapeGradient(Gradient):
    """For a framework whose `test` is slow, and which can say quickly that no tape is open."""

    no_tape: StateCheck

    def _applied(self, source: Source) -> tuple[Source, list[Guard]]:
        def state_of(x: Any) -> int:
            return GRADIENT if self._is_attached(x) else 0

        return source._replace(tracing=TracingState((self.no_tape,), state_of, self.cure)), []


def ways_to_detach(cure: str | None) -> str:
    return f"{cure}, or {DETACH}" if cure else DETACH


def refuse_gradient(cure: str) -> NoReturn:
    raise BridgeError(f"the tensor requires grad, and its gradient would be lost; pass {cure}")
