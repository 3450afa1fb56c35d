"""Distinct leaves of a tree that are the same view of the same memory give one result."""

import dataclasses

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need, read_only


@dataclasses.dataclass
class Head:
    weight: object


def test_equal_views_give_one_result_in_any_container():
    weight = np.ones((3, 4))
    result = db.convert_tree([weight[:], Head(weight[:]), db.from_dlpack(weight)], "numpy")
    assert result[0] is result[1].weight is result[2]


def test_leaves_stay_tied_through_a_copy_that_the_target_needs():
    need("torch")
    weight = np.arange(4.0)
    first, second = db.convert_tree([weight[::-1], weight[::-1]], "torch")
    assert (first is second, first.tolist()) == (True, [3, 2, 1, 0])


@pytest.mark.parametrize(
    "other",
    [np.transpose, np.ravel, read_only, lambda x: x.view("i8"), lambda x: x[:1], np.copy],
    ids=["strides", "shape", "flags", "dtype", "part", "address"],
)
def test_views_that_differ_are_not_tied(other):
    weight = np.arange(4.0).reshape(2, 2)
    first, second = db.convert_tree([weight, given := other(weight)], "numpy")
    assert (first is second, second.flags.writeable) == (False, given.flags.writeable)
    np.testing.assert_array_equal(second, given, strict=True)


def test_empty_leaves_are_not_tied():
    weight = np.ones((0, 3))
    first, second = db.convert_tree([weight[:], weight[:]], "numpy")
    assert first is not second


def test_two_views_are_copied_apart_and_one_object_is_copied_once():
    weight = np.ones(3)
    first, second, again = db.convert_tree([weight, weight[:], weight], "numpy", copy=True)
    first[0] = 5
    assert (again is first, second[0], weight[0]) == (True, 1, 1)


def test_memory_that_is_freed_during_the_walk_ties_nothing():
    class Fresh:
        def __init__(self, value):
            self.value = value

        def __dlpack__(self, **keywords):
            return np.full(4, self.value)[::-1].__dlpack__(**keywords)

    need("torch")
    assert [x[0] for x in db.convert_tree([*map(Fresh, range(20))], "torch")] == [*range(20)]


@pytest.mark.parametrize("target", ["numpy", "tensorflow"])
def test_a_language_models_tied_weights_stay_tied(target):
    need("torch"), need(target)
    transformers = need("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    state = transformers.GPT2LMHeadModel(config).state_dict()
    tied = "lm_head.weight", "transformer.wte.weight"
    assert state[tied[0]] is not state[tied[1]]
    result = db.convert_tree(state, target)
    assert result[tied[0]] is result[tied[1]]
    assert len({*map(id, result.values())}) == len(state) - 1
    copied = db.convert_tree(state, target, copy=True)
    assert copied[tied[0]] is not copied[tied[1]]


def test_many_views_of_one_address_are_tied_in_pairs():
    weight = np.ones(3000)
    result = db.convert_tree([weight[:size] for size in [*range(1, 3001)] * 2], "numpy")
    assert [*map(len, result)] == [*range(1, 3001)] * 2
    assert all(a is b for a, b in zip(result[:3000], result[3000:], strict=True))
