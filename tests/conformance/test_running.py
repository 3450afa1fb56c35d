"""The runner, the command and the pytest plugin."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dlpack_bridge._tools.cli import main
from dlpack_bridge.conformance import check, replay, rules
from tests.conformance import pages
from tests.conformance.broken_libraries import target

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the faults are POSIX signals")
OFFSET, ADVICE = target("consumer.byte-offset"), target("consumer.null-data")
FEW = ("--only", "consumer.plain", "--only", "consumer.byte-offset", "--only", "*.null-data")


def command(*words):
    return main(["check", *map(str, words)])


def python(*words, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.run(
        [sys.executable, *words], env=environment, capture_output=True, text=True, **options
    )


def statuses(report):
    return [result.status for result in report.results]


@pytest.mark.parametrize("fork", [True, False])
def test_the_run_goes_on_after_a_crash(fork):
    only = ["consumer.plain", "consumer.negative-strides", "consumer.empty", "consumer.shutdown"]
    report = check(target("consumer.negative-strides"), only=only, fork=fork)
    assert statuses(report) == ["pass", "crash", "pass", "pass"]
    assert sum("SIGABRT" in message for message in report.results[1].messages) > 1


@pytest.mark.parametrize("fork", [True, False])
def test_the_run_goes_on_after_a_hang(fork):
    only = ["consumer.byte-offset", "consumer.empty"]
    report = check(target("HANGS"), only=only, timeout=2, fork=fork)
    assert statuses(report) == ["hang", "pass"]
    assert report.results[0].messages == ("byte_offset=256: no answer in 2 seconds",)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is enforced on Linux only")
def test_memory_is_capped():
    (result,) = check(target("GREEDY"), only=["consumer.plain"], memory=256).results
    assert result.broken
    assert "MemoryError" in result.messages[0] or "Sanitizer" in result.messages[0]


def test_what_a_library_prints_is_no_verdict():
    (result,) = check(target("NOISY"), only=["consumer.plain"]).results
    assert (result.status, result.messages) == ("crash", ("exited with status 7: ('pass', '')",))


def test_a_crash_shrinks_and_its_reproduction_crashes():
    runs = [check(target("consumer.any-tensor"), only="*.any-tensor", seed=3) for _ in range(2)]
    first, second = (report.results[0].reproduction for report in runs)
    assert first == second
    assert first.endswith("'consumer.any-tensor', shape=(2,), strides=(-1,), data_shift=256)")
    assert python("-c", first).returncode == -6


def test_the_seed_chooses_the_examples(tmp_path, monkeypatch):
    (tmp_path / "recording.py").write_text(
        "def from_dlpack(x):\n"
        "    with open('seen', 'a') as seen:\n"
        "        print(x.shape, x.strides, file=seen)\n"
        "    raise BufferError\n"
    )
    monkeypatch.chdir(tmp_path)

    def examples(seed):
        check("recording:", only="*.any-tensor", seed=seed, examples=10)
        seen = Path("seen").read_text()
        Path("seen").unlink()
        return seen

    assert examples(1) == examples(1) != examples(2)


def test_replay_raises_in_this_process():
    with pytest.raises(AssertionError, match="imported wrong values"):
        replay(OFFSET, "consumer.byte-offset", byte_offset=4)
    assert replay(OFFSET, "consumer.byte-offset", byte_offset=0) is None


def test_a_broken_must_exits_1_and_is_reported_everywhere(tmp_path, capsys):
    as_json, as_junit = tmp_path / "report.json", tmp_path / "report.xml"
    assert command(OFFSET, *FEW, "--seed", 5, "--json", as_json, "--junit", as_junit) == 1
    printed = capsys.readouterr()
    assert printed.err.splitlines()[1] == "[ 2/3] consumer.byte-offset            must    fail"
    assert f"replay('{OFFSET}', 'consumer.byte-offset', byte_offset=256)" in printed.out
    assert "toy 1.0, seed 5\n  must:   1 passed, 1 broken, 0 skipped\n" in printed.out
    report = json.loads(as_json.read_text())
    assert (report["library"], report["version"], report["seed"]) == ("toy", "1.0", 5)
    assert [result["status"] for result in report["results"]] == ["pass", "fail", "pass"]
    suite = ElementTree.parse(as_junit).getroot()
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("3", "1", "0")
    assert "wrong values" in suite.find("testcase[@name='byte-offset']/failure").get("message")


def test_advice_fails_a_run_only_on_request(capsys):
    assert command(ADVICE, *FEW, "--quiet") == 0
    printed = capsys.readouterr()
    assert "advice: 0 passed, 1 broken" in printed.out
    assert printed.err == ""
    assert command(ADVICE, *FEW, "--level", "should") == 0
    assert command(ADVICE, *FEW, "--level", "advice") == 1


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_known_failures_do_not_fail_the_run(encoding, newline, tmp_path, capsys):
    known = tmp_path / "known.txt"
    text = "# To be mended\n\nconsumer.byte-offset  # ignored\nconsumer.plain\n"
    known.write_text(text, encoding, newline=newline)
    assert command(OFFSET, *FEW, "--known-failures", known) == 0
    printed = capsys.readouterr().out
    assert "1 known to be broken" in printed
    assert "but passing: consumer.plain" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["torhc"], "'torhc' is not module:object, nor one of dlpack_bridge, numpy"),
        (["no_such_module:library"], "No module named 'no_such_module'"),
        (["math:pi"], "not a Library"),
        (["dies:library"], "exited with status 3"),
        (["numpy", "--only", "consumer.nothing"], "no rule matches"),
        (["numpy", "--known-failures", "absent.txt"], "absent.txt"),
        (["numpy", "--known-failures", "typo.txt"], "'consumer.typo', which is no rule's id"),
        (["numpy", "--json", "absent/report.json"], "cannot write"),
        (["numpy", "--timeout", "nan"], "timeout is nan"),
    ],
)
def test_a_wrong_call_exits_2(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("typo.txt").write_text("consumer.typo\n")
    Path("dies.py").write_text("import os; os._exit(3)")
    assert command(*words) == 2
    assert message in capsys.readouterr().err


def test_the_plugin_makes_a_test_of_each_rule(tmp_path):
    (tmp_path / "known.txt").write_text("consumer.byte-offset\n")
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["dlpack_bridge.conformance.plugin"]')
    (tmp_path / "test_it.py").write_text(f"""
