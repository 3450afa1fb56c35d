"""Follows one valid tensor into a library and out again, and compares it at each step."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import dlpack_bridge as db
from dlpack_bridge._harness.channel import excusing
from dlpack_bridge.conformance import _coverage as coverage
from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance import _memory as memory
from dlpack_bridge.conformance._arrays import NUMPY_RANKS, adopt, array_over, values_of
from dlpack_bridge.conformance._cases import LAYOUTS, REVERSED
from dlpack_bridge.conformance._exports import copy_of, expect_same, exports_of
from dlpack_bridge.conformance._geometry import (
    Spec,
    kind_of,
    miniature,
    shape_and_strides,
    width_of,
)
from dlpack_bridge.conformance._imports import Peer, take
from dlpack_bridge.conformance._library import Library, declared_kinds, disclaims, valid_spec
from dlpack_bridge.conformance._reader import Inspection
from dlpack_bridge.conformance._rule import (
    Case,
    Inapplicable,
    Refused,
    Skipped,
    Violation,
    WrongRefusal,
    attempt,
    attempt_invalid,
    each,
    expect,
    only_if,
)
from dlpack_bridge.conformance._values import (
    Values,
    expect_equal,
    first_address,
    is_small,
    of_tensor,
    remembering,
    span_of,
)

_VAST_BYTES = 2**30
_CONVERTED = "from_numpy changed the type or the rank, and to_numpy cannot show how"


class Transfer(NamedTuple):
    """How a tensor gets into a library, and the ways in which the resulting array is exported.

    The memory of an export is valid only until the next export is taken from the iterator.
    """

    enter: Callable[[Library, Peer], Any]
    exits: Callable[[Any], Iterator[Inspection]]
    is_import: bool  # If not, the library makes an array of its own, and may cast or reshape it.
    copy: Callable[[Any], Iterable[Inspection]] = lambda array: ()  # its export with copy=True

    def check(self, library: Library, **case: Any) -> None:
        """Pass if the values survive, or if a refused tensor is one that the library disclaims."""
        spec = valid_spec(library, case)
        try:
            _follow(library, self, spec)
        except Refused:
            if not disclaims(library, spec):
                raise

    def check_drawn(self, library: Library, **spec: Any) -> None:
        """A random tensor leaves float32 unnamed, which may not be the library's ordinary dtype."""
        self.check(library, **{"dtype": "float32", **spec})

    def check_array(self, library: Library, array: Any) -> None:
        """Each export of an array that the library made itself must hold that array's values."""
        values = attempt_invalid(values_of, library, array)
        for seen in itertools.chain(self.exits(array), self.copy(array)):
            expect_same(seen, values)

    def check_declared(self, library: Library, claim: str) -> None:
        """Each tensor of the "ranks", "dtypes" or "layouts" that it declares must get through."""
        only_if(getattr(library, claim), f"the library declares no {claim}")
        for case in _declared_cases(library, claim):
            try:
                self.check(library, **case)
            except Refused as refusal:
                raise Violation(f"{dict(case)} is declared, but was {refusal}") from None
            except Inapplicable:
                raise
            except Skipped:
                continue  # The suite cannot try this case, which is no fault of the library's.


def make_like(library: Library, peer: Peer) -> Any:
    return adopt(library, array_over(peer))


IMPORT = Transfer(take, exports_of, True, copy_of)
EXPORT = Transfer(make_like, exports_of, False, copy_of)


class _Copies(NamedTuple):
    """Which steps would copy a tensor that is too large for that."""

    entry: bool = False
    oracle: bool = False
    exits: bool = False


def _declared_cases(library: Library, claim: str) -> Iterator[Case]:
    if claim == "ranks" and library.ranks:
        fewest, most = library.ranks
        yield from each(rank=range(fewest, min(most, facts.MAX_NDIM) + 1))
    if claim == "dtypes" and library.dtypes:
        yield from each(dtype=library.dtypes)
    if claim == "layouts":
        for case in *LAYOUTS, *REVERSED:
            fits = len(case["shape"]) <= (library.ranks or (1, 2))[1] and min(case["shape"]) > 1
            if fits and kind_of(**case) in declared_kinds(library):
                yield case


def _follow(library: Library, transfer: Transfer, spec: Spec) -> None:
    is_vast = math.prod(spec["shape"] or ()) * width_of(spec) >= 8 * _VAST_BYTES
    is_far = (nbytes := spec.get("nbytes", 0)) >= _VAST_BYTES
    copies = _rehearse(library, transfer, miniature(spec), is_vast) if is_vast or is_far else None
    with memory.room_to_map(nbytes) if is_vast or is_far else nullcontext():
        try:
            peer = Peer(**spec)
        except MemoryError:
            raise Skipped("this system cannot map so much untouched memory") from None
        with _copying(bool(copies and copies.entry)):
            array = transfer.enter(library, peer)
        compare(library, transfer, peer, array, copies)


