"""What the bridge knows about one framework."""

import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from dlpack_bridge import _native
from dlpack_bridge._adapters import unstrided
from dlpack_bridge._adapters.guards import MOST_GUARDS, Gradient, Guard
from dlpack_bridge._adapters.operations import Operations
from dlpack_bridge._adapters.releases import Release, parse_release
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._adapters.target import Target
from dlpack_bridge._adapters.third_party import source_for, with_guessed_gradient
from dlpack_bridge._adapters.worker import Worker
from dlpack_bridge._adapters.wrap_check import WrapCheck
from dlpack_bridge._loading import load_framework, once
from dlpack_bridge._model import device_names
from dlpack_bridge._model.device import (
    CPU_TYPE,
    CUDA,
    CUDA_MANAGED,
    ROCM,
    Device,
    parse_device,
    types_by_name,
)
from dlpack_bridge._model.dtype import DType
from dlpack_bridge._model.errors import BridgeError, DeviceError, DTypeError
from dlpack_bridge._model.options import Options
from dlpack_bridge._model.public import public
from dlpack_bridge._model.streams import UNKNOWN, Streams
from dlpack_bridge._native import Tensor
from dlpack_bridge.devices._backends import backend_for

INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = ("float16", "float32", "float64")
REAL = ("bool", *INTEGERS, *FLOATS)
STANDARD = (*REAL, "complex64", "complex128")
FLOAT8_COMMON = tuple(
    f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)
GPUS = (CUDA, CUDA_MANAGED, ROCM)

_DELIVERIES = {"tensor": _native.DELIVER_TENSOR, "capsule": _native.DELIVER_CAPSULE}


def dtype_set(*names: str, padded: bool | None = None) -> frozenset[DType]:
    return frozenset(DType(name, padded=padded) for name in names)


