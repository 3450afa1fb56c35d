"""C asks PyTorch the same questions as Python would, and leaves them to Python on any doubt."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need, python_calls_of, run_child, since

torch = need("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked from C")

SWITCH = "DLPACK_BRIDGE_NO_TORCH_SYMBOLS"
IN_C, IN_PYTHON = {SWITCH: ""}, {SWITCH: "1"}
# A mode sees each question that is asked in Python.
START = """
import torch
class Listening(torch.overrides.TorchFunctionMode):
    heard = False
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.heard |= function.__name__ == "is_neg"
        return function(*args, **(kwargs or {}))
def asks_in_python():
    x = torch.ones(2)
    db.from_dlpack(x)
    with Listening() as mode:
        db.from_dlpack(x)
    return mode.heard
"""


def test_the_switch_chooses_the_way():
    code = START + "print(asks_in_python())"
    assert [run_child(code, env=env) for env in (IN_C, IN_PYTHON)] == ["False", "True"]


def outcomes(env):
    code = "from tests.frameworks.odd_tensors import report; report()"
    child = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | env
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout), child.stderr.count("\n")


def test_both_ways_agree_on_odd_tensors():
    (in_c, lines_in_c), (in_python, lines_in_python) = outcomes(IN_C), outcomes(IN_PYTHON)
    assert "resized or moved" in in_c["shrunk, to_dlpack"]
    if not hasattr(
        torch.Tensor, "__dlpack_c_exchange_api__"
    ):  # its export refuses these two itself
        in_c = {k: v for k, v in in_c.items() if not k.startswith(("shrunk", "once inference"))}
    assert {
        key: (found, in_python[key]) for key, found in in_c.items() if found != in_python[key]
    } == {}
    assert lines_in_c <= lines_in_python  # a call of PyTorch's shim that fails may print
    assert in_c["permuted, from_dlpack"][1:3] == [[4, 2, 3], [1, 12, 4]]
    assert in_c["plain, version"] == 1
    assert "requires grad" in in_c["parameter, to NumPy"]


RIGHT_ANSWERS = """
import warnings
warnings.simplefilter("error")
z = 1j * torch.arange(3.0)
assert db.convert(z.conj().imag, "numpy").tolist() == [0, -1, -2]
assert db.convert(z.conj(), "numpy").tolist() == [0, -1j, -2j]
x = torch.zeros(3, 2).T
db.copyto(x, np.ones((2, 3), "f"))
assert (x._version, db.from_dlpack(x).strides, x.sum()) == (1, (1, 2), 6)
assert db.explain(torch.ones(1, requires_grad=True), "numpy").action == "refuse"
"""


@pytest.mark.parametrize(
    "fault",
    [
        "Private.native_is_neg = Private.native_is_conj",
        "Private.native_is_conj = Private.native_is_inference",
        "Private.impl_requires_grad = '_ZNK3c1010TensorImpl11has_storageEv'",
        "Private.bump_version = Private.native_is_neg",
        "Private.impl_vtable = Private.native_is_neg",
        "Private.tracing_state = Private.impl_vtable + '_gone'",
        "found = [*reader._exports()]; found[8] = found[9]; reader._exports = lambda: (*found,)",
    ],
)
def test_a_difference_leaves_the_questions_to_python(fault):
    code = f"""
