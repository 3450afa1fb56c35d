import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import dlpack_bridge

pytest.register_assert_rewrite("tests.exchange.agreement")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# Child processes test the same copy of the package, and can import the tests' helpers.
_ROOTS = [Path(dlpack_bridge.__file__).parent.parent, Path(__file__).parent.parent]
os.environ["PYTHONPATH"] = os.pathsep.join(
    [*map(str, _ROOTS), *filter(None, [os.environ.get("PYTHONPATH")])]
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """The frameworks hold millions of objects, which every collection would walk again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            dlpack_bridge.from_dlpack(b"", device="cuda")
        except dlpack_bridge.DeviceError as error:
            pytest.skip(f"needs a GPU: {error}")
