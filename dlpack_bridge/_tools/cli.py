"""The `dlpack-bridge` command."""

import argparse
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

import dlpack_bridge

_INTERRUPTED = 130  # as in the console, which may not be imported yet when this is needed


@contextlib.contextmanager
def _holding_back_interrupts() -> Iterator[list[int]]:
    """Note a Ctrl-C instead of raising it, since an interrupted import can fail with any error.

    Blocking the signal would not do, as one of NumPy's threads would take it.
    """
    held: list[int] = []
    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, lambda number, _: held.append(number))
        yield held


def _run(argv: Sequence[str] | None) -> int:
    with _holding_back_interrupts() as held:
        from dlpack_bridge._harness.console import Console
        from dlpack_bridge._tools import config
        from dlpack_bridge._tools.matrix import command as matrix
        from dlpack_bridge.conformance import _command as check

    known = {
        "check": (check, "test a library against the DLPack rules"),
        "config": (config, "print a folder that building an extension needs"),
        "matrix": (matrix, "hand tensors between all the installed frameworks"),
    }
    parser = argparse.ArgumentParser(prog="dlpack-bridge", description="Test DLPack hand-offs.")
    parser.add_argument("--version", action="version", version=dlpack_bridge.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in known.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    with Console(stopped=_INTERRUPTED if held else 0) as console:
        return int(known[arguments.command][0].run(arguments, console))


def main(argv: Sequence[str] | None = None) -> int:
    streams = list(filter(None, (sys.stdout, sys.stderr)))
    try:
        try:
            return _run(argv)
        finally:
            for stream in streams:
                stream.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            for stream in streams:  # or the interpreter would flush them again, and complain
                os.dup2(nowhere.fileno(), stream.fileno())
        return _INTERRUPTED
