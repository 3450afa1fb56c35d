"""convert_tree on random trees, beside a plain reading of the manual. With NumPy alone."""

import contextlib
import gc
import sys
import threading
from random import Random

import numpy as np
import pytest

import dlpack_bridge as db
from tests.trees.random_trees import RECIPES, Tree
from tests.trees.samples import SWAPPED, Box, came_from, converted

MISSING = object()


def check(tree, result):
    new_of, pending = {}, [(tree.root, result)]
    while pending:
        old, new = pending.pop()
        if id(old) in new_of:
            assert new is new_of[id(old)]
            continue
        new_of[id(old)] = new
        if type(old) is db.Tensor:
            assert came_from(new, old)
        elif not tree.has_tensor(old) and type(old) not in (dict, list):
            assert new is old
        else:
            assert type(new) is type(old)
            assert new is not old
            pairs = [*zip(tree.children(old), tree.children(new, old), strict=True)]
            check_attributes(old, new, pairs)
            pending += pairs


def check_attributes(old, new, pairs):
    for name in "note", "alias", "itself", "name", "maxlen", "default_factory":
        value = getattr(old, name, MISSING)
        follows = (after for before, after in [(old, new), *pairs] if before is value)
        expected = next(follows, value)
        found = getattr(new, name, MISSING)
        assert found is expected
    if hasattr(old, "keys"):
        assert [*new] == [*old]


def identities(tree):
    return [[*map(id, tree.children(container))] for container, _ in tree.parts.values()]


@pytest.mark.parametrize(
    "names", [*([name] for name in RECIPES), [*RECIPES]], ids=[*RECIPES, "all"]
)
def test_the_result_is_the_tree_with_other_tensors(names):
    for seed in range(15 * len(names)):
        tree = Tree(Random(seed), names)
        before = identities(tree)
        check(tree, converted(tree.root))
        assert identities(tree) == before


def test_threads_may_convert_the_same_trees():
    trees, failures = [Tree(Random(seed)) for seed in range(30)], []

    def run():
        try:
            for tree in trees * 3:
                check(tree, converted(tree.root))
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=run) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_nothing_leaks():
    trees = [Tree(Random(seed)) for seed in range(25)]
    loop = [np.ones(2), ([],), Box(None)]
    loop[1][0].append(loop[1])
    loop[1][0].append(loop)
    loop[2].item = loop[2], loop
    keywords = [{}, {"dtype": "float32"}, {"dtype": {"float64": "int8"}}, {"copy": False}]
    watched = [loop, *loop, SWAPPED, Box, db.Tensor, np.ndarray, SWAPPED.dtype]
    for tree in trees:
        watched += [*tree.tensors, *(container for container, _ in tree.parts.values())]

    def measure(turns):
        for _ in range(turns):
            for tree in trees:
                for each in keywords:
                    with contextlib.suppress(db.CopyRequiredError):
                        converted([tree.root, loop, SWAPPED], **each)
        gc.collect(), gc.collect()  # without a GIL, a cycle through a `__dict__` takes two
        return sys.getallocatedblocks(), np.array([*map(sys.getrefcount, watched)])

    measure(3)
    (blocks, counts), (later_blocks, later_counts) = measure(1), measure(20)
    assert (later_counts - counts).max() < 20  # a leak would add at least one in each turn
    assert later_blocks - blocks < 400  # of 2,000 calls
