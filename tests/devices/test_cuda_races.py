"""Random programs of imports, exports, copies, drops, captures and threads, in the simulator."""

import contextlib
import dataclasses
import random
import weakref

import numpy as np
import pytest

import dlpack_bridge as db
from tests.devices import frameworks
from tests.devices.arrays import Region, region_of
from tests.devices.mocks import A, B, exported_by_table, imported_by_table
from tests.devices.other_thread import OtherThread
from tests.devices.simulated import World
from tests.devices.simulator import LEGACY, PER_THREAD

BLOCKING, CAPTURING = 0xB10C, 0xCA00
STREAMS = [A, B, BLOCKING, LEGACY, PER_THREAD]
VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[:, ::2], lambda x: x[1:]]
SEEDS, STEPS = range(12), 250


@dataclasses.dataclass
class Item:
    tensor: db.Tensor
    values: np.ndarray
    is_ours: bool = False  # the bridge allocated or mapped it, so a consumer may drop it at once


class Machine:
    """Each rule is what a correct program may do, whatever came before."""

    def __init__(self, cuda, seed, other_thread):
        self.cuda, self.random, self.other_thread = cuda, random.Random(seed), other_thread
        self.world = World(cuda, A, B)
        self.items, self.in_use = [], []
        self.torch, self.cupy, self.jax = self.frameworks = [
            make(cuda) for make in (frameworks.torch, frameworks.cupy, frameworks.jax)
        ]
        self.results = []  # of hand-offs
        self.copied = []  # the memory that they were copied from
        cuda.create_stream(BLOCKING, is_blocking=True), cuda.create_stream(CAPTURING)

    def run(self):
        rules = [getattr(self, name) for name in dir(self) if name.startswith("rule_")]
        for _ in range(STEPS):
            self.world.stream, self.world.theirs = self.pick(*STREAMS), self.pick(*STREAMS)
            self.torch.streams[0] = self.pick(LEGACY, *frameworks.TORCH_POOL)
            streams = self.cupy.module.Stream
            self.cupy.use(self.pick(self.cupy.current, streams.null, streams()))
            rule = self.pick(*rules) if self.items else self.rule_import
            self.other_thread.run(rule) if self.pick(0, 0, 1) else rule()
            if not self.random.randrange(20):
                self.synchronise()
            if self.cuda.findings:
                break
        self.items.clear(), self.results.clear()
        self.cuda.finish()
        self.in_use.clear()
        wrong = [values for each in (self.world, *self.frameworks) for values in each.wrong_values]
        return self.cuda.findings + wrong

    def synchronise(self):
        for _ in range(3):  # what is freed may be held again, for another stream
            self.cuda.finish()
            self.other_thread.settle()
        if any(block() for block in self.copied):
            self.cuda.findings.append("a source is still held although its copy has run")
        self.copied.clear()

    def pick(self, *choices):
        return self.random.choice(choices)

    def fresh_values(self):
        return self.random.randrange(1000) + np.arange(6, dtype="i4").reshape(2, 3)

    def fresh_array(self):
        values = self.fresh_values()
        return self.world.produce(values, self.pick(None, self.world.Quiet)), values

    def consume(self, holder, stream, item, region=None):
        self.world.consume(region or region_of(holder), stream, item.values)
        if not item.is_ours:  # DLPack has the consumer keep it until its work has ended
            self.in_use.append((holder, self.cuda.stream(stream).after))

    def hand_over(self, source, target, **keywords):
        """The program uses the result at once, and then changes or drops whatever it may."""
        values, gpu = self.fresh_values(), self.pick(0, 0, 0, 1)
        array = source.produce(values, gpu)
        if source is not self.jax:
            change = self.pick(*VIEWS)
            array, values = array.view(change), change(values)
        is_copy = db.explain(array, target.name, **keywords).action == "copy"
        result = db.convert(array, target.name, **keywords)
        target.consume(result, values)
        if is_copy:
            self.copied.append(weakref.ref(array.base))
        if is_copy and source is not self.jax:
            source.write(array, -1)
        if self.pick(0, 1):
            self.results.append(result)

    def rule_hand_over(self):
        self.hand_over(*self.random.sample(self.frameworks, 2))

    def rule_hand_over_with_keywords(self):
        choices = {
            "copy": [True],
            "order": "CF",
            "dtype": ["int16"],
            "device": ["cuda:0", "cuda:1"],
        }
        names = self.random.sample(sorted(choices), self.pick(1, 1, 2))
        keywords = {name: self.pick(*choices[name]) for name in names}
        source, target = self.random.sample(self.frameworks, 2)
        self.hand_over(source, target, **keywords)

    def rule_transfer(self):
        framework, values = self.pick(*self.frameworks), self.fresh_values()
        change = self.pick(*VIEWS)
        uploaded = db.convert(change(values), framework.name, device=self.pick("cuda", "cuda:1"))
        framework.consume(uploaded, change(values))
        found = db.convert(framework.produce(values), "numpy", device="cpu")
        if not np.array_equal(found, values):
            framework.wrong_values.append(found.tolist())

    def rule_import(self):
        array, values = self.fresh_array()
        stream = self.pick(None, *STREAMS)
        tensor = db.from_dlpack(self.pick(array, array.by_interface()), stream=stream)
        self.items.append(item := Item(tensor, values))
        if stream and self.pick(0, 1):
            self.consume(tensor, stream, item, array.region)

    def rule_import_with_no_stream(self):
        array, values = self.fresh_array()
        way = self.pick(
            lambda: db.from_dlpack(array, stream=-1),
            lambda: db.from_dlpack(array.capsule()),
            lambda: db.from_dlpack(array.capsule(), stream=self.world.stream),
            lambda: imported_by_table(exported_by_table(db.from_dlpack(array))),
        )
        self.items.append(Item(way(), values))

    def rule_upload_or_map(self):
        values = self.fresh_values()
        host = values.copy()
        if self.pick(0, 1):
            tensor = db.devices.cuda.map_host(host)
        else:
            tensor = db.from_dlpack(host, device="cuda", stream=self.pick(None, *STREAMS))
            span = range(host.ctypes.data, host.ctypes.data + host.nbytes)
            self.cuda.timeline.on_host("a change of the uploaded array", writes=[span])
            host[:] = -1
        self.items.append(Item(tensor, values, is_ours=True))

    def rule_convert_an_array(self):
        array, values = self.fresh_array()
        source = self.pick(array, array, array.by_interface(), array.capsule())
        capsule = db.convert(source, self.pick("naming", "silent", "asking"))
        self.consume(capsule, self.world.theirs, Item(None, values))

    def rule_export(self):
        item, stream = self.pick(*self.items), self.world.theirs
        way = self.pick(
            lambda: db.convert(item.tensor, self.pick("naming", "silent", "asking")),
            lambda: db.convert(item.tensor, "silent", stream=stream),
            lambda: item.tensor.__dlpack__(stream=stream, max_version=(1, 3)),
            lambda: db.to_dlpack(db.from_dlpack(item.tensor, stream=stream), stream=-1),
        )
        self.consume(way(), stream, item)

    def rule_export_by_another_door(self):
        item = self.pick(*self.items)
        tensor, stream = item.tensor, LEGACY
        way = self.pick("table", "capsule", "interface", "descriptor")
        if way == "interface":
            stream = tensor.__cuda_array_interface__["stream"] or self.world.theirs
        elif way == "descriptor":
            db.abi.dltensor(tensor)
        elif way == "table":
            db.abi.adopt(exported_by_table(tensor))
        else:
            db.to_dlpack(tensor)
        self.consume(tensor, stream, item, Region(tensor.data_ptr, tensor.shape, tensor.strides))

    def rule_copy(self):
        source, stream = self.pick(*self.items), self.pick(None, -1, *STREAMS)
        copy = db.require(source.tensor, self.pick(None, "C", "F"), copy=True, stream=stream)
        self.items.append(Item(copy, source.values, copy.data_ptr in self.cuda.allocations))

    def rule_copy_an_array(self):
        array, values = self.fresh_array()
        copy = db.convert(array, "naming", copy=True)
        self.consume(copy, self.world.theirs, Item(None, values))

    def rule_download(self):
        item = self.pick(*self.items)
        found = db.convert(item.tensor, "numpy", device="cpu", stream=self.pick(None, *STREAMS))
        span = range(found.ctypes.data, found.ctypes.data + found.nbytes)
        self.cuda.timeline.on_host("a read of the download", reads=[span])
        if not np.array_equal(found, item.values):
            self.world.wrong_values.append(found.tolist())

    def rule_drop(self):
        for _ in range(min(len(self.items), self.pick(1, 2, 6))):
            self.items.pop(self.random.randrange(len(self.items)))
        del self.results[: self.pick(1, 4)]
        self.in_use = [pair for pair in self.in_use if not self.cuda.timeline.has_finished(pair[1])]

    def rule_replace_a_stream(self):
        self.cuda.destroy_stream(handle := self.pick(A, B))
        self.cuda.create_stream(handle)

    def rule_capture(self):
        self.world.theirs = CAPTURING
        self.cuda.begin_capture(CAPTURING, self.pick("GLOBAL", "THREAD_LOCAL", "RELAXED"))
        for item in self.random.sample(self.items, min(len(self.items), 3)):
            with contextlib.suppress(db.DeviceError):  # its work has not finished
                db.convert(item.tensor, "naming")
        self.rule_drop()
        self.cuda.end_capture(CAPTURING)


def findings(cuda, seed):
    with OtherThread() as other_thread:
        return Machine(cuda, seed, other_thread).run()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_program_has_a_race(cuda, seed):
    assert findings(cuda, seed) == []
    db.from_dlpack(b"", device="cuda")  # which releases what a last capture has put off


@pytest.mark.parametrize(
    "wait",
    [
        "cuStreamWaitEvent",
        "cuEventSynchronize",
        "cuStreamSynchronize",
        "cuCtxSynchronize",
        "cuStreamQuery",
    ],
)
def test_a_driver_that_ignores_one_kind_of_wait_shows_a_race(unchecked_cuda, wait):
    unchecked_cuda.ignored = wait
    assert "is not ordered after" in str(findings(unchecked_cuda, 0))


def test_a_driver_that_never_calls_back_shows_a_source_that_is_held(unchecked_cuda):
    unchecked_cuda.ignored = "cuLaunchHostFunc"
    assert "a source is still held" in str(findings(unchecked_cuda, 0))
