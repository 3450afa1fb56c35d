"""`dlpack-bridge config`: the folders that a build system asks for."""

import argparse
import sys
from pathlib import Path

import dlpack_bridge
from dlpack_bridge._harness import console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    folders = {
        "--includedir": (dlpack_bridge.get_include(), "the folder for a compiler's -I"),
        "--cmakedir": (
            Path(dlpack_bridge.__file__).absolute().with_name("cmake"),
            "the folder for CMake's dlpack_bridge_DIR",
        ),
    }
    choice = parser.add_mutually_exclusive_group(required=True)
    for flag, (folder, meaning) in folders.items():
        choice.add_argument(
            flag, dest="folder", action="store_const", const=folder, help=f"print {meaning}"
        )


def run(arguments: argparse.Namespace) -> int:
    console.say(arguments.folder, sys.stdout)
    return 0
