"""Processes that end, are killed or fork. Each test is a program that must leave nothing."""

import os
import pickle
import random
import signal
import socket
import stat
import subprocess
import sys
import textwrap
import threading
import time
from multiprocessing import Pipe
from multiprocessing.connection import wait

import pytest

import dlpack_bridge as db
from tests.sharing.programs import (
    KIB,
    METHODS,
    MIB,
    PATIENCE,
    as_a_program,
    batch,
    bytes_in_use,
    churn,
    die,
    ended,
    is_intact,
    linux_only,
    message_for,
    nameless_files,
    receive,
    run_program,
    send_batches,
    sent,
    set_grace,
    set_limit,
    started,
)
from tests.support import run_child

pytestmark = linux_only


def send_and_end(connection, is_killed):
    send_batches(connection, range(3))
    if is_killed:
        die()


@pytest.mark.parametrize("method", METHODS)
@as_a_program()
def test_a_message_outlives_its_sender(method):
    for is_killed in False, True:  # the first time, this process has shared nothing yet
        here, there = Pipe()
        assert ended(started(method, send_and_end, there, is_killed)) == -9 * is_killed
        for number in range(3):
            received = receive(here)
            churn()
            assert (received["number"], is_intact(received)) == (number, True)


LATE_READ = """
    {first}
    import multiprocessing, sys
    {second}

    def send(connection):
        import numpy, dlpack_bridge as db
        connection.send(db.share(numpy.arange(3)))

    def run(target, *args):
        child = multiprocessing.get_context("{method}").Process(target=target, args=args)
        child.start()
        child.join()

    def between(connection):
        print("dlpack_bridge" in sys.modules, flush=True)
        run(send, connection)

    if __name__ == "__main__":
        here, there = multiprocessing.Pipe()
        run(between, there)
        try:
            print(here.recv().tolist())
        except BufferError as error:
            print(error)
"""
IN_MAIN = 'if __name__ == "__main__": import dlpack_bridge'


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("imports", ["first", "second", "never"])
def test_it_is_enough_that_an_ancestor_has_imported_the_package(tmp_path, method, imports):
    lines = {"first": "", "second": "", imports: IN_MAIN}
    (tmp_path / "main.py").write_text(textwrap.dedent(LATE_READ).format(method=method, **lines))
    is_loaded_between, outcome = run_program(tmp_path / "main.py").splitlines()
    assert is_loaded_between == str(method == "fork" and imports != "never")
    if imports == "never":
        assert "import dlpack_bridge in the main process before it starts workers" in outcome
    else:
        assert outcome == "[0, 1, 2]"


@as_a_program()
def test_no_file_is_made_before_a_child_and_no_memory_before_a_share():
    assert nameless_files() == []
    assert ended(started("fork", int)) == 0
    [file] = nameless_files()
    assert bytes_in_use() == 0
    assert stat.S_IMODE(os.stat(file).st_mode) == 0o600
    db.share(batch(0))
    assert len(nameless_files()) == 2


UNRELATED = """
import sys, dlpack_bridge as db
from tests.sharing.programs import batch, message_for
for _ in range(2):
    print(message_for(db.share(batch(int(sys.argv[1])))).hex(), flush=True)
input()
"""


@as_a_program()
def test_unrelated_programs_can_send_and_their_files_are_let_go():
    def read_first(number):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", UNRELATED, str(number)], **pipes) as sender:
            first, second = (bytes.fromhex(sender.stdout.readline()) for _ in range(2))
            assert is_intact(pickle.loads(first))
            print(file=sender.stdin, flush=True)
        return second

    late = read_first(0)
    held = pickle.loads(read_first(1))
    for number in range(2, 6):
        assert is_intact(pickle.loads(read_first(number)))
    assert len(nameless_files()) == 3
    assert is_intact(held)
    assert is_intact(pickle.loads(late))


def hold_and_wait(connection):
    held = [connection.recv() for _ in range(8)]
    connection.send(all(map(is_intact, held)))
    time.sleep(PATIENCE)


