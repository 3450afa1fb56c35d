"""The child process of a sandbox. Each question is answered before the next is sent.

Importing a framework takes seconds, and many questions end in a crash. So where it can, the
process imports once and forks a worker on request.
"""

import gc
import importlib
import os
import signal
import sys
import warnings
from ast import literal_eval
from collections.abc import Callable
from typing import TextIO

from dlpack_bridge._harness.channel import StartError, send, take_over_streams
from dlpack_bridge._harness.text import describe


def _work(answer: Callable[..., object], requests: TextIO, timeout: float) -> None:
    send("worker", os.getpid())
    for line in requests:
        if sys.platform != "win32":
            signal.alarm(int(timeout) + 5)  # A hung worker must not outlive a killed parent.
        match literal_eval(line):
            case ("question", question):
                send("answer", answer(*question))
            case ("shutdown",):
                return
            case _:
                break
        if sys.platform != "win32":
            signal.alarm(0)
    os._exit(0)


def _can_fork(when: str) -> bool:
    if sys.platform != "linux":  # Elsewhere, system libraries do not survive a fork.
        return False
    return when == "always" or (when == "alone" and len(os.listdir("/proc/self/task")) == 1)


def main(module: str, arguments: tuple[object, ...], fork: str, timeout: float) -> None:
    requests = take_over_streams()
    warnings.simplefilter("ignore")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        greeting, answer = importlib.import_module(module).serve(*arguments)
    except Exception as error:
        return send("error", str(error) if isinstance(error, StartError) else describe(error))
    gc.freeze()  # Keeps collections short, and a fork's pages shared.
    send("ready", (forks := _can_fork(fork), greeting))
    if not forks or sys.platform == "win32":
        return _work(answer, requests, timeout)
    for line in requests:
        if literal_eval(line) == ("fork",):
            if not (pid := os.fork()):
                return _work(answer, requests, timeout)
            send("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    main(*literal_eval(sys.argv[1]))
