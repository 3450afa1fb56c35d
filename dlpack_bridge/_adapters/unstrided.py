"""The one rule for a sparse, ragged or quantized tensor, which DLPack cannot describe.

It passes unchanged to its own framework, and every import of it is refused. An adapter says which
tensors those are, by `Operations.unstrided`.
"""

import sys
from typing import Any, NoReturn

from dlpack_bridge import _native
from dlpack_bridge._adapters.guards import Guard
from dlpack_bridge._adapters.operations import Operations, Unstrided
from dlpack_bridge._adapters.source import Source
from dlpack_bridge._model.errors import BridgeError


def derives_from(cls: type, module: str, *names: str) -> bool:
    """The module is not imported for this: if it has an instance, it is imported already."""
    bases = (getattr(sys.modules.get(module), name, None) for name in names)
    return any(isinstance(base, type) and issubclass(cls, base) for base in bases)


def unstrided(x: object) -> Unstrided | None:
    return _native.dispatch_entry(x).source.operations.unstrided(x)


def name_of(x: object) -> str:
    """Such as "scipy csr_array", as several libraries call theirs Tensor or SparseTensor."""
    return f"{str(type(x).__module__).partition('.')[0]} {type(x).__name__}"


def refusal(x: object, found: Unstrided, error: type[BridgeError] = BridgeError) -> BridgeError:
    return error(
        f"this {name_of(x)} has no strided memory to share: it is {found.kind}; pass {found.cure}"
    )


def _refuse(x: Any) -> NoReturn:
    found = unstrided(x)
    assert found
    raise refusal(x, found)


def declared(operations: Operations) -> tuple[Source, list[Guard]]:
    """How to import a class that has only such tensors, and its guards."""
    source = Source(
        operations=operations._replace(has_state=lambda x: True),
        device_as_target=operations.device_of,
    )
    return source, [Guard(lambda x: True, _refuse, when="before")]
