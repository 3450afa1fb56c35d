"""What `share` and `empty(shared=True)` give, within one process and on every system."""

import copy
import dataclasses
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given, settings

import dlpack_bridge as db
from tests.sharing.programs import KIB, ON_LINUX, batch, is_intact, linux_only, message_for, sent
from tests.storage.samples import DTYPES, bit_patterns, noise, views
from tests.support import assert_memory_is_flat, element_strides, read_only, run_child


def has_gaps(array):
    offsets = {np.dot(index, element_strides(array)) for index in np.ndindex(array.shape)}
    return array.size > 0 and len(offsets) <= max(offsets) - min(offsets)


@dataclasses.dataclass
class Step:
    observation: object
    reward: float


@settings(max_examples=150)
@given(array=views())
def test_any_view_keeps_its_values_and_its_layout(array):
    received = sent(db.share(array))
    np.testing.assert_array_equal(np.asarray(received), array, strict=True)
    if has_gaps(array):
        moving = [axis for axis in range(array.ndim) if array.shape[axis] > 1]
        by_stride = [sorted(moving, key=lambda a: abs(x.strides[a])) for x in (received, array)]
        assert by_stride[0] == by_stride[1]
        assert not has_gaps(np.asarray(received))
    else:
        assert received.strides == db.from_dlpack(array).strides


@pytest.mark.parametrize("strides", [(5, 1), (1, 3), (-5, 1), (0, 1), (1, 1), (12, 2)], ids=str)
def test_every_dtype_keeps_its_bits(strides):
    tensors = [noise(dtype, (3, 5), strides) for dtype in DTYPES]
    for tensor, received in zip(tensors, sent(db.share(tensors)), strict=True):
        assert (received.dtype, received.dtype.padded) == (tensor.dtype, tensor.dtype.padded)
        assert bit_patterns(received) == bit_patterns(tensor), tensor.dtype


def test_a_tree_keeps_its_containers_its_ties_and_its_other_leaves():
    x = np.arange(4.0)
    tree = {"step": Step(x, 0.5), "again": (x, x[:]), "name": "a", "list": [1, 2]}
    received = sent(db.share(tree))
    assert received["step"].observation.tolist() == [0, 1, 2, 3]
    assert received["step"].observation is received["again"][0] is received["again"][1]
    assert (received["step"].reward, received["name"], received["list"]) == (0.5, "a", [1, 2])
    assert tree["step"].observation is x


def test_trees_with_no_bytes():
    assert db.share({"a": [1]}) == {"a": [1]}
    assert [x.shape for x in sent(db.share([np.ones((0, 3)), np.ones(0)]))] == [(0, 3), (0,)]
    assert sent(db.share(np.float32(2))).item() == 2


def test_the_result_is_a_snapshot_of_an_ordinary_source():
    source = np.zeros(3)
    shared = db.share(source)
    source += 1
    assert shared.tolist() == [0, 0, 0]


def test_a_huge_broadcast_stays_small():
    received = sent(db.share(np.broadcast_to(np.arange(8.0)[::2], (2**40, 4))))
    assert received.strides == (0, 1)
    assert np.asarray(received)[-1].tolist() == [0, 2, 4, 6]


def test_every_tensor_is_aligned_for_any_framework():
    shared = db.share([np.ones(n, "u1")[::step] for n in range(1, 70) for step in (1, -1)])
    assert {x.data_ptr % 64 for x in shared} == {0}


def test_dtype_and_order_take_one_copy_for_each_tensor():
    image = np.arange(24, dtype="u1").reshape(2, 4, 3).transpose(2, 0, 1)
    tree = {"image": image, "label": np.arange(6).reshape(2, 3).T, "id": np.arange(2)}
    with db.track_copies() as copies:
        shared = db.share(tree, dtype={"uint8": "float32"}, order="C")
    assert sorted(each.nbytes for each in copies) == [16, 48, 96]
    received = db.convert_tree(sent(shared), "numpy")
    for key, expected in {**tree, "image": image.astype("float32")}.items():
        np.testing.assert_array_equal(received[key], expected, strict=True)
        assert received[key].flags.c_contiguous


