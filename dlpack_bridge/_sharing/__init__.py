"""Handing tensors to other processes, in shared memory."""

from dlpack_bridge._loading import lazy_submodules

# `arenas` imports multiprocessing, which a program that never shares should not wait for.
__all__ = ["arenas", "refusals", "share"]
__getattr__, __dir__ = lazy_submodules(globals())
