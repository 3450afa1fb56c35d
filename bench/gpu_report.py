"""`make gpu`: the GPU's tests and benchmark, in one report. It needs only the standard library.

The tests run in one child process, and the benchmark's rows in another. Each child notes its
progress in a journal. If it crashes, hangs or spoils its CUDA context, a new one does what is left.
This module is also the pytest plugin that writes the journal.
"""

import collections
import contextlib
import ctypes
import json
import os
import platform
import resource
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ENVIRONMENT, REPORT = Path(".venv-gpu"), Path("gpu-report.txt")
PYTHON = str(ENVIRONMENT / "bin/python")
VERSIONS = """
import cupy, jax, torch, dlpack_bridge, bench._timing
print(bench._timing.machine())
for module in dlpack_bridge, cupy, jax, torch:
    print(module.__name__, module.__version__)
print("CUDA of torch:", torch.version.cuda, "; devices of jax:", jax.devices())
"""
WITH_GPU_TESTS = [
    "tests/devices",
    "tests/kernels/test_cuda_kernel.py",
    "tests/kernels/test_on_devices.py",
    "tests/test_docs.py",
    "tests/conformance/test_check_adapter.py",
]
# By default pytest would swallow what a library prints just before it aborts.
PYTEST = ["pytest", "-q", "-p", "bench.gpu_report", "--capture=sys", "--tb=short"]
JUDGED = ("Versions", "Tests", "Benchmark")
# Seconds. The first is for one test or row, and the others keep a bad run under ten minutes.
MOST_FOR_ONE, MOST_FOR_TESTS, MOST_FOR_BENCHMARK = 60, 360, 150
GOOD = ("passed", "skipped", "met", "timed")
_JOURNAL_VARIABLE = "DLPACK_BRIDGE_GPU_JOURNAL"
_MOST_LINES = 40


class Entry(NamedTuple):
    verdict: str  # or "waiting" or "running"
    remark: str = ""
    details: str = ""


class Journal:
    """What has become of each test or row, in a folder that outlives a child process."""

    def __init__(self, folder: str) -> None:
        self.path, self.output = Path(folder, "journal"), Path(folder, "output")
        self.path.touch()

    @classmethod
    def of_parent(cls) -> "Journal | None":
        folder = os.environ.get(_JOURNAL_VARIABLE)
        return cls(folder) if folder else None

    def read(self) -> dict[str, Entry]:
        lines = map(json.loads, self.path.read_text().splitlines())
        return {name: Entry(*fields) for name, *fields in lines}

    def names(self, verdict: str) -> list[str]:
        return [name for name, entry in self.read().items() if entry.verdict == verdict]

    def note(self, name: str, entry: Entry) -> None:
        with self.path.open("a") as file:
            print(json.dumps([name, *entry]), file=file)

    def plan(self, names: Sequence[str]) -> set[str]:
        """Returns those that no earlier child has run."""
        known = self.read()
        for name in names:
            if name not in known:
                self.note(name, Entry("waiting"))
        return set(self.names("waiting"))

    def begin(self, name: str) -> None:
        self.output.write_text("")  # so that a crash shows only its own output
        self.note(name, Entry("running"))

    def end(self, name: str, entry: Entry) -> None:
        """Ends the process too, if all that follows would fail in it."""
        if error := context_error():
            entry = Entry("FAILED", f"it left the CUDA context with error {error}", entry.details)
        self.note(name, entry)
        # The frameworks do not recover from a graph capture that ended with an error.
        if error or (entry.verdict == "FAILED" and "captur" in name):
            os._exit(0)


