"""`share`: a tree's conversion whose copies are put off, and then made into one block."""

from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._convert import targets
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._convert.trees import tree_converter
from dlpack_bridge._model.layout import Order
from dlpack_bridge._model.tracking import note_copy
from dlpack_bridge._native import Tensor


def share(
    obj: Any, /, *, dtype: object = None, order: Order | None = None, detach: bool = False
) -> Any:
    """Return the same tree, of `Tensor`s in shared memory, to send to another process.

    Any channel of `multiprocessing` then carries only a small handle, and writes show in every
    process. Each tensor is copied once, with its layout, unless it is in shared memory already.
    Off Linux the results are read-only copies, whose values travel.

    Parameters
    ----------
    obj
        A tensor or a tree, as in `convert_tree`. A tensor on a device is downloaded.
    dtype, order, detach
        As in `convert_tree`. The one copy also casts and rearranges.

    Examples
    --------
    >>> import multiprocessing
    >>> receiver, sender = multiprocessing.Pipe()
    >>> sender.send(share({"x": numpy.arange(3), "step": 7}))
    >>> convert_tree(receiver.recv(), "numpy")
    {'x': array([0, 1, 2]), 'step': 7}
    """
    return _converter._run(obj, Tensor, dtype=dtype, order=order, detach=detach)


def _requirements(to: object, *, dtype: object, order: object, detach: object) -> Requirements:
    reqs = _native.requirements_of_convert(
        to, device="cpu", dtype=dtype, order=order, detach=detach
    )
    return targets.changed(reqs, for_sharing=True)


_converter = tree_converter(share, _requirements)
share = hidden_from_dynamo(share)


def note_copied(result: Tensor) -> None:
    low, high = result._span
    note_copy(high - low, "share copies what is not in shared memory yet")
