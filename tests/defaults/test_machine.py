import platform

import pytest

from tests.support import need, run_child


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc what is allocated")
def test_any_order_of_conversions_writes_moves_and_drops_follows_the_model():
    for name in "jax", "mlx.core", "pandas", "tensorflow", "torch":
        need(name)
    code = "from tests.defaults.machine import main; main(range(8), 150)"
    assert run_child(code, env={"MALLOC_PERTURB_": "165"}) == "passed"
