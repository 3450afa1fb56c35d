"""Hypothesis strategies for DLPack tensors.

A tensor is a dict of keywords for `Forged`, so a failing example prints as the call that makes it:

    @given(strategies.tensors())
    def test_import(spec):
        my_from_dlpack(Forged(**spec))
"""

from typing import Any

from hypothesis import strategies as st

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._geometry import placed

__all__ = ["dtypes", "large_layouts", "large_tensors", "layouts", "malformed_tensors", "tensors"]

_Spec = dict[str, Any]


def dtypes(*, extended: bool = False) -> st.SearchStrategy[tuple[int, int, int]]:
    """(code, bits, lanes) of NumPy's types.

    Parameters
    ----------
    extended
        Whether to add bfloat16, float8 and half complex.

    Examples
    --------
    >>> from hypothesis import find
    >>> find(dtypes(extended=True), lambda dtype: dtype[0] == 4)
    (4, 16, 1)
    """
    names = facts.STANDARD_DTYPES | (facts.EXTENDED_DTYPES if extended else {})
    return st.sampled_from(list(names.values()))


@st.composite
def _layouts(draw: st.DrawFn, max_ndim: int, extents: st.SearchStrategy[int]) -> _Spec:
    shape = tuple(draw(st.lists(extents, max_size=max_ndim)))
    strides, step = [0] * len(shape), 1
    for axis in reversed(draw(st.permutations(range(len(shape))))):
        factor = draw(st.sampled_from([1, 1, 1, 2, -1, 0, -2]))
        strides[axis] = step * factor
        step *= max(shape[axis], 1) * max(abs(factor), 1)
    if draw(st.integers(0, 4)) == 4:
        strides = [draw(st.integers(-8, 8)) for _ in shape]
    return {"shape": shape, "strides": tuple(strides)}


def layouts(*, max_ndim: int = 4, max_extent: int = 4) -> st.SearchStrategy[_Spec]:
    """`shape` and `strides`: permuted, sliced, reversed, broadcast, overlapping, empty or 0-d.

    Parameters
    ----------
    max_ndim, max_extent
        The most axes, and the longest.

    Examples
    --------
    >>> vectors = tensors(layouts=layouts(max_ndim=1, max_extent=9))
    """
    # Mostly not empty, since one empty axis hides what the others do.
    return _layouts(max_ndim, st.sampled_from([*range(1, max_extent + 1)] * 3 + [0]))


