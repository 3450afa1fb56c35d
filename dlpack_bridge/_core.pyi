# A framework that is not installed, or has no types, is Any.
# mypy: disable-error-code="import-not-found, import-untyped, overload-overlap"
# pyright: reportMissingImports=false, reportMissingModuleSource=false
# pyright: reportMissingTypeStubs=false, reportOverlappingOverload=false

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from types import EllipsisType, ModuleType
from typing import (
    Any,
    ClassVar,
    Final,
    Literal,
    Never,
    Protocol,
    Self,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    final,
    overload,
    type_check_only,
)

import cupy
import jax
import mlx.core
import numpy as np
import numpy.typing as npt
import tensorflow
import torch
from typing_extensions import disjoint_base

from dlpack_bridge._adapters.base import Adapter
from dlpack_bridge._adapters.guards import Guard
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._convert import requirements
from dlpack_bridge._model.device import Device
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.layout import Layout, Order
from dlpack_bridge._model.streams import Streams

_Array = TypeVar("_Array")
_Dims: TypeAlias = tuple[int, ...]
_Geometry: TypeAlias = tuple[Sequence[int], Sequence[int]]

Capsule: Final[type]
DLB_MAX_NDIM: Final[int]
DLB_DTYPE_CODES: Final[int]
DLB_DEVICE_TYPES: Final[int]
DLB_ANY: Final[int]
DLB_ANY_STRIDE: Final[int]
DLB_ELLIPSIS: Final[int]
DLB_ORDER_ANY: Final[int]
DLB_ORDER_C: Final[int]
DLB_ORDER_F: Final[int]
DLB_ORDER_CHANNELS_LAST: Final[int]
DLB_ORDER_DENSE: Final[int]
TENSOR_READ_ONLY: Final[int]
TENSOR_IS_COPY: Final[int]
TENSOR_ASSERTED_NON_OVERLAPPING: Final[int]
TENSOR_ASSERTED_DENSE: Final[int]
TENSOR_META: Final[int]
TENSOR_PEEKED: Final[int]
TENSOR_IMMUTABLE: Final[int]
LAYOUTS_ANY: Final[int]
LAYOUTS_NON_NEGATIVE: Final[int]
LAYOUTS_GAPLESS: Final[int]
LAYOUTS_DENSE: Final[int]
LAYOUTS_CONTIGUOUS: Final[int]
DELIVER_TENSOR: Final[int]
DELIVER_CAPSULE: Final[int]
DELIVER_NDARRAY: Final[int]
DELIVER_BARE_CAPSULE: Final[int]
STATE_GRADIENT: Final[int]
STATE_MASK: Final[int]
STATE_TRACE: Final[int]
STATE_ALL: Final[int]
DIFFERENT_DEVICE: Final[int]
DIFFERENT_DTYPE: Final[int]
DIFFERENT_SHAPE: Final[int]
MISMATCH_ALWAYS: Final[int]
MISMATCH_META: Final[int]
MISMATCH_PEEKED: Final[int]
MISMATCH_OFF_HOST: Final[int]
MISMATCH_ELSEWHERE: Final[int]
MISMATCH_SHARED: Final[int]
MISMATCH_READ_ONLY: Final[int]
MISMATCH_PADDED: Final[int]
MISMATCH_NOT_DENSE: Final[int]
MISMATCH_OVERLAP: Final[int]
MISMATCH_DTYPE: Final[int]
MISMATCH_RANK: Final[int]
MISMATCH_LAYOUT: Final[int]
MISMATCH_ALIGNMENT: Final[int]
MISMATCH_UNCLEAN_BOOLS: Final[int]
MISMATCH_CAST: Final[int]
MISMATCH_MUTABLE: Final[int]
MISMATCH_CONTRACT: Final[int]
MISMATCH_CONTRACT_LAYOUT: Final[int]
MISMATCH_LENT: Final[int]

