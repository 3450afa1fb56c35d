"""A type that rejects `max_version` is asked with it only once, and no flag is lost by that."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.support import read_only

ARRAY = np.arange(4.0)


class Old:
    def __dlpack__(self, stream=None):
        return ARRAY.__dlpack__()


class Careless:
    """Read-only memory, which it also gives out in a legacy capsule, as pyarrow does."""

    def __dlpack__(self, max_version=None, **keywords):
        return (
            Forged(flags=1).__dlpack__(max_version=max_version)
            if max_version
            else Old().__dlpack__()
        )


@pytest.mark.parametrize("copy", [None, False])
def test_a_type_that_rejects_the_keyword_is_remembered(copy):
    rejected = []

    class Slow:
        def __dlpack__(self, stream=None, **others):
            if others:
                rejected.append(others)
                raise TypeError(f"incompatible function arguments; invoked with {others}")
            return ARRAY.__dlpack__()

    db.from_dlpack(Slow(), copy=copy)
    rejected.clear()
    assert db.from_dlpack(Slow(), copy=copy).tolist() == ARRAY.tolist()
    assert not rejected


def test_a_proxy_is_asked_every_time():
    class Forwarding:
        def __init__(self, inner):
            self.inner = inner

        def __dlpack__(self, **keywords):
            return self.inner.__dlpack__(**keywords)

    class Translating(Forwarding):
        def __dlpack__(self, **keywords):
            try:
                return self.inner.__dlpack__(**keywords)
            except TypeError as error:
                raise TypeError(str(error)) from None

    class Lending(Forwarding):
        __dlpack__ = property(lambda self: self.inner.__dlpack__)

    for proxy in Forwarding, Translating, Lending:
        assert not db.from_dlpack(proxy(Old())).readonly
        assert db.from_dlpack(proxy(Careless())).readonly


def test_a_type_error_with_another_cause_is_not_remembered():
    failures = [TypeError("the allocator is busy")]

    class Flaky(Careless):
        def __dlpack__(self, **keywords):
            if failures:
                raise failures.pop()
            return super().__dlpack__(**keywords)

    db.from_dlpack(Flaky())
    assert db.from_dlpack(Flaky()).readonly


@pytest.mark.parametrize("new", [Careless(), read_only(ARRAY)], ids=["careless", "strict"])
def test_a_type_whose_instances_differ_keeps_their_flags(new):
    class Either:
        def __init__(self, inner=None):
            self.inner = inner

        def __dlpack__(self, **keywords):
            if self.inner is None and keywords:
                raise TypeError("unexpected keyword argument 'max_version'")
            return (ARRAY if self.inner is None else self.inner).__dlpack__(**keywords)

    if isinstance(new, np.ndarray) and np.__version__ < "2.1":
        pytest.skip("needs numpy 2.1")
    for _ in range(2):
        assert not db.from_dlpack(Either()).readonly
        assert db.from_dlpack(Either(new)).readonly
