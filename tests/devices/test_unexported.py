"""Devices that DLPack does not reach, and builds that this machine does not have."""

import types

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._adapters.registry import BUILT_IN
from tests.support import need, run_child, since

VALUES = np.arange(6, dtype="f").reshape(2, 3)


def jax_device(platform, number=0):
    members = {"__module__": "jaxlib", "platform": platform, "id": number}
    client = types.SimpleNamespace(platform_version="cuda 13000")
    return type("Device", (), {**members, "local_hardware_id": number, "client": client})()


def jax_array(*places):
    """As JAX's own are on these devices: they have values, but no export."""

    class ArrayImpl(need("jax").Array):
        shape, ndim, dtype, weak_type, committed = VALUES.shape, 2, VALUES.dtype, False, False
        sharding, addressable_shards = types.SimpleNamespace(device_set={*places}), ()

        def is_deleted(self):
            return False

        def devices(self):
            return {*places}

        def __array__(self, dtype=None, copy=None):
            return VALUES.copy()

        def __dlpack__(self, **keywords):
            raise BufferError("__dlpack__ only supported for unsharded arrays on CPU and GPU")

        __dlpack_device__ = __dlpack__

    ArrayImpl.__abstractmethods__ = frozenset()
    return ArrayImpl()


@pytest.mark.parametrize(
    "platforms", [["tpu"], ["tpu", "tpu"], ["gpu", "gpu"], ["neuron"]], ids=str
)
def test_jax_downloads_what_it_does_not_export(platforms, tmp_path):
    x = jax_array(*map(jax_device, platforms, range(2)))
    assert db.explain(x, "numpy", device="cpu").action == "copy"
    result = db.convert(x, "numpy", device="cpu", order="F", dtype="int8")
    assert (result.tolist(), result.flags.f_contiguous) == (VALUES.tolist(), True)
    db.save(tmp_path / "x", {"x": x})
    np.testing.assert_array_equal(db.load(tmp_path / "x", "numpy")["x"], VALUES)
    db.testing.assert_close(x, VALUES)
    assert db.convert(x, "jax") is x
    assert db.explain(x, db.Tensor).action == "refuse"
    for refused in lambda: db.convert(x, "numpy"), lambda: db.from_dlpack(x):
        with pytest.raises(db.DeviceError, match='device="cpu"'):
            refused()
    with pytest.raises(db.CopyRequiredError):
        db.convert(x, "numpy", device="cpu", copy=False)


def test_jax_with_no_cpu_back_end(no_driver, monkeypatch):
    jax, gpus = need("jax"), [jax_device("gpu", 2), jax_device("gpu", 3)]

    def local_devices(backend=None):
        if backend:
            raise RuntimeError(f"Unknown backend {backend}")
        return gpus

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    db.register(type(BUILT_IN["jax"]))
    x = jax_array(gpus[0])
    type(x).sharding = type(
        "SingleDeviceSharding", (), {"__module__": "jaxlib", "device_set": {gpus[0]}}
    )()
    assert db.convert(x, x) is x
    assert "cuda:2 was asked for" in str(db.explain(VALUES, "jax", device="cuda"))
    with pytest.raises(db.DeviceError, match="leaves out the CPU"):
        db.convert(VALUES, "jax")


@pytest.mark.parametrize("kind", ["cuda", "rocm"])
def test_cuda_means_what_torch_means_by_it(no_driver, monkeypatch, kind):
    """This build sees no GPU, and its refusal says which one was meant."""
    torch = need("torch")
    if torch.cuda.device_count():
        pytest.skip("this PyTorch has a GPU")
    devices = BUILT_IN["torch"]._devices
    monkeypatch.setattr(torch.version, "hip", "7.0" if kind == "rocm" else None)
    monkeypatch.setattr(devices, "_GPU", db.from_pointer(0, (0,), "int8", device=kind).device.type)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    db.register(type(BUILT_IN["torch"]))
    for current in 1, 3:
        monkeypatch.setattr(torch.cuda, "current_device", lambda current=current: current)
        for name, number in ("cuda", current), (torch.device("cuda"), current), ("cuda:2", 2):
            with pytest.raises(db.DeviceError, match=f"0 GPUs, so not {kind}:{number}"):
                db.convert(VALUES, "torch", device=name)


def test_torch_works_on_what_it_does_not_export():
    """As on MPS before 2.9, and on XLA's devices."""
    since("torch", 2, 13)
    run_child("""
        import tempfile, numpy as np, pytest, torch, dlpack_bridge as db
        from tests.devices import python_backend

        def refuse(x):
            raise RuntimeError("Cannot pack tensors on this device")

        export = torch.utils.dlpack.to_dlpack
        torch.utils.dlpack.to_dlpack = lambda x: export(x) if x.is_cpu else refuse(x)
        values = np.arange(6, dtype="f").reshape(2, 3).T
        x = db.convert(values, "torch", device="toy")
        assert (str(x.device), x.stride()) == ("toy:0", (1, 3))
        assert db.convert(x, x) is x
        for made in (
            db.convert(x, "torch", order="C"),
            db.convert(x, "torch", order="C", dtype="int8"),
            db.accepts(x=db.Spec("C", device=x.device))(lambda x: x)(x),
        ):
            assert (made.device, made.stride()) == (x.device, (2, 1))
            assert made.cpu().tolist() == values.tolist()
        assert db.convert(x, "torch", copy=True).data_ptr() != x.data_ptr()
        assert db.empty(3, like=x).device == x.device
        assert db.convert(x, "numpy", device="cpu").tolist() == values.tolist()
        assert db.convert(x, "torch", device="cpu").tolist() == values.tolist()
        db.testing.assert_close(x, values)
        with tempfile.TemporaryDirectory() as folder:
            db.save(f"{folder}/x", {"x": x})
            assert db.load(f"{folder}/x")["x"].tolist() == values.tolist()
        with pytest.raises(db.DTypeError, match=r"index \\(2, 0\\)"):
            db.convert(x, "torch", dtype="bool")
        with pytest.raises(db.DeviceError, match='does not export.*device="cpu"'):
            db.from_dlpack(x)
    """)
