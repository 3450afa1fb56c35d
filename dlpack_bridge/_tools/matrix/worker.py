"""The child process that judges cells: python -m dlpack_bridge._tools.matrix.worker FRAMEWORK...

Importing the frameworks takes many seconds, and hundreds of direct calls crash. So the process
imports them once, runs nothing in them, and forks a fresh server after each crash. A fork is safe
only while there is one thread; where that cannot be shown, the runner starts a new process.
"""

import faulthandler
import json
import os
import sys
import warnings
from pathlib import Path
from typing import TextIO

from dlpack_bridge._tools.matrix.cell import Cell, judge
from dlpack_bridge._tools.matrix.frameworks import FRAMEWORKS

_HANG_SECONDS = 30


def _send(channel: TextIO, *message: object) -> None:
    print(json.dumps(message), file=channel, flush=True)


def _serve(channel: TextIO) -> None:
    while line := sys.stdin.readline():
        route, cells = json.loads(line)
        for cell in cells:
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
            _send(channel, "verdict", *judge(Cell(*cell), route))
        faulthandler.cancel_dump_traceback_later()
    os._exit(0)


def _can_fork() -> bool:
    return sys.platform == "linux" and len(list(Path("/proc/self/task").iterdir())) == 1


def main(names: list[str]) -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # frameworks print
    warnings.simplefilter("ignore")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    versions, failures = {}, {}
    for name in names:
        try:
            versions[name] = FRAMEWORKS[name].load()
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
    _send(channel, "ready", versions, failures)
    while sys.platform == "linux" and _can_fork() and (server := os.fork()):
        code = os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])
        if code == 0:
            os._exit(0)
        _send(channel, "died", code)
    _serve(channel)


if __name__ == "__main__":
    main(sys.argv[1:])
