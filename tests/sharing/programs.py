"""Running a test as a program of its own, and looking at shared memory as the kernel does."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db

KIB, MIB = 2**10, 2**20
ON_LINUX = sys.platform == "linux"
METHODS = multiprocessing.get_all_start_methods()
PATIENCE = 60  # seconds, after which a wait counts as a hang
linux_only = pytest.mark.skipif(not ON_LINUX, reason="only Linux has shared memory")

# After the program, it waits for stragglers such as Python's resource tracker, and then reports.
_WITH_OWN_SHM = """
mount -t tmpfs -o size=$0 tmpfs /dev/shm || exit
"$@" || exit
rm -f /dev/shm/__KMP_*  # LLVM's OpenMP leaves one for each worker
is_empty() { [ $(stat -f -c '%b -eq %f' /dev/shm) ] && [ -z "$(ls -A /dev/shm)" ]; }
for attempt in $(seq 200); do is_empty && exit; sleep 0.05; done
echo "left behind: $(ls -A /dev/shm; df /dev/shm)"; exit 1
"""


@functools.cache
def _can_mount():
    command = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run_program(*arguments, shm=None):
    """With a /dev/shm of its own if the system allows, which must be empty afterwards.

    A test that names a size needs one.
    """
    command = [sys.executable, "-X", "faulthandler", *map(str, arguments)]
    if _can_mount():
        inside = ["sh", "-c", _WITH_OWN_SHM, str(shm or 4096 * MIB), *command]
        command = ["unshare", "--map-root-user", "--mount", *inside]
    elif shm:
        pytest.skip("needs unshare, for a small /dev/shm")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **output) as program:
        try:
            printed = program.communicate(timeout=4 * PATIENCE)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)
    assert program.returncode == 0, printed
    return printed.strip()


def as_a_program(shm=None):
    """The test runs in a new interpreter. Its parameters must survive `repr`."""

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            call = f"run_here({test.__module__!r}, {test.__name__!r}, {parameters!r})"
            assert run_program("-c", f"from {__name__} import *; {call}", shm=shm).endswith("ran")

        return run

    return decorate


def run_here(module, name, parameters):
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)
    print("ran")


def nameless_files():
    """The paths by which this process has a deleted or nameless file of /dev/shm open."""
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path).startswith("/dev/shm/#"):
                found.append(path)
    return found


def bytes_in_use():
    statuses = {status.st_ino: status for status in map(os.stat, nameless_files())}
    return sum(512 * status.st_blocks for status in statuses.values())


def shared_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "/dev/shm/#" in line]


def message_for(tree):
    """What any channel of multiprocessing would carry."""
    return bytes(ForkingPickler.dumps(tree))


def sent(tree):
    return pickle.loads(message_for(tree))


def batch(number, nbytes=MIB):
    """No two numbers give the same word at the same place."""
    return {"number": number, "x": np.arange(nbytes // 8, dtype=np.int64) + (number << 32)}


def is_intact(received):
    found = np.asarray(received["x"])
    return np.array_equal(found, batch(received["number"], found.nbytes)["x"])


def churn(nbytes=MIB, count=8):
    """Overwrites every block of that size which nobody holds."""
    held = [db.share(batch(-1, nbytes)) for _ in range(count)]
    held.clear()


def send_batches(connection, numbers, nbytes=MIB):
    for number in numbers:
        connection.send(db.share(batch(number, nbytes)))


def receive(connection):
    assert connection.poll(PATIENCE)
    return connection.recv()


def started(method, target, *args):
    process = multiprocessing.get_context(method).Process(target=target, args=args, daemon=True)
    process.start()
    return process


def ended(process):
    """Its exit code."""
    process.join(PATIENCE)
    return process.exitcode


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def set_limit(name, value):
    import resource

    limit = getattr(resource, name)
    resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))


def set_grace(seconds):
    from dlpack_bridge._sharing import arenas

    arenas.GRACE_SECONDS = seconds
