"""Puts questions to a child process, and goes on when it crashes or hangs."""

import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from ast import literal_eval
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

from dlpack_bridge._harness.channel import StartError

# When a worker may be forked from the process that did the imports. "alone": if that has no
# second thread, whose locks the fork would inherit.
Forking: TypeAlias = Literal["never", "alone", "always"]

_IMPORT_SECONDS = 300
_CAUSE = re.compile(r"what\(\):.*|Check failed.*|Fatal Python error.*|Assertion.*|\w*Sanitizer: .*")
# CPython 3.11's parser fails if a finalizer lets a second thread in. So the threads that listen
# only pass lines on, and those that ask take turns.
_PARSING = threading.Lock()


class Death(Exception):
    """The worker crashed or hung. `excuse` is the reason that it gave beforehand, if any."""

    def __init__(self, kind: Literal["crash", "hang"], ending: str, output: str, excuse: str):
        super().__init__(ending + output)
        self.kind, self.ending, self.excuse = kind, ending, excuse


class Sandbox:
    """A child that calls `module.serve(*arguments)`, which returns a greeting and a function.

    That function answers each question in a worker, which is replaced whenever it dies or is
    ended. All that passes between the processes is Python literals.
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
        self._order = (module, tuple(arguments), fork, timeout)
        self._timeout, self._environment = timeout, environment or {}
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "output")
        self._process: subprocess.Popen[str] | None = None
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
        return self._exchange(("question", question), self._timeout)

    def shut_down(self) -> None:
        """Have the worker's interpreter exit in the usual way. Raises Death if it does not."""
        # A fork may wait for threads that it does not have, so it is not given long.
        self._exchange(("shutdown",), min(self._timeout, 2) if self.forks else self._timeout)

    def end_worker(self) -> None:
        """Let the next question go to a clean process, if that is cheap."""
        if self.forks:
            self._kill()

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _exchange(self, message: tuple[object, ...], timeout: float) -> Any:
        logged, self._excuse = self._log.stat().st_size, ""
        self._send(*message)
        kind, detail = self._receive(timeout)
        if kind == "hang":
            self._kill()
            raise Death("hang", f"no answer in {timeout:g} seconds", "", self._excuse)
        if kind == "exit" and (detail or message != ("shutdown",)):
            output = self._output(logged, or_last=detail >= 0)
            raise Death("crash", _ending(detail), output, self._excuse)
        return detail

    def _start(self) -> Any:
        path = os.pathsep.join(map(os.path.abspath, [*sys.path, os.curdir]))
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", ascii(self._order)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **self._environment, "PYTHONPATH": path},
                errors="replace",  # Our messages are ASCII, but start-up hooks may print anything.
                # In its own process group, Ctrl-C does not reach it and pass for a crash.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self._process, self._lines), daemon=True).start()
        kind, detail = self._receive(_IMPORT_SECONDS)
        if kind != "ready":
            raise StartError(f"{_ending(detail)}{self._output(0)}" if kind == "exit" else detail)
        self.forks, greeting = detail
        return greeting

    def _send(self, *message: object) -> None:
        assert self._process
        with suppress(OSError):  # A dead process is reported by the next message.
            print(ascii(message), file=self._process.stdin, flush=True)

    def _receive(self, timeout: float) -> tuple[str, Any]:
        while True:
            try:
                kind, detail = _message_in(self._lines.get(timeout=timeout))
            except queue.Empty:
                return "hang", "it hangs"
            if kind == "excuse":
                self._excuse = detail
            elif kind != "noise":
                break
        if kind == "gone":
            self._stop()
        if kind in ("gone", "exit"):
            kind, self._worker = "exit", None
        return kind, detail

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
            if sys.platform != "win32" and process.returncode is None:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()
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


def _message_in(line: str) -> tuple[str, Any]:
    with _PARSING, suppress(SyntaxError, ValueError):
        if isinstance(message := literal_eval(line), tuple) and len(message) == 2:
            return message
    return "noise", line  # Start-up hooks may print before the worker does.


def _listen(process: "subprocess.Popen[str]", lines: "queue.SimpleQueue[str]") -> None:
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            lines.put(line)
    lines.put(ascii(("gone", process.wait())))
