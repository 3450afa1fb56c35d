"""The examples, run as a user would run them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import need

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def output_of(script, *arguments):
    need("jax")
    need("torch")
    done = run(script, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo(tmp_path):
    need("PIL.Image").new("RGBA", (8, 4), (10, 20, 30, 255)).save(tmp_path / "plain.png")
    output = output_of("demo.py", tmp_path / "plain.png")
    shared, copied = "shared", "copied"
    hops = [copied, shared, shared, copied, shared, shared, copied]
    assert re.findall(r"^  (shared|copied)", output, re.MULTILINE) == hops
    assert (output.count("[10.0, 20.0, 30.0]"), output.count("[30.0, 20.0, 10.0]")) == (6, 1)
    assert output.count("(1, 24, 3) -> (1, 24, 3)") == 2
    assert "the memory can change" in output
    assert "assume_no_writes=True promises that nobody writes" in output
    assert "cannot decode" in run("demo.py", __file__).stderr


def test_the_c_kernel():
    assert output_of("kernel.py").splitlines() == [
        "numpy [3.0, 12.0]",
        "torch [3.0, 12.0]",
        "jax.numpy [3.0, 12.0]",
        "the kernel refuses a transpose: found shape (3, 2) with strides (1, 3), needed (2, 1)",
        "after require: [3.0, 5.0, 7.0]",
    ]


def test_a_function_for_any_framework():
    assert output_of("any_framework.py").splitlines() == [
        f"{dtype} [[-1.0, -1.0], [1.0, 1.0]]" for dtype in ("float64", "torch.float64", "float32")
    ]


@pytest.mark.parametrize(
    "script", ["through_a_simulation.py", "module_under_jit.py", "equinox_in_a_module.py"]
)
def test_training_follows_the_single_framework(script):
    _, bridged, alone = np.loadtxt(output_of(script).splitlines(), skiprows=1, unpack=True)
    np.testing.assert_allclose(bridged, alone, rtol=1e-3, atol=2e-6)
    assert bridged[-1] < bridged[0] / 5


def test_a_loader_that_shares_trains_as_the_plain_one_does():
    rows = [line.split()[-2:] for line in output_of("loader_to_jax.py", "24").splitlines()[1:]]
    (_, plain_loss), (rate, loss) = np.array(rows, float)
    assert rate > 0
    assert loss == plain_loss < np.log(4) / 2
