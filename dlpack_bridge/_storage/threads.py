"""Sharing out the reads of one call. Its threads end with it, so a fork or an exit meets none."""

import threading
from collections.abc import Callable, Iterable
from typing import Any


def in_parallel(work: Callable[..., None], jobs: Iterable[tuple[Any, ...]], threads: int) -> None:
    """Call `work(*job)` for each job. If any fail, the error is that of the first."""
    if threads == 1:
        for job in jobs:
            work(*job)
        return
    numbered, lock = enumerate(jobs), threading.Lock()
    errors: dict[int, BaseException] = {}

    def take_jobs() -> None:
        number = -1
        try:
            while not errors:
                with lock:
                    number, job = next(numbered, (-1, ()))
                if number < 0:
                    return
                work(*job)
        except BaseException as error:
            errors[number if isinstance(error, Exception) else -1] = error  # Ctrl-C comes first

    helpers = []
    try:
        for _ in range(threads - 1):
            (helper := threading.Thread(target=take_jobs, name="dlpack_bridge.load")).start()
            helpers.append(helper)
    except RuntimeError:  # the process has too many threads, or is exiting
        pass
    take_jobs()
    for helper in helpers:
        helper.join()
    if errors:
        try:
            raise errors[min(errors)]
        finally:
            errors.clear()  # a cycle through the traceback would keep the tensors alive
