"""Runs cases in a child process, and turns a crash or a hang into a verdict."""

import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from ast import literal_eval
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

from dlpack_bridge.conformance._children import ending, start, stop
from dlpack_bridge.conformance._library import TargetError
from dlpack_bridge.conformance._rule import Case

Status: TypeAlias = Literal["pass", "skip", "fail", "crash", "hang"]
Verdict: TypeAlias = tuple[Status, str]

_IMPORT_SECONDS = 300
_CAUSE = re.compile(r"what\(\):.*|Check failed.*|Fatal Python error.*|Assertion.*|\w*Sanitizer: .*")


class Sandbox:
    """A target loaded in a child process. Its worker is replaced whenever it dies or is ended."""

    def __init__(self, target: str, *, timeout: float, memory: int, fork: bool) -> None:
        self.target, self.timeout, self.memory = target, timeout, memory
        # Elsewhere, system libraries do not survive a fork.
        self.fork = fork and sys.platform == "linux"
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "output")
        self._process: subprocess.Popen[str] | None = None
        self._worker: int | None = None
        try:
            self.name, self.version, self.samples = self._start()
        except BaseException:
            self.close()
            raise

    def run(self, rule: str, case: Case, *, shutdown: bool = False) -> Verdict:
        """Run one case. With `shutdown`, the interpreter must then exit cleanly too."""
        if self._process is None:
            self._start()
        if self._worker is None:
            if self.fork:
                self._send("fork")
            kind, self._worker = self._receive(_IMPORT_SECONDS)
            if kind != "worker":
                self._worker = None
                raise TargetError(f"cannot start a worker for {self.target}: {self._output(0)}")
        logged = self._log.stat().st_size
        self._send("case", rule, dict(case))
        kind, detail = self._receive(self.timeout)
        if shutdown and kind == "pass":
            self._send("shutdown")
            # A fork may wait for threads that it does not have. The caller then tries without.
            kind, detail = self._receive(min(self.timeout, 2) if self.fork else self.timeout)
            if (kind, detail) == ("exit", 0):
                kind, detail = "pass", ""
        if kind == "hang":
            self._kill()
            return "hang", f"no answer in {self.timeout:g} seconds"
        if kind == "exit":
            return "crash", f"{ending(detail)}{self._output(logged, or_last=detail >= 0)}"
        if kind == "fail":
            self.end_worker()
        return kind, detail

    def end_worker(self) -> None:
        """Let the next case start from a clean process, if that is cheap."""
        if self.fork:
            self._kill()

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _start(self) -> tuple[Any, ...]:
        mode = "fork" if self.fork else "plain"
        arguments = [self.target, mode, str(self.memory), str(self.timeout)]
        path = os.pathsep.join(map(os.path.abspath, [*sys.path, os.curdir]))
        with self._log.open("ab") as log:
            self._process = start(f"{__package__}._worker", arguments, {"PYTHONPATH": path}, log)
        self._messages: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self._process, self._messages), daemon=True).start()
        kind, *details = self._receive(_IMPORT_SECONDS)
        if kind == "library":
            return tuple(details)
        reason = f"{ending(details[0])}{self._output(0)}" if kind == "exit" else details[0]
        raise TargetError(f"cannot load {self.target}: {reason}")

    def _send(self, *message: object) -> None:
        assert self._process
        with suppress(OSError):  # A dead process is reported by the next message.
            print(ascii(message), file=self._process.stdin, flush=True)

    def _receive(self, timeout: float) -> tuple[Any, ...]:
        try:
            kind, *details = self._messages.get(timeout=timeout)
        except queue.Empty:
            return "hang", "it hangs"
        if kind == "gone":
            self._stop()
        if kind in ("gone", "exit"):
            kind, self._worker = "exit", None
        return kind, *details

    def _kill(self) -> None:
        if self._worker is not None and self.fork and sys.platform != "win32":
            with suppress(ProcessLookupError):
                os.kill(self._worker, signal.SIGKILL)
            # An answer may have been on its way.
            while self._worker is not None and self._receive(_IMPORT_SECONDS)[0] != "hang":
                pass
        elif self._worker is not None:
            self._stop()

    def _stop(self) -> None:
        if self._process:
            stop(self._process)
        self._process = self._worker = None

    def _output(self, position: int, or_last: bool = True) -> str:
        """The line of the child's output that best explains its death."""
        with self._log.open("rb") as log:
            log.seek(position)
            text = log.read(1 << 20).decode(errors="replace").strip()
        last = text.rpartition("\n")[2] if or_last else ""
        line = found.group() if (found := _CAUSE.search(text)) else last
        return f": {' '.join(line.split())[:200]}" if line else ""


def _listen(process: "subprocess.Popen[str]", messages: "queue.SimpleQueue[Any]") -> None:
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            with suppress(SyntaxError, ValueError):  # Start-up hooks may print before the worker.
                if isinstance(message := literal_eval(line), tuple):
                    messages.put(message)
    messages.put(("gone", process.wait()))
