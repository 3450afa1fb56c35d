"""Converting every tensor in a nest of containers."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._convert import targets, tree_casts
from dlpack_bridge._convert.requirements import Requirements
from dlpack_bridge._model.errors import located
from dlpack_bridge._model.layout import Order
from dlpack_bridge._trees import leaves, nodes
from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._trees.nodes import BUILT_IN, Node
from dlpack_bridge._trees.visits import Cycles, Visit

_TENSOR = object()

_Converter: TypeAlias = Requirements | tree_casts.Casts


def convert_tree(
    obj: Any,
    /,
    to: object,
    *,
    device: object = None,
    copy: bool | None = None,
    stream: object = None,
    assume_no_writes: bool = False,
    dtype: object = None,
    narrow: bool = False,
    order: Order | None = None,
    detach: bool = False,
) -> Any:
    """`convert` every tensor in nested containers, such as a batch, a state dict or a model.

    It walks mappings, lists, tuples, deques, dataclasses, attrs classes, namespaces and the nodes
    registered with PyTorch or JAX. They keep their types and attributes, and `obj` is not changed.
    Other leaves (numbers, text, arrays of text or dates, plain buffers, None) stay as they are.
    Tied tensors stay tied, and cycles are rebuilt. An error names the path of what was refused.

    `dtype` casts the leaves of its own kind (float, integer or complex), and a bare tensor always.
    A mapping such as `{"uint8": "float32"}` names the casts instead.

    >>> convert_tree({"x": [numpy.zeros(2)], "step": 3}, "torch")
    {'x': [tensor([0., 0.], dtype=torch.float64)], 'step': 3}
    """
    rule = None if dtype is None else tree_casts.rule_for(dtype)

    def requirements_for(dtype: object) -> Requirements:
        return _native.requirements_of_convert(
            to,
            device=device,
            copy=copy,
            stream=stream,
            assume_no_writes=assume_no_writes,
            dtype=dtype,
            narrow=narrow,
            order=order,
            detach=detach,
        )

    def find_converter() -> _Converter:
        if rule is None or (not isinstance(dtype, Mapping) and leaves.is_tensor(obj)):
            return requirements_for(dtype)
        return tree_casts.Casts(rule, requirements_for)

    walk = _Walk(find_converter)
    result = walk.converted(obj)
    if walk.converter is None:
        targets.resolve(to)  # a wrong name is an error, even with nothing to convert
    return result


class _Walk:
    """Depth first and without recursion. Each distinct container and tensor is met once."""

    def __init__(self, find_converter: Callable[[], _Converter]) -> None:
        self._find_converter = find_converter  # not before the first tensor: it imports the target
        self.converter: Any = None
        self._tensor_types: set[type] = set()
        self._results: dict[int, Any] = {}  # of the tensors, by id
        self._tied: dict[Any, Any] = {}  # and by the view of memory that they are
        self._visits: dict[int, Visit] = {}  # by the container's id
        self._depth_limit = nodes.depth_limit()

    def converted(self, obj: object) -> Any:
        visit = top = Visit(BUILT_IN[list]([obj]), None, None)
        waiting = []
        while True:
            if child := self._scan(visit):
                visit = child
                continue
            if visit.waits_for:
                waiting.append(visit)
            else:
                visit.build()
            if visit.parent is None:
                break
            visit.parent.take(visit.key, visit)
            visit = visit.parent
        if waiting:
            Cycles(self._visits).rebuild(waiting)
        return top.result[0]

    def _scan(self, visit: Visit) -> Visit | None:
        """Go on through its children, until one is a container that has not been met."""
        children, results, tensor_types = visit.children, self._results, self._tensor_types
        converter = self.converter
        for key, child in visit.pairs:
            if type(child) not in tensor_types:
                if type(child) in ATOMS:
                    continue
                if known := self._visits.get(id(child)):
                    visit.take(key, known)
                    continue
                try:
                    kind = BUILT_IN.get(type(child)) or self._kind_of(child)
                    if kind is None:
                        continue
                    if kind is not _TENSOR:
                        return self._enter(kind(child), visit, key)
                except Exception as error:
                    located(error, f"at {visit.path_to(key)}")
                    raise
                converter = self.converter = converter or self._find_converter()
            if (identity := id(child)) in results:
                children[key] = results[identity]
            else:
                try:
                    children[key] = results[identity] = converter.convert_once(child, self._tied)
                except Exception as error:
                    if leaves.holds_no_numbers(child):
                        continue
                    located(error, f"at {visit.path_to(key)}")
                    raise
            visit.has_tensor = True
        return None

    def _kind_of(self, part: object) -> Any:
        """A kind of node, `_TENSOR`, or None for a leaf that stays."""
        if not leaves.is_tensor(part):
            return nodes.kind_of(part)
        if leaves.has_tensor_type(part):
            self._tensor_types.add(type(part))
        return _TENSOR

    def _enter(self, node: Node, parent: Visit, key: object) -> Visit:
        if parent.depth >= self._depth_limit:
            raise ValueError(nodes.too_deep())
        visit = self._visits[id(node.container)] = Visit(node, parent, key)
        return visit
