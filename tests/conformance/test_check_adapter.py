"""check_adapter passes every built-in adapter, and finds each claim that is not true."""

import subprocess
import sys

import pytest

from dlpack_bridge._adapters.registry import BUILT_IN
from dlpack_bridge.conformance import check_adapter
from dlpack_bridge.conformance._rules import rules_for
from tests.conformance import adapters
from tests.support import need

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs to fork to be quick")
LIBRARY = "tests.conformance.adapters:library"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (name == "cupy")) for name in BUILT_IN]
)
def test_a_built_in_adapter_keeps_its_claims(name):
    need((BUILT_IN[name].module or name).partition(".")[0])
    report = check_adapter(name)
    assert report.failures() == (), report
    passed = {result.rule.id for result in report.results if result.status == "pass"}
    assert "adapter.unwrap" in passed
    assert ("adapter.layouts" in passed) == BUILT_IN[name]._is_target


def test_the_adapter_for_array_api_modules_keeps_its_claims():
    report = check_adapter(need("array_api_strict"))
    assert (report.failures(), report.exercised[0].ranks[-1]) == ((), 32)


def test_a_sound_adapter_passes_every_rule():
    report = check_adapter(adapters.Sound, library=LIBRARY)
    assert {result.status for result in report.results} == {"pass"}, report
    assert report.exercised[0].dtypes == ("float32", "int16")


def test_copies_that_are_declared_pass():
    assert check_adapter(adapters.Honest(), only=["*-copies", "*.lifetime"]).failures() == ()


FAULTS = [
    (adapters.Narrows, "dtypes", "turned float64 into float32"),
    (adapters.Refuses, "dtypes", "convert raised TypeError: no grid holds that"),
    (adapters.Capsules, "dtypes", "AttributeError"),
    (adapters.Strided, "layouts", "strides=(1, 3): imported wrong values"),
    (adapters.Deep, "ranks", "rank=4"),
    (adapters.Unaligned, "alignment", "data_shift=8"),
    (adapters.configured, "alignment", "data_shift=4"),
    (adapters.Short, "sizes", "turned shape (262,) into (6,)"),
    (adapters.CopiesIn, "wrap-copies", "explain says that it is shared"),
    (adapters.Borrows, "lifetime", "let go while it is in use"),
    (adapters.Immutable, "read-only", "changed read-only memory"),
    (adapters.Protective, "read-only", "changed read-only memory"),
    (adapters.Transposes, "unwrap", "exported shape (2, 3) as (3, 2)"),
    (adapters.Transposes, "samples", "exported wrong values"),
    (adapters.CopiesOut, "unwrap-copies", "different memory"),
]


@pytest.mark.parametrize(("adapter", "rule", "words"), FAULTS)
def test_a_false_claim_is_found(adapter, rule, words):
    (result,) = check_adapter(adapter, library=LIBRARY, only=f"adapter.{rule}").failures()
    assert words in "\n".join(result.messages)


def test_every_rule_has_a_false_claim():
    assert {f"adapter.{rule}" for _, rule, _ in FAULTS} == {r.id for r in rules_for("adapter")[:-1]}


def test_a_claim_that_kills_the_framework_is_found_and_reproduced(tmp_path, monkeypatch):
    need("torch")
    (tmp_path / "eager.py").write_text(
        "import dlpack_bridge as db\n"
        "class Eager(db.Adapter):\n"
        "    name, module, layouts, alignment = 'eager', 'torch', 'any', 1\n"
    )
    monkeypatch.chdir(tmp_path)
    (result,) = check_adapter("eager:Eager", only="adapter.layouts").results
    assert (result.status, "strides=(-1,)" in result.messages[0]) == ("crash", True)
    assert subprocess.run([sys.executable, "-c", result.reproduction]).returncode == -6


def test_what_a_child_cannot_find_is_named():
    class Local(adapters.Sound):
        pass

    with pytest.raises(ValueError, match="cannot import this Local; define it at the top level"):
        check_adapter(Local)
    with pytest.raises(TypeError, match="expected an Adapter"):
        check_adapter(3)
    with pytest.raises(ValueError, match="unknown target 'torhc'; use one of"):
        check_adapter("torhc")
    with pytest.raises(ValueError, match="not an Adapter or a module"):
        check_adapter("math:pi")
