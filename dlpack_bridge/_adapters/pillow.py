"""Pillow images, as a source. Pillow lends its pixels to nobody, so they are always copied."""

import functools
from typing import Any

import numpy as np

from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._loading import load
from dlpack_bridge._model.dtype import DType, from_numpy
from dlpack_bridge._model.views import defer


def _pixels(image: Any) -> object:
    if image.mode == "1":  # a set bit comes as 255, which is no valid bool
        return np.asarray(image).view(np.uint8) != 0
    return np.array(image)


@functools.lru_cache(maxsize=64)
def _pixel_of(name: str) -> tuple[tuple[int, ...], DType]:
    """The shape and dtype of a pixel of this mode."""
    mode = load("PIL.ImageMode").getmode(name)
    return (len(mode.bands),) if len(mode.bands) > 1 else (), from_numpy(np.dtype(mode.typestr))


class Pillow(Adapter):
    name = "pillow"
    module = "PIL.Image"
    _is_target = False

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.framework.Image)

    def unwrap(self, x: Any) -> object:
        x.load()  # some formats settle their size and mode only now
        bands, dtype = _pixel_of(x.mode)
        shape = (x.height, x.width, *bands)
        return defer("Pillow gives out only a copy of its pixels", shape, dtype, lambda: _pixels(x))


ADAPTER = Pillow()
