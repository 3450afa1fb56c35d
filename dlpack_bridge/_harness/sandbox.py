"""Puts questions to a child process, and goes on when it crashes or hangs."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal, TypeAlias

from dlpack_bridge._harness import console
from dlpack_bridge._harness.channel import StartError

# When a worker may be forked from the process that did the imports. "alone" forks only if that
# process has one thread, as a fork would inherit the locks that other threads hold.
Forking: TypeAlias = Literal["never", "alone", "always"]

_IMPORT_SECONDS = 300
_CAUSE = re.compile(r"what\(\):.*|Check failed.*|Fatal Python error.*|Assertion.*|\w*Sanitizer: .*")


class Death(Exception):
    """The worker crashed or hung. `excuse` is the reason that it gave beforehand, if any."""

    def __init__(self, kind: Literal["crash", "hang"], ending: str, output: str, excuse: str):
        super().__init__(ending + output)
        self.kind, self.ending, self.excuse = kind, ending, excuse


class Sandbox:
    """A child that calls `module.serve(*arguments)`, which returns a greeting and a function.

    That function answers each question in a worker, which is replaced whenever it dies or is
    ended. The child's own output goes to a log, which is read only to explain a death.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[object],
        *,
        timeout: float,
        fork: Forking,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._job = (module, arguments, fork, timeout)
        self._timeout, self._environment = timeout, environment or {}
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "output")
        self._process: subprocess.Popen[bytes] | None = None
        self._worker: int | None = None
        self._excuse, self.forks = "", False
        try:
            self.greeting = self._start()
        except BaseException:
            self.close()
            raise

    def ask(self, *question: object) -> Any:
        """The answer. Raises Death if there is none."""
        if self._process is None:
            self._start()
        if self._worker is None:
            if self.forks:
                self._send("fork")
            kind, self._worker = self._receive(_IMPORT_SECONDS)
            if kind != "worker":
                self._worker = None
                raise StartError(f"no worker would start{self._output(0)}")
        return self._exchange("question", question, self._timeout)

    def shut_down(self) -> None:
        """Have the worker's interpreter exit in the usual way. Raises Death if it does not."""
        # A fork may wait for threads that it does not have, so it is not given long.
        self._exchange("shutdown", (), min(self._timeout, 2) if self.forks else self._timeout)

    def end_worker(self) -> None:
        """Let the next question go to a clean process, if that is cheap."""
        if self.forks:
            self._kill()

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _exchange(self, request: str, question: object, timeout: float) -> Any:
        logged, self._excuse = self._log.stat().st_size, ""
        self._send(request, question)
        kind, detail = self._receive(timeout)
        if kind == "hang":
            self._kill()
            raise Death("hang", f"no answer in {timeout:g} seconds", "", self._excuse)
        if kind == "exit" and (detail or request != "shutdown"):
            output = self._output(logged, or_last=detail >= 0)
            raise Death("crash", _ending(detail), output, self._excuse)
        return detail

    def _start(self) -> Any:
        path = os.pathsep.join(map(os.path.abspath, [*sys.path, os.curdir]))
        self._child, theirs = Pipe()
        handle = theirs.fileno()
        # Not a multiprocessing.Process, which would run the user's main script again.
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(handle)],
                stdout=log,
                stderr=log,
                env={**os.environ, **self._environment, "PYTHONPATH": path},
                **_popen_options(handle),
            )
        self._send("start", self._job)
        kind, detail = self._receive(_IMPORT_SECONDS)
        if kind != "ready":
            raise StartError(f"{_ending(detail)}{self._output(0)}" if kind == "exit" else detail)
        self.forks, greeting = detail
        return greeting

    def _send(self, kind: str, detail: object = None) -> None:
        with suppress(OSError):  # `_receive` reports a dead child.
            self._child.send((kind, detail))

    def _receive(self, timeout: float) -> tuple[str, Any]:
        """The next message. Silence gives a "hang", and the end of the child an "exit"."""
        assert self._process
        try:
            with console.waiting():
                console.check()
                while self._child.poll(timeout):
                    kind, detail = self._child.recv()
                    if kind == "exit":
                        self._worker = None
                    if kind != "excuse":
                        return kind, detail
                    self._excuse = detail
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                with console.waiting():
                    console.check()
                    status = self._process.wait(timeout)
                self._stop()
                return "exit", status
        return "hang", "it hangs"

    def _kill(self) -> None:
        if self._worker is not None and self.forks and sys.platform != "win32":
            with suppress(ProcessLookupError):
                os.kill(self._worker, signal.SIGKILL)
            # An answer may have been on its way.
            while self._worker is not None and self._receive(_IMPORT_SECONDS)[0] != "hang":
                pass
        elif self._worker is not None:
            self._stop()

    def _stop(self) -> None:
        """Kill the child, with whatever it has forked or started."""
        if process := self._process:
            if sys.platform != "win32":
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
            self._child.close()
        self._process = self._worker = None

    def _output(self, position: int, or_last: bool = True) -> str:
        """The line of the child's output that best explains its death."""
        with self._log.open("rb") as log:
            log.seek(position)
            text = log.read(1 << 20).decode(errors="replace").strip()
        last = text.rpartition("\n")[2] if or_last else ""
        line = found.group() if (found := _CAUSE.search(text)) else last
        return f": {' '.join(line.split())[:200]}" if line else ""


def _ending(code: int) -> str:
    with suppress(ValueError):
        return f"killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


def _popen_options(handle: int) -> dict[str, Any]:
    """Pass the handle on. In a process group of its own, the child cannot crash from Ctrl-C."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        group = subprocess.CREATE_NEW_PROCESS_GROUP
        return {"stdin": subprocess.DEVNULL, "startupinfo": startup, "creationflags": group}
    # Not pass_fds: if our standard streams are closed, the handle has the number of one of them.
    return {"stdin": handle, "start_new_session": True}
