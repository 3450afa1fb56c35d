"""`track_copies`."""

import asyncio
import contextvars
import inspect
import pickle
import threading

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged

ARRAY = np.zeros((4, 6), "f")


def copy_of(nbytes):
    db.from_dlpack(bytes(nbytes), copy=True)


def sizes(copies):
    return [copy.nbytes for copy in copies]


def test_each_copy_has_its_size_reason_and_line():
    db.require(ARRAY.T, "C")  # a plan that C already replays is seen too
    with db.track_copies() as copies:
        db.require(ARRAY, "C")
        db.explain(ARRAY, "numpy", dtype="int8")
        db.require(ARRAY.T, "C")
        line = inspect.currentframe().f_lineno - 1
    ((nbytes, reason, filename, lineno),) = copies
    assert (nbytes, filename, lineno) == (96, __file__, line)
    assert "strides (1, 6)" in reason
    assert str(copies[0]) == f"{__file__}:{line}: 96 bytes: {reason}"


CALLS = {
    "copy=True": (lambda: db.convert(ARRAY, "numpy", copy=True), [96]),
    "a cast": (lambda: db.convert(ARRAY, "numpy", dtype="float64"), [192]),
    "a list": (lambda: db.from_dlpack([1.0, 2.0], copy=True), [16]),
    "byte order": (lambda: db.from_dlpack(ARRAY.astype(">f4")), [96]),
    "and then the order": (lambda: db.require(ARRAY.astype(">f4"), "F"), [96, 96]),
    "a legacy capsule": (lambda: db.to_dlpack(b"abc", legacy=True), [3]),
    "__dlpack__": (lambda: db.from_dlpack(ARRAY).__dlpack__(copy=True), [96]),
    "__array__": (lambda: db.from_dlpack(ARRAY).__array__("d"), [192]),
    "the producer": (lambda: db.from_dlpack(Forged(flags=2)), [24]),
    "a tree": (lambda: db.convert_tree([ARRAY, ARRAY[0]], "numpy", copy=True), [96, 24]),
    "accepts": (lambda: db.accepts(x=db.Spec("F"))(lambda x: x)(ARRAY), [96]),
    "text": (lambda: db.convert(np.array(["ab"]), "numpy", copy=True), [8]),
    "copyto": (lambda: db.copyto(ARRAY.copy(), ARRAY), [96]),
    "copyto in place": (lambda: db.copyto(ARRAY, ARRAY[::-1]), [96, 96]),
    "a pickle": (lambda: pickle.dumps(db.from_dlpack(ARRAY[:, ::2]), 5), [48]),
    "a refusal": (lambda: db.explain(ARRAY.T, "numpy", order="C", copy=False), []),
    "empty": (lambda: db.empty(3, like=ARRAY), []),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_copy(name):
    call, expected = CALLS[name]
    with db.track_copies() as copies:
        call()
    assert sizes(copies) == expected
    assert all(copy.reason and copy.filename == __file__ for copy in copies)


def test_a_save_that_rearranges(tmp_path):
    with db.track_copies() as copies:
        db.save(tmp_path / "file", {"plain": ARRAY, "gapped": ARRAY[:, ::2]})
    assert sizes(copies) == [48]


def test_blocks_nest_and_end():
    with db.track_copies() as outer:
        copy_of(1)
        with pytest.raises(KeyError), db.track_copies() as inner:  # noqa: PT012
            copy_of(2)
            escaped = contextvars.copy_context()
            raise KeyError
        copy_of(3)
    copy_of(4)
    escaped.run(copy_of, 5)
    assert (sizes(outer), sizes(inner)) == ([1, 2, 3], [2])


def test_each_thread_has_its_own():
    found, barrier = {}, threading.Barrier(2)

    def work(nbytes):
        with db.track_copies() as copies:
            barrier.wait()
            copy_of(nbytes)
            barrier.wait()
        found[nbytes] = sizes(copies)

    with db.track_copies() as main:
        thread = threading.Thread(target=contextvars.copy_context().run, args=(work, 1))
        thread.start()
        work(2)
        thread.join()
    assert (found, sizes(main)) == ({1: [1], 2: [2]}, [2])


def test_each_task_has_its_own():
    async def work(nbytes):
        with db.track_copies() as copies:
            for _ in range(2):
                await asyncio.sleep(0)
                copy_of(nbytes)
        return sizes(copies)

    async def both():
        return await asyncio.gather(work(1), work(2))

    with db.track_copies() as around:
        assert asyncio.run(both()) == [[1, 1], [2, 2]]
    assert sizes(around) == [1, 2, 1, 2]