def test_a_single_dtype_casts_by_kind_and_a_bare_tensor_always():
    shared = db.share([np.ones(2), np.ones(2, "int8")], dtype="float16")
    assert [x.dtype for x in shared] == ["float16", "int8"]
    assert db.share(np.ones(2, "int8"), dtype="float16").dtype == "float16"


@pytest.mark.parametrize(
    ("source", "keywords", "expected"),
    [
        (lambda: np.arange(3, dtype=">i4"), {}, [0, 1, 2]),
        (lambda: np.arange(3, dtype=">i4"), {"dtype": "float32"}, [0, 1, 2]),
        (lambda: np.arange(3.0), {"dtype": "complex64"}, [0, 1, 2]),
        (lambda: np.zeros(3, "u1,f4")["f1"], {}, [0, 0, 0]),
        (lambda: np.arange(3.0).__dlpack__(), {}, [0, 1, 2]),
        (lambda: np.arange(3.0).__dlpack__(), {"dtype": "float32"}, [0, 1, 2]),
        (lambda: np.arange(3.0)[:, None][::-1], {"order": "F"}, [[2], [1], [0]]),
    ],
)
def test_sources_that_take_other_ways_through_the_planner(source, keywords, expected):
    shared = db.share(source(), **keywords)
    assert sent(shared).tolist() == expected
    assert shared.readonly != ON_LINUX
    assert not ON_LINUX or sent(shared).data_ptr == shared.data_ptr


def test_an_error_names_the_path():
    with pytest.raises(db.DTypeError, match=r"^at obj\['b'\]\[1\]: .*300"):
        db.share({"a": np.ones(2, int), "b": [1, np.array([1, 300])]}, dtype="int8")
    with pytest.raises(db.LayoutError, match=r"^at obj\[0\]: "):
        db.share([np.ones(2)], order="channels_last")
    with pytest.raises(TypeError, match="copy"):
        db.share([], copy=True)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_and_a_deep_copy_hold_the_values(protocol):
    shared = db.share(batch(3, 8 * KIB))
    stored, twin = pickle.dumps(shared, protocol), copy.deepcopy(shared)
    assert twin["x"].data_ptr != shared["x"].data_ptr
    del shared
    assert is_intact(db.share(batch(4, 8 * KIB)))
    assert is_intact(pickle.loads(stored))
    assert is_intact(twin)


def test_a_tensor_that_is_not_shared_still_travels_by_value():
    db.share(np.ones(1))
    source = np.arange(6.0).reshape(2, 3).T
    received = sent(db.from_dlpack(source))
    assert (received.strides, received.tolist()) == ((1, 3), source.tolist())
    assert not db.overlaps(received, source)


