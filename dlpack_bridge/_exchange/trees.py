"""Converting every tensor in a nest of containers."""

from collections.abc import Callable
from typing import Any

from dlpack_bridge import _native
from dlpack_bridge._exchange import targets
from dlpack_bridge._model.errors import located, warn
from dlpack_bridge._model.layout import Order
from dlpack_bridge._trees import leaves, nodes
from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._trees.nodes import BUILT_IN, Attribute, Node
from dlpack_bridge._trees.visits import UNBUILT, Cycles, Visit

_MOST_WARNINGS = 10
_TENSOR = object()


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
    Tied tensors stay tied. A refused tensor is an error that names its path, if only mappings,
    lists and tuples lead to it; elsewhere it stays, with a `BridgeWarning`.

    >>> convert_tree({"x": [numpy.zeros(2)], "step": 3}, "torch")
    {'x': [tensor([0., 0.], dtype=torch.float64)], 'step': 3}
    """
    walk = _Walk(
        lambda: _native.need_of_convert(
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
    )
    result = walk.converted(obj)
    if walk.need is None:
        targets.resolve(to)  # a wrong name is an error, even with nothing to convert
    for message in walk.warnings:
        warn(message)
    if walk.left > _MOST_WARNINGS:
        warn(f"{walk.left - _MOST_WARNINGS} more parts of the tree stay as they are")
    return result


class _Walk:
    """Depth first and without recursion. Each distinct container and tensor is met once.

    It keeps no exception, as a traceback would lead back to it and leave the tree to the collector.
    """

    def __init__(self, find_need: Callable[[], _native.Need]) -> None:
        self._find_need = find_need  # not before the first tensor, as it imports the target
        self.need: Any = None
        self.warnings: list[str] = []
        self.left = 0  # how many parts stay as they are, though they are or may hold tensors
        self._tensor_types: set[type] = set()
        self._results: dict[int, Any] = {}  # of the tensors, by id
        self._tied: dict[Any, Any] = {}  # and by the view of memory that they are
        self._refused: set[int] = set()
        self._visits: dict[int, Visit] = {}  # by the container's id
        self._superseded: list[Visit] = []  # their children must keep their ids
        self._waiting: list[Visit] = []
        self._depth, self._depth_limit = 0, nodes.depth_limit()

    def converted(self, obj: object) -> Any:
        visit = top = Visit(BUILT_IN[list]([obj]), None, None, False)
        while True:
            if following := self._scan(visit):
                visit = following
            elif visit.parent:
                visit = self._leave(visit, visit.parent)
            else:
                break
        if self._waiting:
            Cycles(self._visits, self._rebuilt).rebuild(self._waiting)
        return self._visits[id(obj)].result if top.waits_for else top.children[0]

    def _scan(self, visit: Visit) -> Visit | None:
        """Go on through its children, until there is another visit to turn to."""
        children, results, tensor_types = visit.children, self._results, self._tensor_types
        need = self.need
        for key, child in visit.pairs:
            if type(child) not in tensor_types:
                if type(child) in ATOMS:
                    continue
                kind = BUILT_IN.get(type(child)) or self._kind_of(child, visit, key)
                if kind is not _TENSOR:
                    if kind and (following := self._enter(kind, child, visit, key)):
                        return following
                    continue
                need = self.need = need or self._find_need()
            if (identity := id(child)) in results:
                children[key] = results[identity]
            else:
                try:
                    children[key] = results[identity] = need.exchange_once(child, self._tied)
                except Exception as error:
                    if leaves.holds_no_numbers(child) or self._forgave(error, child, visit, key):
                        continue
                    raise
            visit.has_tensor = True
        return None

    def _kind_of(self, part: object, parent: Visit, key: object) -> Any:
        """A kind of node, `_TENSOR`, or None for a leaf that stays."""
        try:
            if not isinstance(part, leaves.NEVER_TENSORS):
                if leaves.has_tensor_type(part):
                    self._tensor_types.add(type(part))
                    return _TENSOR
                if leaves.has_own_protocol(part):
                    return _TENSOR
            return nodes.kind_of(part)
        except Exception as error:  # a dead weak proxy fails even isinstance
            if self._forgave(error, part, parent, key):
                return None
            raise

    def _enter(self, kind: type[Node], container: Any, parent: Visit, key: object) -> Visit | None:
        is_lenient = parent.forgives(key) or not kind.is_basic
        known = self._visits.get(id(container))
        if known and (is_lenient or not known.has_refusal):
            if not (is_lenient or known.is_lenient or known.waits_for) and known.result is UNBUILT:
                raise ValueError(f"at {parent.path_to(key)}: the container holds itself")
            self._hand_over(known, parent, key)
            return None
        if known:  # it is walked again, as what was forgiven there is not forgiven here
            self._superseded.append(known)
        if self._depth >= self._depth_limit:
            return self._abandon(parent, key, container, is_lenient)
        try:
            node = kind(container)
        except Exception as error:
            if self._forgave(error, container, parent, key, kind.is_basic):
                return None
            raise
        self._depth += 1
        visit = self._visits[id(container)] = Visit(node, parent, key, is_lenient)
        return visit

    def _leave(self, visit: Visit, parent: Visit) -> Visit:
        self._depth -= 1
        if visit.waits_for:
            self._waiting.append(visit)
        else:
            visit.result = self._rebuilt(visit)
        self._hand_over(visit, parent, visit.key)
        return parent

    def _hand_over(self, visit: Visit, parent: Visit, key: object) -> None:
        if visit.result is UNBUILT:
            parent.waits_for = parent.waits_for or []
            parent.waits_for.append((key, id(visit.node.container)))
        else:
            parent.children[key] = visit.result
        parent.has_tensor |= visit.has_tensor
        if visit.has_refusal:
            parent.has_refusal |= visit.node.is_basic and type(key) is not Attribute

    def _rebuilt(self, visit: Visit) -> Any:
        node = visit.node
        if visit.has_tensor or node.is_plain:
            try:
                return node.rebuilt(visit.children)
            except Exception as error:
                assert visit.parent
                if not self._forgave(error, node.container, visit.parent, visit.key, node.is_basic):
                    raise
                visit.has_tensor = False
        return node.container

    def _forgave(
        self, error: Exception, part: object, parent: Visit, key: object, is_basic: bool = True
    ) -> bool:
        """Note that `part` stays. Or, if the error must be raised, make it name the path."""
        if isinstance(error, MemoryError | Warning) or (is_basic and not parent.forgives(key)):
            located(error, f"at {parent.path_to(key)}")
            return False
        parent.has_refusal |= is_basic and type(key) is not Attribute
        self._note_left(part, parent, key, str(error))
        return True

    def _note_left(self, part: object, parent: Visit, key: object, cause: str) -> None:
        if id(part) not in self._refused:
            self._refused.add(id(part))
            self.left += 1
            if self.left <= _MOST_WARNINGS:
                where = f"at {parent.path_to(key)}: this {type(part).__name__}"
                self.warnings.append(f"{where} stays as it is: {cause}")

    def _abandon(self, parent: Visit, key: object, container: object, is_lenient: bool) -> Visit:
        """Too deep. The outermost lenient container stays whole, as it may have no end."""
        if not is_lenient:
            raise ValueError(f"at {parent.path_to(key)}: {nodes.too_deep()}")
        while parent.is_lenient and parent.parent:
            container = parent.result = parent.node.container
            parent.has_tensor, parent.has_refusal = False, True
            parent, key = parent.parent, parent.key
            self._depth -= 1
        self._note_left(container, parent, key, nodes.too_deep())
        return parent
