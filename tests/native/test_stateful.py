"""Import, export, drop and thread hand-over in any order, against a model of who holds what."""

import gc
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged

SHARING = {
    "import": db.from_dlpack,
    "export": db.to_dlpack,
    "legacy": lambda x: db.to_dlpack(x, legacy=True),
    "numpy": lambda x: db.convert(x, "numpy"),
    "buffer": lambda x: memoryview(db.from_dlpack(x)),
    "require": lambda x: db.require(x, "dense"),
}
FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")
some_handles = precondition(lambda self: self.handles)
positions = st.integers(0, 63)


def is_capsule(x):
    return type(x).__name__ == "PyCapsule"


class HandOffs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sources = []
        self.handles = []  # (object, the source that it holds or None, its values)
        self.other_thread = ThreadPoolExecutor(1)

    def teardown(self):
        self.handles.clear()
        self.other_thread.shutdown()
        self.deleters_have_run_for_exactly_the_unheld()

    def on(self, elsewhere, work):
        return self.other_thread.submit(work).result() if elsewhere else work()

    def use(self, position):
        """A capsule is spent by its use."""
        position %= len(self.handles)
        spent = is_capsule(self.handles[position][0])
        return self.handles.pop(position) if spent else self.handles[position]

    @rule(version=st.sampled_from(["legacy", (1, 0)]))
    def produce(self, version):
        forged = Forged(version=version, dtype=(1, 8, 1), strides=(1, 2))
        forged.memory[:6] += len(self.sources)
        self.sources.append(forged)
        self.handles.append((forged.capsule(), forged, forged.memory[:6].reshape(3, 2).T.tolist()))

    @some_handles
    @rule(position=positions, way=st.sampled_from(sorted(SHARING)), elsewhere=st.booleans())
    def share(self, position, way, elsewhere):
        def work():
            handle, source, values = self.use(position)
            self.handles.append((SHARING[way](handle), source, values))

        self.on(elsewhere, work)

    @some_handles
    @rule(position=positions)
    def copy(self, position):
        handle, _, values = self.use(position)
        self.handles.append((db.from_dlpack(handle, copy=True), None, values))

    @some_handles
    @rule(position=positions)
    def refuse(self, position):
        handle = self.handles[position % len(self.handles)][0]
        assert db.explain(handle, "numpy", device="metal").action == "refuse"

    @some_handles
    @rule(position=positions, elsewhere=st.booleans())
    def drop(self, position, elsewhere):
        self.on(elsewhere, lambda: self.handles.__delitem__(position % len(self.handles)))

    @invariant()
    def deleters_have_run_for_exactly_the_unheld(self):
        held = {id(source) for _, source, _ in self.handles}
        for source in self.sources:
            expected = id(source) not in held
            # Without a GIL, each link of a chain that crossed threads may wait for a collection.
            for _ in range(200 if FREE_THREADED else 0):
                if source.deleter_calls < expected:
                    gc.collect()
            assert source.deleter_calls == expected

    @invariant()
    def values_are_intact(self):
        for handle, _, values in self.handles:
            assert is_capsule(handle) or np.asarray(handle).tolist() == values


TestHandOffs = HandOffs.TestCase
TestHandOffs.settings = settings(max_examples=80, stateful_step_count=40)