import pytest
only = ["consumer.plain", "consumer.byte-offset"]

@pytest.mark.dlpack("{OFFSET}", only=only)
def test_strict(dlpack_rule):
    dlpack_rule()

@pytest.mark.dlpack("{OFFSET}", only=only, known_failures="known.txt")
def test_known(dlpack_rule):
    dlpack_rule()

@pytest.mark.dlpack("numpy", only="table.header")
def test_absent(dlpack_rule):
    dlpack_rule()
""")
    printed = python("-m", "pytest", "-q", "--strict-markers", cwd=tmp_path).stdout
    assert "1 failed, 2 passed, 1 skipped, 1 xfailed" in printed
    assert "FAILED test_it.py::test_strict[consumer.byte-offset]" in printed


def test_only_the_random_rules_need_hypothesis():
    source = """
import sys
sys.modules["hypothesis"] = sys.modules["pytest"] = None
from dlpack_bridge.conformance import check
print([r.status for r in check("numpy", only=["consumer.plain", "consumer.any-tensor"]).results])
"""
    assert python("-c", source).stdout == "['pass', 'skip']\n"


def test_the_generated_pages_are_current():
    docs = Path(__file__).parents[2] / "docs/reference"
    assert (docs / "conformance-rules.md").read_text(encoding="utf-8") == pages.rule_list()
    scoreboard = (docs / "scoreboard.md").read_text(encoding="utf-8")
    assert [rule.id for rule in rules() if f"| `{rule.id}` |" not in scoreboard] == []


def test_the_scoreboard_shows_each_verdict():
    page = pages.scoreboard([check(OFFSET, only=["consumer.plain", "consumer.byte-offset"])])
    assert "| toy | 1.0 | 1 / 1 / 0 |" in page
    assert "| `consumer.byte-offset` | must | **fail** |" in page
