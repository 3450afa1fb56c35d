"""The relayout engine against NumPy, bit for bit, on every SIMD level that the machine has."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlpack_bridge as db
from dlpack_bridge import _core
from dlpack_bridge._native.cpu_quota import quota_in_cpus
from tests.layouts import NOISE, views
from tests.support import run_child

DTYPES = {1: np.uint8, 2: np.float16, 4: np.float32, 8: np.float64, 16: np.complex128}
GUARD = 192
LEVELS = _core.simd_levels()

every_itemsize = pytest.mark.parametrize("itemsize", DTYPES)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux system calls")


@pytest.fixture(autouse=True)
def default_settings():
    yield
    _core.set_simd_level(LEVELS[-1])
    db.set_num_threads(None)


def guarded(shape, itemsize, misalignment, noise):
    """A random array with guard bytes on both sides, and the memory that holds all three."""
    nbytes = int(np.prod(shape)) * itemsize
    memory = np.resize(noise[: nbytes + 2 * GUARD + 128], nbytes + 2 * GUARD + 128).copy()
    start = GUARD + -(memory.ctypes.data + GUARD) % 64 + misalignment
    return memory[start : start + nbytes].view(DTYPES[itemsize]).reshape(shape), memory


def check(shape, itemsize, view, *, into=None, misalignment=(0, 0)):
    """Copy view(an array of `shape`) on every level.

    `into` is a shape and a view for the destination, which is otherwise contiguous.
    """
    base, source_memory = guarded(shape, itemsize, misalignment[0], NOISE)
    source = view(base)
    target_shape, target_view = into or (source.shape, lambda array: array)
    base, memory = guarded(target_shape, itemsize, misalignment[1], NOISE[500_000:])
    destination = target_view(base)
    before, source_before = memory.copy(), source_memory.copy()
    as_bytes = f"V{itemsize}"  # so that no NaN is touched
    destination.view(as_bytes)[...] = source.view(as_bytes)
    expected = memory.copy()
    for level in LEVELS:
        _core.set_simd_level(level)
        memory[...] = before
        db.copyto(destination, source)
        case = f"{level}: {source.shape}, strides {source.strides} to {destination.strides}"
        assert np.array_equal(memory, expected), case
    assert np.array_equal(source_memory, source_before)


def permuted(*axes):
    return lambda array: array.transpose(axes)


def broadcast(shape):
    return lambda array: np.broadcast_to(array, shape)


def sliced(index):
    return lambda array: array[index]


@every_itemsize
def test_transposes_around_every_vector_width(itemsize):
    sides = [2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129]
    for shape in itertools.product(sides, repeat=2):
        check(shape, itemsize, np.transpose)


# With and without prefetching and streaming.
@pytest.mark.parametrize("nbytes", [200_000, 1_000_000, 8_500_000])
@every_itemsize
def test_transposes_of_many_tiles(itemsize, nbytes):
    side = int((nbytes / itemsize) ** 0.5) // 64 * 64 + 64
    check((side, side), itemsize, np.transpose)
    check((side, side), itemsize, np.transpose, misalignment=(16, 48))
    check((side + 1, side + 37), itemsize, np.transpose, misalignment=(3, 5))
    check((side + 5, side), itemsize, lambda array: array[::-1, ::-1].T)
    padded = ((side, side + 3), sliced(np.s_[::-1, 3:]))
    check((side, side), itemsize, np.transpose, into=padded)


@every_itemsize
def test_streamed_transposes_with_rows_that_end_anywhere(itemsize):
    # The last two cells of a row overlap by none, some or nearly all of their items.
    for row in [1024, 1025, 1024 + 63 // itemsize, 1024 + 64 // itemsize, 1279]:
        count = 8_500_000 // (2 * row * itemsize) + 1
        check((2, row, count), itemsize, permuted(0, 2, 1), misalignment=(0, 7))
    count = 13_000_000 // (1033 * itemsize)
    check((1033, count), itemsize, lambda array: array[::-1, ::-1].T)
    check((1033, count), itemsize, np.transpose, into=((count, 1036), sliced(np.s_[:, 3:])))
    check((344, 3, count), itemsize, permuted(2, 0, 1))
    check((3, 344, count), itemsize, np.transpose)


@pytest.mark.parametrize("channels", [17, 49, 64])
@every_itemsize
def test_large_batches_of_narrow_transposes(itemsize, channels):
    pixels = 1_500_000 // (channels * itemsize) + 1
    check((3, channels, pixels), itemsize, permuted(0, 2, 1))
    check((3, pixels, channels), itemsize, permuted(0, 2, 1))


@pytest.mark.parametrize("channels", [2, 3, 4, 5, 7])
@every_itemsize
def test_images(itemsize, channels):
    for height, width in [(1, 257), (9, 15), (7, 63), (5, 64), (5, 65), (3, 131), (301, 333)]:
        image, planes = (height, width, channels), (channels, height, width)
        check(image, itemsize, permuted(2, 0, 1))
        check(planes, itemsize, permuted(1, 2, 0))
        check(image, itemsize, sliced(np.s_[..., ::-1]))
        check(image, itemsize, sliced(np.s_[:, ::-1]))
        check(image, itemsize, sliced(np.s_[..., :-1]))
        check(image, itemsize, sliced(np.s_[::2, ::2]))
        check(image, itemsize, permuted(1, 0, 2))
        check(image, itemsize, lambda array: array[:, 1:, ::-1].transpose(2, 0, 1))
        check(image, itemsize, lambda array: array[:, ::-1, 1:].transpose(2, 0, 1))
        check(planes, itemsize, lambda array: array[::-1, :, :0:-1].transpose(1, 2, 0))
        keep_alpha = ((height, width, channels + 1), sliced(np.s_[..., :-1]))
        check(planes, itemsize, permuted(1, 2, 0), into=keep_alpha)


@pytest.mark.parametrize("step", [-5, -4, -3, -2, -1, 1, 2, 3, 4, 5])
@every_itemsize
def test_steps(itemsize, step):
    for length in [1, 255, 256, 257, 1031, 400_003]:
        check((length * abs(step),), itemsize, sliced(np.s_[::step]), misalignment=(1, 7))


@every_itemsize
def test_broadcasts(itemsize):
    for shape, result in [
        ((1,), (500_001,)),
        ((3,), (100_001, 3)),
        ((301, 1), (301, 3)),
        ((301, 1), (301, 67)),
        ((3, 1), (3, 9001)),
        ((5, 1, 7), (5, 2001, 7)),
        ((1, 301), (67, 301)),
        ((2523, 1), (2523, 8)),
        ((3001, 1, 3), (3001, 8, 3)),
        ((3, 1, 3, 1), (3, 2001, 3, 5)),  # a source that is shorter than one vector
    ]:
        for misalignment in (0, 0), (1, 3):
            check(shape, itemsize, broadcast(result), misalignment=misalignment)


@pytest.mark.parametrize("repeats", [2, 3, 50])
@every_itemsize
def test_a_broadcast_of_blocks_that_are_themselves_rearranged(itemsize, repeats):
    shape = (19, repeats, 67, 23)

    def view(array):
        return np.broadcast_to(array.transpose(0, 1, 3, 2), shape)

    check((19, 1, 23, 67), itemsize, view, misalignment=(1, 3))
    check((19, 1, 23, 67), itemsize, view, into=(shape, sliced(np.s_[:, ::-1, ::-1])))
    with_gaps = ((19, repeats + 1, 67, 23), sliced(np.s_[:, 1:]))
    check((19, 1, 23, 67), itemsize, view, into=with_gaps)


@pytest.mark.parametrize("run", [3, 6, 12, 24, 33, 64, 100, 128, 1023, 1024, 5001, 300_001])
def test_shared_inner_runs(run):
    streamed = [13_000_000] if run in (128, 1024, 5001, 300_001) else []
    for nbytes in [20_000, 1_000_000, *streamed]:
        shape = (nbytes // (19 * run) + 2, 19, run)
        check(shape, 1, permuted(1, 0, 2))
        check(shape, 1, permuted(1, 0, 2), misalignment=(5, 9))
        check(shape, 1, sliced(np.s_[:, ::-1]))


@every_itemsize
def test_batches_of_small_matrices(itemsize):
    for rows, cols in itertools.product([2, 3, 4, 8], repeat=2):
        check((131, rows, cols), itemsize, permuted(0, 2, 1))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((64, 2, 4, 8, 4, 2, 21), (6, 5, 3, 1, 0, 2, 4)),
        ((4, 1547, 12, 2), (3, 1, 2, 0)),
        ((3, 100, 85, 2), (3, 2, 1, 0)),
        ((312, 8, 6, 2, 7, 2), (1, 5, 3, 2, 0, 4)),
        ((34, 8, 20, 2, 40), (1, 4, 2, 0, 3)),
    ],
)
@every_itemsize
def test_short_axes_innermost(itemsize, shape, axes):
    check(shape, itemsize, permuted(*axes), misalignment=(16, 0))


def test_high_ranks():
    check((2,) * 16, 4, np.transpose)
    check((3,) * 9 + (1,) * 23, 2, np.transpose)


extents = st.integers(1, 4) | st.integers(0, 40) | st.integers(60, 300)
shapes = st.lists(extents, min_size=1, max_size=5).filter(
    lambda shape: np.prod([extent + 1 for extent in shape]) < 50_000
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(data=st.data(), shape=shapes, itemsize=st.sampled_from(list(DTYPES)))
def test_any_layout_to_any_layout(data, shape, itemsize):
    source_shape, view = data.draw(views(shape))
    into = data.draw(st.none() | views(shape))
    misalignment = data.draw(st.tuples(st.integers(0, 63), st.integers(0, 63)))
    check(source_shape, itemsize, view, into=into, misalignment=misalignment)


@st.composite
def short_beside_long(draw):
    """Up to seven short axes and one long one, so that a vector spans several."""
    shape = draw(st.lists(st.integers(2, 7), min_size=1, max_size=7))
    long = draw(st.integers(3_000, 60_000)) // int(np.prod(shape)) + 1
    return draw(st.permutations([*shape, long]))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(data=st.data(), shape=short_beside_long(), itemsize=st.sampled_from(list(DTYPES)))
def test_any_permutation_of_short_axes(data, shape, itemsize):
    axes = data.draw(st.permutations(range(len(shape))))
    odd_axis = data.draw(st.integers(0, len(shape) - 1))
    step = data.draw(st.sampled_from([1, 1, 1, 0, -1, 2, 3]))  # 0 broadcasts it
    stored = [*shape[:odd_axis], shape[odd_axis] * abs(step) or 1, *shape[odd_axis + 1 :]]
    index = (*[slice(None)] * odd_axis, slice(None, None, step or 1))
    check(stored, itemsize, lambda array: np.broadcast_to(array[index], shape).transpose(axes))


@linux_only
def test_no_access_beyond_either_end_of_a_buffer():
    run_child("""
        import ctypes, mmap
        from dlpack_bridge import _core

        def between_unmapped_pages(nbytes):
            memory = np.frombuffer(mmap.mmap(-1, nbytes + 2 * mmap.PAGESIZE), np.uint8)
            for page in memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]:
                address = ctypes.c_void_p(page.ctypes.data)
                assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page.size), 0) == 0
            return memory[mmap.PAGESIZE : -mmap.PAGESIZE]

        sources, results = between_unmapped_pages(8 << 20), between_unmapped_pages(8 << 20)
        sources[:] = np.random.default_rng(0).integers(0, 256, sources.size, np.uint8)
        views = [np.transpose, np.fliplr, np.flipud, np.flip, lambda array: array[:, 1:]]
        shapes = (1001, 3), (3, 1001), (1001, 4), (9001, 7), (7, 9001), (67, 131), (777, 1001)
        for dtype in np.uint8, np.uint16, np.uint32, np.uint64:
            for rows, cols in shapes:
                for end in (lambda size: np.s_[:size]), (lambda size: np.s_[-size:]):
                    for view in views:
                        source = view(sources.view(dtype)[end(rows * cols)].reshape(rows, cols))
                        result = results.view(dtype)[end(source.size)].reshape(source.shape)
                        for level in _core.simd_levels():
                            _core.set_simd_level(level)
                            result[...] = 0
                            db.copyto(result, source)
                            assert np.array_equal(result, source)
    """)


@pytest.mark.parametrize("shape", [(3, 5), (300, 500), (1100, 1300)])
def test_results_are_aligned(shape):
    source = guarded(shape, 4, 4, NOISE)[0].T
    result = db.require(source, "C", copy=True)
    assert result.data_ptr % 64 == 0
    assert np.asarray(result).tobytes() == source.tobytes()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_share_every_kind_of_copy(threads):
    db.set_num_threads(threads)
    assert db.get_num_threads() == threads
    check((1601, 1703), 4, np.transpose, misalignment=(4, 20))
    check((1901, 1903, 3), 1, permuted(2, 0, 1))
    check((7, 501, 13, 128), 2, permuted(0, 2, 1, 3))
    check((1501, 2503, 3), 1, permuted(1, 0, 2))
    check((11_000_001,), 1, sliced(np.s_[:]))
    check((3,), 1, broadcast((3_700_001, 3)))


def test_many_callers_at_once():
    db.set_num_threads(3)
    sources = [guarded((1201 + i, 1303), 4, 0, NOISE[i:])[0].T for i in range(4)]
    together = threading.Barrier(len(sources))

    def copy(source):
        together.wait()
        return [np.asarray(db.require(source, "C")) for _ in range(3)]

    with ThreadPoolExecutor(len(sources)) as pool:
        for source, results in zip(sources, pool.map(copy, sources), strict=True):
            assert {result.tobytes() for result in results} == {source.tobytes()}


@linux_only
def test_default_thread_count_follows_affinity():
    assert db.get_num_threads() == min(len(os.sched_getaffinity(0)), quota_in_cpus() or 8, 8)
    run_child("""
        import os
        import dlpack_bridge as db

        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        assert db.get_num_threads() == 1
    """)


def version_1(folder, quota):
    return {f"cpu{folder}/cpu.cfs_quota_us": quota, f"cpu{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/pod/app", {"pod/cpu.max": "3000 1000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/pod/app", {"pod/cpu.max": "3000 1000", "pod/app/cpu.max": "1000 1000"}, 1),
        ("0::/pod/app", {"pod/other/cpu.max": "1000 1000"}, 0),
        ("3:cpuset:/\n2:cpu,cpuacct:/job\n0::/", version_1("/job", "400000"), 4),
        ("2:cpu,cpuacct:/docker/unseen", version_1("", "100000"), 1),
        ("2:cpu:/", version_1("", "-1"), 0),
        ("3:cpuset:/", version_1("", "100000"), 0),
        ("", {}, 0),
    ],
)
def test_quotas_of_control_groups(tmp_path, groups, files, cpus):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert quota_in_cpus(str(tmp_path)) == cpus


def test_a_quota_limits_the_default_alone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("dlpack_bridge._model.host_copy.quota_in_cpus", lambda: 1)
        db.set_num_threads(3)
        assert db.get_num_threads() == 3
        db.set_num_threads(None)
        assert db.get_num_threads() == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_during_a_threaded_copy():
    run_child("""
        import os, signal, threading

        db.set_num_threads(4)
        source = np.arange(1500 * 1500, dtype=np.int32).reshape(1500, 1500).T
        db.require(source, "C")  # Python cannot fork safely in the middle of an import
        done = threading.Event()

        def keep_copying():
            while not done.is_set():
                db.require(source, "C")

        threading.Thread(target=keep_copying).start()
        try:
            for _ in range(10):
                if (child := os.fork()) == 0:
                    signal.alarm(30)
                    os._exit(not np.array_equal(db.require(source, "C"), source))
                status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                assert status == 0, status
        finally:
            done.set()
    """)


@linux_only
def test_copy_completes_when_no_thread_can_start():
    run_child("""
        import mmap, resource, threading

        db.set_num_threads(4)
        source = np.arange(1500 * 1500, dtype=np.int32).reshape(1500, 1500).T
        result = np.zeros(source.shape, source.dtype)
        db.copyto(result[:2], source[:2])
        with open("/proc/self/statm") as statm:
            in_use = int(statm.read().split()[0]) * mmap.PAGESIZE
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 20), limits[1]))  # below one stack
        try:
            threading.Thread(target=int).start()
        except RuntimeError:
            db.copyto(result, source)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert np.array_equal(result, source)
    """)
