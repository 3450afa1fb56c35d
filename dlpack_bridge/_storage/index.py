"""The index of a sharded checkpoint, as Transformers writes it."""

import errno
import os
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from dlpack_bridge._model.errors import InvalidTensorError
from dlpack_bridge._storage.fields import brief, fault_in, json_object, parse_json, unexpected
from dlpack_bridge._storage.format import LENGTH_BYTES
from dlpack_bridge._text import printable

MAX_INDEX_BYTES = 100_000_000
_MAX_SHARD_NAME = 4096  # resolving a path takes time that is quadratic in its length
_NO_PATH = re.compile(r"[\0\ud800-\udfff]")  # a JSON string can hold these, and a path cannot
_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # it names no other folder


def is_index(path: str, file: BinaryIO) -> bool:
    """A tensor file may be named *.json too. Its bytes 4 to 7 are zero, unlike those of text."""
    if not path.lower().endswith(".json"):
        return False
    prefix = file.read(LENGTH_BYTES)
    file.seek(0)
    return prefix[4:] != bytes(4)


def _shard_path(folder: str, shard: str) -> str | None:
    """None unless it is in the folder. The file may be a link, as in a Hugging Face cache."""
    if _PLAIN_NAME.fullmatch(shard):
        return os.path.join(folder, shard)
    relative = PureWindowsPath(shard)  # which knows the separators and roots of every system
    if relative.anchor or not relative.parts or ".." in relative.parts or _NO_PATH.search(shard):
        return None
    path = os.path.join(folder, *relative.parts)
    parent = Path(os.path.realpath(os.path.dirname(path)))
    return path if parent.is_relative_to(os.path.realpath(folder)) else None


def read_index(
    path: str, file: BinaryIO, file_bytes: int
) -> tuple[Collection[str], dict[str, list[str]]]:
    """All its names in their order, and those in each shard by its path. Every shard exists."""
    if file_bytes > MAX_INDEX_BYTES:
        raise InvalidTensorError(
            f"the index has {file_bytes} bytes, and the limit is {MAX_INDEX_BYTES}"
        )
    try:
        text = file.read(file_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidTensorError(f"the index must be saved as UTF-8: {error}") from None
    weight_map = parse_json(text, "the index").get("weight_map")
    weight_map = json_object(weight_map, "the index's 'weight_map'")
    folder = os.path.dirname(path)
    by_path: dict[str, list[str]] = {}
    by_spelling: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        if type(shard) is str and shard in by_spelling:
            by_spelling[shard].append(name)
            continue
        if not isinstance(shard, str) or len(shard) > _MAX_SHARD_NAME:
            needed = f"a file's name, of at most {_MAX_SHARD_NAME} characters"
            raise fault_in(name, unexpected("its shard", shard, needed))
        if not (found := _shard_path(folder, shard)):
            raise fault_in(name, unexpected("its shard", shard, "a file inside the index's folder"))
        if not os.path.exists(found):
            reason = f"{printable(path)} lists tensor {brief.repr(name)} in a shard that is missing"
            raise FileNotFoundError(errno.ENOENT, reason, found)
        by_spelling[shard] = by_path.setdefault(found, [])
        by_spelling[shard].append(name)
    return weight_map, by_path