@as_a_program()
def test_a_killed_receivers_blocks_are_used_again():
    for _ in range(10):
        here, there = Pipe()
        receiver = started("fork", hold_and_wait, there)
        send_batches(here, range(8))
        assert receive(here)
        receiver.kill()
        assert ended(receiver) == -9
    assert bytes_in_use() < 10 * MIB


def in_a_fork(work):
    """Returns a function that lets the child do its work, and gives its exit code."""
    here, there = Pipe()
    if (pid := os.fork()) == 0:
        try:
            os._exit(0 if there.poll(PATIENCE) and work() else 1)
        finally:
            os._exit(2)

    def finish():
        here.send(None)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    return finish


@as_a_program()
def test_a_fork_holds_what_its_parent_drops():
    held = [db.convert_tree(db.share(batch(number)), "numpy") for number in range(3)]
    finish = in_a_fork(lambda: all(map(is_intact, held)))
    held.clear()
    churn()
    assert finish() == 0
    before = bytes_in_use()
    churn(count=11)
    assert bytes_in_use() == before


@as_a_program()
def test_a_parent_holds_what_its_fork_drops():
    held = [db.share(batch(1))]
    assert in_a_fork(lambda: held.clear() or churn() or True)() == 0
    churn()
    assert is_intact(held[0])


def fork_and_die(connection):
    held = db.share(batch(1))
    if os.fork() == 0:
        connection.poll(PATIENCE)
        connection.send(is_intact(held))
        os._exit(0)
    held = held, db.share(batch(2))
    die()


@as_a_program()
def test_a_fork_outlives_its_parent_and_keeps_only_its_own_holds():
    here, there = Pipe()
    parent = started("fork", fork_and_die, there)
    assert os.waitpid(parent.pid, 0)[1] == signal.SIGKILL
    churn(count=1)
    assert bytes_in_use() < 3 * MIB
    churn()
    here.send(None)
    assert receive(here)


@as_a_program()
def test_a_fork_with_no_descriptor_to_spare_still_holds():
    held, (here, there) = [db.share(batch(1))], Pipe()
    set_limit("RLIMIT_NOFILE", 3)
    pid = os.fork()
    set_limit("RLIMIT_NOFILE", 128)
    if pid == 0:
        there.recv()
        there.send(db.share(held.pop()))
        os._exit(0)
    held.clear()
    churn()
    here.send(None)
    assert is_intact(receive(here))


@as_a_program()
def test_a_daemon_that_closes_its_descriptors_keeps_its_tensors_and_its_files():
    held = [db.share(batch(1))]

    def as_a_daemon():
        os.closerange(3, 1000)
        files = [os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR) for _ in range(20)]
        for fd in files:
            os.write(fd, b"the user's")
        os.kill(os.getppid(), signal.SIGUSR1)
        signal.sigwait([signal.SIGUSR1])
        is_right = is_intact(held.pop()) and is_intact(sent(db.share(batch(2))))
        return is_right and all(os.pread(fd, 99, 0) == b"the user's" for fd in files)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    if (pid := os.fork()) == 0:
        os._exit(0 if as_a_daemon() else 1)
    assert signal.sigtimedwait([signal.SIGUSR1], PATIENCE)
    held.clear()
    churn()
    os.kill(pid, signal.SIGUSR1)
    assert os.waitpid(pid, 0)[1] == 0


def test_another_user_cannot_open_it_and_gets_memory_of_its_own():
    if os.geteuid() != 0:
        pytest.skip("only root can become another user")
    printed = run_child("""
        import os
        from tests.sharing.programs import *

        from dlpack_bridge._sharing import arenas, share  # the other user may not read the source
        db.convert_tree(db.share(np.ones(0)), "numpy")
        here, there = multiprocessing.Pipe()
        if os.fork() == 0:
            os.setuid(65534)
            print(is_intact(sent(db.share(batch(1)))))
            try:
                receive(there)
            except db.BridgeError as error:
                print(error, flush=True)
            os._exit(0)
        here.send(db.share(batch(2)))
        os.wait()
    """)
    assert printed.startswith("True\n")
    assert "only its own user can open" in printed


