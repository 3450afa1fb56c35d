"""A wrapped function under `torch.compile`. Loaded once the compiler is.

Only tensors and plain values can be the inputs and outputs of a graph's node. So the code that
Dynamo traces here packs the arguments into those, and unpacks the results. Packing decides nothing
about what a tensor is or where it goes: the ordinary code does, on the unpacked arguments. Whatever
would not arrive as it left breaks the graph.
"""

# mypy: disable-error-code="untyped-decorator"

import argparse
import collections
import functools
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._adapters.torch.private import Private
from dlpack_bridge._contracts.compiling import Decision, in_graph, meet_in_graph, outside_graph
from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._trees import is_container, is_tensor, tensors_in
from dlpack_bridge._trees.nodes import slots_of
from dlpack_bridge._wrap import torch_caller
from dlpack_bridge._wrap.arguments import Arguments, is_number
from dlpack_bridge._wrap.call import BY_KEY
from dlpack_bridge._wrap.crossing import WeakConstants

torch: Any = sys.modules["torch"]
_TENSORS = (torch.Tensor, np.ndarray)  # Dynamo holds a NumPy array as a tensor
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_HOLD_NO_TENSOR = (*_PLAIN, torch.nn.Module, types.FunctionType, types.BuiltinFunctionType, Enum)
# Before 2.9, Dynamo fails on an object that is passed to a function with a constant result.
_TAKES_OBJECTS = bool(torch.__version__ >= "2.9")
# Inductor 2.5 drops an operator whose results are unused, whatever it is told. 2.13 does not.
_KEEPS_EFFECTS = bool(torch.__version__ >= "2.13")
_comptime = Private.comptime  # Dynamo cannot trace a look-up in the table
_GUARDS_ATTRIBUTES = all(
    [_comptime, Private.tracker_of, Private.AttrSource, Private.length_guard, Private.install_guard]
)
_MAX_DEPTH = 16  # Dynamo recurses, and a cycle would never end
_COPY_HOOKS = "__new__", "__copy__", "__reduce__", "__reduce_ex__", "__setstate__", "__getattr__"
# Classes and other objects, by name. Dynamo reads an attribute on demand, but a dict all at once.
_objects = types.ModuleType("objects")


@torch.compiler.assume_constant_result
def _name_of(obj: object, identity: int = 0) -> str:
    """Passing `id(obj)` as `identity` makes the compiler compile again for another object."""
    name = f"at_{id(obj)}"
    if _is_immutable_tensor(obj):  # a loop may pass a new one at each step
        obj = weakref.ref(obj, lambda _: vars(_objects).pop(name, None))
    setattr(_objects, name, obj)
    return name


def _is_immutable_tensor(x: object) -> bool:
    adapter = is_tensor(x) and _native.dispatch_entry(x).adapter
    return bool(adapter and adapter.immutable)


def _named(name: str) -> Any:
    return getattr(_objects, name)


@torch.compiler.assume_constant_result
def _packing_of(cls: Any, is_traced: bool) -> tuple[str, tuple[str, ...], bool]:
    """How its instances are packed, the slots to pack, and whether to pack their `__dict__`.

    For a class that PyTorch can flatten, such as `list` and `dict`, the first item is the name of
    its registration.
    """
    has_dict = cls.__dictoffset__ != 0
    if not Private.node_registration:
        return "refused", (), False
    if registration := Private.node_registration(cls):
        # Dynamo 2.5 and 2.14 cannot read an OrderedDict's attributes, or tell whether it has any.
        is_ordered = cls is collections.OrderedDict
        if is_ordered and is_traced and not "2.6" <= torch.__version__ < "2.14":
            return "refused", (), False
        return _name_of(registration), (), is_ordered
    own = {name: value for base in cls.__mro__[-2::-1] for name, value in vars(base).items()}
    if issubclass(cls, tuple) and "_fields" in own:
        base = next(base for base in cls.__mro__ if "_fields" in vars(base))
        if cls.__new__ is base.__new__ and cls.__init__ is base.__init__:
            return "named tuple", (), has_dict
    if cls is torch.Size:
        return "size", (), False
    if issubclass(cls, (list, tuple, collections.deque, collections.UserList, Mapping)):
        return "refused", (), False
    if cls in (types.SimpleNamespace, argparse.Namespace):
        return "attributes", (), True
    if "__dataclass_fields__" not in own:
        return "object", (), False
    hooks = [own[name] for name in _COPY_HOOKS if name in own]
    caches = any(isinstance(value, functools.cached_property) for value in own.values())
    if caches or any(getattr(hook, "__module__", None) != "dataclasses" for hook in hooks):
        return "refused", (), False
    return "attributes", tuple(slots_of(cls)), has_dict


