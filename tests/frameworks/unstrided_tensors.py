"""Sparse, ragged and quantized tensors of each library, all with the same dense values."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.support import need

# Padding the short row with zeros gives these too.
DENSE = np.array([[0, 1.5, 0, 2], [3, 0, 4, 0]], "float32")


class Case(NamedTuple):
    framework: str
    make: Callable  # from the dense values
    has_cast: bool = True
    has_copy: bool = True


def scipys(name, dense):
    return getattr(need("scipy.sparse"), name)(dense)


def torchs(name, dense):
    blocks = [(1, 2)] if name.endswith(("bsr", "bsc")) else []
    return getattr(need("torch").tensor(dense), name)(*blocks)


def nested(layout, dense):
    torch = need("torch")
    rows = [torch.tensor(dense[0]), torch.tensor(dense[1, :3])]
    return torch.nested.nested_tensor(rows, layout=getattr(torch, layout))


def with_holes(dense):
    torch = need("torch")
    starts, lengths = torch.tensor([0, 0]), torch.tensor([4, 3])
    return torch.nested.narrow(torch.tensor(dense), 1, starts, lengths, layout=torch.jagged)


def quantized(dense):
    torch = need("torch")
    return torch.quantize_per_tensor(torch.tensor(dense), 0.5, 0, torch.qint8)


def packed(dense):
    """A subclass that wraps integers, as those of torchao do. Importing torchao takes seconds."""
    torch = need("torch")

    class Packed(torch.Tensor):
        def dequantize(self):
            return self.halves / 2

        @classmethod
        def __torch_dispatch__(cls, operator, types, args, kwargs=None):
            return holding(operator(args[0].halves))

    def holding(halves):
        x = torch.Tensor._make_wrapper_subclass(Packed, halves.shape, dtype=torch.float32)
        x.halves = halves
        return x

    return holding(torch.tensor(dense * 2).to(torch.int8))


def jaxs(name, dense):
    return getattr(need("jax.experimental.sparse"), name).fromdense(need("jax.numpy").array(dense))


def unordered(dense):
    """`tf.sparse.to_dense` refuses one whose indices are out of order."""
    indices = np.argwhere(dense)[::-1]
    return need("tensorflow").SparseTensor(indices, dense[*indices.T], dense.shape)


def ragged(dense):
    return need("tensorflow").RaggedTensor.from_row_lengths(dense.ravel()[:-1], [4, 3])


def slices(has_shape, dense):
    tf = need("tensorflow")
    shape = tf.constant(dense.shape) if has_shape else None
    return tf.IndexedSlices(tf.constant(dense[::-1]), tf.constant([1, 0]), shape)


def tensorflows_quantized(dense):
    return need("tensorflow").quantization.quantize(dense, 0, 127.5, "quint8")[0]


def paddles(name, *arguments, dense):
    return getattr(need("paddle").to_tensor(dense), name)(*arguments)


def onnxruntimes(form, dense):
    ort = need("onnxruntime")
    shape, values, cpu = np.array(dense.shape), dense[dense != 0], ort.OrtDevice.make("cpu", 0)
    if form == "csr":
        starts = np.cumsum([0, *np.count_nonzero(dense, axis=1)])
        columns = dense.nonzero()[1].copy()
        return ort.SparseTensor.sparse_csr_from_numpy(shape, values, columns, starts, cpu)
    indices = np.argwhere(dense).copy() if form == "coo" else np.flatnonzero(dense)
    return ort.SparseTensor.sparse_coo_from_numpy(shape, values, indices, cpu)


def ort_value(dense):
    return need("onnxruntime").OrtValue.ort_value_from_sparse_tensor(onnxruntimes("coo", dense))


def arrows(name, dense):
    return getattr(need("pyarrow"), name).from_dense_numpy(dense)


ARROW = ["SparseCOOTensor", "SparseCSRMatrix", "SparseCSCMatrix", "SparseCSFTensor"]
SCIPY = [
    f"{form}_{kind}"
    for form in ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")
    for kind in ("array", "matrix")
]
TORCH = [f"to_sparse_{form}" for form in ("coo", "csr", "csc", "bsr", "bsc")]
JAX = ["BCOO", "BCSR", "COO", "CSR", "CSC"]
CASES = {
    **{name: Case("numpy", partial(scipys, name)) for name in SCIPY},
    **{f"torch {name}": Case("torch", partial(torchs, name)) for name in [*TORCH, "to_mkldnn"]},
    "torch nested": Case("torch", partial(nested, "strided")),
    "torch jagged": Case("torch", partial(nested, "jagged")),
    "torch jagged with holes": Case("torch", with_holes),
    "torch quantized": Case("torch", quantized, has_cast=False),
    "torch subclass": Case("torch", packed, has_cast=False),
    **{f"jax {name}": Case("jax", partial(jaxs, name)) for name in JAX},
    "tf sparse": Case("tensorflow", unordered),
    "tf ragged": Case("tensorflow", ragged),
    "tf slices": Case("tensorflow", partial(slices, True)),
    "tf slices of no shape": Case("tensorflow", partial(slices, False)),
    "tf quantized": Case("tensorflow", tensorflows_quantized, has_cast=False),
    "paddle coo": Case("paddle", lambda dense: paddles("to_sparse_coo", 2, dense=dense)),
    "paddle csr": Case("paddle", lambda dense: paddles("to_sparse_csr", dense=dense)),
    **{
        f"ort {form}": Case("onnxruntime", partial(onnxruntimes, form), False, False)
        for form in ("coo", "linear", "csr")
    },
    **{name: Case("pyarrow", partial(arrows, name), False, False) for name in ARROW},
    "ort value": Case("onnxruntime", ort_value, False, False),
    "ort inner value": Case("onnxruntime", lambda dense: ort_value(dense)._ortvalue, False, False),
}
