"""One GPU, and the release of memory that our allocations and mappings hold on it.

A release waits for the whole device, since a consumer's last kernel may still be queued on any
stream. That would spoil a graph capture, so it is postponed while one is known to be under way.
"""

import collections
import contextlib
import functools

from dlpack_bridge import _native
from dlpack_bridge._model.device import CUDA, Device
from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge._model.streams import Streams
from dlpack_bridge.devices._cuda_driver import LEGACY_STREAM, PER_THREAD_STREAM, driver, has_driver


class Gpu(_native.Gpu):
    """The C base class orders streams. It calls the first five methods."""

    def __init__(self, functions: object, *, device_id: int) -> None:
        self._device = Device(CUDA, device_id)
        self._postponed: collections.deque[_native.Finalizer] = collections.deque()
        self._holds: collections.deque[_native.StreamHold] = collections.deque()
        # Streams that were capturing when last used. They may be destroyed, so we cannot ask again.
        self._seen_capturing: set[int] = set()

    def find_context(self) -> int:
        return driver().primary_context(self._device.id)

    def fail(self, function: str, status: int) -> None:
        driver().check(function, status)

    def saw(self, stream: int, is_capturing: bool) -> None:
        """Note whether a stream that a call has just used is capturing."""
        if not is_capturing:
            self._seen_capturing.discard(stream)
        elif stream not in self._live_streams():
            self._seen_capturing.add(stream)
        self._release_what_is_due()

    def stream_of(self, framework: Streams) -> int | None:
        return framework.current(self._device)

    def postpone(self, hold: _native.StreamHold) -> None:
        """Keep it until its stream has ended its capture."""
        self._holds.append(hold)
        self.watch(True)

    def refuse_during_capture(self, stream: int, what: str) -> None:
        if (is_capturing := self.is_capturing(stream)) or self._is_waiting():
            self.saw(stream, is_capturing)
        if is_capturing:
            raise DeviceError(f"cannot {what} while stream {stream:#x} is capturing a CUDA graph")

    def before_allocating(self, stream: int, what: str) -> None:
        """A program may not allocate during a capture, so the captures we have seen are over."""
        self.refuse_during_capture(stream, what)
        self._seen_capturing.clear()
        self._release_what_is_due()

    def held(self, *calls: tuple[str, int], keep: object = None) -> object:
        """An owner for a tensor. When it is freed, it waits for the GPU and makes these calls."""
        waiting = ("cuCtxPushCurrent_v2", self.find_context()), ("cuCtxSynchronize", 0)
        finalizer = driver().finalizer(*waiting, *calls, ("cuCtxPopCurrent_v2", 0), keep=keep)
        # The wrapper hides `_Held` from the garbage collector. In a cycle, that would run its
        # `__del__` while other objects of the cycle can still use the memory.
        return _native.Finalizer((), _Held(self, finalizer))

    def release(self, finalizers: list[_native.Finalizer]) -> None:
        if self.is_usable():
            self._postponed.append(finalizers.pop())
            self._release_what_is_due()

    def _release_what_is_due(self) -> None:
        # A broken context raises DeviceError, and a queue that another thread emptied IndexError.
        # Dropping a finalizer is what makes its calls.
        with contextlib.suppress(DeviceError, IndexError):
            for _ in range(len(self._holds)):
                self._holds.popleft()  # it puts itself back if its stream is still capturing
            if self._postponed and not (self._seen_capturing or self._shows_capture()):
                while True:
                    self._postponed.popleft()
        self.watch(self._is_waiting())

    def _is_waiting(self) -> bool:
        return bool(self._holds or self._postponed or self._seen_capturing)

    def _shows_capture(self) -> bool:
        return any(map(self.is_capturing, self._live_streams()))

    def _live_streams(self) -> set[int]:
        """The streams that surely exist: the default ones, and each framework's current one."""
        frameworks = _native.requirements_of_convert(_native.Tensor).options.loaded_frameworks()
        streams = {current_if_any(framework, self._device) for framework in frameworks}
        named = {stream for stream in streams if isinstance(stream, int) and stream > 0}
        return {LEGACY_STREAM, PER_THREAD_STREAM, *named}


def current_if_any(framework: Streams, device: Device) -> int | None:
    try:
        return framework.current(device)
    except Exception:  # it may not work on this device
        return None


class _Held:
    def __init__(self, gpu: Gpu, finalizer: _native.Finalizer) -> None:
        # In a list, so that it can be handed on with no reference left behind.
        self._gpu, self._finalizers = gpu, [finalizer]

    def __del__(self) -> None:
        self._gpu.release(self._finalizers)


@functools.cache
def gpu_for(device_id: int) -> Gpu:
    return Gpu(driver().address_of, device_id=device_id)


def gpu_if_any(device_id: int) -> Gpu | None:
    """With no driver there is no pending work, and a tensor only passes through."""
    return gpu_for(device_id) if has_driver() else None
