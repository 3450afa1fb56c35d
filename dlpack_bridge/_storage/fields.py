"""Reading JSON that is not trusted, and saying briefly what is wrong with it."""

import json
import reprlib
from typing import Any

from dlpack_bridge._model.errors import InvalidTensorError

brief = reprlib.Repr()
brief.maxstring, brief.maxlist, brief.maxlevel = 200, 8, 2


def fault_in(key: str, fault: object) -> InvalidTensorError:
    return InvalidTensorError(f"tensor {brief.repr(key)}: {fault}")


def unexpected(what: str, found: object, needed: str) -> InvalidTensorError:
    shown = "missing" if found is None else brief.repr(found)
    return InvalidTensorError(f"{what} is {shown}; it must be {needed}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(key for key, _ in pairs if fields.pop(key, pairs) is pairs)
        raise ValueError(f"the key {brief.repr(repeated)} appears twice")
    return fields


# Given a hook, `json.loads` would build a decoder each time, which costs as much as a small header.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
_SAME_DECODER: Any = lambda: _DECODER  # noqa: E731


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    """A repeated key is refused, since one of its values would be lost."""
    try:
        text = text if isinstance(text, str) else text.decode()  # json would also take UTF-16
        parsed = json.loads(text, cls=_SAME_DECODER)
    except (ValueError, RecursionError) as error:
        raise InvalidTensorError(f"{what} is not valid JSON: {error}") from None
    return json_object(parsed, what)


def json_object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise unexpected(what, value, "a JSON object")
    return value


def integers(fields: dict[str, Any], name: str) -> tuple[int, ...]:
    values = fields.get(name)
    if type(values) is list:
        for value in values:
            if type(value) is not int or not -(2**63) <= value < 2**63:
                break
        else:
            return tuple(values)
    raise unexpected(name, values, "a list of 64-bit integers")