def context_error() -> int:
    """Waits for this thread's context, so that a faulty kernel is blamed on whoever queued it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    context = ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    return int(driver.cuCtxSynchronize()) if context else 0


class JournalPlugin:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._entry = journal, Entry("passed")

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._journal.note(report.nodeid, _entry_of(report))

    def pytest_collection_finish(self, session: Any) -> None:
        left = self._journal.plan([item.nodeid for item in session.items])
        session.items[:] = [item for item in session.items if item.nodeid in left]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._entry = Entry("passed")
        self._journal.begin(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed and self._entry.verdict != "FAILED":
            self._entry = _entry_of(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._journal.end(nodeid, self._entry)


def _entry_of(report: Any) -> Entry:
    if report.failed:
        return Entry("FAILED", details=report.longreprtext)
    if hasattr(report, "wasxfail"):
        return Entry("skipped", f"known to fail: {report.wasxfail}")
    return Entry("skipped", report.longrepr[2].removeprefix("Skipped: "))


def pytest_configure(config: Any) -> None:
    if journal := Journal.of_parent():
        config.option.continue_on_collection_errors = True
        config.pluginmanager.register(JournalPlugin(journal))


def _watch(command: Sequence[str], journal: Journal, patience: float, end: float) -> Entry | None:
    """Runs one child. Returns what went wrong with the process itself, if anything did."""
    settings = {_JOURNAL_VARIABLE: str(journal.path.parent), "PYTHONFAULTHANDLER": "1"}
    with journal.output.open("a") as output:
        child = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | settings, process_group=0
        )
    fault, size, moved = None, 0, time.monotonic()
    try:
        while child.poll() is None and not fault:
            time.sleep(0.02)
            now = time.monotonic()
            if journal.path.stat().st_size != size:
                size, moved = journal.path.stat().st_size, now
            if now > end:
                fault = Entry("STOPPED", "the time for the whole section ran out")
            elif now - moved > patience:
                fault = Entry("HUNG", f"for {patience} s")
        if fault:
            child.send_signal(signal.SIGABRT)  # Python then prints where each thread is
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(2)
    finally:
        with contextlib.suppress(ProcessLookupError):  # its own children may hold the GPU
            os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    # Status 1 only repeats a verdict, unless the child ended before it gave any.
    if not fault and (status not in (0, 1) or journal.names("running") or not journal.read()):
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        fault = Entry("CRASHED", str(cause))
    return fault and fault._replace(details=journal.output.read_text(errors="replace"))


def verdicts_of(command: Sequence[str], patience: float, seconds: float) -> dict[str, Entry]:
    """Starts `command` again for as long as some of its work is left, and it gets on with that."""
    end = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        journal, left_before, starts = Journal(folder), None, 0
        while True:
            starts += 1
            if fault := _watch(command, journal, patience, end):
                (name,) = journal.names("running") or [f"the start or exit of process {starts}"]
                journal.note(name, fault)
            left = journal.names("waiting")
            if not left or left == left_before or time.monotonic() > end:
                return journal.read() | dict.fromkeys(left, Entry("NOT RUN"))
            left_before = left


def line_of(name: str, entry: Entry) -> str:
    return f"{entry.verdict:8}{name:44} {entry.remark}".rstrip()


def _shortened(text: str) -> str:
    """A crash says most at its start, and a Python traceback at its end."""
    lines, half = [line[:300] for line in text.strip().splitlines()], _MOST_LINES // 2
    if len(lines) > _MOST_LINES:
        lines = [*lines[:half], "...", *lines[-half:]]
    return textwrap.indent("\n".join(lines), "    ")


def run_each(command: Sequence[str], patience: float, seconds: float) -> tuple[bool, str]:
    """The counts, a line for each test or row, and then the details of each failure."""
    entries = verdicts_of(command, patience, seconds)
    counts = collections.Counter(entry.verdict for entry in entries.values())
    lines = [", ".join(f"{count} {verdict}" for verdict, count in counts.items())]
    lines += [line_of(name, entry) for name, entry in entries.items()]
    for name, entry in entries.items():
        if entry.details:
            lines += ["", line_of(name, entry), _shortened(entry.details)]
    has_run = set(counts) != {"skipped"}
    return has_run and set(counts) <= set(GOOD), "\n".join(lines) + "\n"


def cuda_release() -> int:
    """The newest major release that the driver serves. Exits if there is no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("make gpu needs an NVIDIA GPU, and this machine has no CUDA driver")
    count, version = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        sys.exit("make gpu needs an NVIDIA GPU, and the CUDA driver sees none")
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def create_environment(folder: Path) -> None:
    """It also sees this interpreter's packages, even if those are in a virtual environment."""
    subprocess.run([sys.executable, "-m", "venv", str(folder)], check=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder.resolve()}))
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    lines = [f"import site; site.addsitedir({each!r})\n" for each in folders]
    (packages / "inherited.pth").write_text("".join(lines))


def install(release: int) -> None:
    """A framework that this interpreter has already is used as it is."""
    create_environment(ENVIRONMENT)
    frameworks = {
        "cupy": f"cupy-cuda{release}x[ctk]",
        "jax": f"jax[cuda{release}]",
        "torch": "torch",
    }
    missing = [
        requirement
        for module, requirement in frameworks.items()
        if subprocess.run([PYTHON, "-c", f"import {module}"], capture_output=True).returncode
    ]
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--editable", ".", "hypothesis", "pytest"]
    if subprocess.run([*pip, *missing]).returncode:
        sys.exit("make gpu could not install what it needs")


def run(command: Sequence[str]) -> tuple[bool, str]:
    try:
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=MOST_FOR_ONE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, f"{error}\n"
    return not done.returncode, done.stdout


def write_report(path: Path, sections: Mapping[str, Callable[[], tuple[bool, str]]]) -> list[str]:
    """Returns the titles of the sections that failed. Each is written as soon as it has run."""
    failed = []
    with path.open("w") as report:
        print(platform.platform(), f"with {os.cpu_count()} processors", file=report)
        for title, section in sections.items():
            print(f"{title}...", flush=True)
            began = time.monotonic()
            passed, output = section()
            print(f"{title} took {time.monotonic() - began:.0f} s", flush=True)
            if not passed:
                failed.append(title)
            print(f"\n== {title}{'' if passed else ': FAILED'}\n{output}", file=report, flush=True)
    return failed


def main() -> None:
    install(min(cuda_release(), 13))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump of the frameworks takes gigabytes
    hardware = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"]
    tests = [PYTHON, "-m", *PYTEST, "-m", "gpu", *WITH_GPU_TESTS]
    benchmark = [PYTHON, "-m", "bench.gpu"]
    sections = {
        "Commit": partial(run, ["git", "describe", "--always", "--dirty"]),
        "Hardware": partial(run, hardware),
        "Versions": partial(run, [PYTHON, "-c", VERSIONS]),
        "Tests": partial(run_each, tests, MOST_FOR_ONE, MOST_FOR_TESTS),
        "Benchmark": partial(run_each, benchmark, MOST_FOR_ONE, MOST_FOR_BENCHMARK),
    }
    failed = [title for title in write_report(REPORT, sections) if title in JUDGED]
    print(f"{REPORT.read_text()}The report is {REPORT}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
