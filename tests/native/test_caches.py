"""What is remembered between calls is never stale, bounded, and keeps nothing alive."""

import gc
import re
import sys
import threading
import tracemalloc
import types
import weakref
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import aligned, run_child

ARRAY = aligned(np.arange(6, dtype="f").reshape(2, 3))


def is_freed(make_and_use):
    reference = weakref.ref(make_and_use())
    for _ in range(3):  # a class, its adapter and their records go one collection apart
        gc.collect()
    return reference() is None


@pytest.mark.parametrize("base", [object, np.ndarray, bytearray])
def test_no_class_of_a_source_is_kept(base):
    def use():
        methods = {"__dlpack__": staticmethod(ARRAY.__dlpack__)} if base is object else {}
        cls = type("Passing", (base,), methods)
        x = ARRAY.view(cls) if base is np.ndarray else cls()
        db.convert(x, "numpy"), db.explain(x, "numpy"), db.convert_tree([x], "numpy")
        db.accepts(x=db.Spec())(lambda x: x)(x)
        return cls

    assert is_freed(use)


def test_no_argument_is_kept():
    def use_as_dtype():
        db.require(ARRAY, dtype=(cls := type("float32", (), {})))
        db.from_pointer(64, (1,), cls)
        return cls

    def use_as_extent():
        db.require(ARRAY, shape=(extent := np.array(2), 3))
        return extent

    def use_as_shape():
        db.require(ARRAY, shape=(cls := type("Shape", (tuple,), {}))((2, 3)))
        return cls

    def use_as_target():
        (module := types.ModuleType("passing")).from_dlpack = np.from_dlpack
        db.convert(ARRAY, module)
        return module

    assert [*map(is_freed, [use_as_dtype, use_as_extent, use_as_shape, use_as_target])] == [
        True
    ] * 4


def test_a_replaced_adapter_is_let_go():
    def register():
        methods = {"name": "replaced", "module": "numpy", "packages": ("no_such_package",)}
        db.register(cls := type("Replaced", (db.Adapter,), methods))
        return cls

    def use():
        cls = register()
        db.convert(ARRAY, "replaced")
        register()
        return cls

    assert is_freed(use)


def test_no_tensor_is_kept_even_until_the_collector_runs():
    array = np.ones((2, 3))
    before = sys.getrefcount(array)
    gc.disable()
    try:
        db.explain(array.T, "numpy", copy=True), db.convert_tree({"x": [array]}, "numpy")
        db.require(array, strides=(1, 2)), db.copyto(array, array.astype(">f8"))
        assert sys.getrefcount(array) == before
    finally:
        gc.enable()


def test_ever_new_arguments_and_types_do_not_pile_up():
    def churn(start):
        for extent in range(start, start + 3000):
            db.require(np.empty((extent, 0)), shape=(extent, None))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        sizes = [churn(3000 * turn) for turn in range(3)]
    finally:
        tracemalloc.stop()
    assert max(sizes) < 4 * 2**20  # kept for ever, they would take over 20 MiB


def test_arguments_that_look_alike_are_told_apart():
    shape = [2, 3]
    db.require(ARRAY, shape=shape)
    shape[1] = 4
    with pytest.raises(db.LayoutError, match=r"needed \(2, 4\)"):
        db.require(ARRAY, shape=shape)
    assert db.from_dlpack(ARRAY, copy=True).is_copy
    assert not db.from_dlpack(ARRAY, dense=True).is_copy
    with pytest.raises(TypeError, match="copy must be"):
        db.from_dlpack(ARRAY, copy=1)
    assert db.require(ARRAY, strides=(-1, 2)).strides == (-1, 2)
    assert db.require(ARRAY, strides=(-2, 4)).strides == (-2, 4)
    assert db.require(ARRAY, strides=(-1, 4)).strides == (-1, 4)  # -1 and -2 hash alike


