"""The CUDA driver's contexts, streams, events, captures and memory, as cuda.h describes them.

Where the header says that a call *may* wait, as of `cuMemFree` and of copies with pageable memory,
this one does not. What the header leaves undefined, or says spoils a capture, is a finding.
"Device" memory is host memory.
"""

import ctypes
import dataclasses
import gc
import threading

from tests.devices.timeline import Timeline

LEGACY, PER_THREAD = 1, 2
PRIMARY, FOREIGN = 0xC00, 0xF00  # the first device's context, and one that is no device's own
MAPPED = 1 << 48  # a device's address for host memory need not be the host's
_WORDS = ctypes.POINTER(ctypes.c_uint64)
_SIMULATE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, _WORDS, ctypes.c_int, _WORDS)
_HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Refusal(Exception):
    """The name of the error that the driver returns."""


@dataclasses.dataclass(eq=False)
class Stream:
    context: int
    is_blocking: bool = False  # it takes turns with the legacy stream
    is_legacy: bool = False
    after: int = 0  # what its next operation follows
    capture: tuple | None = None  # the mode and the thread


@dataclasses.dataclass
class Event:
    context: int
    after: int = 0


class _OfThread(threading.local):
    def __init__(self, mode):
        self.contexts, self.mode, self.streams = [], mode, {}


def on_host(span):
    return range(span.start % MAPPED, span.start % MAPPED + len(span))


def _need(condition, error):
    if not condition:
        raise Refusal(error)


