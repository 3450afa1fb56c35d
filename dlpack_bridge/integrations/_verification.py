"""Comparing what a method returned with what a test case expects."""

from collections.abc import Iterator, Sequence

import numpy as np

from dlpack_bridge._native import Tensor
from dlpack_bridge.integrations._bundles import Value
from dlpack_bridge.testing import assert_close


def _comparable(value: Value) -> object:
    return value if isinstance(value, Tensor) else np.asarray(value)


def mismatches(
    actual: Sequence[Value],
    expected: Sequence[Value],
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
) -> Iterator[str]:
    if len(actual) != len(expected):
        yield f"found {len(actual)} output(s), expected {len(expected)}"
        return
    for position, (found, recorded) in enumerate(zip(actual, expected, strict=True)):
        if found is None or recorded is None:
            if found is not recorded:
                yield f"output {position}: found {found}, expected {recorded}"
            continue
        try:
            assert_close(
                _comparable(found), _comparable(recorded), rtol=rtol, atol=atol, equal_nan=equal_nan
            )
        except AssertionError as error:
            yield f"output {position}: {error}"
