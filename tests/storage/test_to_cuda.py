"""`load` onto a GPU, with the stand-in for the CUDA driver."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.devices.conftest import cuda, library, unchecked_cuda  # noqa: F401


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    ("keywords", "dtype", "orders"),
    [
        ({}, "f4", "CFF"),
        ({"dtype": "float16", "order": "C"}, "f2", "CCC"),
        ({"order": "F"}, "f4", "FFF"),
    ],
    ids=str,
)
def test_each_tensor_arrives_in_its_dtype_and_layout(keywords, dtype, orders, mmap, path):
    small, large = (np.arange(n * n).reshape(n, n).astype("f4") % 99 for n in (4, 600))
    db.save(path, tensors := {"rows": small, "columns": small.T, "large": large.T})
    loaded = db.load(path, device="cuda", mmap=mmap, **keywords)
    for (name, x), order in zip(loaded.items(), orders, strict=True):
        assert str(x.device) == "cuda:0"
        assert x.layout.matches(order)
        found = np.asarray(db.from_dlpack(x, device="cpu"))
        np.testing.assert_array_equal(found, tensors[name].astype(dtype), strict=True)
