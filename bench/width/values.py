"""Whether two results hold the same values, as read by their own frameworks."""

from collections.abc import Mapping
from typing import Any

import numpy as np


class _Producer:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule


def _array_of(x: Any) -> Any:
    library = type(x).__module__.partition(".")[0]
    if type(x).__name__ == "PyCapsule":
        return np.from_dlpack(_Producer(x))
    if library in ("tvm_ffi", "array_api_strict"):
        return np.from_dlpack(x)
    if library == "pyarrow":
        return x.to_numpy()
    if library in ("onnxruntime", "paddle", "warp"):
        return x.numpy()
    if hasattr(x, "resolve_conj"):
        return x.numpy(force=True)
    return np.asarray(x)


def assert_same(ours: Any, theirs: Any) -> None:
    if isinstance(ours, Mapping):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, list | tuple) and ours and not isinstance(ours[0], list | int | float):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        found, needed = _array_of(ours), _array_of(theirs)
        assert found.shape == needed.shape, f"shapes {found.shape} and {needed.shape}"
        assert found.dtype.name == needed.dtype.name, f"dtypes {found.dtype} and {needed.dtype}"
        assert np.array_equal(found, needed), "the values differ"
