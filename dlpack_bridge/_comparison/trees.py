"""Saying where two trees differ."""

import itertools
import reprlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._comparison import leaves
from dlpack_bridge._comparison.tolerance import Number
from dlpack_bridge._model.errors import located
from dlpack_bridge._trees.leaves import is_array, is_tensor
from dlpack_bridge._trees.nodes import Node, parts_of_sparse, take_apart
from dlpack_bridge._trees.pairs import SideBySide

_MOST_PLACES = 5
_MOST_KEYS = 10


class _Other:
    """Marks a leaf that holds no numbers, and so matches only what equals it."""


_Part: TypeAlias = Node | _Other | leaves.Imported | Number


@hidden_from_dynamo
def report(actual: object, expected: object, options: leaves.Options) -> str:
    """Empty if they are close."""
    places = list(itertools.islice(_faults(actual, expected, options), _MOST_PLACES + 1))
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
    if isinstance(x, (int, float, complex)) and not isinstance(x, np.generic):
        return x
    # Bytes in a tree are text, while bytes by themselves are a buffer like any other.
    if x is None or isinstance(x, str) or (isinstance(x, bytes) and not is_argument):
        return _Other()
    if is_tensor(x):
        return parts_of_sparse(x) or leaves.imported(x)
    if node := take_apart(x):
        return node
    if is_array(x):
        return _Other()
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


def _in_doubt(
    actual: dict[Any, Any], expected: dict[Any, Any], options: leaves.Options
) -> dict[Any, Any]:
    """The children of `actual`, less the floats that are close. A list may hold a great many."""
    admits = options.tolerance("float64").admits
    return {
        key: x
        for key, x in actual.items()
        if not (type(x) is float is type(other := expected[key]) and admits(x, other))
    }


def _node_fault(
    actual: Node, expected: Node, walk: SideBySide, options: leaves.Options
) -> str | None:
    """If the two agree in structure, the walk goes on to their children."""
    is_one_type = type(actual.container) is type(expected.container)
    if actual.family != expected.family or (actual.registration and not is_one_type):
        return _unlike(actual.container, expected.container)
    ours, theirs = (x.with_all_fields() if is_one_type else x.items() for x in (actual, expected))
    if actual.family in ("sequence", "registered") and len(ours) != len(theirs):
        return f"Lengths differ: actual has {len(ours)} item(s), expected has {len(theirs)}."
    if actual.registration and expected.registration:
        found, needed = actual.registration.static, expected.registration.static
        if not _are_equal(found, needed, True):
            return f"Static data differ: actual has {found}, expected has {needed}."
    lacks = []
    for role, keys, others in ("actual", ours, theirs), ("expected", theirs, ours):
        if own := [key for key in keys if key not in others]:
            more = f" and {len(own) - _MOST_KEYS} more" if len(own) > _MOST_KEYS else ""
            lacks.append(f"only {role} has {', '.join(map(actual.step, own[:_MOST_KEYS]))}{more}")
    if lacks:
        return f"Keys differ: {'; '.join(lacks)}."
    try:
        walk.enter(_in_doubt(ours, theirs, options), theirs, actual.step)
    except ValueError as error:
        located(error, f"assert_close() actual{walk.path()}")
        raise
    return None


def _faults(actual: object, expected: object, options: leaves.Options) -> Iterator[str]:
    walk = SideBySide(actual, expected)
    for ours, theirs in walk:
        if fault := _fault(ours, theirs, walk, options):
            yield f"At actual{walk.path()}: {fault}" if walk.steps else fault


def _fault(actual: Any, expected: Any, walk: SideBySide, options: leaves.Options) -> str | None:
    if type(actual) in (list, tuple) and leaves.are_close_lists(actual, expected, options):
        return None
    role, is_argument = "actual", not walk.steps
    try:
        ours = _part_of(actual, is_argument=is_argument)
        role = "expected"
        theirs = _part_of(expected, is_argument=is_argument)
    except Exception as error:
        located(error, f"assert_close() {role}{walk.path()}")
        raise
    if isinstance(ours, Node) and isinstance(theirs, Node):
        return _node_fault(ours, theirs, walk, options)
    unit = _unit_of(actual)
    if unit is not None and (other_unit := _unit_of(expected)) is not None and unit != other_unit:
        return f"Units differ: actual is in {unit}, expected is in {other_unit}."
    if isinstance(ours, _Other) and isinstance(theirs, _Other):
        if _are_equal(actual, expected, options.equal_nan):
            return None
        found, needed = reprlib.repr(actual), reprlib.repr(expected)
        return f"Values differ: actual is {found}, expected is {needed}."
    if isinstance(ours, (Node, _Other)) or isinstance(theirs, (Node, _Other)):
        return _unlike(actual, expected)
    return "\n".join(leaves.faults(ours, theirs, options))
