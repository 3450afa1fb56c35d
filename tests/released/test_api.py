"""Every name, parameter and option that a released manual shows is still there.

What the manual does not show may change freely, so a record lists nothing else. Defaults and
behaviour are left to the other tests. A release adds its own record, written from its manual.
"""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import dlpack_bridge as db
from dlpack_bridge._tools.cli import main

ENTRIES = sorted(
    {
        line
        for record in Path(__file__).parent.glob("api-*.txt")
        for line in record.read_text().splitlines()
        if line and not line.startswith("#")
    }
)
COMMANDS = [entry for entry in ENTRIES if entry.startswith("dlpack-bridge ")]
NAMES = [entry for entry in ENTRIES if entry not in COMMANDS]


def a_copy():
    with db.track_copies() as copies:
        db.from_dlpack(b"ab", copy=True)
    return copies[0]


# For a class that has no public name, or whose members are set on each instance.
INSTANCES = {
    "Copy": a_copy,
    "conformance.Forged": lambda: db.conformance.Forged(),
}


def resolve(path):
    return pkgutil.resolve_name(f"dlpack_bridge.{path}".rstrip("."))


def is_there(path):
    home, _, name = path.rpartition(".")
    owner = INSTANCES[home]() if home in INSTANCES else resolve(home)
    fields = [vars(cls).get("__annotations__", ()) for cls in getattr(owner, "__mro__", ())]
    return hasattr(owner, name) or any(name in names for names in fields)


def bind_as_shown(function, parameters, *receiver):
    """Raises TypeError unless it takes each parameter in every way that the manual allows."""
    shown = ast.parse(f"def f({parameters}): ...").body[0].args
    by_position, either_way, by_name = (
        {argument.arg: argument.arg for argument in arguments}
        for arguments in (shown.posonlyargs, shown.args, shown.kwonlyargs)
    )
    more = ["one", "two"] if shown.vararg else []
    if shown.kwarg:
        by_name["any_other_name"] = None
    signature, leading = inspect.signature(function), [*receiver, *by_position]
    positional = signature.bind(*leading, *either_way, *more, **by_name)
    if either_way and positional != signature.bind(*leading, **either_way, **by_name):
        raise TypeError(f"{list(either_way)} are not in that order")


@pytest.mark.parametrize("entry", NAMES, ids=lambda entry: entry.partition("(")[0])
def test_a_released_name_is_still_there(entry):
    path, parameters = re.fullmatch(r"([\w.]+)(?:\((.*)\))?", entry).groups()
    assert is_there(path)
    if parameters is not None:
        function, home = resolve(path), resolve(path.rpartition(".")[0])
        needs_instance = isinstance(home, type) and not inspect.ismethod(function)
        bind_as_shown(function, parameters, *(["self"] if needs_instance else []))


@pytest.mark.parametrize("entry", COMMANDS, ids=lambda entry: entry.split()[1])
def test_a_released_option_is_still_there(entry, capsys):
    _, command, *options = entry.split()
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(options) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


SHOWN = "x, /, to, order, *, copy"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, to, order: None, "unexpected keyword argument 'copy'"),
        (lambda x, target, order, copy: None, "missing a required argument: 'target'"),
        (lambda x, order, to, copy: None, "not in that order"),
        (lambda x, to, *, order, copy: None, "too many positional arguments"),
        (lambda x, to, order, /, copy: None, "positional.only"),
        (lambda x, to, order, copy, new: None, "missing a required argument: 'new'"),
    ],
)
def test_each_kind_of_break_is_found(function, message):
    with pytest.raises(TypeError, match=message):
        bind_as_shown(function, SHOWN)


def test_what_the_manual_does_not_show_may_change():
    assert bind_as_shown(lambda renamed, to, order="F", new=1, copy=True: None, SHOWN) is None


def test_a_missing_name_is_found():
    assert not any(map(is_there, ["absent", "Tensor.absent", "Copy.absent", "abi.absent"]))
