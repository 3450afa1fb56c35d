"""The simulator's own rules: it must find what cuda.h forbids, and nothing else."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.devices.mocks import A, B
from tests.devices.simulator import LEGACY, PER_THREAD, PRIMARY

BLOCKING, SPAN = 0xB10C, range(0x1000, 0x1010)


@pytest.fixture
def simulator(unchecked_cuda):
    unchecked_cuda.create_stream(BLOCKING, is_blocking=True)
    unchecked_cuda.cuCtxPushCurrent(PRIMARY)
    return unchecked_cuda


@pytest.fixture
def call(library):
    """As the bridge would, and so with an error as a number."""
    loaded = ctypes.CDLL(str(library))
    return lambda name, *arguments: getattr(loaded, name)(*map(ctypes.c_size_t, arguments))


@pytest.mark.parametrize(
    ("first", "second", "is_ordered"),
    [
        (A, A, True),
        (A, B, False),
        (LEGACY, A, False),
        (A, LEGACY, False),
        (LEGACY, BLOCKING, True),
        (BLOCKING, LEGACY, True),
        (PER_THREAD, LEGACY, True),
        (PER_THREAD, BLOCKING, False),
    ],
)
def test_which_streams_order_each_other(simulator, first, second, is_ordered):
    simulator.launch(first, "a write", writes=[SPAN])
    simulator.launch(second, "a read", reads=[SPAN[15:]])
    assert simulator.findings == ([] if is_ordered else ["a read is not ordered after a write"])


def test_reads_do_not_conflict_with_each_other_but_with_a_later_write(simulator):
    simulator.launch(A, "one", reads=[SPAN]), simulator.launch(B, "two", reads=[SPAN])
    simulator.launch(B, "a write", writes=[SPAN])
    assert simulator.findings == ["a write is not ordered after one"]


def test_the_per_thread_stream_is_another_on_each_thread(simulator):
    simulator.launch(PER_THREAD, "a write", writes=[SPAN])
    with ThreadPoolExecutor(1) as other:
        other.submit(simulator.launch, PER_THREAD, "a read", [SPAN]).result()
    assert simulator.findings


@pytest.mark.parametrize("is_recorded_first", [True, False])
def test_a_wait_takes_the_event_as_it_is(simulator, is_recorded_first):
    event = simulator.cuEventCreate(simulator.value("CU_EVENT_DISABLE_TIMING"))
    simulator.launch(A, "a write", writes=[SPAN])
    if is_recorded_first:
        simulator.cuEventRecord(event, A)
    simulator.cuStreamWaitEvent(B, event, 0)
    simulator.cuEventRecord(event, LEGACY if is_recorded_first else A)
    simulator.launch(B, "a read", reads=[SPAN])
    assert bool(simulator.findings) != is_recorded_first


def test_work_runs_only_when_the_host_waits_for_it(simulator):
    ran = []
    for stream in A, B:
        simulator.launch(stream, "a kernel", run=lambda stream=stream: ran.append(stream))
    assert ran == []
    simulator.cuStreamSynchronize(B)
    assert ran == [B]


def test_a_free_does_not_wait(simulator):
    span = simulator.allocations[simulator.cuMemAlloc(8)]
    simulator.launch(A, "a read", reads=[span])
    simulator.cuMemFree(span.start)
    simulator.launch(A, "a late read", reads=[span])
    assert simulator.findings == [
        "a free is not ordered after a read",
        "a late read uses memory that was freed",
    ]


@pytest.mark.parametrize(
    ("mode", "spoils"),
    [("GLOBAL", [True, True]), ("THREAD_LOCAL", [True, False]), ("RELAXED", [False, False])],
)
def test_an_unsafe_call_on_this_thread_and_on_another(simulator, call, mode, spoils):
    event = simulator.cuEventCreate(simulator.value("CU_EVENT_DISABLE_TIMING"))
    simulator.begin_capture(A, mode)
    with ThreadPoolExecutor(1) as other:
        found = call("cuEventQuery", event), other.submit(call, "cuEventQuery", event).result()
    assert [*map(bool, found)] == spoils
    assert call("cuCtxSynchronize") == simulator.value("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")


def test_asking_about_the_legacy_stream_spoils_nothing(simulator, call):
    simulator.begin_capture(BLOCKING)
    implicit = simulator.value("CUDA_ERROR_STREAM_CAPTURE_IMPLICIT")
    assert (call("cuStreamIsCapturing", LEGACY, 0), simulator.findings) == (implicit, [])


def test_a_destroyed_stream(simulator, call):
    simulator.destroy_stream(A)
    assert call("cuStreamIsCapturing", A, 0)
    assert simulator.findings == ["stream a000 does not exist, which is undefined"]
