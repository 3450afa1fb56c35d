"""Walking two trees side by side, and saying where they differ."""

import itertools
import reprlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from dlpack_bridge._comparison import leaves
from dlpack_bridge._comparison.tolerance import Number
from dlpack_bridge._model.errors import located
from dlpack_bridge._trees import nodes
from dlpack_bridge._trees.leaves import holds_no_numbers, is_tensor
from dlpack_bridge._trees.nodes import Node, Registered

_MOST_PLACES = 5
_MOST_KEYS = 10


class _Other:
    """Marks a leaf that holds no numbers, and so matches only what equals it."""


_Part: TypeAlias = Node | _Other | leaves.Imported | Number


def report(actual: object, expected: object, options: leaves.Options) -> str:
    """Empty if they are close."""
    places = list(itertools.islice(_Comparison(options).faults(actual, expected), _MOST_PLACES + 1))
    if len(places) > _MOST_PLACES:
        places[-1] = f"They differ in more places than these {_MOST_PLACES}."
    return "\n".join(places)


def _lends_buffer(x: Any) -> bool:
    try:
        memoryview(x).release()
    except TypeError:
        return False
    return True


def _part_of(x: Any, *, is_argument: bool) -> _Part:
    if built_in := nodes.BUILT_IN.get(type(x)):
        return built_in(x)
    if isinstance(x, (int, float, complex)) and not isinstance(x, np.generic):
        return x
    # Bytes in a tree are text, while bytes by themselves are a buffer like any other.
    if x is None or isinstance(x, str) or (isinstance(x, bytes) and not is_argument):
        return _Other()
    if is_tensor(x):
        return _Other() if holds_no_numbers(x) else leaves.imported(x)
    if kind := nodes.kind_of(x):
        return kind(x)
    # The importer reads a frame or a lazy array, and raises TypeError for what is no argument.
    return leaves.imported(x) if is_argument or _lends_buffer(x) else _Other()


def _are_equal(actual: Any, expected: Any, equal_nan: bool) -> bool:
    """For leaves that are no numbers. `equal_nan` also covers NaT and missing labels."""
    if not any(hasattr(type(x), "__array__") for x in (actual, expected)):
        return actual is expected or bool(actual == expected)
    # A frame's array has lost its labels and nulls, and may have rounded its integers.
    is_frame = all(hasattr(x, "columns") and hasattr(x, "equals") for x in (actual, expected))
    if is_frame and type(actual) is type(expected) and not actual.equals(expected):
        return False
    arrays = np.asanyarray(actual), np.asanyarray(expected)
    found, needed = map(np.asarray, arrays)
    is_record = found.dtype.kind == "V" or needed.dtype.kind == "V"
    if found.shape != needed.shape or (is_record and found.dtype != needed.dtype):
        return False
    if not np.array_equal(np.ma.getmaskarray(arrays[0]), np.ma.getmaskarray(arrays[1])):
        return False
    matches = found == needed
    return bool(np.all(matches | (found != found) & (needed != needed) if equal_nan else matches))


def _unit_of(x: object) -> object:
    """Of a quantity of astropy or pint, whose import gives only the magnitudes."""
    library = str(type(x).__module__).partition(".")[0]
    name = {"astropy": "unit", "pint": "units"}.get(library)
    return getattr(x, name, None) if name else None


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
        ours, theirs = self._part("actual", actual), self._part("expected", expected)
        if isinstance(ours, Node) and isinstance(theirs, Node):
            return self._compare_nodes(ours, theirs)
        unit, other_unit = _unit_of(actual), _unit_of(expected)
        if unit is not None and other_unit is not None and unit != other_unit:
            return f"Units differ: actual is in {unit}, expected is in {other_unit}."
        if isinstance(ours, _Other) and isinstance(theirs, _Other):
            if _are_equal(actual, expected, self._options.equal_nan):
                return None
            found, needed = reprlib.repr(actual), reprlib.repr(expected)
            return f"Values differ: actual is {found}, expected is {needed}."
        if isinstance(ours, (Node, _Other)) or isinstance(theirs, (Node, _Other)):
            return _unlike(actual, expected)
        return "\n".join(leaves.faults(ours, theirs, self._options))

    def _compare_nodes(self, actual: Node, expected: Node) -> str | None:
        if len(self._open) >= nodes.depth_limit():
            raise ValueError(f"assert_close() {self._path('actual')}: {nodes.too_deep()}")
        for node in actual, expected:
            if type(actual.container) is type(expected.container):
                node.add_all_fields()
            else:
                node.keep_only_items()
        if not (fault := _structure_fault(actual, expected)):
            self._seen[id(actual.container), id(expected.container)] = actual, expected
            self._open.append((actual, expected, actual.pairs()))
            self._keys.append(None)
        return fault

    def _part(self, role: str, x: object) -> _Part:
        try:
            return _part_of(x, is_argument=not self._open)
        except Exception as error:
            located(error, f"assert_close() {self._path(role)}")
            raise
