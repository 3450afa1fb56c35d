"""The process sandbox that `check` and `matrix` share."""

from tests.support import run_child


def serve():
    return "ready", lambda *question: question


def test_answers_are_read_while_threads_switch_inside_the_parser():
    """Some releases of CPython fail a parse that a finalizer interrupts for another thread's."""
    code = f"""
        import gc, time
        from concurrent.futures import ThreadPoolExecutor
        from contextlib import closing
        from dlpack_bridge._harness.sandbox import Sandbox

        def nested(depth):
            return [(depth,)] * 20 if depth == 0 else [nested(depth - 1)]

        def converse(depth):
            with closing(Sandbox({__name__!r}, (), timeout=30, fork="never")) as sandbox:
                return all(sandbox.ask(nested(depth)) == (nested(depth),) for _ in range(100))

        gc.set_threshold(10)
        gc.callbacks.append(lambda *_: time.sleep(1e-4))
        with ThreadPoolExecutor(3) as pool:
            print(*pool.map(converse, [0, 5, 10]))
    """
    assert run_child(code) == "True True True"
