"""Pillow images, as a source. Pillow lends its pixels to nobody, so they are always copied."""

from typing import Any

import numpy as np

from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._loading import load
from dlpack_bridge._model.dtype import from_numpy
from dlpack_bridge._model.views import defer


def _pixels(image: Any) -> object:
    if image.mode == "1":  # a set bit comes as 255, which is no valid bool
        return np.asarray(image).view(np.uint8) != 0
    return np.array(image)


class Pillow(Adapter):
    name = "pillow"
    module = "PIL.Image"
    _is_target = False

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Image)

    def unwrap(self, x: Any) -> object:
        x.load()  # some formats settle their size and mode only now
        mode = load("PIL.ImageMode").getmode(x.mode)
        shape = (x.height, x.width, len(mode.bands))[: 3 if len(mode.bands) > 1 else 2]
        dtype = from_numpy(np.dtype(mode.typestr))
        return defer("Pillow gives out only a copy of its pixels", shape, dtype, lambda: _pixels(x))


ADAPTER = Pillow()
