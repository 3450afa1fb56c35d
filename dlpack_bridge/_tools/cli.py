"""The `dlpack-bridge` command."""

import argparse
from collections.abc import Sequence

import dlpack_bridge
from dlpack_bridge._tools.matrix import command as matrix
from dlpack_bridge.conformance import _command as check

_COMMANDS = {
    "check": (check, "test a library against the DLPack rules"),
    "matrix": (matrix, "hand tensors between all the installed frameworks"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dlpack-bridge", description="Test DLPack hand-offs.")
    parser.add_argument("--version", action="version", version=dlpack_bridge.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    return int(_COMMANDS[arguments.command][0].run(arguments))
