"""The suite passes dlpack_bridge, and each rule catches a library that breaks it."""

import re
import sys

import numpy as np
import pytest

from dlpack_bridge.conformance import check, rules
from tests.conformance import broken_libraries as broken

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the faults are POSIX signals")


def not_passed(report):
    return {result.rule.id: result.messages for result in report.results if result.status != "pass"}


def test_dlpack_bridge_passes_every_rule_at_every_level():
    assert not_passed(check("dlpack_bridge")) == {}


def test_the_library_without_its_faults_passes():
    assert not_passed(check(broken.target("DECLARING"), examples=20)) == {}


def test_every_rule_has_a_broken_library():
    assert sorted(broken.BROKEN) == sorted(rule.id for rule in rules())


@pytest.mark.parametrize("rule", broken.BROKEN)
def test_the_rule_catches_its_fault(rule):
    if rule == "consumer.long-chain" and np.__version__ < "2.1":
        pytest.skip("NumPy 1 cannot export what it has imported")
    (result,) = check(broken.target(rule), only=[rule]).results
    assert result.broken, result
    found = "\n".join(result.messages)
    assert any(words in found for words in broken.BROKEN[rule][1].split("|")), result
    # An unexpected exception would mean that the fault is not the intended one.
    assert not re.search(r"unexpected \w+:", found), result


@pytest.mark.parametrize(
    ("name", "idle"), [("ONLY_CONSUMES", ("producer", "table")), ("ONLY_PRODUCES", ("consumer",))]
)
def test_a_missing_role_is_skipped(name, idle):
    report = check(broken.target(name), only=[f"{role}.*" for role in idle], examples=5)
    assert {result.status for result in report.results} == {"skip"}


def test_a_clean_refusal_breaks_only_the_rules_that_require_an_import():
    report = check(broken.target("consumer.plain"), only=["consumer.*"], examples=5)
    assert [result.rule.id for result in report.failures("must")] == ["consumer.plain"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_leak_of_the_librarys_own_memory_is_found():
    (result,) = check(broken.target("COPIES_AND_LEAKS"), only=["producer.unconsumed"]).results
    assert "never freed" in result.messages[0]
