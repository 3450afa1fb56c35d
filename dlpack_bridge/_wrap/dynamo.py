"""A wrapped function under `torch.compile`, whose front end traces Python and cannot enter ours.

It sees only the functions here. They take the arguments apart into tensors, numbers and one
constant *sketch*, and put a single call into its graph.
"""

# mypy: disable-error-code="untyped-decorator"

import dataclasses
import sys
from collections import OrderedDict
from typing import Any

import numpy as np

from dlpack_bridge._adapters.torch.operations import arranged, meta_of
from dlpack_bridge._contracts.tracers import frozen, meet_described
from dlpack_bridge._wrap import torch_caller
from dlpack_bridge._wrap.call import BY_KEY

torch: Any = sys.modules["torch"]
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_objects: dict[str, Any] = {}  # all that a sketch names, for as long as a graph may
_calls: dict[object, Any] = {}
_last_results: list[Any] = [None]  # compilations take turns


@torch.compiler.assume_constant_result
def _name_of(obj: object, identity: int = 0) -> str:
    """Passing `id(obj)` as `identity` makes the compiler recompile for another object."""
    _objects[name := str(id(obj))] = obj
    return name


@torch.compiler.assume_constant_result
def _named(name: str) -> Any:
    return _objects[name]


def _is_record(obj: object) -> bool:
    return not isinstance(obj, type) and bool(_has(type(obj), "__dataclass_fields__"))


@torch.compiler.assume_constant_result
def _has(cls: type, name: str) -> bool:
    return hasattr(cls, name)


def _sketch(obj: Any, leaves: list[Any]) -> Any:
    cls = type(obj)
    if isinstance(obj, np.ndarray):  # the compiler has made a tensor of it
        leaves.append(torch.from_numpy(obj))
        return ("array", len(leaves) - 1)
    if obj is None or isinstance(obj, (bool, str)):
        return ("plain", obj)
    if isinstance(obj, (torch.Tensor, *_NUMBERS)):
        leaves.append(obj)
        return ("leaf", len(leaves) - 1)
    if isinstance(obj, dict):
        items = tuple([(_sketch(key, leaves), _sketch(obj[key], leaves)) for key in obj])
        return ("ordered" if cls is OrderedDict else "dict", items)
    if isinstance(obj, (list, tuple)):
        items = tuple([_sketch(item, leaves) for item in obj])
        if _has(cls, "_fields"):
            return ("named", items, _name_of(cls))
        return ("list" if isinstance(obj, list) else "tuple", items)
    if _is_record(obj):
        names = [field.name for field in dataclasses.fields(obj) if field.init]
        items = tuple([(name, _sketch(getattr(obj, name), leaves)) for name in names])
        return ("record", items, _name_of(cls))
    return ("object", _name_of(obj, id(obj)))


def _built(sketch: Any, leaves: Any) -> Any:
    kind, content = sketch[0], sketch[1]
    if kind == "plain":
        return content
    if kind == "leaf" or kind == "array":
        return leaves[content]
    if kind == "object":
        return _named(content)
    if kind == "record":
        return _named(sketch[2])(**{name: _built(item, leaves) for name, item in content})
    if kind == "dict" or kind == "ordered":
        pairs = [(_built(key, leaves), _built(item, leaves)) for key, item in content]
        return dict(pairs) if kind == "dict" else OrderedDict(pairs)
    items = [_built(item, leaves) for item in content]
    if kind == "named":
        return _named(sketch[2])(*items)
    return items if kind == "list" else tuple(items)


def _fixed(leaf: Any) -> Any:
    """A function of another framework takes no symbol, so each value is compiled for."""
    if isinstance(leaf, torch.SymInt | torch.SymFloat):
        return int(leaf) if isinstance(leaf, torch.SymInt) else float(leaf)
    return leaf


