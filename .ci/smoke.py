"""An installed copy does its main job, and carries its headers and stubs."""

from pathlib import Path

import numpy as np

import dlpack_bridge as db

package = Path(db.__file__).parent
assert "site-packages" in package.parts, package
for shipped in "py.typed", "_core.pyi", "__init__.pxd", "include/dlpack_bridge/tensor.hpp":
    assert (package / shipped).is_file(), shipped
assert Path(db.get_include()) == package / "include"

chw = np.arange(24).reshape(2, 4, 3).transpose(2, 0, 1)
shared = db.convert(db.to_dlpack(chw), "numpy")
assert (shared.ctypes.data, shared.strides) == (chw.ctypes.data, chw.strides)
assert np.asarray(db.require(chw, "C")).tobytes() == chw.tobytes()