@public
class Adapter:
    """One framework, as a source and as a target. Subclass it and pass it to `register`.

    The class attributes say what the framework accepts. Their defaults are cautious: anything
    outside them is copied or refused before the framework sees it.

    Examples
    --------
    >>> class Matrices(Adapter):
    ...     name, module, packages, ranks = "matrices", "numpy", ["matrices"], (2, 2)
    >>> register(Matrices)
    >>> explain(numpy.ones(3), "matrices").action
    'refuse'
    """

    name: str
    """What `convert` takes as `to`."""
    module: str = ""
    """The module to import on first use. By default, `name`."""
    requirement: str = ""
    """What to `pip install` if that fails. By default, `name`."""
    packages: Collection[str] = ()
    """The top-level packages that define its tensor types. By default, that of `module`."""

    immutable: bool = False
    """Its tensors never change: they import as read-only, and what can change is copied for it."""
    honours_read_only: bool = False
    """It refuses writes to memory that is flagged read-only, which takes a versioned capsule."""
    dtypes: Collection[str | DType] = STANDARD
    """What it takes without narrowing or reinterpreting."""
    layouts: Literal["any", "non_negative", "dense", "contiguous"] = "contiguous"
    """The strides it takes."""
    alignment: int = 64
    """Of the first element, in bytes: a power of two."""
    ranks: tuple[int, int] = (0, 32)
    """The fewest and the most dimensions."""
    devices: Collection[str] = ("cpu",)
    """Names of device types. Every adapter takes "cpu"."""
    capsule: Literal["legacy", "versioned"] = "legacy"
    """The newest kind of capsule that it reads."""
    takes: Literal["tensor", "capsule"] = "tensor"
    """What `wrap` is given: a DLPack producer, or a capsule."""
    unwrap_copies: bool = False
    """What `unwrap` returns is a private copy, so a write to it would be lost."""
    wrap_copies: bool = False
    """`wrap` makes a copy. If not, its first results are checked for address, dtype and shape."""

    @once
    def framework(self) -> Any:
        """The framework's module, imported on first use."""
        module = module_name(self)
        try:
            return load_framework(module)
        except ImportError as error:
            install = f"pip install {self.requirement or self.name}"
            raise ImportError(f"cannot import {module} ({error}); run: {install}") from error

    def owns(self, cls: type) -> bool:
        """Whether a class is one of the framework's tensor types.

        Parameters
        ----------
        cls : type
            It is defined in one of `packages`, or derives from a class that is.

        Examples
        --------
        >>> Adapter().owns(numpy.ndarray)
        True
        """
        return hasattr(cls, "__dlpack__")

    def guards(self, cls: type) -> Sequence[Guard]:
        """The checks that each import of a tensor must pass, in order. There may be up to 30.

        Parameters
        ----------
        cls : type
            The tensor's type. The answer is kept, so it should not refer to `cls`.

        Examples
        --------
        >>> class Lazy(Adapter):
        ...     def guards(self, cls):
        ...         return [Guard(lambda x: x.is_lazy, lambda x: x.computed(), copies=True)]
        """
        return ()

    def gradient(self, cls: type) -> Gradient | None:
        """How a tensor shows a gradient. With None, one whose `requires_grad` is True is refused.

        Parameters
        ----------
        cls : type
            As in `guards`.

        Examples
        --------
        >>> class Taped(Adapter):
        ...     def gradient(self, cls):
        ...         return Gradient(lambda x: x.tape is not None, lambda x: x.untaped())
        """
        return None

    def unwrap(self, x: Any) -> object:
        """Return `x`, or a source that describes it truly. Raise if there is none.

        Parameters
        ----------
        x : object
            One of the framework's tensors.

        Examples
        --------
        >>> class Boxed(Adapter):
        ...     def unwrap(self, x):
        ...         return x.array
        """
        return x

    def check(self, tensor: Tensor) -> None:
        """Raise a `BridgeError` for what the attributes cannot rule out. Read no elements.

        Parameters
        ----------
        tensor : Tensor
            The one that will be delivered. If that is a copy, it has no memory yet.

        Examples
        --------
        >>> class Small(Adapter):
        ...     def check(self, tensor):
        ...         if tensor.size >= 2**31:
        ...             raise LayoutError("it counts elements in 32 bits")
        """

    def wrap(self, source: Any) -> Any:
        """Make the framework's tensor: without a copy, unless `wrap_copies`.

        Parameters
        ----------
        source : Tensor or capsule
            Whichever `takes` names. It has all that the class attributes ask for.

        Examples
        --------
        >>> class Buffers(Adapter):
        ...     def wrap(self, source):
        ...         return memoryview(source)
        """
        return self.framework.from_dlpack(source)

    def current_stream(self, device: Device) -> int | None:
        """The stream on which the framework now works, as DLPack numbers them; None if unknown.

        Parameters
        ----------
        device : Device
            A GPU.

        Examples
        --------
        >>> class OnDefaultStream(Adapter):
        ...     def current_stream(self, device):
        ...         return 1
        """
        return None

    # What the built-in adapters may say besides.

    _is_target = True
    _oldest = "0"  # the oldest release that is supported. It never rises.
    # Any but "share" says that it adds a True up as its byte, so that must be 1. See `Target`.
    _unclean_bools: Literal["share", "copy", "refuse"] = "share"
    _alignments: Iterable[tuple[str, int]] = ()  # dtypes that need more than `alignment`
    _sparse_packages: Collection[str] = ()  # other packages whose sparse arrays are its own
    _drops_early = False  # as in `Target`
    _orders_exports, _exports_finished, _orders_imports = True, False, False  # as in `Streams`

    @once
    def _is_for_rocm(self) -> bool:
        """Such a build says "cuda" for AMD's GPUs."""
        return False

    @once
    def _worker(self) -> Worker | None:
        """Its means to allocate, copy, cast and move device memory."""
        return None

    def _stream_keeper(self, device: Device) -> object:
        """As in `Streams`."""
        return None

    def _device_named(self, name: str) -> object:
        """What it means by a device's name."""
        kind, colon, number = device_names.from_string(name).partition(":")
        return f"rocm{colon}{number}" if kind == "cuda" and self._is_for_rocm else name

    def _current_device(self, device_type: int) -> Callable[[], int]:
        """Gives the device that it then means by a name with no number. Each call asks that."""
        return backend_for(device_type).current_device()

    @once
    def _gpus_seen(self) -> int:
        """A build for the CPU sees no GPU, and may crash if it is given the memory of one."""
        return sys.maxsize

    def _as_source(self, cls: type) -> Source:
        source = source_for(cls, self._if_overridden(self.unwrap))
        # An exchange table skips the checks that the type's own `__dlpack__` makes.
        return source._replace(table=None) if hasattr(cls, "__dlpack__") else source

    def _unstrided_operations(self, cls: type) -> Operations | None:
        """For a class of sparse or ragged tensors, which it need not `own`. None for any other."""
        return None

    def _as_target(self, target: Target) -> Target:
        """Adds what only the imported framework can tell to what the class attributes say."""
        return target

    def _target_on(self, device: object) -> tuple[Target, Device | None]:
        """The target for the caller's `device`, and where the memory must be brought for it."""
        return self._target[0], None if device is None else parse_device(device)

    def _variant_of(self, cls: type, *, is_instance: bool) -> str | None:
        """What a type or its instance stands for as a target, if that is not the usual tensor."""
        return None

    def _target_for(self, target: Target, options: Options, order: object) -> Target:
        """The target for a call with these options, whose result must have `order`."""
        return target

    def _check_support(self, tensor: Tensor, stream: object) -> None:
        """Raises for a device that this build lacks, or a dtype that it takes only on the host."""
        if tensor._on_host:
            return
        device, dtype = tensor.device, tensor.dtype
        if device.type in GPUS and device.id >= (count := self._gpus_seen):
            raise DeviceError(f"this {type(self).__name__} sees {count} GPUs, so not {device}")
        if dtype in self._target[0].fallback.host_only:
            raise DTypeError(f'{self.name} takes {dtype} only from the host; pass device="cpu"')

    # The records that the rest of the library reads, made from all of the above.

    def _declared(self, cls: type) -> tuple[Source, list[Guard]]:
        """How to import `cls`, and all of its guards."""
        if operations := self._unstrided_operations(cls):
            return unstrided.declared(operations)
        guards, gradient = self.guards(cls), self.gradient(cls)
        if not (isinstance(guards, Sequence) and all(isinstance(g, Guard) for g in guards)):
            raise TypeError(f"{self.name}: guards must return a list of Guards, not {guards!r}")
        if len(guards) > MOST_GUARDS:
            raise ValueError(f"{self.name}: a type has at most {MOST_GUARDS} guards")
        if not isinstance(gradient, Gradient | None):
            raise TypeError(f"{self.name}: gradient must return a Gradient, not {gradient!r}")
        source = self._as_source(cls)._replace(immutable=self.immutable)
        first: list[Guard] = []
        if gradient:
            source, first = gradient._applied(source)
        elif self._is_target and type(self)._as_source is Adapter._as_source:  # a third party
            source, first = with_guessed_gradient(cls, source)
        return source, [*first, *guards]

    @once
    def _target(self) -> tuple[Target, _native.Target]:
        self.framework  # noqa: B018 - a missing framework is the first thing to report
        legacy = self.capsule == "legacy"
        unprotected = None
        if not (self.immutable or self.wrap_copies) and (legacy or not self.honours_read_only):
            fault = "cannot be told so by a legacy capsule"
            unprotected = (
                f"the memory is read-only and {self.name} "
                f"{fault if self.honours_read_only else 'would write through it'} "
                "(assume_no_writes=True shares it anyway)"
            )
        target = Target(
            self.name,
            _DELIVERIES[self.takes],
            legacy,
            unprotected,
            self.wrap,
            dtypes=frozenset(map(DType, self.dtypes)),
            layouts=self.layouts,
            alignment=self.alignment,
            alignments=dict(self._alignments),
            ranks=self.ranks,
            devices=frozenset([CPU_TYPE, *(types_by_name()[name] for name in self.devices)]),
            orders_itself=self.takes == "tensor",
            immutable=self.immutable and not self.wrap_copies,
            unclean_bools=self._unclean_bools,
            drops_early=self._drops_early,
            check=self._if_overridden(self.check),
            check_support=self._check_support,
            copies=self.wrap_copies,
        )
        with self._blaming_old_release():
            target = self._as_target(target)
        if self._outdated:
            target = target.wrapping(self._blaming_old_release()(operator.call))
        return target, target.compiled()

    @once
    def _wrap_check(self) -> WrapCheck | None:
        if self.wrap_copies or type(self).__module__.startswith(f"{__package__}."):  # a built-in
            return None
        return WrapCheck(self.name, "its adapter should set wrap_copies = True")

    @once
    def _streams_record(self) -> Streams:
        current = self._if_overridden(self.current_stream) or UNKNOWN.current
        orders = self._orders_exports, self._exports_finished, self._orders_imports
        return Streams(current, self._stream_keeper, *orders, adapter=self)

    @once
    def _release(self) -> Release:
        return parse_release(getattr(self.framework, "__version__", ""))

    @once
    def _outdated(self) -> str:
        """What to add to a failure, if the release is older than any that is supported."""
        if self._oldest == Adapter._oldest or self._release >= parse_release(self._oldest):
            return ""
        return (
            f"; this is {self.name} {self.framework.__version__}, and the oldest supported release "
            f"is {self._oldest}, so upgrade it"
        )

    @contextmanager
    def _blaming_old_release(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, BridgeError | MemoryError) or not self._outdated:
                raise
            cause = str(error).partition("\n")[0]
            raise BridgeError(f"{type(error).__name__}: {cause}{self._outdated}") from error

    @staticmethod
    def _if_overridden(method: Callable[..., Any]) -> Callable[..., Any] | None:
        defaults = Adapter.unwrap, Adapter.check, Adapter.current_stream
        return None if getattr(method, "__func__", None) in defaults else method


