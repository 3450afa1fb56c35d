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

if _typing.TYPE_CHECKING:
    from dlpack_bridge.conformance._check import check as check
    from dlpack_bridge.conformance._check import check_adapter as check_adapter
    from dlpack_bridge.conformance._coverage import Exercised as Exercised
    from dlpack_bridge.conformance._forge import Forged as Forged
    from dlpack_bridge.conformance._library import Library as Library
    from dlpack_bridge.conformance._reader import Inspection as Inspection
    from dlpack_bridge.conformance._reader import inspect as inspect
    from dlpack_bridge.conformance._report import Report as Report
    from dlpack_bridge.conformance._report import Result as Result
    from dlpack_bridge.conformance._rule import Rule as Rule
    from dlpack_bridge.conformance._rules import replay as replay
    from dlpack_bridge.conformance._rules import rules as rules
else:
    __all__ = [*_HOMES]
    __getattr__, __dir__ = _loading.lazy_submodules(globals(), _HOMES)
