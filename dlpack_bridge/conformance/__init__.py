"""A conformance suite for DLPack producers and consumers, and the tools it is made of.

Each name loads on first use. The submodule `strategies` needs Hypothesis, and `plugin` pytest.
"""

import typing as _typing

from dlpack_bridge import _loading

_HOMES = {
    "Exercised": "_coverage",
    "Forged": "_forge",
    "Inspection": "_reader",
    "Library": "_library",
    "Report": "_report",
    "Result": "_report",
    "Rule": "_rule",
    "check": "_check",
    "check_adapter": "_check",
    "inspect": "_reader",
    "replay": "_rules",
    "rules": "_rules",
}
__all__ = [
    "Exercised",
    "Forged",
    "Inspection",
    "Library",
    "Report",
    "Result",
    "Rule",
    "check",
    "check_adapter",
    "inspect",
    "replay",
    "rules",
]

if _typing.TYPE_CHECKING:
    from dlpack_bridge.conformance._check import check, check_adapter
    from dlpack_bridge.conformance._coverage import Exercised
    from dlpack_bridge.conformance._forge import Forged
    from dlpack_bridge.conformance._library import Library
    from dlpack_bridge.conformance._reader import Inspection, inspect
    from dlpack_bridge.conformance._report import Report, Result
    from dlpack_bridge.conformance._rule import Rule
    from dlpack_bridge.conformance._rules import replay, rules
else:
    __getattr__, __dir__ = _loading.lazy_submodules(globals(), _HOMES)
