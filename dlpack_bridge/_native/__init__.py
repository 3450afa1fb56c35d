"""The extension, as the lowest layer. Its C sources lie in this folder."""

from dlpack_bridge._core import *  # noqa: F403
from dlpack_bridge._core import set_threads
from dlpack_bridge._native.cpu_quota import quota_in_cpus

# Reading control groups is work for Python, so the engine is told of a container's limit.
set_threads(0, quota_in_cpus())
