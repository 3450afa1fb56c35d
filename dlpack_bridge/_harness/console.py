"""How a command prints, writes its reports, and ends early without losing them."""

import errno
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TextIO

INTERRUPTED = 130
_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CLOSED = (errno.EPIPE, errno.EINVAL, errno.EIO)  # a pipe, a pipe on Windows, a terminal


def check_destinations(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: give a file in a folder that exists")


class Console:
    """Surrounds a command. A signal or a closed pipe ends its `work`, not its reports."""

    def __init__(self, stopped: int = 0) -> None:
        self.stopped = stopped  # 0, or the exit status that says why
        self._interruptible = self._signalled = False
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._handlers[number] = signal.signal(number, self._on_signal)
        self._unraisable, sys.unraisablehook = sys.unraisablehook, self._on_unraisable
        return self

    def __exit__(self, *_: object) -> None:
        sys.unraisablehook = self._unraisable
        for number, handler in self._handlers.items():
            # A second Ctrl-C would give a traceback while the interpreter shuts down.
            signal.signal(number, signal.SIG_IGN if self._signalled else handler)

    def _on_signal(self, number: int, _: object) -> None:
        self._signalled = True
        self._stop(128 + number)

    def _on_unraisable(self, event: Any) -> None:
        """Python drops an interrupt that lands in a finaliser. `check` raises it again."""
        if event.exc_type is not KeyboardInterrupt:
            self._unraisable(event)

    def _stop(self, status: int) -> None:
        self.stopped = self.stopped or status
        is_cleaning_up = isinstance(sys.exception(), KeyboardInterrupt)
        if self._interruptible and not is_cleaning_up:
            raise KeyboardInterrupt

    def _interruptibly(self, function: Callable[[], object]) -> None:
        was_stopped = self.stopped
        try:
            self._interruptible = True
            function()
        except KeyboardInterrupt:
            self.stopped = self.stopped or INTERRUPTED
        except Exception:
            if self.stopped == was_stopped:  # an interrupted import can fail with any error
                raise
        finally:
            self._interruptible = False

    def work(self, function: Callable[[], object]) -> None:
        """Run it until it returns or the command is stopped."""
        if not self.stopped:
            self._interruptibly(function)

    def check(self) -> None:
        """Call this at each step of the work, to end it if the command has been stopped."""
        if self.stopped:
            raise KeyboardInterrupt

    def say(self, text: str, stream: TextIO | None, end: str = "\n") -> None:
        if stream is None:
            return
        encoding = stream.encoding or "utf-8"
        try:
            stream.write((text + end).encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except OSError as error:
            # Otherwise the interpreter would try to flush it again on exit, and complain.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            if error.errno not in _CLOSED:
                raise
            self._stop(INTERRUPTED)

    def deliver(self, report: object, *files: tuple[Path | None, Callable[[], str]]) -> None:
        """Write each file, even if another fails. Printing comes last, as it may block."""
        failures = []
        for path, render in files:
            if path is None:
                continue
            write = functools.partial(path.write_text, render(), encoding="utf-8")
            try:
                if path.exists() and not path.is_file():  # a pipe waits for its reader
                    self._interruptibly(write)
                else:
                    write()
            except BrokenPipeError:
                self._stop(INTERRUPTED)
            except OSError as error:
                failures.append(OSError(error.errno, error.strerror, str(path)))
        self._interruptibly(lambda: self.say(str(report), sys.stdout))
        if failures:
            raise failures[0]