@as_a_program()
def test_forks_while_other_threads_share():
    is_done, held = threading.Event(), db.share(batch(0))

    def share_for_ever():
        while not is_done.is_set():
            sent(db.share(batch(1, 128 * KIB)))

    threads = [threading.Thread(target=share_for_ever) for _ in range(2)]
    for thread in threads:
        thread.start()
    codes = [
        in_a_fork(lambda: is_intact(db.share(batch(2))) and is_intact(held))() for _ in range(30)
    ]
    is_done.set()
    assert codes == [0] * 30


def lead_a_group(connection):
    os.setpgid(0, 0)
    here, there = Pipe()
    for _ in range(3):
        if os.fork() == 0:
            while True:
                there.send(db.share(batch(1)))
    held = [receive(here) for _ in range(20)]
    connection.send(all(map(is_intact, held)))
    time.sleep(PATIENCE)


@as_a_program(shm=2048 * MIB)
def test_a_killed_process_group_leaves_nothing():
    here, there = Pipe()
    code = f"from {__name__} import *; lead_a_group(type(Pipe()[0])({there.fileno()}))"
    with subprocess.Popen([sys.executable, "-c", code], pass_fds=[there.fileno()]) as leader:
        assert receive(here)
        system = os.statvfs("/dev/shm")
        os.killpg(leader.pid, signal.SIGKILL)
    assert (system.f_blocks - system.f_bfree) * system.f_frsize > 20 * MIB
    assert nameless_files() == []  # so the wrapper's check is of that group's file


class Packets:
    """Like a `Connection`, but a killed process cannot leave half a message behind."""

    def __init__(self, end):
        self.end, self.fileno = end, end.fileno

    def poll(self, timeout=0):
        return bool(wait([self], timeout))

    def send(self, tree):
        self.end.send(message_for(tree))

    def recv(self):
        return pickle.loads(self.end.recv(4096))


SIZES = [KIB, 5 * KIB, 70 * KIB, 300 * KIB]


def relay(connection, seed):
    """Sends new batches and old ones, keeps some, and forks now and then."""
    draw, held = random.Random(seed), []
    for number in range(seed << 16, (seed + 1) << 16):
        while connection.poll():
            held.append(connection.recv())
        held.append(db.share(batch(number, draw.choice(SIZES))))
        draw.shuffle(held)
        assert all(map(is_intact, held))
        if draw.random() < 0.02 and os.fork() == 0:
            os._exit(0)
        connection.send(held[0])
        del held[draw.randrange(4) :]
        connection.poll(None)


def leftovers(connection):
    """What can still be read of the messages to or from a killed process."""
    while connection.poll():
        try:
            yield connection.recv()
        except db.BridgeError as error:
            assert "its sender ended" in str(error)  # noqa: PT017


@as_a_program(shm=32 * MIB)
def test_random_kills():
    set_grace(0)  # more is stranded than there is room for
    draw = random.Random(int(os.environ.get("DLPACK_BRIDGE_SEED", 0)))
    workers, held, received = {}, [], 0
    for _ in range(int(os.environ.get("DLPACK_BRIDGE_KILLS", 400))):
        while len(workers) < 4:
            here, there = map(Packets, socket.socketpair(type=socket.SOCK_SEQPACKET))
            workers[here] = started("fork", relay, there, draw.randrange(2**14)), there
        for _ in range(draw.randrange(1, 12)):
            ready = wait(workers, PATIENCE)
            assert ready
            for connection in ready:
                held.append(connection.recv())
                received += 1
                connection.send(draw.choice(held))
        time.sleep(draw.random() * 1e-4)
        victim, inbox = workers.pop(outbox := draw.choice([*workers]))
        victim.kill()
        assert ended(victim) == -9
        held += leftovers(inbox)
        if draw.random() < 0.2:
            held += leftovers(outbox)
        assert all(map(is_intact, held))
        del held[: -draw.randrange(1, 8)]
    assert received > 1000
    assert bytes_in_use() < 24 * MIB
