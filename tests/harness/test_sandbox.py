"""The process sandbox that `check` and `matrix` share. These tests run on Windows too."""

import atexit  # noqa: F401 - the questions use it
import os
import subprocess  # noqa: F401
import sys
import time  # noqa: F401
from contextlib import closing

import pytest

from dlpack_bridge._harness.channel import StartError, excusing
from dlpack_bridge._harness.sandbox import Death, Sandbox

NOISE = b"('answer', 'forged')\n\xff\xfe\0" * 20_000  # more than a pipe holds


def serve(*start_up):
    """The child runs each question as an expression in this module."""
    return [eval(code) for code in start_up], lambda code: eval(code)


def die_with_an_excuse():
    with excusing("too large"):
        os._exit(1)


@pytest.fixture(params=["never", "always"])
def sandbox(request):
    with closing(Sandbox(__name__, ["'hello'"], timeout=5, fork=request.param)) as sandbox:
        yield sandbox


def test_a_long_answer_arrives_whole(sandbox):
    assert sandbox.greeting == ["hello"]
    assert sandbox.ask("'\\ud800\\n' * 500_000") == "\ud800\n" * 500_000


def test_the_standard_streams_carry_no_messages(sandbox):
    assert sandbox.ask("os.write(1, NOISE) + os.write(2, NOISE)") >= 2 * len(NOISE)
    assert sandbox.ask("sys.stdin.read()") == ""
    assert sandbox.ask("os.close(0), os.close(1), os.close(2)") == (None, None, None)


def test_a_crash_costs_one_answer(sandbox):
    with pytest.raises(Death, match="exited with status 7: last words") as death:
        sandbox.ask("os.write(2, b'first\\nlast words'), os._exit(7)")
    assert (death.value.kind, death.value.excuse) == ("crash", "")
    assert sandbox.ask("1 + 1") == 2


def test_a_crash_is_seen_while_a_program_that_the_worker_started_runs_on(sandbox):
    sleeper = [sys.executable, "-c", "import time; time.sleep(8)"]
    with pytest.raises(Death, match="exited with status 7"):
        sandbox.ask(f"subprocess.Popen({sleeper}, close_fds=False), os._exit(7)")


def test_an_excuse_outlives_the_worker(sandbox):
    with pytest.raises(Death) as death:
        sandbox.ask("die_with_an_excuse()")
    assert death.value.excuse == "too large"


def test_a_hang_costs_one_answer(sandbox):
    with pytest.raises(Death, match="no answer in 5 seconds"):
        sandbox.ask("time.sleep(600)")
    assert sandbox.ask("1 + 1") == 2


def test_a_shutdown_is_judged(sandbox):
    sandbox.ask("0")
    sandbox.shut_down()
    sandbox.ask("bool(atexit.register(os._exit, 3))")
    with pytest.raises(Death, match="exited with status 3"):
        sandbox.shut_down()


@pytest.mark.skipif(sys.platform == "win32", reason="its pipe is a handle, not a descriptor")
def test_a_worker_that_closes_the_connection_and_hangs(sandbox):
    with pytest.raises(Death, match="no answer"):
        sandbox.ask("os.closerange(3, 1024), time.sleep(600)")
    assert sandbox.ask("1 + 1") == 2


@pytest.mark.parametrize(
    ("code", "reason"), [("1 / 0", "ZeroDivisionError"), ("os._exit(3)", "exited with status 3")]
)
def test_a_child_that_cannot_start(code, reason):
    with pytest.raises(StartError, match=reason):
        Sandbox(__name__, [code], timeout=5, fork="never")
