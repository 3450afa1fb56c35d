"""The child process: loads a target, then runs the cases that it is sent.

Messages are Python literals, one a line, and each is answered before the next is sent. Importing
a framework takes seconds, so where it can the process imports once and forks a worker on request.
"""

import gc
import os
import signal
import sys
import warnings
from ast import literal_eval
from pathlib import Path
from typing import Any, TextIO

from dlpack_bridge.conformance._library import Library, TargetError, load
from dlpack_bridge.conformance._rule import Skipped, Violation, describe
from dlpack_bridge.conformance._rules import PROCEDURES


def _limit(memory: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # Not RLIMIT_AS: frameworks and sanitizers reserve terabytes that they never touch.
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        cap = used + memory if hard == resource.RLIM_INFINITY else min(used + memory, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def _verdict(library: Library, rule: str, case: dict[str, Any]) -> tuple[str, str]:
    try:
        PROCEDURES[rule].check(library, **case)
    except Skipped as reason:
        return "skip", str(reason)
    except Violation as violation:
        return "fail", str(violation)
    except Exception as error:
        return "fail", f"unexpected {describe(error)}"
    return "pass", ""


def _send(channel: TextIO, *message: object) -> None:
    print(ascii(message), file=channel, flush=True)


def _serve(library: Library, requests: TextIO, channel: TextIO, timeout: float) -> None:
    _send(channel, "worker", os.getpid())
    for line in requests:
        if sys.platform != "win32":
            signal.alarm(int(timeout) + 5)  # A hung worker must not outlive a killed parent.
        match literal_eval(line):
            case ("case", rule, case):
                verdict = _verdict(library, rule, case)
                gc.collect()  # A crash on release belongs to this case.
                _send(channel, *verdict)
            case ("shutdown",):
                return
            case _:
                break
        if sys.platform != "win32":
            signal.alarm(0)
    os._exit(0)


def main(target: str, mode: str, memory: str, timeout: str) -> None:
    # Whatever the library prints or reads must stay out of the conversation.
    requests, channel = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    try:
        library = load(target)
    except Exception as error:
        _send(channel, "error", str(error) if isinstance(error, TargetError) else describe(error))
        return
    _limit(int(memory))
    gc.freeze()  # Keeps the many collections that the rules ask for short.
    _send(channel, "library", str(library.name), str(library.version), tuple(library.samples))
    if mode != "fork" or sys.platform == "win32":
        return _serve(library, requests, channel, float(timeout))
    for line in requests:
        if literal_eval(line) == ("fork",):
            if not (pid := os.fork()):
                return _serve(library, requests, channel, float(timeout))
            _send(channel, "exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
