"""Frameworks added from outside, and the array-API fallback."""

import types

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import aligned, read_only, run_child


class Grid:
    __module__ = "gridlib.core"

    def __init__(self, cells):
        self.cells = cells


class GridAdapter(db.Adapter):
    name = "gridlib"
    module = "numpy"
    packages = ("gridlib",)
    dtypes = ("float32",)
    ranks = (2, 2)

    def owns(self, cls):
        return issubclass(cls, Grid)

    def unwrap(self, x):
        return x.cells

    def check(self, tensor):
        if tensor.size > 100:
            raise db.LayoutError("too large a grid")

    def wrap(self, source):
        return Grid(self.framework.from_dlpack(source))


def test_a_registered_adapter():
    db.register(GridAdapter)
    array = aligned(np.arange(6, dtype="f").reshape(2, 3))
    grid = db.convert(array, "gridlib")
    assert db.convert(grid, "numpy").ctypes.data == array.ctypes.data
    for unfit in array.T, aligned(array, 4), read_only(array):
        assert db.explain(unfit, "gridlib").action == "copy"
        cells = db.convert(unfit, "gridlib").cells
        assert (cells.tolist(), cells.flags.c_contiguous) == (unfit.tolist(), True)
        assert cells.ctypes.data % 64 == 0
    with pytest.raises(db.LayoutError, match="2 to 2 dimensions, found 1"):
        db.convert(array[0], "gridlib")
    with pytest.raises(db.DTypeError):
        db.convert(array.astype("d"), "gridlib")
    large = aligned(np.zeros((11, 11), "f"))
    assert db.explain(large, "gridlib").reasons == ("too large a grid",)
    with pytest.raises(db.LayoutError, match="too large"):
        db.convert(large, "gridlib")


@pytest.mark.parametrize(
    "attributes",
    [{"name": ""}, {"layouts": "C"}, {"alignment": 48}, {"dtypes": ["real"]}, {"devices": ["gpu"]}],
)
def test_a_mistyped_adapter_fails_when_registered(attributes):
    with pytest.raises(ValueError, match=r"name|layouts|alignment|dtype|devices"):
        db.register(type("Mistyped", (db.Adapter,), {"name": "mistyped", **attributes}))


def test_a_missing_framework_names_the_install_command():
    db.register(type("Absent", (db.Adapter,), {"name": "absent", "requirement": "absent-cpu"}))
    for call in db.convert, db.explain:
        with pytest.raises(ImportError, match="pip install absent-cpu"):
            call(np.ones(2), "absent")


def test_entry_points(tmp_path):
    (tmp_path / "plug.py").write_text(
        "import dlpack_bridge as db\n"
        "class Plug(db.Adapter):\n"
        "    name = 'plug'\n"
        "    def wrap(self, source): return source.shape\n"
    )
    info = tmp_path / "plug-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[dlpack_bridge.adapters]\nbroken = nowhere:Adapter\nplug = plug:Plug\n"
    )
    code = f"import sys; sys.path.append({str(tmp_path)!r}); print(db.convert(np.ones(2), 'plug'))"
    assert run_child(code) == "(2,)"


def test_an_array_api_module_is_treated_with_caution():
    module = types.ModuleType("somelib")
    module.float32, module.float64 = np.float32, np.float64
    module.from_dlpack = lambda x: np.from_dlpack(x).astype("f", copy=False)
    array = aligned(np.arange(6, dtype="f").reshape(2, 3))
    assert db.convert(array, module).ctypes.data == array.ctypes.data
    assert (
        db.explain(array.T, module).action == db.explain(read_only(array), module).action == "copy"
    )
    with pytest.raises(db.DTypeError, match="turned float64 into float32"):
        db.convert(array.astype("d"), module)
    with pytest.raises(db.DTypeError, match="cannot represent int8"):
        db.convert(array.astype("i1"), module)
