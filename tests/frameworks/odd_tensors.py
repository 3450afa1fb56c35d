"""PyTorch tensors that are out of the ordinary, and what each call makes of them."""

import ctypes
import io
import json
import pickle
import re
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import dlpack_bridge as db


class Subclass(torch.Tensor):
    pass


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


def values(*, requires_grad=False):
    return torch.arange(24.0).reshape(2, 3, 4).clone().requires_grad_(requires_grad)


def changed(x, change):
    change(x)
    return x


def inference():
    with torch.inference_mode():
        return values()


def reloaded():
    torch.save(values(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def received():
    """As from a worker, where the sender has let go of it."""
    return pickle.loads(ForkingPickler.dumps(values()))


TENSORS = {
    "plain": values,
    "permuted": lambda: values().permute(2, 0, 1),
    "sliced": lambda: values()[1:, ::2, 1],
    "broadcast": lambda: values()[0, 0].expand(3, 4),
    "scalar": lambda: values()[1, 2, 3],
    "one element": lambda: values()[1, 2:, 3],
    "unit axes": lambda: values().as_strided((1, 3, 1), (7, 2, 5)),
    "empty": lambda: torch.zeros(0, 3),
    "empty view": lambda: values()[2:, 1],
    "nine axes": lambda: values().view(1, 2, 1, 3, 1, 2, 1, 2, 1),
    "65 axes": lambda: torch.zeros([1] * 65),
    "gradient": lambda: values(requires_grad=True),
    "computed": lambda: 2 * values(requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(values()),
    "frozen parameter": lambda: torch.nn.Parameter(values(), requires_grad=False),
    "subclass": lambda: values().as_subclass(Subclass),
    "intercepting": lambda: values().as_subclass(Intercepting),
    "wrapper": lambda: TwoTensor(values(), values()),
    "conjugated": lambda: (1j * values()).conj(),
    "negated": lambda: (1j * values()).conj().imag,
    "inference": inference,
    "once inference": lambda: changed(inference(), lambda x: setattr(x, "data", values())),
    "now inference": lambda: changed(values(), lambda x: setattr(x, "data", inference())),
    "shared memory": lambda: values().share_memory_(),
    "received": received,
    "borrowed": lambda: torch.from_numpy(np.arange(6.0)),
    "reloaded": reloaded,
    "copy on write": lambda: values()._lazy_clone(),
    "freed": lambda: changed(values()[1], lambda x: x.untyped_storage().resize_(0)),
    "shrunk": lambda: changed(values(), lambda x: x.untyped_storage().resize_(8)),
    "lazy zeros": lambda: torch._efficientzerotensor(3),
    "meta": lambda: torch.zeros(3, device="meta"),
    "fake": lambda: FakeTensorMode().from_tensor(values()),
    "functional": lambda: torch._to_functional_tensor(values()),
    "sparse": lambda: values().to_sparse(),
    "compressed": lambda: values()[0].to_sparse_csr(),
    "mkldnn": lambda: values().to_mkldnn(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "quantized": lambda: torch.quantize_per_tensor(values(), 1, 0, torch.qint8),
    **{
        str(dtype): lambda dtype=dtype: torch.ones(2, 16, dtype=torch.uint8).view(dtype)
        for dtype in {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
        if not str(dtype).startswith("torch.q")
    },
}


def described(tensor):
    facts = [str(tensor.dtype), tensor.shape, tensor.strides, tensor.is_copy, tensor.readonly]
    dense = db.require(tensor, "C")
    return [*facts, ctypes.string_at(dense.data_ptr, dense.nbytes).hex()]


def without_gradients(x):
    with torch.no_grad():
        return described(db.from_dlpack(x))


def version_raised(x):
    before = None if x.is_inference() else x._version
    db.require(x, writable=True)
    return before is not None and x._version - before


CALLS = {
    "from_dlpack": lambda x: described(db.from_dlpack(x)),
    "under no_grad": without_gradients,
    "detached": lambda x: described(db.convert(x, db.Tensor, detach=True)),
    "to_dlpack": lambda x: described(db.from_dlpack(db.to_dlpack(x))),
    "to NumPy": lambda x: str(db.convert(x, "numpy").strides),
    "to PyTorch": lambda x: db.convert(x, "torch") is x,
    "accepts": lambda x: db.accepts(y=db.Spec("C"))(lambda y: y is x)(x),
    "written": lambda x: db.require(x, writable=True).shape,
    "version": version_raised,
    "like": lambda x: str(db.empty(2, like=x).dtype),
}


def outcome(call, make):
    try:
        return call(make())
    except Exception as error:
        return f"{type(error).__name__}: {re.sub('0x[0-9a-f]+', '', str(error))[:150]}"


def report():
    warnings.simplefilter("ignore")
    found = {
        f"{tensor}, {call}": outcome(CALLS[call], TENSORS[tensor])
        for tensor in TENSORS
        for call in CALLS
    }
    print(json.dumps(found))
