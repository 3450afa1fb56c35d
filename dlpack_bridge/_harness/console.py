"""How a command prints, writes its reports, and ends early without losing them.

A signal is only noted, unless the command is waiting for a child or a reader. An exception raised
anywhere else could cut a report short, break an import, or vanish in a finalizer.
"""

import errno
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CLOSED = (errno.EPIPE, errno.EINVAL, errno.EIO)  # a pipe, a pipe on Windows, a terminal
_stopped = 0  # or the exit status that says why
_waiting = False


def _stop(number: int = signal.SIGINT, frame: object = None) -> None:
    global _stopped, _waiting
    _stopped = _stopped or 128 + number
    if _waiting:
        _waiting = False
        raise KeyboardInterrupt


def check() -> None:
    """Raise KeyboardInterrupt if the command has been stopped."""
    if _stopped:
        raise KeyboardInterrupt


@contextmanager
def waiting() -> Iterator[None]:
    """Surrounds a call that may block, so that a signal raises KeyboardInterrupt in it."""
    global _waiting
    try:
        _waiting = True
        yield
    finally:
        _waiting = False


def run(command: Callable[[], int]) -> int:
    """Returns the command's exit status, or that of the signal or closed pipe that stopped it."""
    global _stopped
    # A signal that is ignored, as under nohup, stays so.
    heeded = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, _stop) for number in heeded}
    try:
        status = command()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit:  # from argparse, whose text may still be in a buffer
        for stream in sys.stdout, sys.stderr:
            say("", stream, end="")
        if not (status := _stopped):
            raise
    finally:
        for number, handler in handlers.items():
            # A second Ctrl-C would give a traceback while the interpreter shuts down.
            signal.signal(number, signal.SIG_IGN if _stopped else handler)
        stopped, _stopped = _stopped, 0
    return stopped or status


def say(text: object, stream: TextIO | None, end: str = "\n") -> None:
    """Print. A stream that has lost its reader stops the command, as Ctrl-C does."""
    if stream is None:
        return
    try:
        with waiting():
            print(text, end=end, file=stream, flush=True)
    except (OSError, KeyboardInterrupt) as error:
        # Otherwise the interpreter would flush it again on exit, and complain or block.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if isinstance(error, OSError) and error.errno not in _CLOSED:
            raise
        _stop()


def check_destinations(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: give a file in a folder that exists")


def deliver(report: object, *files: tuple[Path | None, Callable[[], str]]) -> None:
    """Write each file, even if another fails. Printing comes last, as it may block."""
    failures = []
    for path, render in files:
        if path is None:
            continue
        try:
            with waiting() if path.is_fifo() else nullcontext():
                path.write_text(render(), encoding="utf-8")
        except (BrokenPipeError, KeyboardInterrupt):
            _stop()
        except OSError as error:
            failures.append(OSError(error.errno, error.strerror, str(path)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    say(report, sys.stdout)
    if failures:
        raise failures[0]
