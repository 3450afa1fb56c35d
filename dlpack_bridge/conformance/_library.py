"""How the suite drives a library, and which tensors that library says it holds."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import numpy.typing as npt

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._cases import of_rank
from dlpack_bridge.conformance._geometry import (
    LAYOUT_CLAIMS,
    Spec,
    kind_of,
    placed,
    shape_and_strides,
)


@dataclass(frozen=True, kw_only=True)
class Library:
    """What the suite needs to know about a library. Any function may raise to refuse its input.

    Parameters
    ----------
    name, version
        For the report.
    from_dlpack
        Imports a producer. Without it, the consumer rules are skipped.
    from_numpy
        Makes one of the library's own host arrays, keeping the strides if it can. Without it, the
        producer and table rules are skipped.
    to_numpy
        Gives an array's values as the library sees them. As the oracle, it should avoid DLPack.
    samples
        Makers of arrays that `from_numpy` cannot give, such as lazy views, by name.
    ranks, dtypes, layouts
        What it holds: (fewest, most) dimensions, dtype names, and a word of `Adapter.layouts`. What
        is declared must get through. Outside that, a refusal passes and a wrong value fails.

    Examples
    --------
    >>> library = Library(name="numpy", from_dlpack=numpy.from_dlpack, from_numpy=numpy.asarray)
    """

    name: str
    version: str = ""
    from_dlpack: Callable[..., Any] | None = None
    from_numpy: Callable[[npt.NDArray[Any]], Any] | None = None
    to_numpy: Callable[[Any], Any] = np.asarray
    samples: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    ranks: tuple[int, int] | None = None
    dtypes: Collection[str] | None = None
    layouts: Literal["any", "non_negative", "dense", "contiguous"] | None = None

    _has_python: ClassVar[bool] = True

    def __post_init__(self) -> None:
        match self.ranks:
            case None:
                pass
            case [int() as low, int() as high] if 0 <= low <= high:
                object.__setattr__(self, "ranks", (low, high))
            case _:
                raise ValueError(f"ranks is {self.ranks!r}; give (fewest, most), such as (1, 4)")
        if isinstance(self.dtypes, str) or (self.dtypes is not None and not len(self.dtypes)):
            raise ValueError(f"dtypes is {self.dtypes!r}; give names, such as ['float32', 'int8']")
        if self.dtypes is not None:
            object.__setattr__(self, "dtypes", tuple(map(_dtype_name, self.dtypes)))
        if self.layouts not in (None, *LAYOUT_CLAIMS):
            raise ValueError(f"layouts is {self.layouts!r}; use one of {[*LAYOUT_CLAIMS]}")


def _dtype_name(dtype: Any) -> str:
    name = str(dtype)
    if name not in facts.DTYPES:
        with suppress(TypeError):
            name = np.dtype(dtype).name
    if name not in facts.DTYPES:
        raise ValueError(f"dtypes has {dtype!r}; use any of {', '.join(facts.DTYPES)}")
    return name


def declared_kinds(library: Library) -> list[str]:
    claims = [*LAYOUT_CLAIMS]
    held = claims[: claims.index(library.layouts) + 1] if library.layouts else []
    return [kind for claim in held for kind in LAYOUT_CLAIMS[claim]]


def disclaims(library: Library, spec: Spec) -> bool:
    """Whether the tensor lies outside something that the library declares."""
    shape, strides = shape_and_strides(spec)
    return bool(
        (library.ranks and not library.ranks[0] <= len(shape) <= library.ranks[1])
        or (library.dtypes and facts.dtype_name(spec["dtype"]) not in library.dtypes)
        or (library.layouts and kind_of(shape, strides) not in declared_kinds(library))
    )


def ordinary_dtype(library: Library) -> str:
    return next(name for name in facts.DTYPES if name in (library.dtypes or facts.DTYPES))


def ordinary_shape(library: Library, rows: int = 2, columns: int = 3) -> tuple[int, ...]:
    """A matrix, or what comes nearest to one in the library."""
    fewest, most = library.ranks or (2, 2)
    if most < 2:
        return (rows * columns,) * most
    return (*(1,) * (fewest - 2), rows, columns)


def completed(library: Library, case: Mapping[str, Any]) -> Spec:
    """Keywords for `Forged`. What the case leaves open is as in the library's ordinary tensor."""
    spec = {"shape": ordinary_shape(library), "dtype": ordinary_dtype(library), **case}
    if isinstance(spec["dtype"], str):
        spec["dtype"] = facts.DTYPES[spec["dtype"]]
    if spec["dtype"] == facts.DTYPES["bool"]:
        spec.setdefault("fill", "bool")
    return spec


def valid_spec(library: Library, case: Mapping[str, Any]) -> Spec:
    """As `completed`, for a valid tensor that lies inside its buffer."""
    if "rank" not in case:
        return placed(completed(library, _lifted(library, case)))
    rest = dict(case)
    layout = of_rank(rest.pop("rank"), rest.pop("permuted", False))
    return placed(completed(library, {**layout, **rest}))


def _lifted(library: Library, case: Mapping[str, Any]) -> Spec:
    """Add leading axes of length 1, if the library holds no tensor of so few dimensions."""
    shape, strides = case.get("shape"), case.get("strides")
    if not shape or (missing := (library.ranks or (0, 0))[0] - len(shape)) <= 0:
        return {**case}
    changed = {"shape": (*(1,) * missing, *shape)}
    if isinstance(strides, tuple):
        outermost = max(abs(stride) * extent for extent, stride in zip(shape, strides, strict=True))
        changed["strides"] = (*(outermost,) * missing, *strides)
    return {**case, **changed}
