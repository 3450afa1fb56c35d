"""A second thread that takes strict turns with the first, so that a seed gives one interleaving.

A thread may free objects whenever it runs: pending calls on the main one and, with no GIL, what it
made and another thread dropped. So an executor's threads would overlap inside the simulator.
"""

import operator
import threading
from concurrent.futures import Future


def _hand_over(theirs, mine):
    """No bytecode runs between the two calls."""
    list(map(operator.call, (theirs.release, mine.acquire)))


class OtherThread:
    def __enter__(self):
        self._first, self._second = threading.Lock(), threading.Lock()
        self._first.acquire(), self._second.acquire()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()
        self._first.acquire()
        return self

    def __exit__(self, *error):
        self.settle()
        self._function = None
        self._second.release()
        self._thread.join()

    def run(self, function):
        self._function, self._outcome = function, Future()
        _hand_over(self._second, self._first)
        return self._outcome.result()

    def settle(self):
        """Each thread frees what the other has dropped, which may hold more of the other's."""
        for _ in range(8):
            self.run(int)

    def _serve(self):
        _hand_over(self._first, self._second)
        while self._function:
            try:
                self._outcome.set_result(self._function())
            except BaseException as error:
                self._outcome.set_exception(error)
            _hand_over(self._first, self._second)
