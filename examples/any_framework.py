"""A function written once for NumPy, which takes and answers in any framework."""

import jax.numpy as jnp
import numpy as np
import torch

import dlpack_bridge as db


def standardise(table):
    values = db.convert(table, "numpy", device="cpu", dtype="float64", detach=True)
    result = (values - values.mean(axis=0)) / values.std(axis=0)
    return db.convert(result, table, narrow=True)


if __name__ == "__main__":
    rows = [[1, 10], [3, 30]]
    for table in np.array(rows), torch.tensor(rows), jnp.array(rows):
        result = standardise(table)
        assert isinstance(result, type(table))
        print(result.dtype, result.tolist())
