"""`inspect` beside the importer's validator, with which it shares no code."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged, inspect, strategies
from tests.support import run_child


def around(*powers):
    return st.builds(lambda power, off: 2**power + off, st.sampled_from(powers), st.integers(-3, 3))


HUGE = around(*range(56, 64), 31, 32).filter(lambda n: n < 2**63)
EXTENTS = st.integers(1, 3) | st.integers(-1, 3) | HUGE
STRIDES = st.integers(-3, 3) | HUGE | HUGE.map(lambda n: -n - 1)
PLACES = (st.integers(0, 64) | around(62, 63, 64) | around(63, 64).map(lambda n: n - 24)).filter(
    lambda n: n < 2**64
)
WIDTHS = st.sampled_from([0, 1, 2, 3, 4, 6, 8, 16, 24, 32, 64, 128])
ODD_TYPES = [(0, 1, 1), (1, 4, 3), (15, 6, 1), (17, 4, 2), (3, 64, 1), (5, 128, 9), (1, 8, 1)]
# Each sets a few fields near a limit. Several are combined, since most limits are on sums.
CHANGES = st.one_of(
    st.lists(st.tuples(EXTENTS, STRIDES), max_size=3).map(
        lambda axes: {"shape": [n for n, _ in axes], "strides": [s for _, s in axes]}
    ),
    st.fixed_dictionaries({"dtype": st.tuples(st.integers(0, 20), WIDTHS, st.integers(0, 3))}),
    st.fixed_dictionaries({"dtype": st.sampled_from(ODD_TYPES), "flags": st.sampled_from([0, 4])}),
    st.fixed_dictionaries({"device": st.tuples(st.integers(0, 23), st.integers(-1, 1))}),
    st.fixed_dictionaries({"data": PLACES}),
    st.fixed_dictionaries({"byte_offset": PLACES}),
    st.fixed_dictionaries({"flags": st.integers(0, 9)}),
    st.fixed_dictionaries({"ndim": st.sampled_from([-1, 0, 1, 64, 65, 129])}),
    st.fixed_dictionaries({"version": st.sampled_from(["legacy", (0, 8), (1, 0), (1, 9), (2, 0)])}),
    st.sampled_from([{"shape": None}, {"strides": None}, {"name": "used_dltensor_versioned"}]),
)
NEAR_LIMITS = st.lists(CHANGES, min_size=1, max_size=4).map(
    lambda changes: {name: value for change in changes for name, value in change.items()}
)


def is_refused(forged):
    try:
        db.from_dlpack(forged.capsule())
    except db.InvalidTensorError:
        return True
    except db.DeviceError:  # it is valid, and there is no driver
        pass
    return False


@settings(max_examples=3000)
@given(NEAR_LIMITS | NEAR_LIMITS | strategies.malformed_tensors() | strategies.large_tensors())
@example({"dtype": (2, 128, 1)})
@example({"dtype": (3, 24, 1)})
@example({"shape": (2**62, 4, 0), "strides": (1, 1, 1)})
@example({"shape": (0,), "byte_offset": 2**63})
@example({"shape": (2**62,), "dtype": (0, 4, 1)})
@example({"device": (9, 0), "strides": (-3, 1)})
@example({"data": 2**64 - 24})
def test_it_finds_a_problem_exactly_when_the_validator_refuses(spec):
    forged = Forged(**spec)
    problems = inspect(forged.capsule()).problems
    # The one difference: DLPack forbids this of a producer, and a consumer does well to take it.
    problems = [problem for problem in problems if not problem.startswith("strides is NULL")]
    assert bool(problems) == is_refused(forged), problems


def test_it_loads_only_the_reader():
    loaded = run_child("""
        import sys
        before = {*sys.modules}
        assert db.inspect(np.ones(3)).shape == (3,)
        print(*sorted({*sys.modules} - before))
    """).split()
    ours = [name.removeprefix("dlpack_bridge.") for name in loaded if "dlpack" in name]
    assert ours == [f"conformance{part}" for part in ("", "._facts", "._probe", "._reader")]
    assert {*loaded} - {"dataclasses", "copy", "struct", "_struct"} == {
        f"dlpack_bridge.{name}" for name in ours
    }
