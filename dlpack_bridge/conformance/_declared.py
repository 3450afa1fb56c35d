"""Holding a library to the ranks, dtypes and layouts that it declares."""

from collections.abc import Iterator

from dlpack_bridge.conformance import _facts as facts
from dlpack_bridge.conformance._cases import LAYOUTS, REVERSED
from dlpack_bridge.conformance._geometry import kind_of
from dlpack_bridge.conformance._handover import Route, follow
from dlpack_bridge.conformance._library import Library, declared_kinds
from dlpack_bridge.conformance._rule import (
    Case,
    Inapplicable,
    Refused,
    Skipped,
    Violation,
    each,
    only_if,
)

CLAIMS = each(claim=["ranks", "dtypes", "layouts"])


def _cases(library: Library, claim: str) -> Iterator[Case]:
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


def expect_claim(library: Library, route: Route, claim: str) -> None:
    only_if(getattr(library, claim), f"the library declares no {claim}")
    for case in _cases(library, claim):
        try:
            follow(library, route, case)
        except Refused as refusal:
            raise Violation(f"{dict(case)} is declared, but was {refusal}") from None
        except Inapplicable:
            raise
        except Skipped:
            continue  # The suite cannot try this case, which is no fault of the library's.
