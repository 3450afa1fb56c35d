"""The conformance suite's side of a sandbox: it loads a target, and judges one case at a time."""

import gc
import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dlpack_bridge._text import describe
from dlpack_bridge.conformance import _memory as memory
from dlpack_bridge.conformance._adapted import Adapted
from dlpack_bridge.conformance._coverage import take_journal
from dlpack_bridge.conformance._facts import STANDARD_DTYPES
from dlpack_bridge.conformance._library import Library
from dlpack_bridge.conformance._rule import Inapplicable, Skipped, Violation
from dlpack_bridge.conformance._rules import run_case
from dlpack_bridge.conformance._targets import load


def _verdict(library: Library, rule: str, case: dict[str, Any]) -> tuple[str, str]:
    try:
        run_case(library, rule, case)
    except Inapplicable as reason:
        return "inapplicable", str(reason)
    except Skipped as reason:
        return "skip", str(reason)
    except Violation as violation:
        return "fail", str(violation)
    except Exception as error:
        return "fail", f"unexpected {describe(error)}"
    return "pass", ""


def serve(target: str, allowance: int) -> tuple[object, Callable[..., object]]:
    library = load(target)
    if isinstance(library, Adapted) or {*(library.dtypes or ())} - {*STANDARD_DTYPES}:
        with suppress(ImportError):  # It is slow to load, so load it before the workers fork.
            importlib.import_module("ml_dtypes")
    ceiling = memory.allocated() + allowance

    def answer(rule: str, case: dict[str, Any]) -> object:
        memory.cap(ceiling)
        verdict = _verdict(library, rule, case)
        gc.collect()  # A crash on release belongs to this case.
        return *verdict, take_journal()

    names = tuple(library.samples), tuple(library.dtypes or ())
    return (str(library.name), str(library.version), *names), answer
