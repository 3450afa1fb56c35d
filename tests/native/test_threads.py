"""Many threads at once. CI also runs this on a free-threaded build."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.support import run_child

THREADS = 8


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(work):
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this build has a GIL")
def test_importing_leaves_the_gil_off():
    assert run_child("import sys; db.from_dlpack(b'a'); print(sys._is_gil_enabled())") == "False"


def test_racing_consumers_get_each_capsule_once():
    forged = Forged()
    capsules = [forged.capsule() for _ in range(3000)]

    def consume(_):
        won = 0
        for capsule in capsules:
            try:
                won += db.from_dlpack(capsule).shape == (2, 3)
            except db.InvalidTensorError:
                continue
        return won

    assert sum(together(consume)) == len(capsules) == forged.deleter_calls


def test_exports_are_handed_between_threads():
    forged = Forged(shape=(64,), dtype=(1, 8, 1))
    shared, expected = [db.from_dlpack(forged)], forged.memory[:64].tobytes()
    mailbox = SimpleQueue()
    ways = [db.to_dlpack, np.from_dlpack, memoryview, lambda t: db.require(t, "C", copy=True)]

    def churn(number):
        for turn in range(1500):
            mailbox.put(ways[(number + turn) % len(ways)](shared[0]))
            assert db.convert(mailbox.get(), "numpy").tobytes() == expected

    together(churn)
    assert forged.deleter_calls == 0
    shared.clear()
    assert forged.deleter_calls == 1


def test_caches_survive_new_types_and_registrations():
    array = np.arange(5)
    spec = db.Spec("C", dtype=array.dtype)
    methods = {"__dlpack__": staticmethod(array.__dlpack__), "__dlpack_device__": lambda _: (1, 0)}
    idle = type("Idle", (db.Adapter,), {"name": "idle", "packages": ("no_such_package",)})

    def churn(number):
        for turn in range(300):
            if number == 0 and turn % 10 == 0:
                db.register(idle)
            producer = type("Producer", (), methods)()
            assert db.convert(producer, "numpy").ctypes.data == array.ctypes.data
            assert spec.require(producer).data_ptr == array.ctypes.data

    together(churn)
