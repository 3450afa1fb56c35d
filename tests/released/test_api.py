"""Every released name, parameter and flag is still there. The records are never regenerated."""

import json
from pathlib import Path

import pytest

from tests.released.surface import describe

RECORDS = sorted(Path(__file__).parent.glob("api-*.json"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(released, present):
    """How a call that the released parameters took could now fail or mean something else."""
    by_name = {name: (kind, default) for name, kind, default in present}
    positions = [name for name, kind, _ in present if kind in POSITIONAL]
    for at, (name, kind, default) in enumerate(released):
        now_kind, now_default = by_name.pop(name, (None, None))
        if now_kind is None:
            yield f"{name} is gone"
        elif now_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} was {kind}"
        elif kind in POSITIONAL and positions.index(name) != at:
            yield f"{name} has moved"
        elif default not in (None, now_default):
            yield f"{name} had the default {default}"
    for name, (kind, default) in by_name.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_the_released_api_is_still_there(record):
    released, present = json.loads(record.read_text()), describe()
    assert len(released["names"]) > 100
    assert released["names"].keys() - present["names"].keys() == set()
    faults = [
        f"{name}: {fault}"
        for name, parameters in released["names"].items()
        if parameters is not None
        for fault in breaks(parameters, present["names"][name] or [])
    ]
    assert faults == []
    for section in "bases", "flags":
        for name, items in released[section].items():
            assert set(items) <= set(present[section][name]), name


X, COPY = ["x", "POSITIONAL_OR_KEYWORD", None], ["copy", "POSITIONAL_OR_KEYWORD", "None"]


@pytest.mark.parametrize(
    ("present", "fault"),
    [
        ([X], "copy is gone"),
        ([COPY, X], "x has moved"),
        ([X, ["copy", "KEYWORD_ONLY", "None"]], "copy was POSITIONAL_OR_KEYWORD"),
        ([X, ["copy", "POSITIONAL_OR_KEYWORD", "True"]], "copy had the default None"),
        ([X, COPY, ["to", "KEYWORD_ONLY", None]], "to is new and has no default"),
    ],
)
def test_each_kind_of_break_is_found(present, fault):
    assert fault in breaks([X, COPY], present)