@torch.compiler.allow_in_graph
def _in_graph(key: str, sketch: Any, leaves: Any) -> Any:
    """It is run on fake tensors, and by some back ends on the real ones too."""
    leaves = [*map(_fixed, leaves)]
    wrapped = BY_KEY[key]
    arguments = wrapped.sorted(*_built(sketch, leaves))
    facts = [(*map(int, x.shape), x.dtype) if torch.is_tensor(x) else repr(x) for x in leaves]
    signature = key, repr(sketch), arguments.structure.places, *facts
    if signature not in _calls:
        with torch.utils._python_dispatch._disable_current_modes():
            wrapped.callee  # noqa: B018 - it may make tensors as it loads
        _calls[signature] = wrapped.crossing(arguments, torch_caller)
    crossing, applied = _calls[signature]
    results = torch_caller.call(crossing, arguments.tensors)
    if not results and torch_caller.records_gradient(arguments.tensors):
        applied.refuse_number()
    _last_results[0] = applied, len(results)
    return tuple(results)


@torch.compiler.assume_constant_result
def _sketch_of_results(key: str) -> Any:
    """For the last call: the sketch, and for each leaf (True, its index) or (False, a number)."""
    applied, count = _last_results[0]
    stand_ins, leaves = [torch.empty(0) for _ in range(count)], list[Any]()
    sketch = _sketch(applied.unflatten(stand_ins), leaves)
    places = {id(x): at for at, x in enumerate(stand_ins)}
    return sketch, tuple((id(x) in places, places.get(id(x), x)) for x in leaves)


@torch.compiler.assume_constant_result
def _terms_of(key: str, parameter: int | str) -> Any:
    inputs = BY_KEY[key].inputs
    spec = inputs and inputs.spec_of(parameter)
    return (frozen(spec), f"{inputs.where(parameter)}: ") if inputs and spec else (None, None)


def _met(key: str, parameter: Any, tree: Any, extents: dict[str, Any]) -> Any:
    terms, where = _terms_of(key, parameter)
    if terms is None:
        return tree
    leaves: list[Any] = []
    sketch = _sketch(tree, leaves)
    for at, x in enumerate(leaves):
        if isinstance(x, torch.Tensor):
            leaves[at] = meet_described(x, meta_of(x), False, arranged, terms, extents, where)
    return _built(sketch, leaves)


def _owned_by_torch(obj: Any) -> list[bool]:
    """For each tensor of a tree, whether it is PyTorch's."""
    if isinstance(obj, (torch.Tensor, np.ndarray)):
        return [isinstance(obj, torch.Tensor)]
    parts: Any = ()
    if isinstance(obj, (dict, list, tuple)):
        parts = obj.values() if isinstance(obj, dict) else obj
    elif _is_record(obj):
        parts = [getattr(obj, field.name) for field in dataclasses.fields(obj)]
    elif _has(type(obj), "__dlpack__") and "PRNGKey" not in type(obj).__name__:
        return [False]
    return [each for part in parts for each in _owned_by_torch(part)]


@torch.compiler.disable
def _outside_the_graph(wrapped: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return wrapped(args, kwargs)


@torch.compiler.disable
def _outside_the_graph_for_want_of_returns(wrapped: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under `fullgraph=True`, the compiler's error gives this name."""
    return wrapped(args, kwargs)


def call_while_compiling(key: str, wrapped: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    owners = _owned_by_torch((args, kwargs))
    is_at_home = wrapped.name == "torch"
    if not (torch.compiler.is_dynamo_compiling() and owners and owners[0]):
        return _outside_the_graph(wrapped, args, kwargs)
    if is_at_home and not all(owners):
        return _outside_the_graph(wrapped, args, kwargs)
    if not (is_at_home or wrapped.knows_shapes):
        return _outside_the_graph_for_want_of_returns(wrapped, args, kwargs)
    if is_at_home:
        extents: dict[str, Any] = {}
        args = [_met(key, at, tree, extents) for at, tree in enumerate(args)]
        kwargs = {name: _met(key, name, tree, extents) for name, tree in kwargs.items()}
        return wrapped.function(*args, **kwargs)
    leaves: list[Any] = []
    sketch = _sketch((args, kwargs), leaves)
    results = _in_graph(key, sketch, leaves)
    sketch, places = _sketch_of_results(key)
    return _built(sketch, [results[at] if is_result else at for is_result, at in places])
