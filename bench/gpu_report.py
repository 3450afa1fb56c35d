"""`make gpu`: the GPU's tests and benchmark, in one report. It needs only the standard library."""

import ctypes
import os
import platform
import site
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

ENVIRONMENT, REPORT = Path(".venv-gpu"), Path("gpu-report.txt")
PYTHON = str(ENVIRONMENT / "bin/python")
VERSIONS = """
import sys, cupy, jax, torch, dlpack_bridge
print("Python", sys.version.split()[0])
for module in dlpack_bridge, cupy, jax, torch:
    print(module.__name__, module.__version__)
print("CUDA of torch:", torch.version.cuda, "; devices of jax:", jax.devices())
"""
WITH_GPU_TESTS = ["tests/devices", "tests/kernels/test_on_devices.py", "tests/test_docs.py"]
SECTIONS = {
    "Commit": ["git", "describe", "--always", "--dirty"],
    "Hardware": ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"],
    "Versions": [PYTHON, "-c", VERSIONS],
    "Tests": [PYTHON, "-m", "pytest", "-q", "-m", "gpu", *WITH_GPU_TESTS],
    "Benchmark": [PYTHON, "-m", "bench.gpu"],
}
JUDGED = ("Versions", "Tests", "Benchmark")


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
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    except OSError as error:
        return False, f"{error}\n"
    return not done.returncode, done.stdout


def write_report(path: Path, sections: dict[str, list[str]]) -> list[str]:
    """Returns the titles of the sections that failed. Each is written as soon as it has run."""
    failed = []
    with path.open("w") as report:
        print(platform.platform(), f"with {os.cpu_count()} processors", file=report)
        for title, command in sections.items():
            print(f"{title}...", flush=True)
            passed, output = run(command)
            if not passed:
                failed.append(title)
            print(f"\n== {title}{'' if passed else ': FAILED'}\n{output}", file=report, flush=True)
    return failed


def main() -> None:
    install(min(cuda_release(), 13))
    failed = [title for title in write_report(REPORT, SECTIONS) if title in JUDGED]
    print(f"{REPORT.read_text()}The report is {REPORT}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