@final
class Tensor:
    __dlpack_c_exchange_api__: ClassVar[object]
    @property
    def shape(self) -> _Dims: ...
    @property
    def strides(self) -> _Dims: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def device(self) -> Device: ...
    @property
    def data_ptr(self) -> int: ...
    @property
    def byte_offset(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def is_copy(self) -> bool: ...
    @property
    def is_opaque(self) -> bool: ...
    @property
    def is_non_overlapping(self) -> bool: ...
    @property
    def is_dense(self) -> bool: ...
    @property
    def is_non_overlapping_and_dense(self) -> bool: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    @property
    def _flags(self) -> int: ...
    @property
    def _span(self) -> tuple[int, int]: ...
    @property
    def _on_host(self) -> bool: ...
    @property
    def _is_row_major(self) -> bool: ...
    @property
    def _context(self) -> object: ...
    @property
    def _byte_strides(self) -> _Dims: ...
    def item(self, /) -> Any: ...
    def tolist(self, /) -> Any: ...
    def numpy(self, /) -> npt.NDArray[Any]: ...
    def __len__(self, /) -> int: ...
    def __bool__(self, /) -> bool: ...
    def __int__(self, /) -> int: ...
    def __float__(self, /) -> float: ...
    def __complex__(self, /) -> complex: ...
    def __hash__(self, /) -> int: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __lt__(self, other: float, /) -> bool: ...
    def __le__(self, other: float, /) -> bool: ...
    def __gt__(self, other: float, /) -> bool: ...
    def __ge__(self, other: float, /) -> bool: ...
    def __dlpack__(
        self,
        /,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self, /) -> tuple[int, int]: ...
    def __array__(self, /, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __release_buffer__(self, buffer: memoryview, /) -> None: ...
    def __deepcopy__(self, memo: object, /) -> Tensor: ...
    def __reduce_ex__(self, protocol: SupportsIndex, /) -> tuple[Any, ...]: ...

@final
class DispatchEntry:
    def __new__(
        cls,
        *,
        adapter: Adapter | None,
        source: Source,
        guards: tuple[Guard, ...],
        streams: Streams,
        like: object,
        is_ndarray: bool,
        has_dlpack: bool,
        is_target: bool,
        unwrap_copies: bool,
        adds_bool_bytes: bool,
    ) -> Self: ...
    @property
    def adapter(self) -> Adapter | None: ...
    @property
    def source(self) -> Source: ...

@final
class Target:
    def __new__(
        cls,
        *,
        dtypes: tuple[tuple[DType, int], ...],
        layouts: int,
        alignment: int,
        ranks: tuple[int, int],
        delivery: int,
        legacy: bool,
        table: object,
        frozen_type: type | None,
        check: Callable[[Tensor], None] | None,
        wrap: Callable[[Any], Any] | None,
    ) -> Self: ...
    def takes(self, tensor: Tensor, /) -> bool: ...
    def deliver(self, tensor: Tensor, /) -> Any: ...

@disjoint_base
class Contract:
    def __new__(
        cls,
        *,
        order: int,
        ndim: int,
        shape: Sequence[int] | None,
        dim_order: Sequence[int] | None,
        strides: Sequence[int] | None,
        dtypes: tuple[DType, ...],
        device: tuple[int, int],
        align: int,
        writable: bool,
        named_axes: tuple[tuple[int, str], ...],
        names_repeat: bool,
        naturally_aligned: bool,
    ) -> Self: ...
    def mismatch(self, tensor: Tensor, /) -> Any: ...
    def bind_names(self, shape: tuple[Any, ...], extents: dict[str, Any], /) -> None: ...

@disjoint_base
class Kernel:
    def __new__(cls, *overloads: object) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> None: ...
    def encode(self, index: int, at: int, scalar: object, /) -> int: ...
    def register_for_xla(self, index: int, id: int, /) -> bool: ...

@final
class Runner:
    def __new__(
        cls,
        *,
        kernel: Kernel,
        results: int,
        returns: object,
        owner: object,
        shortcuts: dict[type, Any],
    ) -> Self: ...
    def examples(self, args: tuple[Any, ...], /) -> tuple[Any, ...]: ...
    def run(self, args: tuple[Any, ...], /) -> tuple[Any, ...]: ...
    def run_for(self, args: tuple[Any, ...], examples: tuple[Any, ...], /) -> tuple[Any, ...]: ...
    def try_run(self, args: tuple[Any, ...], /) -> tuple[Any, ...] | None: ...

def xla_handler(address: int = ..., /) -> object: ...

@disjoint_base
class Requirements:
    def __new__(
        cls,
        *,
        target: Target | None,
        contract: Contract | None,
        device: tuple[int, int],
        watched: int,
        replayed: int,
        asserted: int,
        may_discard: int,
        forbids_copy: bool,
        has_stream: bool,
        stays_own: bool,
        target_copies: bool,
        ties: bool,
        adapter: Adapter | None,
        own_type: type | None,
        uncast: tuple[DType, ...] | None,
        narrows_by_setting: bool,
        here: Callable[[], requirements.Requirements] | None,
        for_sharing: bool,
    ) -> Self: ...
    @property
    def here(self) -> Callable[[], requirements.Requirements] | None: ...
    @property
    def contract(self) -> Any: ...
    @property
    def own_type(self) -> type | None: ...
    @property
    def may_discard(self) -> int: ...
    @property
    def adapter(self) -> Adapter | None: ...
    def convert(self, x: object, /) -> Any: ...
    def convert_once(self, x: object, ties: object, /) -> Any: ...
    def finish(self, tensor: Tensor, source: object = None, /) -> Any: ...
    def import_source(self, x: object, /) -> Tensor: ...
    def find_mismatches(self, tensor: Tensor, /) -> int: ...
    def key_of(self, tensor: Tensor, /) -> bytes: ...
    def copy_strides(self, tensor: Tensor, /) -> _Dims: ...
    def copy_alignment(self, tensor: Tensor, /) -> int: ...
    def fit(self, tensor: Tensor, /) -> Tensor: ...
    def check(self, tensor: Tensor, /) -> None: ...
    def deliver(self, tensor: Tensor, /) -> Any: ...

@disjoint_base
class SpecBase:
    def __init__(self, reqs: requirements.Requirements, /) -> None: ...
    @property
    def _requirements(self) -> requirements.Requirements: ...
    def require(
        self, x: object, /, *, copy: bool | None = None, stream: object = None
    ) -> Tensor: ...

@final
class Descriptor:
    def __buffer__(self, flags: int, /) -> memoryview: ...

_C_API: object

@disjoint_base
class Gpu:
    def __new__(cls, functions: Callable[[str], int], /, **for_subclass: object) -> Self: ...
    def is_capturing(self, stream: int, /) -> bool: ...
    def is_usable(self) -> bool: ...
    def threads_device(self) -> int: ...
    def watch(self, is_watched: bool, /) -> None: ...

@final
class Pending:
    def __new__(
        cls, gpu: Gpu | None, owner: Streams, stream: int | None, outlives_all: bool = False, /
    ) -> Self: ...
    @property
    def owner(self) -> Streams: ...
    @property
    def is_finished(self) -> bool: ...
    def is_home(self, stream: int | None, /) -> bool: ...
    def order(self, stream: int | None, gpu: Gpu | None = None, /) -> None: ...
    def wait(self) -> None: ...

@final
class StreamHold:
    def __new__(cls, gpu: Gpu, stream: int, tensor: Tensor, /) -> Self: ...

UNNAMED_IS_LEFT: int
UNNAMED_IS_LEGACY: int
UNNAMED_IS_HOST: int

@final
class StreamPolicy:
    def __new__(
        cls,
        *,
        gpu: Gpu | None,
        device: Device,
        exporter: Streams,
        owner: Streams,
        owners_stream: Callable[[Device], int | None] | None,
        consumers_stream: Callable[[Device], int | None] | None,
        users_stream: Callable[[Device], int | None] | None,
        users_keeper: Callable[[Device], object],
        given: int | None,
        orders_exports: bool,
        exports_finished: bool,
        is_lasting: bool,
        is_delivered: bool,
        unnamed: int,
    ) -> Self: ...
    def stream_to_ask(self) -> int | None: ...
    def order_consumer(self, reqs: object, tensor: Tensor, /) -> Tensor: ...

@final
class Finalizer:
    def __new__(cls, calls: tuple[tuple[int, int], ...], keep: object = ..., /) -> Self: ...

def from_dlpack(
    x: object,
    /,
    *,
    device: object = None,
    copy: bool | None = None,
    stream: object = None,
    non_overlapping: bool = False,
    dense: bool = False,
) -> Tensor: ...

@type_check_only
class _Keywords(TypedDict, total=False):
    device: object
    copy: bool | None
    stream: object
    assume_no_writes: bool
    dtype: object
    narrow: bool
    order: Order | None
    detach: bool

# The targets of `convert` and `empty`. A result has its framework's base class, and neither the
# target's subclass nor its dtype or shape. Only NumPy's class is named: any other is Any if its
# framework is missing, and would then match every target. So each is known by a few attributes.
_Method: TypeAlias = Callable[..., Any]

@final
@type_check_only
class _NoClass:
    """`type[_NoClass]` matches only a bare `type`, which would otherwise pass for NumPy's."""

@type_check_only
class _TorchTensor(Protocol):
    @property
    def is_mkldnn(self) -> bool: ...

@type_check_only
class _JaxArray(Protocol):
    def addressable_data(self, index: int, /) -> object: ...

@type_check_only
class _TensorFlowTensor(Protocol):
    def get_shape(self) -> tensorflow.TensorShape: ...
    # Its stubs make it a _Proxy too. Every class has an `__eq__`, so no proxy can supply this one.
    def __eq__(self, other: Any, /) -> tensorflow.Tensor: ...

@type_check_only
class _CuPyArray(Protocol):
    def reduced_view(self) -> object: ...

@type_check_only
class _MlxArray(Protocol):
    @property
    def at(self) -> object: ...
    def logcumsumexp(self) -> object: ...

@type_check_only
class _PaddleTensor(Protocol[_Base_co]):
    @property
    def stop_gradient(self) -> bool: ...
    def detach(self) -> _Base_co: ...

@type_check_only
class _Proxy(Protocol):
    """To mypy, a class whose `__getattr__` gives Any has every attribute, and so also this one."""

    @property
    def _no_class_defines_this(self) -> Never: ...

@type_check_only
class _Frame(Protocol):
    """A frame or a series of pandas or Polars."""

    def head(self) -> object: ...
    def to_numpy(self) -> object: ...

@type_check_only
class _PandasArray(Protocol):
    def factorize(self) -> object: ...
    def to_numpy(self) -> object: ...

# For an ndarray with Any in its type, mypy gives Any if an overload that returns Any also matches.
# An ndarray has no hash, so this leaves it out. Other checkers stop at the first match.
if MYPY:  # type: ignore[name-defined]  # pyright: ignore[reportUndefinedVariable]  # noqa: F821
    @type_check_only
    class _Foreign(Hashable, Protocol): ...

else:
    @type_check_only
    class _Foreign(Protocol): ...

@type_check_only
class _Exporter(_Foreign, Protocol):
    @property
    def __dlpack__(self) -> _Method: ...

@type_check_only
class _OfArrayApi(Protocol):
    @property
    def __dlpack__(self) -> _Method: ...
    # NumPy's takes only the versions that it knows, so a union with an ndarray does not match.
    def __array_namespace__(self, *, api_version: str | None = None) -> object: ...

@type_check_only
class _ArrayLike(_Foreign, Protocol):
    @property
    def __array__(self) -> _Method: ...

@type_check_only
class _Image(_Foreign, Protocol):
    @property
    def __array_interface__(self) -> object: ...

@type_check_only
class _ArrowArray(Protocol):
    @property
    def __arrow_c_array__(self) -> _Method: ...

@type_check_only
class _ArrowStream(Protocol):
    @property
    def __arrow_c_stream__(self) -> _Method: ...

@type_check_only
class _Namespace(Protocol):
    @property
    def from_dlpack(self) -> _Method: ...

# The last overloads are for a class that only a registered adapter could take.
_ForeignArray = TypeVar("_ForeignArray", bound=_Foreign)
_Base_co = TypeVar("_Base_co", covariant=True)
_StandardArray = TypeVar("_StandardArray", bound=_OfArrayApi)
_NDArray: TypeAlias = np.ndarray[Any, Any]
_ToNumPy: TypeAlias = Literal["numpy", "np"] | _NDArray | type[_NDArray] | np.generic
_ToTorch: TypeAlias = Literal["torch", "pt"] | _TorchTensor | type[_TorchTensor]
_ToJax: TypeAlias = Literal["jax", "jax.numpy", "jnp"] | _JaxArray | type[_JaxArray]
_ToTensorFlow: TypeAlias = Literal["tensorflow", "tf"] | _TensorFlowTensor | type[_TensorFlowTensor]
_ToCuPy: TypeAlias = Literal["cupy", "cp"] | _CuPyArray | type[_CuPyArray]
_ToMlx: TypeAlias = Literal["mlx", "mlx.core"] | _MlxArray | type[_MlxArray]
_ToPaddle: TypeAlias = _PaddleTensor[_Array] | type[_PaddleTensor[_Array]]
# Whether one of these gives its own class, an ndarray or another depends on the adapters.
_Source: TypeAlias = _Exporter | _ArrayLike | _Image | _ArrowArray | _ArrowStream
_NoTarget: TypeAlias = (
    complex | Sequence[Any] | Mapping[Any, Any] | Set[Any] | np.dtype[Any] | DType | None
)
_ToUnknown: TypeAlias = (
    str
    | ModuleType
    | _Namespace
    | _Source
    | type[_Source | _Frame | _PandasArray]
    | _NoTarget
    | type[_NoTarget]
)

@overload
def convert(x: object, /, to: type[_NoClass], **keywords: Unpack[_Keywords]) -> Any: ...
@overload
def convert(x: object, /, to: _ToNumPy, **keywords: Unpack[_Keywords]) -> npt.NDArray[Any]: ...
@overload
def convert(x: object, /, to: Tensor | type[Tensor], **keywords: Unpack[_Keywords]) -> Tensor: ...
@overload
def convert(
    x: object, /, to: _ToTensorFlow, **keywords: Unpack[_Keywords]
) -> tensorflow.Tensor: ...
@overload
def convert(x: object, /, to: _ToPaddle[_Array], **keywords: Unpack[_Keywords]) -> _Array: ...
@overload
def convert(x: object, /, to: _Proxy, **keywords: Unpack[_Keywords]) -> Any: ...
@overload
def convert(
    x: object, /, to: _Frame | _PandasArray, **keywords: Unpack[_Keywords]
) -> npt.NDArray[Any]: ...
@overload
def convert(x: object, /, to: _ToTorch, **keywords: Unpack[_Keywords]) -> torch.Tensor: ...
@overload
def convert(x: object, /, to: _ToJax, **keywords: Unpack[_Keywords]) -> jax.Array: ...
@overload
def convert(x: object, /, to: _ToCuPy, **keywords: Unpack[_Keywords]) -> cupy.ndarray: ...
@overload
def convert(x: object, /, to: _ToMlx, **keywords: Unpack[_Keywords]) -> mlx.core.array: ...
@overload
def convert(
    x: object, /, to: type[_StandardArray], **keywords: Unpack[_Keywords]
) -> _StandardArray: ...
@overload
def convert(x: object, /, to: _StandardArray, **keywords: Unpack[_Keywords]) -> _StandardArray: ...
@overload
def convert(x: object, /, to: _ToUnknown, **keywords: Unpack[_Keywords]) -> Any: ...
@overload
def convert(x: object, /, to: type[_Array], **keywords: Unpack[_Keywords]) -> _Array: ...
@overload
def convert(x: object, /, to: _ForeignArray, **keywords: Unpack[_Keywords]) -> _ForeignArray: ...
@overload
def convert(
    x: object, /, to: _NDArray | _Array, **keywords: Unpack[_Keywords]
) -> npt.NDArray[Any] | _Array: ...
def to_dlpack(
    x: object, /, *, legacy: bool = False, copy: bool | None = None, stream: object = None
) -> Any: ...
def require(
    x: object,
    /,
    order: Order | None = None,
    *,
    strides: Sequence[int | EllipsisType | None] | None = None,
    dtype: object = None,
    shape: Sequence[int | str | EllipsisType | None] | None = None,
    device: object = None,
    align: int | None = None,
    writable: bool = False,
    copy: bool | None = None,
    stream: object = None,
) -> Tensor: ...

@type_check_only
class _Placement(TypedDict, total=False):
    shared: bool
    order: Order
    device: object

_Shape: TypeAlias = int | Sequence[int]

@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: None = None, **keywords: Unpack[_Placement]
) -> Tensor: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: type[_NoClass], **keywords: Unpack[_Placement]
) -> Any: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ToNumPy, **keywords: Unpack[_Placement]
) -> npt.NDArray[Any]: ...
@overload
def empty(
    shape: _Shape,
    dtype: object = None,
    *,
    like: Tensor | type[Tensor],
    **keywords: Unpack[_Placement],
) -> Tensor: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ToTensorFlow, **keywords: Unpack[_Placement]
) -> tensorflow.Tensor: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ToPaddle[_Array], **keywords: Unpack[_Placement]
) -> _Array: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _Proxy, **keywords: Unpack[_Placement]
) -> Any: ...
@overload
def empty(
    shape: _Shape,
    dtype: object = None,
    *,
    like: _Frame | _PandasArray,
    **keywords: Unpack[_Placement],
) -> npt.NDArray[Any]: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ToTorch, **keywords: Unpack[_Placement]
) -> torch.Tensor: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ToJax, **keywords: Unpack[_Placement]
) -> jax.Array: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ToCuPy, **keywords: Unpack[_Placement]
) -> cupy.ndarray: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ToMlx, **keywords: Unpack[_Placement]
) -> mlx.core.array: ...
@overload
def empty(
    shape: _Shape,
    dtype: object = None,
    *,
    like: type[_StandardArray],
    **keywords: Unpack[_Placement],
) -> _StandardArray: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _StandardArray, **keywords: Unpack[_Placement]
) -> _StandardArray: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ToUnknown, **keywords: Unpack[_Placement]
) -> Any: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: type[_Array], **keywords: Unpack[_Placement]
) -> _Array: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _ForeignArray, **keywords: Unpack[_Placement]
) -> _ForeignArray: ...
@overload
def empty(
    shape: _Shape, dtype: object = None, *, like: _NDArray | _Array, **keywords: Unpack[_Placement]
) -> npt.NDArray[Any] | _Array: ...
def dltensor(x: object, /, *, writable: bool = False, stream: object = None) -> Any: ...
def copyto(destination: object, source: object) -> None: ...
def from_pointer(
    address: int,
    shape: Sequence[int],
    dtype: object,
    *,
    strides: Sequence[int] | None = None,
    byte_offset: int = 0,
    device: object = "cpu",
    owner: object = None,
    readonly: bool = False,
    nbytes: int | None = None,
) -> Tensor: ...
def requirements_of_convert(to: object, /, **keywords: object) -> requirements.Requirements: ...
def dispatch_entry(x: object, /) -> DispatchEntry: ...
def tell_of_write(x: object, /) -> None: ...
def forget() -> None: ...
def ask_producer(
    producer: object, stream: object, dl_device: tuple[int, ...] | None, copy: bool | None, /
) -> Tensor: ...
def consume(peeked: Tensor, /) -> Tensor: ...
def keep_for_buffer(tensor: Tensor, set_destructor: int, buffer: int, /) -> int: ...
def with_context(tensor: Tensor, context: object, /) -> Tensor: ...
def from_managed(address: int, /) -> Tensor: ...
def to_ndarray(tensor: Tensor, /) -> npt.NDArray[Any]: ...
def check_bounds(tensor: Tensor, start: int, nbytes: int, holder: str, /) -> None: ...
def from_fields(
    address: int,
    byte_offset: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: DType,
    device: tuple[int, int],
    flags: int,
    owner: object,
    context: object,
    /,
) -> Tensor: ...
def capsule_of(tensor: Tensor, legacy: bool, /) -> Any: ...
def capsule_address(capsule: object, name: str, /) -> int: ...
def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: DType, align: int, /
) -> Tensor: ...
def read_runs(
    descriptor: int, tensors: tuple[Tensor, ...], positions: tuple[int, ...], /
) -> bool: ...
def map_file(descriptor: int, nbytes: int, /) -> Tensor: ...
def nearest_dense_strides(tensor: Tensor, /) -> _Dims: ...
def replicate(tensor: Tensor, /) -> Tensor: ...
def fills_its_span(tensor: Tensor, /) -> bool: ...
def copy_into(destination: Tensor, source: Tensor, /) -> bool: ...
def count_trackers(change: int, /) -> None: ...
def difference(destination: Tensor, source: Tensor, /) -> int: ...
def can_cast(source: DType, target: DType, /) -> bool: ...
def cast_into(result: Tensor, source: Tensor, /) -> _Dims | None: ...
def find_misfit(source: Tensor, dtype: DType, /) -> _Dims | None: ...
def clean_bools(tensor: Tensor, /) -> None: ...
def share_an_element(a: Tensor, b: Tensor, /) -> bool: ...
def is_exclusive(written: Tensor, other: Tensor, /) -> bool: ...
def address_of_ndarray(array: npt.NDArray[Any], /) -> int: ...
def import_part(reqs: Requirements, x: object, /) -> Tensor: ...
def read_numbers(x: object, /) -> tuple[Tensor, bool] | None: ...
def unlike_parts(parts: tuple[Tensor, ...], /) -> list[Tensor]: ...
def lie_end_to_end(parts: tuple[Tensor, ...], /) -> bool: ...
def fill_parts(
    result: Tensor, parts: tuple[Tensor, ...], is_exact: bool, /
) -> list[tuple[Tensor, int]]: ...
def conform(reqs: Requirements, x: object, extents: dict[str, Any], /) -> Any: ...
def meet(binding: object, args: Sequence[Any], kwargs: dict[str, Any], /) -> Sequence[Any]: ...
@overload
def describe_torch() -> None: ...
@overload
def describe_torch(
    cls: type, words: _Dims, addresses: _Dims, samples: tuple[tuple[Any, DType], ...], /
) -> None: ...
def torch_question(name: str, otherwise: object, /) -> Callable[..., Any]: ...
def read_torch_tensor(x: object, /) -> Tensor | None: ...
def describe_torch_storage(
    cls: type, freeze: Callable[[Any], None], words: _Dims | None, deleters: _Dims, /
) -> None: ...
def hold_bytes(tensor: Tensor, /) -> None: ...
def set_threads(count: int, quota: int, /) -> None: ...
def threads() -> int: ...
def simd_levels() -> list[str]: ...
def set_simd_level(name: str, /) -> None: ...
def checked_geometry(geometry: _Geometry, /) -> tuple[_Dims, _Dims]: ...
def dim_order(geometry: _Geometry, /) -> _Dims: ...
def axis_not_dense(geometry: _Geometry, /) -> int | None: ...
def overlapping_axes(geometry: _Geometry, /) -> _Dims | None: ...
def matches_dim_order(geometry: _Geometry, dim_order: Sequence[int], /) -> bool: ...
def named_dim_order(order: int, ndim: int, /) -> _Dims | None: ...
def canonical_strides(shape: Sequence[int], dim_order: Sequence[int], /) -> _Dims: ...
def dtype_name(code: int, bits: int, lanes: int, /) -> str | None: ...
def element_bits(dtype: DType, /) -> int: ...
def device_info(device_type: int, /) -> tuple[str, bool] | None: ...