def compare(
    library: Library, transfer: Transfer, peer: Peer, array: Any, copies: _Copies | None = None
) -> None:
    """Check what a library made of the peer's tensor: by its oracle, and by its exports."""
    truth, copies = remembering(of_tensor(given := peer.seen())), copies or _Copies()
    was_read, exports = False, []
    verb = "after the import, exported" if transfer.is_import else "exported"
    try:
        with _copying(copies.oracle):
            held = _read(library, array, truth, peer, transfer.is_import)
            if transfer.is_import:
                expect_equal(held, truth, "imported")
            else:
                truth = _as_made(held, truth)
        was_read = True
    except Skipped:
        if not (transfer.is_import or copies.oracle):
            raise
    try:
        with _copying(copies.exits):
            for seen in transfer.exits(array):
                only_if(transfer.is_import or was_read or _is_unconverted(seen, truth), _CONVERTED)
                _expect_export(seen, truth, peer, verb)
                exports.append(seen)
            if not _is_large(truth, peer):
                for seen in transfer.copy(array):
                    _expect_export(seen, truth, peer, f"with copy=True, {verb}")
    except Skipped as reason:
        if not transfer.is_import:
            raise
        if not was_read:
            raise Skipped(f"neither to_numpy nor an export can show it: {reason}") from None
    if transfer.is_import:
        coverage.record(coverage.IMPORTED, given)
    if exports:
        way = coverage.EXPORTED_AGAIN if transfer.is_import else coverage.EXPORTED
        coverage.record(way, exports[0])


def ran_out_of_memory(refusal: Refused, peer: Peer) -> bool:
    """Only a large tensor excuses a MemoryError. With a small one, a size was miscalculated."""
    is_about_memory = issubclass(refusal.kind, MemoryError | db.DeviceError)
    return is_about_memory and _is_large(of_tensor(peer.seen()), peer)


def _is_large(values: Values, peer: Peer) -> bool:
    """Whether it has many elements, or a few that lie far apart."""
    return bool(peer.spec.get("sparse")) or not is_small(values)


def _read(library: Library, array: Any, truth: Values, peer: Peer, is_import: bool) -> Values:
    too_many = len(truth.shape) > NUMPY_RANKS and library._has_python
    only_if(not too_many, f"this NumPy holds only {NUMPY_RANKS} dimensions")
    if truth.name not in facts.STANDARD_DTYPES:
        only_if(truth.name in facts.EXTENDED_DTYPES, f"NumPy has no {truth.name}")
        held = attempt_invalid(values_of, library, array)
        # Libraries show such a type as integers of its width, or as wider floats.
        code, bits, _ = facts.DTYPES.get(held.scalar, (0, 0, 0))
        only_if(code > 1 and bits == facts.bits_of(truth.name), f"NumPy has no {truth.name}")
        return held
    try:
        return attempt(values_of, library, array)
    except Refused as refusal:
        if is_import and not ran_out_of_memory(refusal, peer):
            raise WrongRefusal(f"imported it, but to_numpy raised {refusal.error}") from None
        raise


def _as_made(held: Values, given: Values) -> Values:
    """`from_numpy` may cast, or change the rank. Any other change is damage."""
    if held.scalar != given.scalar:
        return held
    if len(held.shape) == len(given.shape):
        expect_equal(held, given, "from_numpy made")
        return given
    if is_small(given):
        expect(held.read(None) == given.read(None), "from_numpy made wrong values")
    return held


def _is_unconverted(seen: Inspection, given: Values) -> bool:
    return (of_tensor(seen).scalar, seen.ndim) == (given.scalar, len(given.shape))


def _expect_export(seen: Inspection, truth: Values, peer: Peer, verb: str) -> None:
    found = of_tensor(seen)
    detail = f" (strides {seen.strides})" if len(found.shape) < 9 else ""
    start, end = peer.address, peer.address + len(peer.memory)
    if start <= seen.data < end and 0 not in found.shape and found.shape == truth.shape:
        low, high = span_of(seen)
        expect(start <= low and high <= end, f"{verb} wrong values, outside the buffer{detail}")
    expect_equal(found, truth, verb, detail)


def _has_gaps(seen: Inspection) -> bool:
    shape, strides = shape_and_strides(vars(seen))
    stepping = [(n, abs(stride)) for n, stride in zip(shape, strides, strict=True) if stride]
    return math.prod(n for n, _ in stepping) <= sum((n - 1) * stride for n, stride in stepping)


def _rehearse(library: Library, transfer: Transfer, spec: Spec, is_vast: bool) -> _Copies:
    """Learn from a small tensor of the same kind where the library copies."""
    peer, oracle, exports = Peer(**spec), True, []
    start = first_address(peer.seen())
    with suppress(Skipped):
        array = transfer.enter(library, peer)
        with suppress(Skipped):
            oracle = attempt_invalid(values_of, library, array).address != start
        exports = [*transfer.exits(array)]
    exits = not exports or any(first_address(seen) != start for seen in exports)
    if is_vast or not memory.can_cap():
        return _Copies(oracle and exits, oracle, exits)
    # A few elements that lie far apart are cheap to copy, unless the gaps are copied too.
    copies_gaps = exits and any(map(_has_gaps, exports))
    return _Copies(copies_gaps, copies_gaps, copies_gaps)


@contextmanager
def _copying(copies: bool) -> Iterator[None]:
    """Run a step that would copy too much under the cap, and skip the case if memory runs out.

    It is still tried, since a library that cuts the size short succeeds, and is then caught.
    """
    if not copies:
        yield
        return
    reason = "the library or its to_numpy would copy a tensor that is too large for that"
    only_if(memory.can_cap(), reason)
    try:
        with excusing(reason):
            yield
    except (WrongRefusal, MemoryError):
        raise Skipped(reason) from None
