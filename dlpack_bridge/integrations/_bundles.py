"""Test cases in a safetensors file. docs/reference/formats.md specifies the format."""

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dlpack_bridge._model.errors import InvalidTensorError
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.reader import load, load_metadata
from dlpack_bridge._storage.writer import save
from dlpack_bridge.integrations._pte import Scalar

_KEY = "executorch_cases"
_VERSION = 1
_KINDS = ("tensor", "number", "none")
_NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float64"}

Value = Tensor | Scalar


class Case(NamedTuple):
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def _kind(value: Value) -> str:
    return "tensor" if isinstance(value, Tensor) else "none" if value is None else "number"


def write_bundle(path: str | os.PathLike[str], method: str, cases: Sequence[Case]) -> None:
    """The cases all have the kinds of value that the method declares."""
    tensors: dict[str, object] = {}
    for number, case in enumerate(cases):
        for side, values in case._asdict().items():
            for position, value in enumerate(values):
                if type(value) in _NUMBER_DTYPES:
                    value = np.array(value, _NUMBER_DTYPES[type(value)])
                if value is not None:
                    tensors[f"{number}.{side}.{position}"] = value
    kinds = {side: list(map(_kind, values)) for side, values in cases[0]._asdict().items()}
    index = {"version": _VERSION, "method": method, "cases": len(cases), **kinds}
    save(path, tensors, metadata={_KEY: json.dumps(index)})


def _checked_index(text: str | None) -> dict[str, Any]:
    if text is None:
        raise ValueError(f"its metadata has no {_KEY!r}; write it with save_cases")
    index = json.loads(text)
    if not isinstance(index, dict):
        raise ValueError(f"found {_KEY} = {text[:40]!r}, needed a JSON object")
    if (version := index.get("version")) != _VERSION:
        raise ValueError(
            f"found version {version!r}, needed {_VERSION}; a later dlpack_bridge may read it"
        )
    valid = {
        "method": isinstance(index.get("method"), str),
        "cases": type(index.get("cases")) is int and index["cases"] > 0,
    }
    for side in Case._fields:
        kinds = index.get(side)
        valid[side] = isinstance(kinds, list) and all(kind in _KINDS for kind in kinds)
    for field, is_valid in valid.items():
        if not is_valid:
            raise ValueError(f"its field {field!r} cannot be {index.get(field)!r}")
    if all(kind == "none" for kind in index["outputs"]):
        raise ValueError("it has no expected value")
    return index


def _take(tensors: dict[str, Tensor], name: str, kind: str) -> Value:
    if kind == "none":
        return None
    if (tensor := tensors.pop(name, None)) is None:
        raise ValueError(f"tensor {name!r} is missing")
    if kind == "tensor":
        return tensor
    if tensor.shape or str(tensor.dtype) not in _NUMBER_DTYPES.values():
        raise ValueError(f"found {name!r} = {tensor}, needed a bool, int64 or float64 of shape ()")
    number: Scalar = np.asarray(tensor).item()
    return number


def read_bundle(path: str | os.PathLike[str]) -> tuple[str, list[Case]]:
    """Returns the method's name and its cases."""
    text, tensors = load_metadata(path).get(_KEY), load(path)

    def values(number: int, side: str) -> list[Value]:
        kinds = enumerate(index[side])
        return [_take(tensors, f"{number}.{side}.{position}", kind) for position, kind in kinds]

    try:
        index = _checked_index(text)
        cases = [Case(values(n, "inputs"), values(n, "outputs")) for n in range(index["cases"])]
        if tensors:
            raise ValueError(f"tensor {next(iter(tensors))!r} belongs to no case")
    except (ValueError, RecursionError) as error:
        raise InvalidTensorError(f"{os.fsdecode(path)} is not a test bundle: {error}") from error
    return index["method"], cases
