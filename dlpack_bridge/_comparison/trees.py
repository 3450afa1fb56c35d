"""Walking two trees side by side, and saying where they differ."""

import itertools
import reprlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from dlpack_bridge._comparison import leaves
from dlpack_bridge._model.errors import located
from dlpack_bridge._trees import nodes
from dlpack_bridge._trees.leaves import has_own_protocol, has_tensor_type, holds_no_numbers
from dlpack_bridge._trees.nodes import Node, Registered

_MOST_PLACES = 5
_MOST_KEYS = 10
_NUMERIC, _OTHER = "numeric", "other"

_Sort: TypeAlias = type[Node] | str


class _UnlikeArguments(AssertionError, TypeError):
    """A tensor beside something else: a difference of structure, or just as well a bad argument."""


def report(actual: object, expected: object, options: leaves.Options) -> str:
    """Empty if they are close."""
    places = list(itertools.islice(_Comparison(options).faults(actual, expected), _MOST_PLACES + 1))
    if len(places) > _MOST_PLACES:
        places[-1] = f"They differ in more places than these {_MOST_PLACES}."
    return "\n".join(places)


def _is_number(x: object) -> bool:
    return isinstance(x, int | float | complex) and not isinstance(x, np.generic)


def _lends_buffer(x: Any) -> bool:
    try:
        memoryview(x).release()
    except TypeError:
        return False
    return True


def _sort_of(x: object, *, is_argument: bool) -> _Sort:
    """Bytes in a tree are text, while bytes by themselves are a buffer like any other."""
    if kind := nodes.BUILT_IN.get(type(x)):
        return kind
    if _is_number(x):
        return _NUMERIC
    if x is None or isinstance(x, str) or (isinstance(x, bytes) and not is_argument):
        return _OTHER
    if has_tensor_type(x) or (not isinstance(x, nodes.BASIC) and has_own_protocol(x)):
        return _OTHER if not is_argument and holds_no_numbers(x) else _NUMERIC
    # An argument of no known sort goes to the importer, which says what it takes.
    return nodes.kind_of(x) or (_NUMERIC if is_argument or _lends_buffer(x) else _OTHER)


def _are_equal(actual: Any, expected: Any, equal_nan: bool) -> bool:
    """For leaves that are no numbers. `equal_nan` also covers NaT and missing labels."""
    if not any(hasattr(type(x), "__array__") for x in (actual, expected)):
        return actual is expected or bool(actual == expected)
    found, needed = np.asarray(actual), np.asarray(expected)
    is_record = found.dtype.kind == "V" or needed.dtype.kind == "V"
    if found.shape != needed.shape or (is_record and found.dtype != needed.dtype):
        return False
    matches = found == needed
    return bool(np.all(matches | (found != found) & (needed != needed) if equal_nan else matches))


def _unlike(actual: object, expected: object) -> str:
    return (
        f"Structures differ: actual is of type {type(actual).__name__}, "
        f"expected is of type {type(expected).__name__}."
    )


def _structure_fault(actual: Node, expected: Node) -> str | None:
    if actual.family != expected.family:
        return _unlike(actual.container, expected.container)
    counts = len(actual.children), len(expected.children)
    if isinstance(actual, Registered) and isinstance(expected, Registered):
        if type(actual.container) is not type(expected.container):
            return _unlike(actual.container, expected.container)
        if counts[0] == counts[1] and not _are_equal(actual.static, expected.static, True):
            return (
                f"Static data differ: actual has {actual.static}, expected has {expected.static}."
            )
    if actual.family in ("sequence", "registered") and counts[0] != counts[1]:
        return f"Lengths differ: actual has {counts[0]} item(s), expected has {counts[1]}."
    lacks = []
    for role, node, other in ("actual", actual, expected), ("expected", expected, actual):
        keys = {key for key, _ in other.pairs()}
        if own := [key for key, _ in node.pairs() if key not in keys]:
            more = f" and {len(own) - _MOST_KEYS} more" if len(own) > _MOST_KEYS else ""
            lacks.append(f"only {role} has {', '.join(map(node.step, own[:_MOST_KEYS]))}{more}")
    return f"Keys differ: {'; '.join(lacks)}." if lacks else None


class _Comparison:
    """Without recursion. Each distinct pair is compared once, so that a cycle ends too."""

    def __init__(self, options: leaves.Options) -> None:
        self._options = options
        self._open: list[tuple[Node, Node, Iterator[tuple[Any, Any]]]] = []
        self._keys: list[Any] = []  # of the child that each open pair is at
        self._seen: dict[tuple[int, int], object] = {}  # holding each pair, so that its ids last

    def faults(self, actual: object, expected: object) -> Iterator[str]:
        if fault := self._compare(actual, expected):
            yield fault
        while self._open:
            _, counterpart, pairs = self._open[-1]
            if (pair := next(pairs, None)) is None:
                del self._open[-1], self._keys[-1]
                continue
            self._keys[-1], actual = pair
            expected = counterpart.children[self._keys[-1]]
            if (ids := (id(actual), id(expected))) not in self._seen:
                self._seen[ids] = actual, expected
                if fault := self._compare(actual, expected):
                    yield f"At {self._path('actual')}: {fault}"

    def _path(self, root: str) -> str:
        steps = [(node, key) for (node, _, _), key in zip(self._open, self._keys, strict=True)]
        return nodes.path_of(root, steps)

    def _compare(self, actual: Any, expected: Any) -> str | None:
        """A pair of containers that agree in structure is opened."""
        is_argument = not self._open
        ours, theirs = (_sort_of(x, is_argument=is_argument) for x in (actual, expected))
        if not isinstance(ours, str) and not isinstance(theirs, str):
            return self._compare_nodes(ours(actual), theirs(expected))
        if ours == theirs == _NUMERIC:
            operands = self._operand("actual", actual), self._operand("expected", expected)
            return "\n".join(leaves.faults(*operands, self._options))
        if ours == theirs == _OTHER:
            if _are_equal(actual, expected, self._options.equal_nan):
                return None
            found, needed = reprlib.repr(actual), reprlib.repr(expected)
            return f"Values differ: actual is {found}, expected is {needed}."
        if is_argument and _NUMERIC in (ours, theirs):
            sides = [("actual", actual), ("expected", expected)]
            (numeric_role, numeric), (role, other) = sides if ours == _NUMERIC else sides[::-1]
            self._operand(numeric_role, numeric)  # it may be no tensor either
            raise _UnlikeArguments(
                f"assert_close() {role}: needs a tensor or a number, as {numeric_role} is one, "
                f"found {type(other).__name__}"
            )
        return _unlike(actual, expected)

    def _compare_nodes(self, actual: Node, expected: Node) -> str | None:
        if len(self._open) >= nodes.depth_limit():
            raise ValueError(f"assert_close() {self._path('actual')}: {nodes.too_deep()}")
        if type(actual.container) is not type(expected.container):
            actual.keep_only_items()
            expected.keep_only_items()
        if not (fault := _structure_fault(actual, expected)):
            self._seen[id(actual.container), id(expected.container)] = actual, expected
            self._open.append((actual, expected, actual.pairs()))
            self._keys.append(None)
        return fault

    def _operand(self, role: str, x: Any) -> Any:
        try:
            return x if _is_number(x) else leaves.imported(x)
        except Exception as error:
            located(error, f"assert_close() {self._path(role)}")
            raise
