"""How much shared memory a program keeps, and what happens at each limit."""

import contextlib
import os
import pickle
import time
from multiprocessing import Pipe, get_context
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from tests.sharing.programs import (
    KIB,
    MIB,
    PATIENCE,
    as_a_program,
    batch,
    bytes_in_use,
    churn,
    ended,
    is_intact,
    linux_only,
    message_for,
    receive,
    send_batches,
    sent,
    set_grace,
    set_limit,
    shared_mappings,
    started,
)

pytestmark = linux_only
DOCKER = 64 * MIB


def minor_faults():
    return int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[7])


def produce(queue, count, nbytes):
    for number in range(count):
        try:
            queue.put(db.share(batch(number, nbytes)))
        except db.BridgeError as error:
            queue.put(str(error))
            return


@pytest.mark.parametrize("nbytes", [MIB, 100 * MIB])
@as_a_program()
def test_a_steady_pipeline_allocates_and_maps_nothing(nbytes):
    source = np.ones(nbytes, "u1")

    def send(count):
        for number in range(count):
            sent(db.share(source[: nbytes - number * KIB]))

    send(3)
    before, faults = (bytes_in_use(), shared_mappings()), minor_faults()
    send(10)
    assert (bytes_in_use(), shared_mappings()) == before
    assert minor_faults() - faults < 200  # one block alone has 256 pages


@as_a_program()
def test_memory_that_is_dropped_goes_back_to_the_system():
    held = [db.empty(10 * MIB, "uint8", shared=True) for _ in range(30)]
    assert bytes_in_use() > 300 * MIB
    held.clear()
    assert bytes_in_use() < 65 * MIB
    db.empty(200 * MIB, "uint8", shared=True)
    assert bytes_in_use() < 65 * MIB


