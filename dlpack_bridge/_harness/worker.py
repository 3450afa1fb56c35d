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
from collections.abc import Callable

from dlpack_bridge._harness.channel import StartError, connect, receive, send
from dlpack_bridge._text import describe


def _work(answer: Callable[..., object], timeout: float) -> None:
    send("worker", os.getpid())
    while True:
        kind, question = receive()
        if sys.platform != "win32":
            signal.alarm(int(timeout) + 5)  # A hung worker must not outlive a killed parent.
        if kind == "shutdown":
            return
        send("answer", answer(*question))
        if sys.platform != "win32":
            signal.alarm(0)


def _can_fork(when: str) -> bool:
    if sys.platform != "linux":  # Elsewhere, system libraries do not survive a fork.
        return False
    return when == "always" or (when == "alone" and len(os.listdir("/proc/self/task")) == 1)


def main() -> None:
    connect(int(sys.argv[1]))
    _, (module, arguments, fork, timeout) = receive()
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
        return _work(answer, timeout)
    while True:
        if receive()[0] == "fork":  # Any other message was for a worker that has died.
            if not (pid := os.fork()):
                return _work(answer, timeout)
            send("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    main()
