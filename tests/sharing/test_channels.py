"""Each channel of multiprocessing, with each start method, and on every system."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import dlpack_bridge as db
from tests.sharing.programs import METHODS, ON_LINUX, PATIENCE, ended, receive, started

pytestmark = pytest.mark.parametrize("method", METHODS)


def answer(tree):
    """Writes to what it got if it may, and gives that back beside a tensor of its own."""
    given = db.convert(tree["x"], "numpy")
    own = given.T * 2
    if given.flags.writeable:
        given += 1
    return db.share({"given": given, "own": own})


def check(ask):
    source = np.arange(6, dtype="int16").reshape(2, 3).T
    question = db.share({"x": source})
    reply = ask(question)
    assert (reply["own"].dtype, reply["own"].tolist()) == ("int16", (source.T * 2).tolist())
    assert reply["given"].strides == (1, 3)
    assert reply["own"].readonly == reply["given"].readonly == (not ON_LINUX)
    assert question["x"].tolist() == reply["given"].tolist() == (source + ON_LINUX).tolist()
    assert db.overlaps(question["x"], reply["given"]) == ON_LINUX


def serve(first, connection, questions, replies):
    connection.send(answer(first))
    connection.send(answer(connection.recv()))
    replies.put(answer(questions.get()))


def test_an_argument_a_pipe_and_a_queue(method):
    context = multiprocessing.get_context(method)
    (here, there), questions, replies = context.Pipe(), context.SimpleQueue(), context.Queue()
    workers = []

    def as_an_argument(tree):
        workers.append(started(method, serve, tree, there, questions, replies))
        return receive(here)

    def by_the_pipe(tree):
        here.send(tree)
        return receive(here)

    def by_the_queues(tree):
        questions.put(tree)
        assert ended(workers[0]) == 0
        return replies.get(timeout=PATIENCE)

    for ask in as_an_argument, by_the_pipe, by_the_queues:
        check(ask)


def test_a_pool_whose_workers_end_after_each_task(method):
    with multiprocessing.get_context(method).Pool(1, maxtasksperchild=1) as pool:
        check(lambda tree: pool.apply_async(answer, [tree]).get(PATIENCE))


def test_an_executor(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as executor:
        check(lambda tree: executor.submit(answer, tree).result(PATIENCE))