def test_an_adapter_that_is_registered_again_is_read_again():
    adapter = type("Changing", (db.Adapter,), {"name": "changing", "module": "numpy"})()
    adapter.packages = ("no_such_package",)
    for layouts, action in ("contiguous", "copy"), ("any", "share"):
        adapter.layouts = layouts
        db.register(adapter)
        assert db.explain(ARRAY.T, "changing").action == action


def test_the_first_call_may_come_after_the_main_thread_has_ended():
    code = """
        import threading

        def late():
            threading.main_thread().join()
            print(db.convert(type("Mine", (bytes,), {})(b"a"), "numpy"))

        threading.Thread(target=late).start()
    """
    assert run_child(code) == "[97]"


def test_a_new_class_at_a_dead_ones_address_gets_its_own_dispatch_entry():
    for turn in range(50):
        is_buffer = turn % 2
        cls = type("Passing", (bytearray if is_buffer else np.ndarray,), {})
        assert db.from_dlpack(cls(b"ab") if is_buffer else ARRAY.view(cls)).ndim == 2 - is_buffer
        del cls
        gc.collect(1)


@pytest.mark.parametrize("held_in", ["owns", "framework"])
def test_registering_while_another_thread_asks_the_old_adapter(held_in):
    cls = type("Contested", (), {"__module__": "contested"})
    inside, replaced = threading.Event(), threading.Event()

    def hold(answer):
        inside.set()
        replaced.wait(60)
        return answer

    class Old(db.Adapter):
        name, module, packages, age = "contested", "numpy", ("contested",), b"old"

        def owns(self, cls):
            return True

        def unwrap(self, x):
            return self.age

        def wrap(self, source):
            return bytes(source), self.age

    held = {"owns": lambda self, cls: hold(True), "framework": property(lambda self: hold(np))}
    db.register(type("Held", (Old,), {held_in: held[held_in]}))
    thread = threading.Thread(target=db.convert, args=(cls(), "contested"))
    thread.start()
    assert inside.wait(60)
    db.register(type("New", (Old,), {"age": b"new"}))
    replaced.set()
    thread.join()
    assert db.convert(cls(), "contested") == (b"new", b"new")


@pytest.mark.skipif(sys.platform != "linux", reason="forks with threads running")
@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("dlpack_bridge._convert.plan", "db.from_dlpack(np.ones(2))"),
        ("dlpack_bridge._contracts.accepts", "db.accepts"),
        ("dlpack_bridge.devices._opencl", "db.from_pointer(8, (1,), 'int8', device='opencl')"),
        ("slow_framework", "db.register(Slow), db.convert(np.ones(2), 'slow_framework')"),
    ],
)
def test_a_fork_during_another_threads_first_call(module, call, tmp_path):
    (tmp_path / "slow_framework.py").write_text(
        "import logging, numpy\nlogging.getLogger('slow')\nfrom_dlpack = numpy.from_dlpack\n"
    )
    printed = run_child(f"""
        import importlib.machinery, os, signal, sys, threading, time

        sys.path.append({str(tmp_path)!r})
        inside, loader = threading.Event(), importlib.machinery.SourceFileLoader
        execute = loader.exec_module

        def slowly(self, module):
            if module.__name__ == {module!r} and not inside.is_set():
                inside.set()
                time.sleep(0.3)
            execute(self, module)

        def call():
            if "Slow" in {call!r}:
                Slow = type("Slow", (db.Adapter,), {{"name": "slow_framework"}})
            {call}

        loader.exec_module = slowly
        threading.Thread(target=call).start()
        assert inside.wait(60)
        signal.alarm(20)  # sooner than a fork gives up waiting
        if not os.fork():
            signal.alarm(20)
            call()
            os._exit(0)
        print(os.wait()[1])
    """)
    assert printed == "0"


def test_each_name_that_c_uses_exists():
    header = Path(db.__file__).with_name("_native") / "core.h"
    if not header.exists():
        pytest.skip("a wheel has no C sources")
    names = re.findall(r"X\(HOOK_\w+, ([\w.]+)\)", header.read_text())
    assert len(names) > 50
    assert None not in [db._hooks.find(name, hidden=False) for name in names]