FORM_STAYS: int
FORM_TENSOR: int
FORM_UNKNOWN: int
FORM_DICT: int
FORM_ORDERED_DICT: int
FORM_LIST: int
FORM_TUPLE: int
FORM_FIELDS: int

@final
class Kind:
    def __new__(cls, **fields: object) -> Self: ...

@disjoint_base
class TreeDef:
    @property
    def branch_count(self) -> int: ...
    @property
    def leaf_count(self) -> int: ...
    def _add(
        self, trees: dict[Any, Any], is_also_leaf: object, renews: bool, unshares: bool, /
    ) -> list[Any]: ...
    def _describe(self, branch: int, /) -> tuple[Any, ...]: ...
    def _set_maker(self, branch: int, maker: object, /) -> None: ...
    def unflatten(self, leaves: Sequence[Any], /) -> Any: ...
    def unflatten_all(self, leaves: Sequence[Any], /) -> dict[Any, Any]: ...

@final
class TreeConverter:
    def __new__(cls, **fields: object) -> Self: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...
    def _run(self, obj: object, to: object, /, **keywords: object) -> Any: ...

# The rest is only on Linux.
ROW_LIMIT: int

@final
class Arena:
    def __new__(cls, fd: int, grace: float, /) -> Self: ...
    def redeem(self, handle: bytes, /) -> Block: ...
    def is_open(self) -> bool: ...
    def is_deserted(self) -> bool: ...

@final
class Block:
    def __call__(self, *args: bytes, **kwargs: object) -> Tensor: ...
    def handle(self) -> bytes: ...

def sender_of(handle: bytes, /) -> tuple[int, int, tuple[int, int]]: ...
def reduce_for_sending(tensor: Tensor, /) -> tuple[Any, ...]: ...
