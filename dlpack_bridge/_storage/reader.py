"""`load` and `load_metadata`: going through the files of a checkpoint."""

# A framework that is not installed is Any.
# mypy: disable-error-code="import-not-found, overload-overlap"
# pyright: reportMissingImports=false, reportOverlappingOverload=false

import os
import stat
from collections.abc import Callable, Collection
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Unpack, overload

from dlpack_bridge._adapters.torch.dynamo import hidden_from_dynamo
from dlpack_bridge._model.errors import InvalidTensorError, warn
from dlpack_bridge._native import Tensor
from dlpack_bridge._storage.fields import brief, fault_in
from dlpack_bridge._storage.files import File
from dlpack_bridge._storage.folders import check_unambiguous, checkpoint_in
from dlpack_bridge._storage.format import check_byte_order
from dlpack_bridge._storage.header import Header, read_header
from dlpack_bridge._storage.index import is_index, read_index
from dlpack_bridge._storage.loader import Loader
from dlpack_bridge._text import printable

if TYPE_CHECKING:
    import jax
    import numpy as np
    import numpy.typing as npt
    import torch

    from dlpack_bridge._core import _Keywords

    _Path: TypeAlias = str | os.PathLike[str]


def _visit_files(given: str, visit: Callable[[File, Header], None]) -> Collection[str]:
    """Check each file of a checkpoint in turn. Returns the names in its index, if it has one."""
    check_byte_order()
    is_folder = stat.S_ISDIR(mode := os.stat(given).st_mode)
    path = checkpoint_in(given) if is_folder else given
    with File(path, None if is_folder else mode) as file:
        if not is_index(path, file.stream):
            visit(file, read_header(file.stream, file.nbytes))
            return []
        index, shards = read_index(path, file.stream, file.nbytes)
    if is_folder:
        check_unambiguous(given, path, shards)
    unlisted: dict[str, str] = {}
    for shard, names in shards.items():
        with File(shard) as file:
            header = read_header(file.stream, file.nbytes)
            for name in filterfalse(header.tensors.__contains__, names):
                if name not in header.keys:
                    raise fault_in(
                        name, f"{printable(path)} lists it in this shard, but it is missing"
                    )
            for name in sorted(header.tensors.keys() - names):
                if name in index:  # which names another shard
                    del header.tensors[name]
                elif unlisted.setdefault(name, shard) != shard:
                    raise fault_in(
                        name,
                        f"it is in two shards, this one and {printable(unlisted[name])}; "
                        "list it in the index, with the shard to take it from",
                    )
            visit(file, header)
    return index


if TYPE_CHECKING:

    @overload
    def load(
        path: _Path,
        to: type[Tensor] | None = None,
        *,
        mmap: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> dict[str, Tensor]: ...
    @overload
    def load(
        path: _Path,
        to: Literal["numpy", "np"] | type[np.ndarray[Any, Any]],
        *,
        mmap: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> dict[str, npt.NDArray[Any]]: ...
    @overload
    def load(
        path: _Path,
        to: Literal["torch", "pt"],
        *,
        mmap: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> dict[str, torch.Tensor]: ...
    @overload
    def load(
        path: _Path,
        to: Literal["jax", "jax.numpy", "jnp"],
        *,
        mmap: bool = False,
        **keywords: Unpack[_Keywords],
    ) -> dict[str, jax.Array]: ...
    @overload
    def load(
        path: _Path, to: object, *, mmap: bool = False, **keywords: Unpack[_Keywords]
    ) -> dict[str, Any]: ...


@hidden_from_dynamo
def load(
    path: str | os.PathLike[str], to: object = None, *, mmap: bool = False, **keywords: Any
) -> dict[str, Any]:
    """Open any safetensors file. Tensors from `save` come back in their order, with their strides.

    Parameters
    ----------
    path
        A file, the index of a sharded checkpoint, or a folder with an index or one file.
    to, **keywords
        As in `convert_tree`, but each tensor is read straight into its dtype and layout. Without
        `to`, the results are `Tensor`s.
    mmap
        Map the tensors copy-on-write instead of reading them into memory of their own. The file
        must then not be changed in place while they live. A tensor that would have to be copied is
        still read, as are those for JAX and TensorFlow unless `assume_no_writes` is passed.

    Examples
    --------
    >>> save("weights.safetensors", {"w": numpy.ones((2, 3), order="F")})
    >>> load("weights.safetensors")["w"].strides
    (1, 2)
    >>> load("weights.safetensors", "numpy", dtype="float16")["w"].dtype
    dtype('float16')
    """
    loader = Loader(to, mmap, keywords)
    tensors: dict[str, Any] = {}

    def visit(file: File, header: Header) -> None:
        if header.lost:
            raise InvalidTensorError(
                f"another tool has changed, renamed or replaced {brief.repr(header.lost)}. Such a "
                "key holds raw bytes or axes in memory order, and its record no longer says which "
                'tensor that is. Repeat the edit on a file saved with order="C", or read the '
                "entries as they are with the safetensors package"
            )
        tensors.update(loader.tensors_of(file, header))
        file.check_unchanged()

    listed = _visit_files(os.fsdecode(path), visit)
    if not listed:
        return tensors
    return {name: tensors[name] for name in listed if name in tensors} | tensors


@hidden_from_dynamo
def load_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the `metadata` that a safetensors file was saved with. Only the header is read.

    Parameters
    ----------
    path
        As in `load`. The metadata of a checkpoint is that of all its shards together.

    Examples
    --------
    >>> save("weights.safetensors", {}, metadata={"epoch": "3"})
    >>> load_metadata("weights.safetensors")
    {'epoch': '3'}
    """
    metadata: dict[str, str] = {}
    disputed: set[str] = set()

    def visit(_: File, header: Header) -> None:
        for key, value in header.metadata.items():
            if metadata.setdefault(key, value) != value:
                disputed.add(key)

    _visit_files(path := os.fsdecode(path), visit)
    if disputed:
        warn(
            f"the shards of {printable(path)} disagree on the metadata "
            f"{brief.repr(sorted(disputed))}, which is left out; call load_metadata on one shard "
            "to read it"
        )
    return {key: value for key, value in metadata.items() if key not in disputed}
