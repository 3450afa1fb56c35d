"""What a rule is, and the verdicts that its check can reach."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal, TypeAlias, TypeVar

from dlpack_bridge._text import describe

Level: TypeAlias = Literal["must", "should", "advice"]
Case: TypeAlias = Mapping[str, Any]
Check: TypeAlias = Callable[..., None]
T = TypeVar("T")

LEVELS: tuple[Level, ...] = ("must", "should", "advice")
HEADER, PYTHON_SPEC, ARRAY_API = "dlpack.h", "DLPack Python specification", "array API standard"
OURS = "dlpack_bridge"
_BUGS = (NameError, AttributeError, ImportError, RecursionError)


@dataclass(frozen=True)
class Rule:
    """One requirement on a producer, a consumer, a C exchange table, a run or an adapter.

    Attributes:
        id: stable, such as "consumer.byte-offset".
        level: a specification's "must" or "should", or this project's "advice".
        source: the document that it comes from.
        text: the requirement.
    """

    id: str
    level: Level
    source: str
    text: str


@dataclass(frozen=True)
class Procedure:
    """How a rule is checked: `check(library, **case)` for each case."""

    rule: Rule
    check: Check
    cases: tuple[Case, ...] = field(repr=False)
    # The cases are drawn from the strategy of this name, or are the library's samples.
    strategy: str | None = None
    samples: bool = False
    # The process must also get through the interpreter's shutdown afterwards.
    shutdown: bool = False
    # The rule is about the Python protocol, so it is skipped for a library without Python.
    python: bool = False
    # The library makes the array itself, from one of NumPy's.
    made: bool = False
    # The rule that is blamed instead, for a dtype that fails even in the ordinary layout.
    dtypes_rule: str | None = None


PROCEDURES: dict[str, Procedure] = {}


def rule(
    id: str, level: Level, source: str, *cases: Case, text: str = "", **how: Any
) -> Callable[[Check], Check]:
    """Register a check. Its docstring is the rule's text unless one is given."""

    def register(check: Check) -> Check:
        wording = " ".join((text or inspect.getdoc(check) or "").split())
        PROCEDURES[id] = Procedure(Rule(id, level, source, wording), check, cases or ({},), **how)
        return check

    return register


def each(**choices: Any) -> list[Case]:
    """Every combination of the given keyword values."""
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


class Violation(AssertionError):
    """The library broke the rule."""


class Bug(Violation):
    """The library raised what only a mistake in its own code raises."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"raised {describe(error)}, which is a bug and no refusal")


class WrongRefusal(Violation):
    """The library declined what it has no right to."""


class Skipped(Exception):
    """The case does not apply to the library."""


class Inapplicable(Skipped):
    """No case of the rule applies to the library."""


class Refused(Skipped):
    """The library cleanly declined, which counts against it only where a rule insists."""

    def __init__(self, error: Exception) -> None:
        # Only the type and text are kept: a traceback would keep capsules and arrays alive.
        self.kind, self.error = type(error), describe(error)
        super().__init__(f"refused with {self.error}")


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Violation(otherwise)


def only_if(condition: object, otherwise: str) -> None:
    if not condition:
        raise Skipped(otherwise)


def _call(
    bugs: tuple[type[Exception], ...], function: Callable[..., T], *arguments: Any, **keywords: Any
) -> T:
    verdict: Exception
    try:
        return function(*arguments, **keywords)
    except (Violation, Skipped):
        raise
    except SystemError as error:
        verdict = Violation(f"misused the C API: {describe(error)}")
    except Exception as error:
        verdict = Bug(error) if isinstance(error, bugs) else Refused(error)
    try:
        raise verdict
    finally:
        del verdict, arguments  # The traceback holds this frame, and must not keep them alive.


def attempt(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call into the library with valid input, turning its exception into Refused or Bug."""
    return _call(_BUGS, function, *arguments, **keywords)


def attempt_invalid(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """As `attempt`, with invalid input, which may be refused with any exception."""
    return _call((), function, *arguments, **keywords)


def attempt_with_capsule(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """As `attempt`, with a bare capsule, which the standard refuses with AttributeError."""
    bugs = tuple(kind for kind in _BUGS if kind is not AttributeError)
    return _call(bugs, function, *arguments, **keywords)


def insist(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call something that the library has no right to refuse."""
    try:
        return attempt(function, *arguments, **keywords)
    except Refused as refusal:
        raise WrongRefusal(str(refusal)) from None


def refusal_of(function: Callable[..., object], *arguments: Any, **keywords: Any) -> type | None:
    """The type of exception with which a call is refused, or None if it succeeds."""
    try:
        attempt(function, *arguments, **keywords)
    except Refused as refusal:
        return refusal.kind
    return None
