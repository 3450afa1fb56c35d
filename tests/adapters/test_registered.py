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


def grid_adapter(**attributes):
    db.register(type("Changed", (GridAdapter,), attributes))
    return "gridlib"


def copying_wrap(self, source):
    return Grid(np.from_dlpack(source).copy())


CELLS = aligned(np.ones((2, 2), "f"))


def test_an_adapter_may_declare_that_wrap_copies():
    to = grid_adapter(wrap=copying_wrap, wrap_copies=True)
    for x, copy in (CELLS, None), (CELLS, True), (read_only(CELLS), None):
        with db.track_copies() as copies:
            assert db.convert(x, to, copy=copy).cells.all()
        assert (len(copies), db.explain(x, to).action) == (1, "copy")
    with pytest.raises(db.CopyRequiredError, match="its own copy"):
        db.convert(CELLS, to, copy=False)


def test_an_adapter_may_declare_that_unwrap_copies():
    grid_adapter(unwrap=lambda self, x: x.cells.copy(), unwrap_copies=True)
    with db.track_copies() as copies:
        assert db.from_dlpack(Grid(CELLS), copy=True).is_copy
    assert (len(copies), db.explain(Grid(CELLS), "numpy").action) == (1, "copy")
    for call in lambda x: db.copyto(x, CELLS), lambda x: db.convert(x, "numpy", copy=False):
        with pytest.raises(db.CopyRequiredError):
            call(Grid(CELLS))


def test_a_wrap_that_copies_without_saying_so_is_found_out():
    to = grid_adapter(wrap=copying_wrap)
    with pytest.warns(db.BridgeWarning, match="wrap_copies"):
        db.convert(CELLS, to)
    with db.track_copies() as copies:
        db.convert(CELLS, to)
    assert (len(copies), db.explain(CELLS, to).action) == (1, "copy")
    for _ in range(2):
        with pytest.raises(db.CopyRequiredError, match="made a copy"):
            db.convert(CELLS, to, copy=False)
    # Here it is the way out that copies.
    db.convert(CELLS, grid_adapter(unwrap=lambda self, x: x.cells.copy()), copy=False)


@pytest.mark.parametrize(
    ("change", "error"), [(lambda x: x.view("i"), db.DTypeError), (np.ravel, db.LayoutError)]
)
def test_a_wrap_that_changes_the_tensor_is_refused(change, error):
    to = grid_adapter(wrap=lambda self, source: Grid(change(np.from_dlpack(source))))
    for _ in range(2):
        with pytest.raises(error, match="gridlib turned"):
            db.convert(CELLS, to)
