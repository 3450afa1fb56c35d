"""The `dlpack-bridge` command."""

import argparse
import sys
from collections.abc import Sequence

import dlpack_bridge
from dlpack_bridge._harness import console
from dlpack_bridge._text import printable


def _run(argv: Sequence[str] | None) -> int:
    # These are slow to import, and by now a Ctrl-C gives no traceback.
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
    try:
        return int(known[arguments.command][0].run(arguments))
    except (ValueError, OSError) as error:
        message = f"dlpack-bridge {arguments.command}: error: {error}"
        console.say(printable(message, multiline=True), sys.stderr)
        return 2


def main(argv: Sequence[str] | None = None) -> int:
    return console.run(lambda: _run(argv))
