"""A sound adapter for a framework of our own making, and copies of it that each claim too much."""

import numpy as np

import dlpack_bridge as db
from dlpack_bridge.conformance import Library


class Grid:
    """It holds float32 and int16 in aligned, row-major memory, and takes anything else for that."""

    def __init__(self, cells):
        if cells.dtype == "float64":
            cells = cells.astype("float32")
        if cells.ndim > 3 or cells.dtype not in ("float32", "int16"):
            raise TypeError("no grid holds that")
        self.source, address = cells, cells.ctypes.data & -16
        self.__array_interface__ = {
            **cells.__array_interface__,
            "data": (address, False),
            "strides": None,
        }


class Sound(db.Adapter):
    name, module, packages = "grid", "numpy", ("tests",)
    dtypes, ranks, alignment, capsule = ("float32", "int16"), (0, 3), 16, "versioned"

    def owns(self, cls):
        return issubclass(cls, Grid)

    def unwrap(self, x):
        return np.asarray(x)

    def wrap(self, source):
        return Grid(np.from_dlpack(source))


def variant(name, **members):
    return type(name, (Sound,), {"__module__": __name__, **members})


def borrow(self, source):
    return Grid(np.asarray(db.from_pointer(source.data_ptr, source.shape, source.dtype)))


Narrows = variant("Narrows", dtypes=("float32", "float64"))
Refuses = variant("Refuses", dtypes=("float32", "uint8"))
Strided = variant("Strided", layouts="dense")
Deep = variant("Deep", ranks=(0, 4))
Unaligned = variant("Unaligned", alignment=8)
Immutable = variant("Immutable", immutable=True)
Protective = variant("Protective", honours_read_only=True)
Capsules = variant("Capsules", takes="capsule")
CopiesIn = variant("CopiesIn", wrap=lambda self, source: Grid(np.from_dlpack(source).copy()))
CopiesOut = variant("CopiesOut", unwrap=lambda self, x: np.array(x))
Transposes = variant("Transposes", unwrap=lambda self, x: np.asarray(x).T)
Borrows = variant("Borrows", wrap=borrow)
Honest = variant(
    "Honest", wrap=CopiesIn.wrap, unwrap=CopiesOut.unwrap, wrap_copies=True, unwrap_copies=True
)
Short = variant(
    "Short", wrap=lambda self, x: Grid(np.from_dlpack(x)[tuple(slice(n % 256) for n in x.shape)])
)

configured = Sound()
configured.alignment = 4

library = Library(
    name="grid",
    from_numpy=lambda source: Grid(np.array(source, order="C")),
    samples={"square": lambda: Grid(np.arange(4, dtype="f").reshape(2, 2))},
)
