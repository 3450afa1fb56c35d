"""Queued work, what is sure to happen before what, and the races between the rest.

A set of operations is an integer, with a bit for each. Work runs as late as it may: only when the
host waits for it. So a missing wait gives wrong values as well as a finding.
"""

from typing import NamedTuple


class Access(NamedTuple):
    span: range
    writes: bool
    operation: int
    what: str


def _meet(a, b):
    return max(a.start, b.start) < min(a.stop, b.stop)


class Timeline:
    def __init__(self):
        self.findings = []
        self.finished = 0  # all that the host has waited for
        self._count, self._queued, self._accesses, self._freed = 0, {}, [], []
        self._callbacks = []

    def queue(self, after, what, reads=(), writes=(), run=None):
        """Returns the new operation, with all that is before it."""
        operation, after = 1 << self._count, after | self.finished
        self._count += 1
        mine = [Access(span, False, operation, what) for span in reads]
        mine += [Access(span, True, operation, what) for span in writes]
        for access in mine:
            self._check(access, after)
        self._accesses += mine
        self._queued[operation] = run
        return operation | after

    def _check(self, access, after):
        if any(_meet(access.span, span) for span in self._freed):
            self.findings.append(f"{access.what} uses memory that was freed")
        for earlier in self._accesses:
            conflicts = (earlier.writes or access.writes) and _meet(earlier.span, access.span)
            if conflicts and not earlier.operation & after:
                self.findings.append(f"{access.what} is not ordered after {earlier.what}")

    def on_host(self, what, reads=(), writes=()):
        self.finished |= self.queue(0, what, reads, writes)

    def free(self, span, after=0):
        """By the host; or by an allocator that reuses it only on a stream, which is `after`."""
        self._check(Access(span, True, 0, "a free"), after | self.finished)
        self._freed.append(span)

    def reuse(self, span):
        self._freed = [each for each in self._freed if not _meet(each, span)]

    def wait_for(self, operations):
        self.finished |= operations
        for operation in [each for each in self._queued if each & self.finished]:
            if (run := self._queued.pop(operation)) and not self.findings:  # it may be gone
                run()
        self._accesses = [each for each in self._accesses if not each.operation & self.finished]
        waiting, self._callbacks = self._callbacks, []
        due = [call for operations, call in waiting if self.has_finished(operations)]
        self._callbacks += [pair for pair in waiting if not self.has_finished(pair[0])]
        for call in due:  # last, as what they let go of may queue more work
            call()

    def when_finished(self, operations, call):
        self._callbacks.append((operations, call))

    @property
    def has_callbacks(self):
        return bool(self._callbacks)

    def has_finished(self, operations):
        return not operations & ~self.finished
