"""The `dlpack-bridge` command."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

import dlpack_bridge

_INTERRUPTED = 130


@contextlib.contextmanager
def _holding_back_interrupts() -> Iterator[None]:
    """Until a command takes over. An import that is cut short can fail with any error."""
    if sys.platform == "win32":
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run(argv: Sequence[str] | None) -> int:
    from dlpack_bridge._tools.matrix import command as matrix
    from dlpack_bridge.conformance import _command as check

    known = {
        "check": (check, "test a library against the DLPack rules"),
        "matrix": (matrix, "hand tensors between all the installed frameworks"),
    }
    parser = argparse.ArgumentParser(prog="dlpack-bridge", description="Test DLPack hand-offs.")
    parser.add_argument("--version", action="version", version=dlpack_bridge.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in known.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    return int(known[arguments.command][0].run(arguments))


def main(argv: Sequence[str] | None = None) -> int:
    streams = list(filter(None, (sys.stdout, sys.stderr)))
    try:
        with _holding_back_interrupts():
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
