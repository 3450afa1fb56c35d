"""Ordering CUDA streams as a middleman: one event on import, and each consumer waits for it."""

from dlpack_bridge._model.errors import DeviceError
from dlpack_bridge.devices._cuda_driver import EVENT_DISABLE_TIMING, driver
from dlpack_bridge.devices._request import UNKNOWN, Streams


def refuse_during_capture(stream: int, what: str) -> None:
    if driver().is_capturing(stream):
        raise DeviceError(f"cannot {what} while stream {stream:#x} is capturing a CUDA graph")


class Pending:
    """A CUDA tensor's context. This one knows nothing, so it must wait for the whole device."""

    def __init__(self, device_id: int, owner: Streams = UNKNOWN) -> None:
        self.device_id = device_id
        self.owner = owner  # the framework whose memory it is
        self.inputs: object = None  # what the pending work still reads
        self._settled = False

    def order(self, stream: int) -> None:
        """Make `stream` wait for the work that writes the tensor."""
        if not self._settled:
            with driver().current(self.device_id, stream):
                refuse_during_capture(stream, "wait for a tensor whose stream is unknown")
            with driver().current(self.device_id):
                driver().call("cuCtxSynchronize")
            self._settled = True


class Ready(Pending):
    """Nothing is pending."""

    def order(self, stream: int) -> None:
        pass


class OnStream(Pending):
    """The tensor is ready for work that is queued on one stream from now on."""

    def __init__(self, device_id: int, owner: Streams, stream: int, *, lasting: bool):
        """Unless `lasting`, it is used within the present call, and may never need an event."""
        super().__init__(device_id, owner)
        self._stream = stream
        self._event: int | None = None
        self._captured = False
        if lasting:
            self._record()

    def _record(self) -> None:
        cuda = driver()
        cuda.push(self.device_id, self._stream)
        try:
            # An event recorded into a graph would mean nothing outside it.
            self._captured = cuda.is_capturing(self._stream)
            if not self._captured:
                event = cuda.get("cuEventCreate", EVENT_DISABLE_TIMING)
                self._destroy_event = cuda.finalizer(("cuEventDestroy_v2", event))
                cuda.call("cuEventRecord", event, self._stream)
                self._event = event
        finally:
            cuda.pop()

    def order(self, stream: int) -> None:
        # Once there is an event, equal handles prove nothing: they may have been reused, and 2
        # is a different stream on each thread.
        if self._event is None and stream == self._stream:
            return
        if self._event is None and not self._captured:
            self._record()
        if self._event is None:
            raise DeviceError(
                f"the tensor was imported while stream {self._stream:#x} was capturing a CUDA "
                f"graph, so stream {stream:#x} cannot wait for it; stay on the capturing stream"
            )
        cuda = driver()
        cuda.push(self.device_id, stream)
        try:
            if not cuda.is_capturing(stream):
                cuda.call("cuStreamWaitEvent", stream, self._event, 0)
            elif not cuda.is_complete(self._event):
                raise DeviceError(
                    f"stream {stream:#x} is capturing a CUDA graph, which cannot wait for work "
                    "outside it; synchronise before the capture begins"
                )
            if self.inputs is not None and cuda.is_complete(self._event):
                self.inputs = None
        finally:
            cuda.pop()
