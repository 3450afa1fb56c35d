"""All the rules, and one case run in this process."""

import os
from contextlib import suppress
from typing import Any

# Importing these registers their rules.
from dlpack_bridge.conformance import (  # noqa: F401
    _adapter_rules,
    _consumer_rules,
    _producer_rules,
    _table_rules,
)
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._rule import OURS, PROCEDURES, Case, Inapplicable, Rule, Skipped
from dlpack_bridge.conformance._targets import load

__all__ = ["EXERCISED", "PROCEDURES", "replay", "rules", "rules_for", "run_case"]

# The runner judges this one itself, from what the others did.
EXERCISED = Rule(
    "run.exercised",
    "must",
    OURS,
    "Some valid tensor gets through with its values. This cannot be a known failure.",
)


def rules_for(*roles: str) -> tuple[Rule, ...]:
    every = [procedure.rule for procedure in PROCEDURES.values()]
    return (*(rule for role in roles for rule in every if rule.id.startswith(role)), EXERCISED)


def rules() -> tuple[Rule, ...]:
    """Every rule for a library: as a producer, as a consumer, for its table, and for the run.

    Examples
    --------
    >>> next(rule.level for rule in rules() if rule.id == "consumer.plain")
    'must'
    """
    return rules_for("producer", "consumer", "table")


def run_case(library: Library, rule: str, case: Case) -> None:
    procedure = PROCEDURES[rule]
    if procedure.python and not library._has_python:
        raise Inapplicable("the rule is about DLPack's Python protocol, and the library has none")
    procedure.check(library, **case)


def replay(target: str | os.PathLike[str], rule: str, /, **case: Any) -> None:
    """Run one case of a rule in this process, where a debugger can follow it.

    A report prints this call for each failure. It raises AssertionError, or the library's own
    exception, or crashes, as the case did. A case that the library refuses returns None.

    Parameters
    ----------
    target
        As in `check`.
    rule, **case
        The rule's id, and the keywords of the case.

    Examples
    --------
    >>> replay("numpy", "consumer.byte-offset", byte_offset=256)
    """
    if rule == EXERCISED.id:
        raise ValueError(f"{rule} judges a whole run, and has no case to replay")
    if rule not in PROCEDURES:
        raise ValueError(f"no rule is named {rule!r}; see rules()")
    library = load(target if isinstance(target, str) else os.path.abspath(target))
    with suppress(Skipped):
        run_case(library, rule, case)