@st.composite
def _tensors(
    draw: st.DrawFn,
    layouts: st.SearchStrategy[_Spec],
    dtypes: st.SearchStrategy[tuple[int, int, int]],
    far_offsets: bool = False,
) -> _Spec:
    layout, dtype = draw(layouts), draw(dtypes)
    size = -(-dtype[1] * dtype[2] // 8)
    offset = size * draw(st.sampled_from([0, 0, 1, 64]))
    if far_offsets:
        offset += draw(st.sampled_from([0, 0, 0, 2**16, 2**31, 2**32]))
    chosen = {
        "dtype": dtype,
        "version": draw(st.sampled_from([(1, 3), "legacy", (1, 0), facts.NEWEST])),
        "byte_offset": offset,
    }
    defaults = {"dtype": (2, 32, 1), "version": (1, 3), "byte_offset": 0}
    spec = placed(layout | chosen)
    return {name: value for name, value in spec.items() if value != defaults.get(name)}


def tensors(
    *,
    layouts: st.SearchStrategy[_Spec] = layouts(),  # noqa: B008
    dtypes: st.SearchStrategy[tuple[int, int, int]] = dtypes(),  # noqa: B008
) -> st.SearchStrategy[_Spec]:
    """Valid host tensors of any version and offset, each inside its buffer.

    Parameters
    ----------
    layouts, dtypes
        Strategies such as those of the same names.

    Examples
    --------
    >>> from hypothesis import find
    >>> db.from_dlpack(db.conformance.Forged(**find(tensors(), lambda spec: spec["shape"]))).ndim
    1
    """
    return _tensors(layouts, dtypes)


def _near(*powers: int) -> st.SearchStrategy[int]:
    return st.builds(lambda power, off: 2**power + off, st.sampled_from(powers), st.integers(-1, 9))


@st.composite
def large_layouts(draw: st.DrawFn) -> _Spec:
    """As `layouts`, with up to 64 axes, or one extent or stride of up to about 2**32.

    Examples
    --------
    >>> deep = large_layouts().filter(lambda layout: len(layout["shape"]) > 32)
    """
    ndim = draw(st.integers(1, 4) | st.integers(5, 12) | st.integers(13, facts.MAX_NDIM))
    axes = draw(st.lists(st.integers(0, ndim - 1), min_size=1, max_size=5, unique=True))
    shape, gaps = [1] * ndim, {}
    for axis in axes:
        shape[axis] = draw(st.integers(2, 3))
    # Only one thing is large at a time, which keeps the span below 2**36 elements.
    large = draw(st.sampled_from(["rank", "axis", "count", "stride"]))
    if large == "axis":
        shape[axes[0]] = draw(_near(7, 8, 15, 16))
    if large == "count":
        shape = [extent if axis in axes[:2] else 1 for axis, extent in enumerate(shape)]
        shape[axes[0]] = draw(_near(31, 32))
    if large == "stride":
        gaps[axes[0]] = draw(_near(7, 8, 15, 16, 31, 32))
    order = sorted(draw(st.permutations(range(ndim))), key=lambda axis: axis not in gaps)
    strides, step = [0] * ndim, 1
    for axis in reversed(order):
        factor = draw(st.sampled_from([1, 1, 1, 1, 2, -1, 0])) if shape[axis] > 1 else 1
        strides[axis] = gaps[axis] * (factor or 1) if axis in gaps else step * factor
        step *= shape[axis] * max(abs(factor), 1)
    return {"shape": tuple(shape), "strides": tuple(strides)}


def large_tensors(
    *,
    dtypes: st.SearchStrategy[tuple[int, int, int]] = dtypes(),  # noqa: B008
) -> st.SearchStrategy[_Spec]:
    """Valid host tensors of `large_layouts`, with offsets of up to 2**32 too.

    Their buffers are `sparse`, and some have billions of elements: do not copy one whole.

    Parameters
    ----------
    dtypes
        As in `tensors`.

    Examples
    --------
    >>> large = large_tensors(dtypes=dtypes(extended=True))
    """
    return _tensors(large_layouts(), dtypes, far_offsets=True)


def _with(**fields: st.SearchStrategy[Any]) -> st.SearchStrategy[_Spec]:
    return st.fixed_dictionaries(fields)


_BYTE, _HUGE = st.integers(0, 255), st.integers(2**62, 2**63 - 1)
_DEFECTS = st.one_of(
    _with(data=st.none(), data_shift=st.just(0), byte_offset=st.just(0)),
    _with(ndim=st.integers(-(2**31), -1) | st.integers(2**20, 2**31 - 1)),
    _with(shape=st.none(), ndim=st.integers(1, 4)),
    _with(shape=st.tuples(st.integers(-(2**63), -1)), strides=st.just((1,))),
    _with(shape=st.tuples(_HUGE, st.integers(4, 9)), strides=st.just("row-major")),
    _with(shape=st.just((5,)), strides=st.tuples(_HUGE | _HUGE.map(lambda n: -n - 1))),
    _with(byte_offset=st.integers(2**64 - 256, 2**64 - 1)),
    _with(dtype=st.tuples(st.integers(64, 255), _BYTE, st.just(1))),
    _with(dtype=st.tuples(st.integers(7, 14), _BYTE.filter(lambda bits: bits != 8), st.just(1))),
    _with(dtype=st.sampled_from([(2, 32, 0), (0, 0, 1), (2, 24, 1), (17, 8, 1)])),
    _with(device=st.tuples(st.integers(64, 2**31 - 1) | st.integers(-(2**31), 0), st.just(0))),
    _with(device=st.tuples(st.just(1), st.integers(-(2**31), -1))),
    _with(flags=st.integers(16, 63).map(lambda bit: 1 << bit), version=st.just((1, 99))),
)


def malformed_tensors() -> st.SearchStrategy[_Spec]:
    """Valid tensors with one defect each, for which `inspect` reports a problem.

    Examples
    --------
    >>> from hypothesis import find
    >>> spec = find(malformed_tensors(), lambda spec: True)
    >>> db.inspect(db.conformance.Forged(**spec)).problems != ()
    True
    """
    sound = tensors(layouts=_layouts(3, st.integers(1, 3)))
    return st.builds(lambda defect, spec: spec | defect, _DEFECTS, sound)