def test_threads_share_and_receive_at_once():
    intact = []

    def work(first):
        for number in range(first, first + 150):
            received = sent(db.share(batch(number, (1 + number % 3) * 40 * KIB)))
            intact.append(is_intact(sent(db.share(db.convert_tree(received, "numpy")))))

    threads = [threading.Thread(target=work, args=(1000 * n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert intact == [True] * 600


def test_nothing_leaks():
    def one_round():
        tree = {"a": np.ones(3), "b": np.ones((4, 4))[::2], "c": np.ones(0)}
        db.share(db.convert_tree(sent(db.share(tree, order="C")), "numpy"))
        with pytest.raises(db.DTypeError):
            db.share([np.ones(1, int), np.array([300])], dtype="int8")

    assert_memory_is_flat(one_round)


@pytest.mark.skipif(ON_LINUX, reason="Linux has shared memory")
def test_elsewhere_the_values_travel_and_no_write_is_lost():
    shared = db.share(batch(1, 64 * KIB))
    assert len(message_for(shared)) > 64 * KIB
    for tensor in shared["x"], sent(shared)["x"]:
        assert not db.convert(tensor, "numpy").flags.writeable
    with pytest.raises(db.BridgeError, match="needs Linux"):
        db.empty(3, shared=True)


def test_a_program_that_never_shares_loads_nothing_for_it():
    printed = run_child("""
        import sys
        db.convert_tree([db.empty(3)], "numpy")
        print([name for name in sys.modules if "multiprocessing" in name or "_sharing." in name])
    """)
    assert printed == "[]"


@linux_only
class TestOnLinux:
    def test_only_a_small_handle_travels(self):
        tree = {str(n): np.ones(64 * KIB, "u1") for n in range(100)}
        assert len(message_for(db.share(tree["0"]))) < 256
        assert len(message_for(db.share(tree))) < 100 * 100

    def test_a_tree_lies_in_one_block(self):
        shared = db.share([np.ones(64, "u1") for _ in range(50)])
        assert np.diff([x.data_ptr for x in shared]).tolist() == [64] * 49

    def test_what_is_shared_already_is_not_copied(self):
        array = db.convert(db.share(np.arange(24.0).reshape(4, 6)), "numpy")
        tree = [array, array[1:, ::-2], read_only(array[2]), db.from_dlpack(array.T)]
        with db.track_copies() as copies:
            received = db.convert_tree(sent(db.share(tree, dtype="float64")), "numpy")
        assert copies == []
        for result, view in zip(received, map(np.asarray, tree), strict=True):
            assert result.__array_interface__ == view.__array_interface__

    def test_it_is_copied_if_the_keywords_ask_for_a_change(self):
        shared = db.share(np.ones((2, 3)))
        for keywords in {"order": "F"}, {"dtype": "float32"}:
            assert not db.overlaps(db.share(shared, **keywords), shared)

    def test_a_tree_may_mix_blocks_and_ordinary_memory(self):
        first, second = db.share(np.full(2, 1)), db.share(np.full(2, 2))
        received = sent(db.share([first, np.full(2, 3), second, np.asarray(first)[1:]]))
        assert [x.tolist() for x in received] == [[1, 1], [3, 3], [2, 2], [1]]
        assert (received[0].data_ptr, received[2].data_ptr) == (first.data_ptr, second.data_ptr)

    def test_a_view_keeps_its_block(self):
        view = db.convert(db.share(np.arange(1000)), "numpy")[500:]
        assert db.share(np.zeros(1000, int)).data_ptr != view.ctypes.data - 4000
        assert view.tolist() == [*range(500, 1000)]

    @pytest.mark.parametrize("like", [None, "numpy", np.ones(1, "int16")], ids=str)
    def test_empty_is_filled_in_place(self, like):
        out = db.empty((2, 3), "int16", like=like, order="F", shared=True)
        received = sent(db.share(out))
        db.copyto(out, np.arange(6, dtype="int16").reshape(2, 3))
        assert (received.strides, received.tolist()) == ((1, 2), [[0, 1, 2], [3, 4, 5]])

    def test_empty_bools_are_valid_in_a_block_that_was_used_before(self):
        db.share(np.full(100, 7, "u1"))
        assert not np.asarray(db.empty(100, "bool", shared=True)).view("u1").any()

    def test_what_empty_refuses(self):
        assert db.empty((0, 2), shared=True).shape == (0, 2)
        with pytest.raises(db.DeviceError, match='device="cpu"'):
            db.empty(3, device="cuda:0", shared=True)
        with pytest.raises(TypeError, match="shared must be True or False"):
            db.empty(3, shared="yes")

    def test_a_size_past_any_file_system_is_refused_at_once(self):
        huge = np.broadcast_to(np.ones(1, "u1"), (2**62,))
        for call in (
            lambda: db.empty(2**50, shared=True),
            lambda: db.share([huge[n:] for n in range(8)], order="C"),
        ):
            with pytest.raises(db.BridgeError, match="no room"):
                call()
