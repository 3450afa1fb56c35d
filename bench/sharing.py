"""Messages from one worker to a receiver that ends with torch tensors: python -m bench.sharing

Each way has its own worker, which sends a burst when it is told to. The bursts take turns, so that
a noisy machine slows them all alike.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np
import torch

import dlpack_bridge as db
from bench._timing import Targets, machine, median_ratio

Batch = dict[str, np.ndarray]
Burst = Callable[[int], None]  # receives so many messages

OURS, PICKLE, TORCH, LOADER, RING = "share", "pickle", "PyTorch", "DataLoader", "ring"
IN_FLIGHT, ROUNDS, BURST_SECONDS = 4, 9, 0.25
context = multiprocessing.get_context("fork")
targets = Targets()


class Way(NamedTuple):
    send: Callable[[Batch], Any]
    receive: Callable[[Any], dict[str, torch.Tensor]]


def from_numpy(batch: Batch) -> dict[str, torch.Tensor]:
    return {key: torch.from_numpy(array) for key, array in batch.items()}


WAYS = {
    OURS: Way(db.share, lambda message: db.convert_tree(message, "torch")),
    PICKLE: Way(lambda batch: batch, from_numpy),
    TORCH: Way(from_numpy, lambda message: message),
}


@contextmanager
def ring_for(batch: Batch) -> Iterator[Way]:
    """Fixed slots with views that are made once. It checks nothing, and frees a slot by turn."""
    slots, turn = IN_FLIGHT + 2, 0  # one is being filled, and one read
    memory = SharedMemory(create=True, size=slots * sum(x.nbytes + 64 for x in batch.values()))
    views, offset = [{} for _ in range(slots)], 0
    for slot in views:
        for key, x in batch.items():
            slot[key] = np.ndarray(x.shape, x.dtype, memory.buf, offset)
            offset += -(-x.nbytes // 64) * 64

    def send(batch: Batch) -> int:
        nonlocal turn
        turn = (turn + 1) % slots
        for key, x in batch.items():
            np.copyto(views[turn][key], x)
        return turn

    try:
        yield Way(send, lambda slot: from_numpy(views[slot]))
    finally:
        memory.unlink()


@contextmanager
def worker(target: Callable[[], None]) -> Iterator[None]:
    process = context.Process(target=target, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def check(tensors: dict[str, torch.Tensor], batch: Batch) -> None:
    for key, array in batch.items():
        assert np.array_equal(tensors[key].numpy(), array), key


@contextmanager
def over_a_queue(way: Way, batch: Batch) -> Iterator[Burst]:
    orders, messages = context.SimpleQueue(), context.Queue(IN_FLIGHT)

    def work() -> None:
        while True:
            for _ in range(orders.get()):
                messages.put(way.send(batch))

    def burst(count: int) -> None:
        orders.put(count)
        for _ in range(count):
            way.receive(messages.get())

    with worker(work):
        orders.put(1)
        check(way.receive(messages.get()), batch)
        yield burst


@contextmanager
def from_a_loader(batch: Batch) -> Iterator[Burst]:
    """Its dataset has whole batches, so it does no more work than the other ways."""
    loader = torch.utils.data.DataLoader(
        [batch] * 100_000,
        batch_size=None,
        num_workers=1,
        prefetch_factor=IN_FLIGHT,
        multiprocessing_context=context,
    )
    batches = iter(loader)
    check(next(batches), batch)

    # Each burst finds some batches ready and leaves as many to be made, so it waits for those.
    def burst(count: int) -> None:
        for _ in range(count):
            next(batches)
        while batches._data_queue.qsize() < IN_FLIGHT:
            time.sleep(0.0002)

    yield burst


@contextmanager
def there_and_back(way: Way, tensor: torch.Tensor) -> Iterator[Burst]:
    """Each side makes a torch tensor of what it gets, and sends that on."""
    here, there = context.Pipe()

    def work() -> None:
        while True:
            there.send(way.send(way.receive(there.recv())))

    def burst(count: int) -> None:
        for _ in range(count):
            here.send(way.send(tensor))
            returned = way.receive(here.recv())
        assert returned.data_ptr() == tensor.data_ptr()

    with worker(work):
        yield burst


def seconds_per_message(bursts: dict[str, Burst]) -> dict[str, list[float]]:
    def timed(burst: Burst, count: int) -> float:
        start = time.perf_counter()
        burst(count)
        return (time.perf_counter() - start) / count

    counts = {}
    for name, burst in bursts.items():
        timed(burst, 2 * IN_FLIGHT)
        counts[name] = max(2 * IN_FLIGHT, round(BURST_SECONDS / timed(burst, 2 * IN_FLIGHT)))
    times: dict[str, list[float]] = {name: [] for name in bursts}
    for _ in range(ROUNDS):
        for name, burst in bursts.items():
            times[name].append(timed(burst, counts[name]))
    return times


def report(label: str, bursts: dict[str, Burst], least: dict[str, float]) -> None:
    times = seconds_per_message(bursts)
    print(f"{label}: {np.median(times[OURS]) * 1e6:,.0f} us")
    for name in [*times][1:]:
        ratio = median_ratio(times[name], times[OURS])
        verdict = ""
        if name in least:
            met = targets.verdict(f"{label}, {name}", ratio >= least[name])
            verdict = f"; target {least[name]} {met}"
        print(f"  {name:<11}{np.median(times[name]) * 1e6:>9,.0f} us  {ratio:.2f}x{verdict}")


def report_batch(label: str, batch: Batch, least: dict[str, float]) -> None:
    with ExitStack() as stack:
        ways = {**WAYS, RING: stack.enter_context(ring_for(batch))}
        bursts = {name: stack.enter_context(over_a_queue(way, batch)) for name, way in ways.items()}
        if LOADER in least:
            bursts[LOADER] = stack.enter_context(from_a_loader(batch))
        report(label, bursts, least)


def report_round_trip() -> None:
    size = 16 * 2**20
    ours = db.empty(size, "float32", like="torch", shared=True).zero_()
    theirs = torch.zeros(size).share_memory_()
    with (
        there_and_back(Way(db.share, lambda x: db.convert(x, "torch")), ours) as our_burst,
        there_and_back(Way(lambda x: x, lambda x: x), theirs) as their_burst,
    ):
        label = "A round trip of 64 MiB that is already shared"
        report(label, {OURS: our_burst, TORCH: their_burst}, {TORCH: 6})


def main() -> None:
    torch.set_num_threads(1)  # as in a DataLoader's worker. Its threads do not survive a fork.
    print(machine())
    print("Each ratio is the other's time over that of share.")
    random = np.random.default_rng(0)

    def images(count: int) -> Batch:
        pixels = random.integers(0, 256, (count, 224, 224, 3), np.uint8)
        return {"image": pixels, "label": np.arange(count)}

    small = {f"x{n}": random.random(256, np.float32) for n in range(100)}
    report_batch("A batch of 9.6 MB", images(64), {PICKLE: 15, TORCH: 8, LOADER: 8, RING: 0.85})
    report_batch("100 tensors of 1 KiB", small, {PICKLE: 1, TORCH: 40})
    report_round_trip()
    report_batch("One tensor of 64 bytes", {"x": np.ones(16, np.float32)}, {})
    report_batch("A batch of 0.6 MB", images(4), {})
    report_batch("A batch of 77 MB", images(512), {})
    targets.exit()


if __name__ == "__main__":
    main()
