"""Build kernel.c and call it with NumPy, PyTorch and JAX tensors: python examples/kernel.py"""

import subprocess
import tempfile
from pathlib import Path

import cffi
import jax.numpy as jnp
import numpy as np
import torch

import dlpack_bridge as db

ffi = cffi.FFI()
ffi.include(db.abi.ffi)
ffi.cdef("DLManagedTensorVersioned *row_sums(const DLTensor *matrix, dlb_error *error);")

with tempfile.TemporaryDirectory() as folder:
    built, source = Path(folder, "kernel.so"), Path(__file__).with_suffix(".c")
    flags = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-I", db.get_include()]
    subprocess.run(["cc", *flags, source, "-o", built], check=True)
    library = ffi.dlopen(str(built))


def row_sums(matrix: object) -> db.Tensor:
    error = ffi.new("dlb_error *")
    sums = library.row_sums(db.abi.dltensor(matrix), error)
    if sums == ffi.NULL:
        raise ValueError(ffi.string(error.message).decode())
    return db.abi.adopt(sums)


def main() -> None:
    for framework in np, torch, jnp:
        matrix = framework.arange(6, dtype=framework.float32).reshape(2, 3)
        print(framework.__name__, db.convert(row_sums(matrix), framework).tolist())

    transposed = np.arange(6, dtype=np.float32).reshape(2, 3).T
    try:
        row_sums(transposed)
    except ValueError as refusal:
        print("the kernel refuses a transpose:", refusal)
    print("after require:", np.asarray(row_sums(db.require(transposed, "C"))).tolist())


if __name__ == "__main__":
    main()
