"""The extension, as the lowest layer. Its C sources lie in this folder."""

from dlpack_bridge._core import *  # noqa: F403