def module_name(adapter: Adapter) -> str:
    return adapter.module or adapter.name


def package_names(adapter: Adapter) -> Collection[str]:
    return adapter.packages or (module_name(adapter).partition(".")[0],)


def validate(adapter: Adapter) -> None:
    """Catch a mistyped attribute at registration, not in the middle of a conversion."""
    if not isinstance(getattr(adapter, "name", None), str) or not adapter.name:
        raise ValueError(f"{type(adapter).__name__} needs a name")
    choices: dict[str, Collection[str]] = {
        "layouts": ("any", "non_negative", "dense", "contiguous"),
        "takes": _DELIVERIES,
        "capsule": ("legacy", "versioned"),
    }
    for attribute, allowed in choices.items():
        if (value := getattr(adapter, attribute)) not in allowed:
            raise ValueError(f"{adapter.name}: {attribute} is {value!r}; use one of {[*allowed]}")
    if not 1 <= adapter.alignment < 2**32 or adapter.alignment & (adapter.alignment - 1):
        raise ValueError(f"{adapter.name}: alignment {adapter.alignment} is not a power of two")
    if unknown := set(adapter.devices) - set(types_by_name()):
        raise ValueError(f"{adapter.name}: unknown devices {sorted(unknown)}")
    dtypes = [*map(DType, adapter.dtypes)]
    if any(dtype.padded for dtype in dtypes) and adapter.capsule == "legacy":
        raise ValueError(f"{adapter.name}: a legacy capsule cannot carry a padded dtype")