@torch.compiler.assume_constant_result
def _cannot_pack(cls: type) -> str:
    return (
        f"a {cls.__name__} cannot pass through a compiled graph as it is; use a dict or a "
        "dataclass, or register its class with torch.utils._pytree.register_pytree_node"
    )


@torch.compiler.assume_constant_result
def _holds_no_tensor(obj: object) -> bool:
    return not (is_container(obj) or is_tensor(obj))


def _guard_attribute_count(context: Any) -> None:
    """Dynamo 2.13 and 2.14 guard each attribute that is read, but not that there are no others."""
    if source := Private.tracker_of(context.get_local("obj")).source:
        attributes = Private.AttrSource(source, "__dict__")
        Private.install_guard(attributes.make_guard(Private.length_guard))


def _attribute_names(obj: Any) -> tuple[str, ...]:
    _comptime(_guard_attribute_count)  # it does nothing outside Dynamo
    return (*obj.__dict__,)


def _pack(obj: Any, leaves: list[Any], refusals: list[str], depth: int = 0) -> Any:
    """Appends to `leaves`, and returns a treedef: None for a leaf, or else tuples of strings."""
    if isinstance(obj, (*_TENSORS, *_PLAIN)):
        leaves.append(obj)
        return None
    cls = type(obj)
    packing, slots, has_dict = _packing_of(cls, torch.compiler.is_dynamo_compiling())
    if packing == "object":
        leaves.append(obj)
        return None
    if packing == "refused" or (has_dict and not _GUARDS_ATTRIBUTES):
        refusals.append(_cannot_pack(cls))
    elif depth > _MAX_DEPTH:
        refusals.append("a container holds itself, or is too deep for a compiled graph")
    if refusals:
        return None
    if packing == "attributes":
        items = []
    elif packing in ("named tuple", "size"):
        items = [*obj]
    else:
        children, context = _named(packing).flatten_fn(obj)
        items = [context, *children]
    names = tuple([name for name in slots if hasattr(obj, name)])
    if has_dict:
        names += _attribute_names(obj)
    items = [getattr(obj, name) for name in names] + items
    parts = tuple([_pack(item, leaves, refusals, depth + 1) for item in items])
    return packing, _name_of(cls), names, parts


def _unpack(treedef: Any, leaves: Iterator[Any]) -> Any:
    if treedef is None:
        return next(leaves)
    packing, cls, names, parts = treedef[0], _named(treedef[1]), treedef[2], treedef[3]
    values = [_unpack(part, leaves) for part in parts]
    items = values[len(names) :]
    if packing == "attributes":
        obj = cls.__new__(cls)  # so that `__post_init__` does not run again
    elif packing in ("named tuple", "size"):
        obj = cls(*items) if packing == "named tuple" else cls(items)
    else:
        obj = _named(packing).unflatten_fn(items[1:], items[0])
    for at, name in enumerate(names):
        object.__setattr__(obj, name, values[at])
    return obj


def _check_packed(tree: Any, tensors: list[Any]) -> tuple[Any, list[Any]]:
    """Packs a tree outside Dynamo. Raises unless that finds just `tensors`, and loses nothing."""
    leaves: list[Any] = []
    refusals: list[str] = []
    treedef = _pack(tree, leaves, refusals)
    refusals += [_cannot_pack(type(x)) for x in leaves if is_container(x)]
    if refusals:
        raise TypeError(refusals[0])
    known = {*map(id, tensors)}
    if any(is_tensor(x) and id(x) not in known for x in leaves):
        raise TypeError("a container has a tensor in an attribute that is not one of its fields")
    # Dynamo 2.5 cannot tell whether two containers are one, so any that may be one are refused.
    seen: set[object] = set()

    def visit(treedef: Any, rest: Iterator[Any]) -> tuple[int, ...]:
        if treedef is None:
            return (id(next(rest)),)
        held = tuple(each for part in treedef[3] for each in visit(part, rest))
        if known.intersection(held) and not issubclass(_named(treedef[1]), tuple):
            if (treedef, held) in seen:
                raise TypeError("one container is in two places, which a graph cannot keep")
            seen.add((treedef, held))
        return held

    visit(treedef, iter(leaves))
    return treedef, leaves