@as_a_program(shm=DOCKER)
def test_the_memory_of_small_blocks_serves_a_large_one_and_back():
    for nbytes in 4 * KIB, 60 * MIB, 100 * KIB, 29 * MIB, 3 * MIB:
        held = [db.share(batch(number, nbytes)) for number in range(60 * MIB // nbytes)]
        assert all(map(is_intact, held))
        held.clear()


@as_a_program()
def test_5000_live_batches_need_few_descriptors_and_mappings():
    set_limit("RLIMIT_NOFILE", 128)
    queue = get_context("fork").Queue()
    worker = started("fork", produce, queue, 5000, 16 * KIB)
    held = [queue.get(timeout=PATIENCE) for _ in range(5000)]
    assert ended(worker) == 0
    assert [each["number"] for each in held if is_intact(each)] == [*range(5000)]
    assert len(shared_mappings()) < 10
    assert bytes_in_use() < 1.05 * 5000 * 16 * KIB


@as_a_program()
def test_300_processes_hold_one_block():
    held, (here, there) = db.share(batch(1, KIB)), Pipe()
    for number in range(300):
        if os.fork() == 0:
            there.send(db.share(batch(number, KIB)) if is_intact(held) else None)
            here.close()
            there.poll(PATIENCE)
            os._exit(0)
    received = [receive(here) for _ in range(300)]
    assert sorted(each["number"] for each in received if is_intact(each)) == [*range(300)]


@as_a_program()
def test_little_address_space_is_needed():
    db.convert(np.ones(1), "numpy")
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGESIZE")
    set_limit("RLIMIT_AS", mapped + 700 * MIB)
    for nbytes in 32 * MIB, 64 * MIB, 128 * MIB, 256 * MIB, 128 * MIB:
        assert db.empty(nbytes, "uint8", shared=True).size == nbytes
    with pytest.raises(db.BridgeError, match="ulimit -v"):
        db.empty(512 * MIB, "uint8", shared=True)
    assert is_intact(db.share(batch(1)))


@as_a_program()
def test_a_lack_of_descriptors_names_the_cure():
    db.share(np.ones(0))
    from dlpack_bridge._sharing import arenas, refusals  # noqa: F401 - an import opens files

    for limit in range(3, 6):
        set_limit("RLIMIT_NOFILE", limit)
        with pytest.raises(db.BridgeError, match="ulimit -n"):
            db.share(batch(1))
    set_limit("RLIMIT_NOFILE", 6)
    assert is_intact(db.share(batch(1)))


@as_a_program()
def test_the_limit_of_the_table_names_the_cure():
    from dlpack_bridge import _native
    from dlpack_bridge._sharing import arenas

    held = db.share(batch(1, KIB))
    block, _ = _native.reduce_for_sending(held["x"])
    handles = [block.handle() for _ in range(2000)]
    with pytest.raises(db.BridgeError, match="only 4,194,304 rows"):
        all(block.handle() for _ in range(2**22))
    with pytest.raises(db.BridgeError, match="read each message"):
        db.share(batch(2))
    for handle in handles:
        arenas.receive(handle)
    assert is_intact(sent(db.share(batch(2))))


@contextlib.contextmanager
def filled_by_another_program():
    with open("/dev/shm/other", "wb", buffering=0) as file:
        with contextlib.suppress(OSError):
            while True:
                file.write(bytes(MIB))
        yield
    os.unlink(file.name)


@as_a_program(shm=DOCKER)
def test_a_full_file_system_is_an_error_and_what_is_held_still_travels():
    with filled_by_another_program(), pytest.raises(db.BridgeError, match="--shm-size"):
        db.share(batch(0))
    held = db.share(batch(1))
    with filled_by_another_program():
        for call in lambda: db.share(batch(2, KIB)), lambda: db.empty(1, shared=True):
            with pytest.raises(db.BridgeError, match=r"0\.0 MiB free of 64\.0 MiB.*--shm-size"):
                call()
        messages = [message_for(held) for _ in range(500)]
        assert all(is_intact(pickle.loads(message)) for message in messages)
    assert is_intact(db.share(batch(3)))


@pytest.mark.parametrize("in_flight", [2, 0])
@as_a_program(shm=DOCKER)
def test_in_docker_a_pipeline_works_or_names_the_cure(in_flight):
    queue = get_context("fork").Queue(in_flight)
    worker = started("fork", produce, queue, 30, 9_600_000)
    if in_flight:
        assert all(is_intact(queue.get(timeout=PATIENCE)) for _ in range(30))
    assert ended(worker) == 0
    if not in_flight:
        assert all(is_intact(queue.get(timeout=PATIENCE)) for _ in range(6))
        error = queue.get(timeout=PATIENCE)
        assert "in unread messages" in error
        assert "--shm-size" in error


def stranded(numbers, nbytes):
    """The messages of a sender that has ended."""
    here, there = Pipe()
    assert ended(started("fork", send_batches, there, numbers, nbytes)) == 0
    return [here.recv_bytes() for _ in numbers]


def is_readable(message):
    try:
        return is_intact(pickle.loads(message))
    except db.BridgeError as error:
        assert "its sender ended" in str(error)  # noqa: PT017
        return False


@as_a_program(shm=DOCKER)
def test_a_dead_senders_messages_are_safe_for_a_minute():
    from dlpack_bridge._sharing import arenas

    assert arenas.GRACE_SECONDS == 60
    messages = stranded(range(6), 10 * MIB)
    for _ in range(2):
        with pytest.raises(db.BridgeError, match=r"60\.0 MiB in unread messages"):
            db.share(batch(9, 10 * MIB))
        time.sleep(0.5)
    assert all(map(is_readable, messages))


@as_a_program(shm=DOCKER)
def test_then_they_go_oldest_first_and_only_for_space():
    set_grace(0.2)
    own = message_for(db.share(batch(9, 2 * MIB)))
    messages = stranded(range(3), 2 * MIB) + stranded(range(3, 6), 2 * MIB)
    churn()
    time.sleep(0.3)
    churn(count=20)
    with pytest.raises(db.BridgeError, match="no room"):
        db.empty(63 * MIB, "uint8", shared=True)  # giving them all up would not be enough
    large = db.share(batch(7, 53 * MIB))
    assert [*map(is_readable, messages)] == [False, False, True, True, True, True]
    assert is_readable(own)
    assert is_intact(large)


@as_a_program()
def test_messages_that_are_never_read_take_bounded_memory():
    set_grace(0)
    for _ in range(12):
        stranded(range(8), 8 * MIB)
    assert bytes_in_use() < (256 + 64 + 8) * MIB
