"""Calls that reach the importer and the planner from the side get the same rules."""

import ast
import ctypes
import types
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged, inspect
from tests.exchange.agreement import (
    Adapted,
    Box,
    Boxed,
    Failing,
    Producer,
    TableFirst,
    register_adapters,
)
from tests.support import aligned, read_only, run_child

IS_COPIED = 2
SPELLINGS = [{}, {"device": "cpu"}, {"assume_no_writes": 0}]


@pytest.fixture(autouse=True)
def adapters():
    register_adapters()


def adapter(name, **attributes):
    db.register(type(name, (Box,), {"name": name, "packages": ("no_such_package",), **attributes}))
    return name


@pytest.mark.parametrize("takes", ["tensor", "capsule"])
@pytest.mark.parametrize("keywords", SPELLINGS)
def test_a_legacy_capsule_cannot_carry_a_promise_to_protect(takes, keywords):
    to, source = adapter("promising", honours_read_only=True, alignment=1, takes=takes), bytes(3)
    assert "legacy capsule" in str(db.explain(source, to, **keywords))
    np.asarray(db.convert(source, to, **keywords).inner)[:] = 7
    assert list(source) == [0, 0, 0]


def test_copy_false_needs_a_promise_for_such_an_adapter():
    source = read_only(np.ones(3))
    assert db.explain(source, "legacy_box", copy=False).action == "refuse"
    capsule = db.to_dlpack(source)
    for x in source, capsule:
        with pytest.raises(db.CopyRequiredError, match=r"read-only.*assume_no_writes"):
            db.convert(x, "legacy_box", copy=False)
    assert db.from_dlpack(capsule).readonly
    shared = db.convert(source, "legacy_box", copy=False, assume_no_writes=True)
    assert shared.inner.data_ptr == source.ctypes.data


COPYING = {
    "no adapter": lambda array: Producer(array, IS_COPIED),
    "an adapter": lambda array: Adapted(array, IS_COPIED),
    "unwrapped": lambda array: Boxed(Producer(array, IS_COPIED)),
    "unwrapped to a capsule": lambda array: Boxed(Producer(array, IS_COPIED).forged.capsule()),
}


@pytest.mark.parametrize("source", COPYING)
@pytest.mark.parametrize(
    "call",
    [
        lambda x: db.copyto(x, np.ones(3)),
        lambda x: db.from_dlpack(x, copy=False),
        lambda x: db.to_dlpack(x, copy=False),
        lambda x: db.convert(x, "numpy", copy=False, device="cpu"),
        lambda x: db.require(x, writable=True),
        db.accepts(x=db.Spec(writable=True))(lambda x: x),
    ],
)
def test_a_producers_own_copy_is_no_place_to_write(source, call):
    array = np.zeros(3)
    with pytest.raises(db.CopyRequiredError, match="exported a copy"):
        call(COPYING[source](array))
    assert db.explain(COPYING[source](array), "numpy").action == "copy"


def test_a_producer_with_an_adapter_is_told_not_to_copy():
    forged = type("Told", (Forged,), {"__module__": "adapted"})()
    db.from_dlpack(forged, copy=False)
    assert forged.requests[-1]["copy"] is False


@pytest.mark.parametrize("keywords", SPELLINGS)
def test_the_table_answers_for_explain_too(keywords):
    array = np.arange(3.0)
    assert db.explain(TableFirst(array), "numpy", **keywords).action == "share"
    assert db.convert(TableFirst(array), "numpy", **keywords).ctypes.data == array.ctypes.data


@pytest.mark.parametrize("keywords", SPELLINGS)
def test_a_failure_under_an_adapter_is_a_bridge_error(keywords):
    with pytest.raises(
        db.BridgeError, match="adapted cannot export this Failing: not to"
    ) as caught:
        db.convert(Failing(np.ones(1)), "numpy", **keywords)
    assert type(caught.value.__cause__) is RuntimeError
    assert db.explain(Failing(np.ones(1)), "numpy", **keywords).action == "refuse"


def test_an_interrupt_is_never_taken_for_a_refusal():
    class Interrupted(Adapted):
        def __dlpack__(self, **keywords):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        db.explain(Interrupted(np.ones(1)), "numpy")


def test_adapters_that_unwrap_each_other_for_ever_are_stopped():
    ping, pong = (type(name, (), {"__module__": name}) for name in ("ping", "pong"))
    for cls, other in (ping, pong), (pong, ping):
        methods = {"owns": lambda self, cls: True, "unwrap": lambda self, x, other=other: other()}
        adapter(cls.__name__, packages=(cls.__name__,), **methods)
    with pytest.raises(db.BridgeError, match="wrapped more than 100 times"):
        db.from_dlpack(ping())


def test_the_adapter_for_numpy_can_be_replaced():
    printed = run_child("""
        array = np.ones(2)
        db.convert(array, "numpy"), db.convert(array, np)

        class Mine(db.Adapter):
            name, immutable, alignment = "numpy", True, 1

            def wrap(self, source):
                return "mine"

        db.register(Mine)
        tensor = db.from_dlpack(array)
        print(db.convert(array, "numpy"), db.convert(array, np), tensor.readonly)
        print(db.from_dlpack(array, device="cpu").readonly, tensor.__array__().tolist())
    """)
    assert printed.splitlines() == ["mine mine True", "True [1.0, 1.0]"]