def _as_input(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf)
    return leaf if isinstance(leaf, (torch.Tensor, *_PLAIN)) else (_name_of(leaf, id(leaf)),)


def _from_input(x: Any) -> Any:
    """A function of another framework takes no symbol, so each number is compiled for."""
    for symbol, number in (torch.SymInt, int), (torch.SymFloat, float), (torch.SymBool, bool):
        if isinstance(x, symbol):
            return number(x)
    if not isinstance(x, tuple):
        return x
    found = _named(x[0])
    return found() if isinstance(found, weakref.ref) and _is_immutable_tensor(found()) else found


def _without_constants(wrapped: Any, treedef: Any, leaves: list[Any], arguments: Any) -> None:
    """Gives `arguments` a structure that holds no JAX array, as a class of the user's would."""
    stand_ins = {id(x): np.float32(0) for x in leaves if _is_immutable_tensor(x)}
    args, kwargs = _unpack(treedef, (stand_ins.get(id(x), x) for x in leaves))
    arguments.structure = Arguments(args, kwargs, wrapped.traced_arguments).structure


def _examples_from(returns: Any, structure: Any, device: Any) -> Any:
    def examples(constants: Any, given: Any) -> Any:
        tensors = [
            torch.zeros((), dtype=getattr(torch, str(dtype)), device=device).expand(shape)
            for shape, dtype, *_ in given
        ]
        args, kwargs = structure.unflatten(tensors, constants)
        return returns(*args, **kwargs)

    return examples


def _staged(wrapped: Any, arguments: Any) -> tuple[Any, Any]:
    """The crossing and the `Applied` of a node."""
    returns, tensors = wrapped.options.returns, arguments.tensors
    is_dynamic = bool(returns) and any(type(n) is not int for x in tensors for n in x.shape)
    with Private.outside_modes():
        wrapped.callee  # noqa: B018 - it may make tensors as it loads, and those must be real
    crossing, applied = wrapped.crossing(arguments, torch_caller, is_dynamic=is_dynamic)
    crossing.is_staged = applied.is_traced = True
    if is_dynamic:
        applied.examples = _examples_from(returns, applied.structure, tensors[0].device)
    if not all(map(is_number, arguments.constants)):
        crossing.constants = WeakConstants(arguments.constants, crossing.converted_constants)
    return crossing, applied


def _decide_to_call(key: str, treedef: Any, inputs: Any) -> Decision:
    """The answer is the results' treedef, and each leaf's index among the outputs, or its name."""
    wrapped, leaves = BY_KEY[key], [*map(_from_input, inputs)]
    args, kwargs = _unpack(treedef, iter(leaves))
    _check_packed((args, kwargs), tensors_in((args, kwargs)))
    for x in filter(is_tensor, leaves):
        if not (torch.is_tensor(x) or _is_immutable_tensor(x)):
            raise TypeError(f"a graph would not see a change to a {type(x).__name__}")
    arguments = wrapped.arguments_of(args, kwargs)
    if not (arguments.tensors and torch.is_tensor(arguments.tensors[0])):
        raise TypeError("the caller is not PyTorch, as the first tensor is not its own")
    if any(map(_is_immutable_tensor, leaves)):
        _without_constants(wrapped, treedef, leaves, arguments)
    crossing, applied = _staged(wrapped, arguments)
    positions = {id(x): at for at, x in enumerate(leaves)}
    used = [positions[id(x)] for x in arguments.tensors]

    def run(inputs: Any) -> Any:
        return torch_caller.call(crossing, [inputs[at] for at in used])

    outputs = run(inputs)
    if not outputs and torch_caller.records_gradient(arguments.tensors):
        applied.refuse_number()
    if not (outputs or arguments.written or _KEEPS_EFFECTS):
        raise TypeError("it returns no tensor; declare what it writes with Spec(writable=True)")
    treedef, leaves = _check_packed(applied.unflatten(outputs), outputs)
    positions = {id(x): at for at, x in enumerate(outputs)}
    sources = tuple(positions[id(x)] if id(x) in positions else _name_of(x) for x in leaves)
    return Decision(outputs, run, (treedef, sources))


