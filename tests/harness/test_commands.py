"""The commands when they are stopped early, and their reports of any text."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dlpack_bridge._tools.matrix import heat_map, runner
from dlpack_bridge.conformance import check
from tests.conformance import pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals and reads /proc")

# It runs in every process. In a worker it blocks for good, at the start or at an int16 tensor.
STALLING = """
import os, signal, subprocess, sys, time

def stall():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    helper = subprocess.Popen(["sleep", "600"])
    with open("stalling", "w") as file:
        print(os.getpid(), helper.pid, *[os.getppid()] * (os.getpid() != first), file=file)
    os.rename("stalling", "stalled")
    time.sleep(600)

first = os.getpid()
if any(word.endswith("worker") for word in sys.orig_argv):
    if os.environ["STALL"] == "import":
        stall()
    import numpy as np
    real = np.from_dlpack

    def from_dlpack(x, **options):
        result = real(x, **options)
        return stall() if result.dtype == "int16" or result.size == 0 else result

    np.from_dlpack = from_dlpack
"""
CHECK = "check numpy --only consumer.plain --only consumer.empty --timeout 500 --junit report.xml"
MATRIX = "matrix numpy --layouts contiguous --dtypes int8 int16 --svg report.xml"
both_commands = pytest.mark.parametrize("words", [CHECK, MATRIX], ids=["check", "matrix"])


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []

    def start(words, *, stall=None, env=None, **streams):
        environment = os.environ | (env or {})
        environment.pop("PYTHONUNBUFFERED", None)
        if stall:
            Path("sitecustomize.py").write_text(STALLING)
            environment["STALL"] = stall
            environment["PYTHONPATH"] += os.pathsep + str(tmp_path)
        # A test run in the background inherits an ignored SIGINT, which the command respects.
        program = (
            "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
            "runpy.run_module('dlpack_bridge', run_name='__main__')"
        )
        command = [sys.executable, "-c", program, *words.split()]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        started.append(
            subprocess.Popen(command, env=environment, text=True, process_group=0, **streams)
        )
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def read_reports():
    """How many results the JSON has, and whether it and the XML say that they are complete."""
    report = json.loads(Path("report.json").read_text())
    root = ElementTree.parse("report.xml").getroot()
    assert ("Incomplete" not in ElementTree.tostring(root, "unicode")) == report["complete"]
    if "results" in report:
        assert root.get("errors") == str(int(not report["complete"]))
        verdicts = [result["status"] for result in report["results"]]
    else:
        cells = report["cells"]
        verdicts = [c[way]["outcome"] for c in cells for way in ("bridge", "direct") if way in c]
    assert set(verdicts) <= {"pass", "shared"}
    return len(verdicts), report["complete"]


@pytest.mark.parametrize(
    ("words", "stall", "number", "status", "done"),
    [
        (CHECK, "case", signal.SIGINT, 130, 1),
        (f"{CHECK} --no-fork", "case", signal.SIGINT, 130, 1),
        (CHECK, "import", signal.SIGINT, 130, 0),
        (CHECK, "case", signal.SIGTERM, 143, 1),
        (MATRIX, "case", signal.SIGINT, 130, 3),
        (MATRIX, "import", signal.SIGINT, 130, 0),
    ],
)
def test_a_signal_keeps_what_is_done_and_leaves_no_process(
    words, stall, number, status, done, start
):
    process = start(f"{words} --json report.json", stall=stall)
    wait_until(Path("stalled").exists)
    os.killpg(process.pid, number)
    out, err = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in err) == (status, False), err
    assert "Incomplete" in out
    assert read_reports() == (done, False)
    wait_until(lambda: not any(map(is_running, Path("stalled").read_text().split())))


@both_commands
def test_ctrl_c_held_down(words, start):
    process = start(f"{words} --json report.json", stall="case")
    wait_until(Path("stalled").exists)
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.001)
    assert (process.returncode, "Traceback" in process.communicate()[1]) == (130, False)
    assert read_reports()[1] is False
    wait_until(lambda: not any(map(is_running, Path("stalled").read_text().split())))


@both_commands
def test_ctrl_c_while_the_command_itself_is_imported(words, start, tmp_path):
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "def hook(event, details):\n"
        "    if event == 'import' and details[0] == 'dlpack_bridge.conformance':\n"
        "        os.kill(os.getpid(), 2)\n"
        "sys.addaudithook(hook)\n"
    )
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
    process = start(f"{words} --json report.json", env={"PYTHONPATH": path})
    assert (process.communicate()[1], process.returncode) == ("", 130)
    assert read_reports() == (0, False)


@both_commands
def test_a_pipe_that_closes_under_the_progress(words, start, closed_pipe):
    process = start(f"{words} --json report.json", stdout=closed_pipe, stderr=closed_pipe)
    assert process.wait() == 130
    assert read_reports() == (int(words == CHECK), False)


@both_commands
def test_a_pipe_that_closes_under_the_report(words, start, closed_pipe):
    process = start(f"{words} --json report.json -q", stdout=closed_pipe)
    assert (process.communicate()[1], process.returncode) == ("", 130)
    assert read_reports() == (2 if words == CHECK else 4, True)


@pytest.mark.parametrize("words", ["--help", "--version", "matrix --help"])
def test_a_pipe_that_closes_under_the_help(words, start, closed_pipe):
    process = start(words, stdout=closed_pipe)
    assert (process.communicate()[1], process.returncode) == ("", 130)


def test_a_signal_ends_a_report_that_nobody_reads(start):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):  # noqa: PT012
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    process = start(f"{CHECK} --json report.json -q", stdout=writer)
    wait_until(Path("report.xml").exists)
    wait_until(lambda: process.terminate() or process.poll() is not None)
    assert (process.communicate()[1], process.returncode) == ("", 143)
    assert read_reports() == (2, True)
    os.close(reader), os.close(writer)


def test_a_signal_that_lands_in_a_finalizer_is_not_lost(start, tmp_path):
    Path("sitecustomize.py").write_text(
        "import signal, sys\n"
        "class Interrupter:\n"
        "    def __del__(self):\n"
        "        signal.raise_signal(signal.SIGINT)\n"
        "sys.addaudithook(lambda event, _: event == 'subprocess.Popen' and Interrupter())\n"
    )
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
    process = start(f"{CHECK} --json report.json", env={"PYTHONPATH": path})
    assert (process.communicate()[1], process.returncode) == ("", 130)
    assert read_reports() == (0, False)


def test_a_command_with_no_standard_streams_writes_its_reports(start):
    process = start(f"{CHECK} --json report.json", preexec_fn=lambda: os.closerange(0, 3))
    assert process.wait() == 0
    assert read_reports() == (2, True)


def test_one_file_that_cannot_be_written_costs_nothing_else(start):
    process = start(f"{CHECK} --json /dev/full -q")
    out, err = process.communicate()
    assert process.returncode == 2
    assert "No space left on device: '/dev/full'" in err
    assert "2 passed" in out
    assert ElementTree.parse("report.xml").getroot().get("tests") == "2"


AWKWARD = 'a\0\x1b[31m\r\x85\ud800\uffff<b>&"|*名'
SHOWN = r"a\x00\x1b[31m\r\x85\ud800\uffff" + '<b>&"|*名'


@pytest.fixture
def awkward_library(tmp_path, monkeypatch):
    (tmp_path / "awkward.py").write_text(
        "from dlpack_bridge.conformance import Library\n"
        f"text = {AWKWARD!a}\n"
        "def refuse(x):\n"
        "    raise RuntimeError(text)\n"
        "library = Library(name=text, version=text + '\\n', from_dlpack=refuse)\n"
    )
    monkeypatch.chdir(tmp_path)
    return "awkward:library"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_any_text_from_a_library_gives_valid_reports(encoding, awkward_library, start):
    words = f"check {awkward_library} --only consumer.plain --json report.json --junit report.xml"
    process = start(words, env={"PYTHONIOENCODING": encoding})
    out, err = process.communicate()
    assert process.returncode == 1, err
    assert SHOWN.encode(encoding, "backslashreplace").decode() in out
    assert "\x1b" not in out
    assert json.loads(Path("report.json").read_text())["library"] == AWKWARD
    suite = ElementTree.parse("report.xml").getroot()
    assert suite.get("name") == f"dlpack.{SHOWN}"
    failure = suite.find("testcase/failure")
    assert r"a\x00\x1b[31m" in failure.get("message")
    assert r"a\x00\x1b[31m" in failure.text


def test_any_name_stays_in_its_cell_of_the_scoreboard(awkward_library):
    page = pages.scoreboard([check(awkward_library, only=["consumer.plain"])])
    cell = r'a\\x00\\x1b\[31m\\r\\x85\\ud800\\uffff\<b\>\&"\|\*名'
    assert f"| {cell} | {cell}\\\\n | 0 / 1 / 0 |" in page
    assert f"| rule | level | {cell} |" in page


def test_any_text_gives_a_valid_heat_map_and_table():
    report = runner.run(["numpy"], ["contiguous"], ["int8"])
    report.versions[AWKWARD] = AWKWARD
    assert SHOWN in [node.text for node in ElementTree.fromstring(heat_map.to_svg(report)).iter()]
    assert f"{SHOWN} {SHOWN}" in str(report)
