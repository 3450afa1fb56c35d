"""PyTorch's sparse, nested, quantized and MKL-DNN tensors. Loaded once PyTorch is."""

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from dlpack_bridge._adapters.operations import Unstrided
from dlpack_bridge._adapters.torch.tracing import only_wraps

torch: Any = sys.modules["torch"]


def _map_coordinates(x: Any, function: Callable[[Any], Any]) -> Any:
    x = x.coalesce()
    return torch.sparse_coo_tensor(
        x.indices().clone(),
        function(x.values()),
        x.shape,
        device=x.device,
        is_coalesced=True,
        check_invariants=False,
    )


def _map_compressed(x: Any, function: Callable[[Any], Any]) -> Any:
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        compressed, plain = x.crow_indices(), x.col_indices()
    else:
        compressed, plain = x.ccol_indices(), x.row_indices()
    values = function(x.values())
    return torch.sparse_compressed_tensor(
        compressed.clone(),
        plain.clone(),
        values,
        x.shape,
        dtype=values.dtype,
        layout=x.layout,
        device=x.device,
        check_invariants=False,
    )


def _map_jagged(x: Any, function: Callable[[Any], Any]) -> Any:
    """Only its own cast keeps the longest row's length, to which it is padded."""
    values = function(x.values().detach())
    result = x.to(values.dtype)
    result.values().detach().copy_(values)
    return result


def _map_components(x: Any, function: Callable[[Any], Any]) -> Any:
    parts = [*map(function, x.unbind())]
    dtype = (parts[0] if parts else function(torch.empty(0, dtype=x.dtype))).dtype
    return torch.nested.as_nested_tensor(parts, dtype, x.device)


def _nbytes(x: Any) -> int:
    return int(x.numel() * x.element_size())


def _sparse(layout: object, map_values: Any) -> Unstrided:
    def nbytes(x: Any) -> int:
        # `values` refuses a tensor that is not coalesced.
        return _nbytes(x._values() if x.is_sparse else x.detach().values())

    return Unstrided(f"sparse ({layout})", "tensor.to_dense()", nbytes, map_values)


_COMPRESSED = torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
_NESTED = Unstrided("nested", "torch.nested.to_padded_tensor(tensor, 0)", _nbytes, _map_components)
# A jagged tensor's own padding refuses one with holes, and PyTorch 2.5 does not have it.
_JAGGED = _NESTED._replace(
    cure="torch.nested.as_nested_tensor([*tensor.unbind()]).to_padded_tensor(0)",
    map_values=_map_jagged,
)
_QUANTIZED = Unstrided("quantized", "tensor.dequantize()", _nbytes)
_OPAQUE = Unstrided(
    "in mkldnn's layout",
    "tensor.to_dense()",
    _nbytes,
    lambda x, function: function(x.to_dense()).to_mkldnn(),
)
_BY_LAYOUT = {
    torch.sparse_coo: _sparse(torch.sparse_coo, _map_coordinates),
    **{layout: _sparse(layout, _map_compressed) for layout in _COMPRESSED},
    torch.jagged: _JAGGED,
}


def unstrided(x: Any) -> Unstrided | None:
    if (layout := x.layout) is not torch.strided:
        return _BY_LAYOUT.get(layout, _OPAQUE)
    if x.is_nested:
        return _NESTED
    if x.is_quantized:
        return _QUANTIZED
    has_dispatch = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return _of_subclass(x) if has_dispatch else None


def _of_subclass(x: Any) -> Unstrided | None:
    """One that wraps packed values, as torchao's do. Its dtype is that of the dense tensor."""
    if isinstance(x, torch.sparse.SparseSemiStructuredTensor):
        return Unstrided("sparse", "tensor.to_dense()")
    has_own_method = isinstance(inspect.getattr_static(x, "dequantize"), FunctionType)
    return _QUANTIZED if has_own_method and only_wraps(x) else None
