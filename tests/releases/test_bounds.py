"""The oldest supported releases, and what happens on either side of those that are known."""

import contextlib
import re
import tomllib
import types
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._adapters import cupy, jax
from dlpack_bridge._adapters.registry import BUILT_IN
from dlpack_bridge._adapters.releases import parse_release
from dlpack_bridge.conformance import inspect
from tests.releases.sets import pins_in
from tests.support import need, run_child

ROOT = Path(__file__).parents[2]
# A bound never rises.
BOUNDS = {
    "cupy": "13",
    "jax": "0.4.35",
    "mlx": "0.31",
    "onnxruntime": "1.20",
    "paddle": "3.3.1",
    "pyarrow": "17",
    "tensorflow": "2.18",
    "torch": "2.5",
    "tvm_ffi": "0.1.16",
    "warp": "1.20.1",
}
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize(("name", "bound"), BOUNDS.items())
def test_the_adapter_the_manual_the_extra_and_the_oldest_set_agree(name, bound):
    assert BUILT_IN[name]._oldest == bound
    manual = (ROOT / "docs/reference/frameworks.md").read_text()
    assert re.search(rf"^\| `{name}` \| {re.escape(bound)} \|", manual, re.MULTILINE)
    if name != "cupy":  # whose package is named after a CUDA version, and needs a GPU
        extra = EXTRAS[name.replace("_", "-")]
        assert {re.search(r">=([\d.]+)", requirement)[1] for requirement in extra} == {bound}
        oldest = pins_in(ROOT / "tests/releases/oldest.yml")[name]
        assert re.fullmatch(rf"{re.escape(bound)}(\.[01])*", oldest)


def test_every_extra_has_a_lower_bound_and_no_pin():
    names = [each.partition(";")[0] for extra in EXTRAS.values() for each in extra]
    assert [name for name in names if not re.fullmatch(r"[\w\[\]-]+>=[\d.]+", name)] == []


@pytest.mark.parametrize(
    ("version", "release"),
    [("2.5.1+cpu", (2, 5, 1)), ("2.15.0a0+git1", (2, 15, 0)), ("0.11.2.dev20", (0, 11, 2))],
)
def test_a_version_is_its_leading_numbers(version, release):
    assert parse_release(version) == release


@pytest.mark.parametrize("version", ["99.0", "unknown"])
def test_an_unknown_release_gets_the_newest_behaviour(version, monkeypatch):
    monkeypatch.setattr(need("jax"), "__version__", version)
    adapter = jax.Jax()
    monkeypatch.setattr(adapter, "_takes_permuted", lambda: True)
    assert (adapter._target[0].why_row_major, adapter._outdated) == (None, "")


def test_an_older_release_is_tried_and_only_a_failure_names_the_bound():
    need("pyarrow")
    printed = run_child("""
        import warnings, pyarrow as pa
        warnings.simplefilter("error")
        pa.__version__ = "16.1.0"
        print(db.convert(np.arange(2), "pyarrow").to_numpy().tolist())
        del pa.FixedSizeListArray
        rows = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2)))
        for x in rows[0], pa.array([1, None]):
            try:
                db.convert(x, "numpy")
            except db.BridgeError as error:
                print(error)
    """).splitlines()
    assert printed[0] == "[0, 1]"
    assert "this is pyarrow 16.1.0, and the oldest supported release is 17" in printed[1]
    assert "null" in printed[2]
    assert "oldest" not in printed[2]


@pytest.mark.parametrize(
    ("version", "is_versioned", "has_bfloat16"),
    [("13.0.0", False, False), ("13.4.1", True, False), ("14.0.1", True, True)],
)
def test_what_each_cupy_is_given_and_asked(version, is_versioned, has_bfloat16):
    """CuPy needs a GPU, so a stand-in takes its place."""
    adapter = cupy.CuPy()
    adapter.framework = types.SimpleNamespace(__version__=version, from_dlpack=inspect, where=None)
    target = adapter._target[1]
    assert (target.deliver(db.from_dlpack(np.ones(2))).version is not None) == is_versioned
    assert adapter._as_source(object).takes_version == is_versioned
    assert target.takes(db.from_pointer(64, [2], "bfloat16", device="cuda")) == has_bfloat16


def test_cupy_13_takes_a_stream_by_its_handle():
    adapter = cupy.CuPy()
    cuda = types.SimpleNamespace(Stream=types.SimpleNamespace(null="null"), ExternalStream=hex)
    adapter.framework = types.SimpleNamespace(cuda=cuda, __version__="13.0.0")
    assert [*map(adapter._worker._stream_of, (1, 0xA000))] == ["null", "0xa000"]


def test_cupy_allocates_in_the_order_and_on_the_device_that_are_asked_for():
    adapter, devices = cupy.CuPy(), []
    cuda = types.SimpleNamespace(Device=lambda id: contextlib.nullcontext(devices.append(id)))
    adapter.framework = types.SimpleNamespace(empty=np.empty, cuda=cuda)
    made = adapter._empty(db.DType("int16"), db.Device(2, 1), (2, 3, 4), (3, 1, 6))
    assert (made.shape, made.strides, made.dtype, devices) == ((2, 3, 4), (6, 2, 12), "i2", [1])
    with pytest.raises(db.DeviceError, match="cannot allocate on cpu"):
        adapter._empty(db.DType("float32"), "cpu", (2,), (1,))