def _call_other_framework(key: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str | None]:
    """The result, or a reason to break the graph."""
    leaves: list[Any] = []
    refusals: list[str] = []
    treedef = _pack((args, kwargs), leaves, refusals)
    if refusals:
        return None, refusals[0]
    if not (_TAKES_OBJECTS or all(isinstance(x, (*_TENSORS, *_PLAIN)) for x in leaves)):
        return None, "an object as an argument needs PyTorch 2.9"
    tensors = [x for x in leaves if isinstance(x, _TENSORS)]
    if tensors and isinstance(tensors[0], np.ndarray):
        return None, "the first tensor is not PyTorch's"
    inputs = [_as_input(x) for x in leaves]
    outputs, answer, error = in_graph(_decide_to_call, (key, treedef), inputs)
    if error is not None:
        return None, f"{error[0]}: {error[1]}"
    leaves = [_named(at) if isinstance(at, str) else outputs[at] for at in answer[1]]
    return _unpack(answer[0], iter(leaves)), None


def _meet_inputs(
    inputs: Any, values: list[Any], keywords: tuple[str, ...], copies: list[Any]
) -> str | None:
    """Changes a PyTorch function's arguments in place, or returns a reason to break the graph.

    Each container that it makes is added to `copies`, with its treedef and its leaves.
    """
    refusals: list[str] = []
    groups: list[list[Any]] = [[] for _ in values]
    treedefs = [_pack(value, groups[at], refusals) for at, value in enumerate(values)]
    if refusals:
        return refusals[0]
    for leaves in groups:
        for x in leaves:
            if isinstance(x, np.ndarray):
                return "a NumPy array must be converted for the function"
            if isinstance(x, (torch.Tensor, *_HOLD_NO_TENSOR)):
                continue
            if not (_TAKES_OBJECTS and _holds_no_tensor(x)):
                return _cannot_pack(type(x))  # type: ignore[no-any-return]
    if inputs is None:
        return None
    changed, reason = meet_in_graph(inputs.key, keywords, groups)
    for at in range(len(values)):
        if at in changed:
            values[at] = _unpack(treedefs[at], iter(groups[at]))
            if treedefs[at] is not None:
                copies.append((values[at], treedefs[at], groups[at]))
    return reason  # type: ignore[no-any-return]


def _refuse_lost_changes(copies: list[Any], result: Any) -> None:
    """Dynamo answers an exception by running the call as usual, where a change is passed on."""
    returned = [result, *result] if isinstance(result, (tuple, list)) else [result]
    for container, treedef, before in copies:
        after: list[Any] = []
        is_same = _pack(container, after, []) == treedef and all(
            [x is y or (isinstance(x, _PLAIN) and x == y) for x, y in zip(before, after)]  # noqa: B905, C419
        )
        if not (is_same or any([x is container for x in returned])):  # noqa: C419
            raise BridgeError("the function changed the copy of a container. Return the container")


@torch.compiler.assume_constant_result
def _reason_to_stay_outside(key: str) -> str | None:
    wrapped = BY_KEY[key]
    if wrapped.name == "torch" and (wrapped.options.device is not None or wrapped.options.vjp):
        return "a PyTorch function that is wrapped with device= or vjp= is not traced"
    if not wrapped.knows_shapes:
        return f"outside_the_graph_for_want_of_returns: give wrap returns= for {wrapped.label}()"
    return None


def call_while_compiling(key: str, wrapped: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A PyTorch function is traced like any other. One of another framework becomes one node."""
    is_traced = torch.compiler.is_dynamo_compiling()  # not if it has given up on this frame
    reason = _reason_to_stay_outside(key) if is_traced else "not compiling"
    if reason is None and wrapped.name == "torch":
        values, keywords = [*args, *kwargs.values()], tuple(kwargs.keys())
        copies: list[Any] = []
        reason = _meet_inputs(wrapped.inputs, values, keywords, copies)
        if reason is None:
            named = {name: values[len(args) + at] for at, name in enumerate(keywords)}
            result = wrapped.function(*values[: len(args)], **named)
            _refuse_lost_changes(copies, result)
            return result
    elif reason is None:
        result, reason = _call_other_framework(key, args, kwargs)
        if reason is None:
            return result
    return outside_graph(reason, wrapped, args, kwargs)