from dlpack_bridge._adapters.torch import reader
from dlpack_bridge._adapters.torch.private import Private
{fault}
{RIGHT_ANSWERS}
print(asks_in_python())
"""
    assert run_child(START + code, env=IN_C) == "True"


FIRST_USES = {
    "inference mode": "with torch.inference_mode(): use(x)",
    "no_grad": "with torch.no_grad(): use(x)",
    "another default device": "with torch.device('meta'): use(x)",
    "another default dtype": "torch.set_default_dtype(torch.float64); use(x)",
    "fake tensors": "with torch._subclasses.FakeTensorMode(): use(x)",
    "a dual level": "with torch.autograd.forward_ad.dual_level(): use(x)",
    "vmap": "torch.vmap(use)(torch.ones(2, 2))",
    "jit.trace": "graph = torch.jit.trace(lambda y: -use(y), -x).graph; "
    "assert [node.kind() for node in graph.nodes() if 'aten' in node.kind()] == ['aten::neg']",
    "make_fx": "from torch.fx.experimental.proxy_tensor import make_fx; "
    "assert 'arange' not in make_fx(lambda y: -use(y))(-x).code",
}


@pytest.mark.parametrize("first", FIRST_USES)
def test_the_self_test_passes_unseen_wherever_the_first_use_comes(first):
    code = f"""
        x, state = torch.ones(2), torch.get_rng_state()
        def use(y):
            assert db.from_dlpack(x).shape == (2,)
            return y
        {FIRST_USES[first]}
        assert torch.equal(state, torch.get_rng_state())
        print(asks_in_python())
    """
    assert run_child(START + textwrap.dedent(code), env=IN_C) == "False"


def test_a_write_to_a_tensor_with_no_version_counter_does_not_crash():
    code = """
        import torch
        with torch.inference_mode():
            x = torch.zeros(2)
        x.data = torch.zeros(2)
        try:
            x.add_(1)
        except RuntimeError as error:
            own = str(error)
        try:
            db.require(x, writable=True)
        except RuntimeError as error:
            print(str(error) == own)
    """
    assert run_child(code, env=IN_C) == "True"


@pytest.mark.skipif(bool(os.environ.get(SWITCH)), reason="the questions are asked in Python")
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "bfloat16", "complex64"])
@pytest.mark.parametrize("subclass", [torch.Tensor, type("Subclass", (torch.Tensor,), {})])
def test_no_python_runs_for_a_plain_tensor(dtype, subclass):
    if subclass is not torch.Tensor:
        since("torch", 2, 13)  # 2.5 is asked for the storage, past the subclass's hook
    x = torch.ones(3, 1, 2, dtype=getattr(torch, dtype)).permute(2, 1, 0).as_subclass(subclass)
    kept = x.untyped_storage()
    for call in db.from_dlpack, db.to_dlpack, db.Spec(writable=True).require:
        assert python_calls_of(call, x) == []
    assert python_calls_of(db.convert, x, "numpy") == []
    assert db.from_dlpack(x).data_ptr == kept.data_ptr()


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"dtype": "float32"},
        {"copy": False},
        {"detach": True},
        {"device": "cpu"},
        {"order": "C"},
    ],
)
@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 3), (2, 1, 3)])
def test_a_plain_tensor_that_meets_every_keyword_comes_back_itself(shape, keywords):
    x = torch.zeros(shape)
    assert db.convert(x, "torch", **keywords) is x
    assert db.convert(x, torch.ones(1), **keywords) is x


def test_one_that_does_not_is_made_anew():
    x = torch.arange(6.0).reshape(2, 3)
    assert db.convert(x, "torch", copy=True).data_ptr() != x.data_ptr()
    assert db.convert(x, "torch", device="meta").is_meta
    assert db.convert(x, torch.empty(1, device="meta")).is_meta
    assert db.convert(x.T, "torch", order="C").stride() == (2, 1)
    assert db.convert(x[:1, 0], "torch").stride() == (1,)
    assert db.convert(x.T[:, :1], "torch", order="C").stride() == (1, 1)
    assert not db.convert((1j * x).conj(), "torch").is_conj()
    x.requires_grad_()
    for keywords in {}, {"order": "C"}, {"dtype": "float32"}:
        assert not db.convert(x, "torch", detach=True, **keywords).requires_grad
    np.testing.assert_array_equal(db.convert(x, "torch", detach=True), x.detach())


def test_accepts_keeps_what_a_copied_argument_carries():
    arranged = db.accepts(x=db.Spec("C", shape=("n", None)), y=db.Spec("C", shape=("n",)))(
        lambda x, y: x
    )
    x, y = torch.arange(6.0).reshape(2, 3).T, torch.zeros(3)
    with db.track_copies() as copies:
        bare = arranged(x, y)
    assert (type(bare), bare.stride(), bare.tolist()) == (torch.Tensor, (2, 1), x.tolist())
    assert [copy.nbytes for copy in copies] == [24]
    with pytest.raises(db.LayoutError, match=r"argument 'y'.*needed n=3"):
        arranged(x, y[:2])
    x.note = "kept"
    assert arranged(x, y).note == "kept"
    assert arranged(x.clone().requires_grad_(), y).grad_fn is not None
    assert type(arranged(torch.nn.Parameter(x, requires_grad=False), y)) is torch.nn.Parameter