@pytest.mark.parametrize("legacy", [False, True])
def test_copy_true_never_settles_for_a_read_only_copy(legacy):
    forged = Forged(flags=1 | IS_COPIED)
    capsule = db.to_dlpack(forged, copy=True, legacy=legacy)
    seen = inspect(capsule)
    assert (seen.data != forged.data, seen.flags or 0) == (True, 0 if legacy else IS_COPIED)
    assert ctypes.string_at(seen.data, 24) == forged.memory[:24].tobytes()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: db.require(x, "F", device="cuda_host"),
        lambda x: db.require(x, device="cuda_host", copy=True),
        lambda x: db.from_dlpack(x, device="cuda_host", copy=True),
        lambda x: db.from_dlpack(x).__dlpack__(dl_device=(3, 0), copy=True),
    ],
)
def test_a_copy_is_not_passed_off_as_pinned(call):
    pinned = Forged(device=(3, 0))
    with pytest.raises(db.DeviceError, match="a copy would be on cpu, not on cuda_host:0"):
        call(pinned)
    with pytest.raises(db.DeviceError, match="a copy would be on cpu"):
        db.from_dlpack(Forged(device=(3, 0), flags=1 | IS_COPIED), device="cuda_host", copy=True)
    assert db.require(pinned, "C", device="cuda_host").data_ptr == pinned.data
    assert db.require(pinned, "F", device="cpu").strides == (1, 2)


SOURCES_OF_A_COPY = {
    "transposed": lambda array: array.T,
    "big-endian": lambda array: array.astype(">f8").T,
    "capsule": lambda array: array.T.__dlpack__(),
}


@pytest.mark.parametrize("source", SOURCES_OF_A_COPY)
@pytest.mark.parametrize("call", [db.convert, db.explain])
def test_a_check_sees_the_tensor_that_will_be_delivered(source, call):
    seen = set()
    to = adapter("watching", check=lambda self, tensor: seen.add((tensor.shape, tensor.strides)))
    call(SOURCES_OF_A_COPY[source](np.ones((2, 3))), to)
    assert seen == {((3, 2), (2, 1))}


def test_what_has_no_memory_yet_cannot_be_read_or_exported():
    printed = run_child("""
        import pickle
        from tests.support import aligned

        class Keeping(db.Adapter):
            name, module = "keeping", "numpy"
            kept = []
            check = kept.append

        db.register(Keeping)
        array = aligned(np.ones((2, 3)))
        db.convert(array.T, "keeping"), db.explain(array.T, "keeping")
        db.explain(array.astype(">f8"), "keeping"), db.explain(array.__dlpack__(), "keeping")
        refusals = 0
        for tensor in Keeping.kept:
            for use in [
                memoryview, np.asarray, np.from_dlpack, pickle.dumps, db.from_dlpack, db.to_dlpack,
                lambda x: db.require(x, copy=True), lambda x: db.copyto(np.ones(x.shape), x),
                lambda x: db.from_pointer(x.data_ptr, (1,), "uint8", owner=x),
            ]:
                try:
                    use(tensor)
                except db.BridgeError as error:
                    refusals += "cannot be read or exported" in str(error)
        print(len(Keeping.kept), refusals)
    """)
    assert printed == "4 36"


def test_a_misspelt_keyword_names_the_call():
    tensor = db.from_dlpack(b"a")
    for name, call in {
        "from_dlpack": lambda: db.from_dlpack(tensor, coyp=True),
        "to_dlpack": lambda: db.to_dlpack(tensor, coyp=True),
        "convert": lambda: db.convert(tensor, "numpy", coyp=True),
        "require": lambda: db.require(tensor, coyp=True),
        "copyto": lambda: db.copyto(tensor, tensor, coyp=True),
        "__dlpack__": lambda: tensor.__dlpack__(coyp=True),
    }.items():
        with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword .*'coyp'"):
            call()


def test_parameters_can_still_be_passed_by_name():
    out, source = np.zeros((2, 3)), aligned(np.ones((2, 3)))
    db.copyto(source=source, destination=out)
    assert out.sum() == 6
    assert db.require(source, order="F").strides == (1, 2)
    assert db.from_pointer(dtype="int8", shape=[2], address=64).shape == (2,)
    for wrong in lambda: db.copyto(out), lambda: db.copyto(out, destination=out), db.require:
        with pytest.raises(TypeError, match="argument"):
            wrong()


def test_only_the_importer_asks_a_producer():
    """The rest are our own Tensors, probes, and OrtValues whose capsule is then imported."""
    package = Path(db.__file__).parent
    receivers = {
        (path.name, ast.unparse(node.func.value))
        for path in package.rglob("*.py")
        if not {"conformance", "_tools"} & {*path.relative_to(package).parts}
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "__dlpack__"
    }
    assert receivers == {
        *((name, "tensor") for name in ("jax.py", "pyarrow.py")),
        *(("onnxruntime.py", name) for name in ("inner", "value")),
    }


def test_an_instance_may_bring_the_protocol_that_its_type_lacks():
    array = np.arange(3)
    assert db.from_dlpack(types.SimpleNamespace(__dlpack__=array.__dlpack__)).shape == (3,)
    with pytest.raises(TypeError, match=r"found .*SimpleNamespace"):
        db.from_dlpack(types.SimpleNamespace())
