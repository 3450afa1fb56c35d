"""array-api-compat's namespaces, and a library that has only the standard."""

import types

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import aligned, need

compat, strict, torch = map(need, ("array_api_compat", "array_api_strict", "torch"))

REVERSED = np.arange(3, dtype="f")[::-1]


@pytest.mark.parametrize("vendor", ["", "sklearn.externals."])
@pytest.mark.parametrize(("name", "kind"), [("torch", torch.Tensor), ("numpy", np.ndarray)])
def test_a_namespace_fronts_its_framework(vendor, name, kind):
    namespace, array = need(f"{vendor}array_api_compat.{name}"), aligned(np.ones((2, 3)), 8).T
    assert db.explain(array, namespace) == db.explain(array, name)
    assert type(db.convert(array, namespace, copy=False)) is kind
    result = db.convert(
        REVERSED, namespace, dtype=namespace.int8, device=compat.device(namespace.ones(1))
    )
    assert (result.tolist(), result.dtype) == ([2, 1, 0], namespace.int8)


@pytest.mark.parametrize("module", ["torch", "jax.numpy", "mlx.core"])
def test_a_namespace_under_any_name_is_known_by_its_importer(module):
    if not hasattr(need(module), "from_dlpack"):
        pytest.skip(f"this {module} has no from_dlpack")
    for namespace in types.ModuleType("xp"), types.SimpleNamespace():
        namespace.from_dlpack = need(module).from_dlpack
        assert db.explain(REVERSED, namespace) == db.explain(REVERSED, module)


def test_the_standard_alone():
    like = strict.asarray([1], dtype=strict.int8)
    for to in strict, like, type(like):
        result = db.convert(REVERSED, to, dtype=strict.int16)
        assert (type(result), result.dtype, int(result[0])) == (type(like), strict.int16, 2)
    assert db.convert(like, "torch", dtype=strict.bool).tolist() == [True]
    array = aligned(REVERSED)
    assert db.from_dlpack(db.convert(array, like, copy=False)).data_ptr == array.ctypes.data


def test_its_own_devices_are_passed_on():
    for name in "device1", "device2", "device1":
        like = strict.ones(1, dtype=strict.int8, device=strict.Device(name))
        results = [
            db.convert(REVERSED, strict, device=strict.Device(name)),
            db.convert(1.5, like),
            db.convert_tree([torch.ones(2)], like)[0],
            db.empty(2, like=like),
        ]
        assert [result.device for result in results] == [like.device] * 4
        assert (results[-1].dtype, db.convert(like, "numpy").tolist()) == (strict.int8, [1])
    assert db.convert(like, like, device="cpu").device == strict.Device()
    with pytest.raises(TypeError, match="a device is"):
        db.convert(REVERSED, "numpy", device=like.device)


def test_a_device_of_its_own_may_lack_a_dtype():
    device = strict.Device("no_float64")
    assert db.convert(np.ones(2), strict, device=device, narrow=True).dtype == strict.float32
    assert db.explain(np.ones(2), strict, device=device).action == "refuse"
