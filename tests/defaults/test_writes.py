"""A write arrives, autograd hears of it, and it spoils no input."""

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.conformance import Forged
from tests.support import aligned, need, need_drjit, run_child

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")

WRITABLE = db.Spec(writable=True)
WRITES = {
    "copyto": lambda x: db.copyto(x, np.zeros(x.shape, "f")),
    "copyto by the planner": lambda x: db.copyto(x, np.zeros(x.shape, ">f")),
    "require": lambda x: db.require(x, writable=True),
    "Spec": WRITABLE.require,
    "accepts": db.accepts(out=WRITABLE)(lambda out: None),
    "dltensor": lambda x: db.abi.dltensor(x, writable=True),
    "wrap": db.wrap(lambda out: None, "numpy", inputs=WRITABLE),
}


@pytest.mark.parametrize("name", ["torch", "paddle"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_part_of_a_saved_tensor_fails_the_backward_pass(write, name):
    framework = need(name)
    weight, saved = framework.ones([2, 2]), framework.ones([2, 2])
    weight.requires_grad = True
    loss = (weight * saved).sum()
    write(saved[1])
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_reads_and_refused_writes_leave_the_version_alone():
    x = need("torch").ones(2, 2)
    db.require(x, "C"), db.convert(x, "numpy"), db.copyto(np.empty((2, 2), "f"), x)
    refusals = [
        lambda: db.require(x, "F", writable=True),
        lambda: db.copyto(x, np.zeros(3, "f")),
        lambda: db.accepts(out=WRITABLE, y=db.Spec(shape=(9,)))(lambda out, y: None)(x, x),
    ]
    for refused in refusals:
        with pytest.raises(db.LayoutError):
            refused()
    assert x._version == 0


def test_an_inference_tensor_can_be_written():
    torch = need("torch")
    with torch.inference_mode():
        out = torch.zeros(2)
    db.require(out, writable=True)
    db.copyto(out, np.ones(2, "f"))
    assert out.tolist() == [1, 1]


class Packing:
    """A legacy producer that makes a new buffer for each export."""

    def __init__(self):
        self.exports = []

    def __dlpack__(self, stream=None):
        self.exports.append(Forged(version="legacy", shape=(2,)))
        return self.exports[-1].capsule()


class PackingInterface:
    @property
    def __array_interface__(self):
        return {"version": 3, "shape": (2,), "typestr": "<f4", "data": bytearray(8)}


@pytest.mark.parametrize("cls", [Packing, PackingInterface])
def test_a_producer_that_packs_each_export_is_no_destination(cls):
    refused = [
        lambda x: db.copyto(x, np.ones(2, "f")),
        lambda x: db.require(x, writable=True),
        lambda x: db.convert(x, "numpy", copy=False),
    ]
    for call in refused:
        with pytest.raises(db.BridgeError, match="exported a copy"):
            call(cls())
    assert db.convert(cls(), "numpy").shape == (2,)


def test_a_legacy_producer_that_lends_its_memory_is_one():
    array = np.zeros(2, "f")
    capsule = array.__dlpack__()
    lending = type("Lending", (), {"__dlpack__": lambda self, stream=None: array.__dlpack__()})
    only_once = type("Once", (), {"__dlpack__": lambda self, stream=None: capsule})
    for value, cls in enumerate([lending, only_once], 1):
        db.copyto(cls(), np.full(2, value, "f"))
        assert array.tolist() == [value, value]


def test_a_drjit_vector_is_no_destination():
    need_drjit()
    code = """
        from drjit.llvm import Array3f
        vector = Array3f([1, 2], [3, 4], [5, 6])
        try:
            db.copyto(vector, np.zeros((3, 2), "f"))
        except db.BridgeError as error:
            print("exported a copy" in str(error))
    """
    assert run_child(code) == "True"


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_a_misaligned_input_is_copied_and_a_misaligned_output_refused(name):
    need(name)
    odd = db.convert(aligned(np.arange(4, dtype="f"), 1), name)
    given = db.accepts(x=db.Spec(dtype="float32"))(lambda x: x)(odd)
    assert type(given) is type(odd)
    assert db.inspect(db.to_dlpack(given)).data % 4 == 0
    assert given.tolist() == [0, 1, 2, 3]
    with pytest.raises(db.LayoutError, match="4-byte alignment"):
        db.accepts(out=db.Spec(dtype="float32", writable=True))(lambda out: None)(odd)
    with pytest.raises(db.CopyRequiredError, match="4-byte alignment"):
        db.require(odd, dtype="float32", copy=False)
    db.copyto(odd, np.ones(4, "f"))
    assert given.tolist() == [0, 1, 2, 3]


def double(x, out):
    """Element by element, as a kernel would."""
    x, out = np.asarray(x), np.asarray(out)
    for at in range(len(x)):
        out[at] = 2 * x[at]


SOURCES = {
    "numpy": lambda array: array,
    "torch": lambda array: need("torch").from_numpy(array),
    "buffer": memoryview,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("door", ["accepts", "wrap"])
def test_an_input_that_partly_overlaps_an_output_is_copied_as_for_a_ufunc(source, by_keyword, door):
    specs = {"x": db.Spec(), "out": WRITABLE}
    function = db.accepts(**specs)(double)
    if door == "wrap":
        if source is memoryview:
            pytest.skip("a plain buffer is no tensor to wrap")
        function = db.wrap(double, "numpy", inputs=specs)
    values, expected = np.arange(1.0, 7), np.arange(1.0, 7)
    np.multiply(expected[:-1], 2, out=expected[1:])
    x, out = source(values[:-1]), source(values[1:])
    function(x=x, out=out) if by_keyword else function(x, out)
    assert values.tolist() == expected.tolist()


def test_only_a_partial_overlap_of_an_input_with_a_spec_costs_a_copy():
    values = np.arange(6.0)
    given = db.accepts(x=db.Spec(), out=WRITABLE)(lambda x, out: x)
    for x, out in (values, values[:]), (values[::2], values[1::2]), (values[:3], values[3:]):
        assert given(x, out) is x
    x, out = values[:-1], values[1:]
    assert db.accepts(out=WRITABLE)(lambda x, out: x)(x, out) is x
    with pytest.raises(db.CopyRequiredError, match=r"argument 'x'.*shares memory"):
        db.accepts(x=db.Spec(copy=False), out=WRITABLE)(double)(x, out)
    with pytest.raises(db.LayoutError, match="shares memory"):
        db.accepts(x=db.Spec(), out=db.Spec(writable=True, exclusive=True))(double)(x, out)
    assert values.tolist() == [0, 1, 2, 3, 4, 5]


def test_the_copy_of_an_overlapping_input_keeps_its_gradient():
    torch = need("torch")
    leaf = torch.ones(4, requires_grad=True)
    values = leaf * 1
    given = db.accepts(x=db.Spec(), out=WRITABLE)(lambda x, out: x)(values[:3], values[1:])
    assert given.data_ptr() != values.data_ptr()
    given.sum().backward()
    assert leaf.grad.tolist() == [1, 1, 1, 0]