class Simulator:
    def __init__(self, path):
        self._library, self._lock = ctypes.CDLL(str(path)), threading.RLock()
        self.timeline = Timeline()
        self.findings = self.timeline.findings
        self.functions, self._log = [], []  # every call by name; those that matter, in words
        self.failing = self.ignored = None  # the name of a function
        self.managed_address, self.memory_is_pinned = 0, False
        self.events, self.events_made, self.allocations, self.registrations = {}, 0, {}, {}
        self._thread = _OfThread(self.value("CU_STREAM_CAPTURE_MODE_GLOBAL"))
        self._streams, self._legacy, self._all_streams, self._memory = {}, {}, [], []
        self._callback = _SIMULATE(self._simulate)
        self._hook = ctypes.c_void_p.in_dll(self._library, "simulate")
        self._hook.value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def close(self):
        self._hook.value = None

    def value(self, name):
        return ctypes.c_int.in_dll(self._library, f"value_of_{name}").value

    def _simulate(self, function, arguments, count, result):
        name = function.decode().removesuffix("_v2")
        with self._lock:
            collects = gc.isenabled()
            gc.disable()  # a deleter must not call the driver from inside it
            self.functions.append(name)
            try:
                _need(name != self.failing, "ILLEGAL_ADDRESS")
                if name != self.ignored:
                    result[0] = getattr(self, name)(*arguments[:count]) or 0
            except Refusal as refusal:
                return self.value(f"CUDA_ERROR_{refusal}")
            except Exception as error:  # which ctypes would only print
                self.findings.append(f"{name} raised {error!r}")
            finally:
                if collects:
                    gc.enable()
        return 0

    # For the tests, which play the frameworks.

    def calls(self):
        """Those that order, copy or hold something, since the last time."""
        lines, self._log = self._log, []
        self.functions.clear()
        return lines

    def create_stream(self, handle, context=PRIMARY, *, is_blocking=False):
        self._streams[handle] = self._new_stream(context, is_blocking)
        return handle

    def destroy_stream(self, handle):
        """Its work goes on, and its handle may be used again for another."""
        del self._streams[handle]

    def stream(self, handle, device=0):
        """As a framework on that device would find it."""
        return handle if isinstance(handle, Stream) else self._find(handle, PRIMARY + device)

    def has_stream(self, handle):
        return handle in self._streams

    def launch(self, stream, what, reads=(), writes=(), run=None):
        """Queue a kernel. In a capture it goes to the graph, and so does nothing."""
        stream = self.stream(stream)
        if not stream.capture:
            spans = ([*map(on_host, group)] for group in (reads, writes))
            stream.after = self.timeline.queue(self.next_after(stream), what, *spans, run)

    def join(self, waiting, awaited):
        """A framework's own event between two streams."""
        self.launch(awaited, "an event")
        self.stream(waiting).after |= self.stream(awaited).after

    def finish(self, *streams):
        """The host waits for these streams, or for all."""
        for stream in streams or self._all_streams:
            self.timeline.wait_for(self.stream(stream).after)
        if not streams and self.timeline.has_callbacks:  # one may have let go of another's hold
            self.finish()

    def begin_capture(self, handle, mode="GLOBAL"):
        mode = self.value(f"CU_STREAM_CAPTURE_MODE_{mode}")
        self.stream(handle).capture = mode, threading.get_ident()

    def end_capture(self, handle):
        self.stream(handle).capture = None

    def new_memory(self, size):
        """It is filled with a value that no test uses, and its address is never used again."""
        self._memory.append(buffer := ctypes.create_string_buffer(b"\xa5" * (size + 256)))
        start = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % 256
        self.timeline.reuse(span := range(start, start + size))
        return span

    @property
    def context_depth(self):
        return len(self._thread.contexts)

    # The rules.

    def _new_stream(self, *arguments, **keywords):
        self._all_streams.append(stream := Stream(*arguments, **keywords))
        return stream

    def _context(self):
        _need(self._thread.contexts, "INVALID_CONTEXT")
        return self._thread.contexts[-1]

    def _find(self, handle, context=None):
        """A default stream is that of the current context."""
        if handle > PER_THREAD:
            if handle not in self._streams:
                self.findings.append(f"stream {handle:x} does not exist, which is undefined")
                raise Refusal("INVALID_HANDLE")
            return self._streams[handle]
        context = context or self._context()
        streams = self._thread.streams if handle == PER_THREAD else self._legacy
        if context not in streams:
            streams[context] = self._new_stream(context, True, is_legacy=handle != PER_THREAD)
        return streams[context]

    def _in_step_with(self, stream):
        """The legacy stream and the blocking streams of its context wait for each other."""
        return [
            other
            for other in self._all_streams
            if other.context == stream.context
            and stream.is_blocking
            and other.is_blocking
            and stream.is_legacy != other.is_legacy
        ]

    def next_after(self, stream):
        after = stream.after
        for other in self._in_step_with(stream):
            after |= other.after
        return after

    def _is_blocked(self, stream):
        return stream.is_legacy and any(other.capture for other in self._in_step_with(stream))

    def _spoil(self, what):
        self.findings.append(f"{what} spoils a capture")
        raise Refusal("STREAM_CAPTURE_UNSUPPORTED")

    def _outside_capture(self, handle, what):
        """Nothing that the bridge queues may go into a graph, or cross its boundary."""
        stream = self._find(handle)
        if stream.capture or self._is_blocked(stream):
            self._spoil(what)
        return stream

    def _potentially_unsafe(self, what):
        relaxed, everywhere = (
            self.value(f"CU_STREAM_CAPTURE_MODE_{mode}") for mode in ("RELAXED", "GLOBAL")
        )
        for mode, thread in filter(None, (stream.capture for stream in self._all_streams)):
            is_own = thread == threading.get_ident() and mode != relaxed
            if self._thread.mode != relaxed and (is_own or mode == self._thread.mode == everywhere):
                self._spoil(what)

    def _event(self, handle):
        if handle not in self.events:
            self.findings.append(f"event {handle} does not exist, which is undefined")
            raise Refusal("INVALID_HANDLE")
        return self.events[handle]

    # The driver's functions. Each returns what its pointer is to be given.

    def cuInit(self, flags):
        _need(not flags, "INVALID_VALUE")

    def cuDeviceGetCount(self):
        return 2

    def cuDeviceGet(self, ordinal):
        return ordinal

    def cuDevicePrimaryCtxRetain(self, device):
        return PRIMARY + device

    def cuCtxGetCurrent(self):
        return self._thread.contexts and self._thread.contexts[-1]

    def cuCtxGetDevice(self):
        return self._context() - PRIMARY

    def cuCtxPushCurrent(self, context):
        _need(context, "INVALID_CONTEXT")
        self._thread.contexts.append(context)

    def cuCtxPopCurrent(self):
        self._context()
        return self._thread.contexts.pop()

    def cuCtxSynchronize(self):
        streams = [each for each in self._all_streams if each.context == self._context()]
        if any(stream.capture for stream in streams):
            self._spoil("waiting for the device")
        self._log.append("sync device")
        for stream in streams:
            self.timeline.wait_for(stream.after)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        earlier, self._thread.mode = self._thread.mode, mode
        return earlier

    def cuStreamCreate(self, flags):
        is_blocking = flags != self.value("CU_STREAM_NON_BLOCKING")
        return self.create_stream(
            0x4400 + self._context(), self._context(), is_blocking=is_blocking
        )

    def cuStreamGetCtx(self, handle):
        return self._find(handle).context

    def cuStreamIsCapturing(self, handle):
        stream = self._find(handle)
        _need(not self._is_blocked(stream), "STREAM_CAPTURE_IMPLICIT")  # which spoils nothing
        return self.value(f"CU_STREAM_CAPTURE_STATUS_{'ACTIVE' if stream.capture else 'NONE'}")

    def cuStreamQuery(self, handle):
        stream = self._outside_capture(handle, "asking about a stream")
        self._potentially_unsafe("asking about a stream")
        _need(self.timeline.has_finished(stream.after), "NOT_READY")

    def cuLaunchHostFunc(self, handle, function, argument):
        stream = self._outside_capture(handle, "a host function")
        self._log.append(f"call back {handle:x}")
        self.launch(stream, "a host function")
        self.timeline.when_finished(stream.after, lambda: _HOST_FUNCTION(function)(argument))

    def cuStreamSynchronize(self, handle):
        stream = self._outside_capture(handle, "waiting for a stream")
        self._potentially_unsafe("waiting for a stream")
        self._log.append(f"sync {handle:x}")
        self.timeline.wait_for(self.next_after(stream))

    def cuStreamWaitEvent(self, handle, event, flags):
        _need(not flags, "INVALID_VALUE")
        stream = self._outside_capture(handle, "waiting for an outside event")
        self._log.append(f"wait {handle:x} e{event}")
        stream.after |= self._event(event).after  # as it is now: a later record has no effect

    def cuEventCreate(self, flags):
        _need(flags == self.value("CU_EVENT_DISABLE_TIMING"), "INVALID_VALUE")
        self.events[self.events_made + 1] = Event(self._context())
        self.events_made += 1
        return self.events_made

    def cuEventRecord(self, event, handle):
        _need(self._event(event).context == self._find(handle).context, "INVALID_HANDLE")
        stream = self._outside_capture(handle, "recording an event")
        self._log.append(f"record e{event} {handle:x}")
        self.launch(stream, "an event")
        self._event(event).after = stream.after

    def cuEventQuery(self, event):
        self._potentially_unsafe("asking about an event")
        _need(self.timeline.has_finished(self._event(event).after), "NOT_READY")

    def cuEventSynchronize(self, event):
        self._potentially_unsafe("waiting for an event")
        self._log.append(f"sync e{event}")
        self.timeline.wait_for(self._event(event).after)

    def cuEventDestroy(self, event):
        self._event(event)
        self._log.append(f"destroy e{event}")
        del self.events[event]

    def cuMemAlloc(self, size):
        _need(self._context() and size, "INVALID_VALUE")
        self._potentially_unsafe("an allocation")
        self._log.append(f"allocate {size}")
        span = self.new_memory(size)
        self.allocations[span.start] = span
        return span.start

    def cuMemFree(self, address):
        self._context()
        self._potentially_unsafe("a free")
        self._log.append("free")
        self.timeline.free(self.allocations.pop(address))

    def _copy(self, kind, to, source, size, handle):
        stream = self._outside_capture(handle, f"a {kind}")
        self._log.append(f"{kind} {size} {handle:x}")
        spans = [range(source, source + size)], [range(to, to + size)]
        addresses = to % MAPPED, source % MAPPED
        self.launch(stream, f"a {kind}", *spans, lambda: ctypes.memmove(*addresses, size))

    def cuMemcpyHtoDAsync(self, to, source, size, handle):
        self.timeline.reuse(range(source, source + size))
        self._copy("upload", to, source, size, handle)

    def cuMemcpyDtoHAsync(self, to, source, size, handle):
        self.timeline.reuse(range(to, to + size))
        self._copy("download", to, source, size, handle)

    def cuMemcpyDtoDAsync(self, *arguments):
        self._copy("copy", *arguments)

    def cuMemHostRegister(self, address, size, flags):
        _need(
            self._context() and flags & self.value("CU_MEMHOSTREGISTER_DEVICEMAP"), "INVALID_VALUE"
        )
        self._potentially_unsafe("page-locking")
        is_read_only = flags & self.value("CU_MEMHOSTREGISTER_READ_ONLY")
        self._log.append(f"register {size}{' read-only' * bool(is_read_only)}")
        self.registrations[address] = range(address, address + size)
        self.timeline.reuse(self.registrations[address])

    def cuMemHostUnregister(self, address):
        self._context()
        self._potentially_unsafe("unlocking pages")
        self._log.append("unregister")
        self.timeline.free(self.registrations.pop(address))

    def cuMemHostGetDevicePointer(self, address, flags):
        is_locked = any(address in span for span in self.registrations.values())
        _need(not flags and (is_locked or self.memory_is_pinned), "INVALID_VALUE")
        self._log.append("map")
        return address + MAPPED

    def cuPointerGetAttribute(self, attribute, address):
        if attribute == self.value("CU_POINTER_ATTRIBUTE_IS_MANAGED"):
            return address == self.managed_address
        _need(attribute == self.value("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL"), "INVALID_VALUE")
        return address < 2**16  # only made-up addresses are on the second device
