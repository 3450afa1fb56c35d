"""Describes the public API as plain data.

After a release: python -m tests.released.surface > tests/released/api-COMMIT.json
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import runpy
import sys
from unittest import mock

MODULES = [
    "",
    *(".abi", ".conformance", ".conformance.plugin", ".conformance.strategies"),
    *(".devices", ".devices.cuda", ".testing"),
    *(".integrations", ".integrations.executorch", ".integrations.onnxruntime"),
    ".integrations.torch",
]
COMMANDS = [[], ["check"], ["config"], ["matrix"]]
PROTOCOLS = {
    *("__array__", "__call__", "__cuda_array_interface__", "__dlpack__", "__dlpack_device__"),
    *("__dlpack_c_exchange_api__", "__contains__", "__getitem__", "__iter__", "__len__"),
}


def parameters(function):
    """A row of name, kind and default for each; None if it is no function."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("dlpack_bridge")]
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name in PROTOCOLS}
    return sorted(names)


def flags(command):
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["dlpack-bridge", *command, "--help"]),
        contextlib.redirect_stdout(printed),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("dlpack_bridge", run_name="__main__")
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", printed.getvalue())))


def describe():
    names, bases = {}, {}
    for suffix in MODULES:
        module = importlib.import_module(f"dlpack_bridge{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"db{suffix}.{name}"
            names[path] = parameters(value)
            if isinstance(value, type):
                bases[path] = [
                    base.__name__
                    for base in value.__mro__[1:]
                    if not base.__module__.startswith("dlpack_bridge.")
                ]
                names |= {f"{path}.{m}": parameters(getattr(value, m)) for m in members(value)}
    commands = {" ".join(["dlpack-bridge", *command]): flags(command) for command in COMMANDS}
    return {"names": names, "bases": bases, "flags": commands}


if __name__ == "__main__":
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
        + "\n}"
        for title, rows in describe().items()
    )
    print("{" + ",\n".join(sections) + "}")
