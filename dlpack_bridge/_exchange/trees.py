"""Converting every tensor in a nest of containers."""

import copy as copying
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeAlias

from dlpack_bridge import _native
from dlpack_bridge._adapters import registry
from dlpack_bridge._model.errors import located

_PROTOCOLS = (
    "__dlpack__",
    "__dlpack_c_exchange_api__",
    "__array_interface__",
    "__cuda_array_interface__",
)

_CONTAINERS = (Mapping, list, tuple)
_Pairs: TypeAlias = Iterable[tuple[Any, Any]]


def convert_tree(
    obj: Any,
    to: str | ModuleType,
    /,
    *,
    device: str | tuple[int, int] | None = None,
    copy: bool | None = None,
    stream: object = None,
    assume_no_writes: bool = False,
) -> Any:
    """`convert` every tensor in nested dicts, lists and tuples, such as a batch or a state dict.

    Containers keep their types, and other leaves (numbers, text, plain buffers, None) stay as they
    are. A tensor that appears twice is converted once. An error names the path to its leaf.

    >>> convert_tree({"x": [numpy.zeros(2)], "step": 3}, "torch")
    {'x': [tensor([0., 0.], dtype=torch.float64)], 'step': 3}
    """
    keywords = {"device": device, "copy": copy, "stream": stream}
    walk = _Walk(lambda: _native.need_of_convert(to, **keywords, assume_no_writes=assume_no_writes))
    result = walk.children([(None, obj)], ())[None]
    if not walk.results:
        registry.for_target(to)  # a wrong name is an error, even with nothing to convert
    return result


def _path(keys: tuple[object, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in keys[1:])


class _Walk:
    def __init__(self, find_need: Callable[[], _native.Need]) -> None:
        self._find_need = find_need
        self._tensor_types: set[type] = set()
        self.results: dict[int, Any] = {}
        self._held: list[object] = []  # a leaf that was made on the fly must keep its id
        self._ancestors: set[int] = set()

    def _convert(self, leaf: object) -> Any:
        """The first tensor finds the need, whose own method then takes the place of this one."""
        self._convert = self._find_need().exchange  # type: ignore[method-assign, assignment]
        return self._convert(leaf)

    def children(self, pairs: _Pairs, keys: tuple[object, ...]) -> dict[Any, Any]:
        children, results, tensor_types = {}, self.results, self._tensor_types
        for key, child in pairs:
            if type(child) not in tensor_types and not self._is_tensor(child):
                is_container = isinstance(child, _CONTAINERS)
                children[key] = self._container(child, (*keys, key)) if is_container else child
            elif (identity := id(child)) in results:
                children[key] = results[identity]
            else:
                try:
                    children[key] = results[identity] = self._convert(child)
                except Exception as error:
                    located(error, f"at {_path((*keys, key))}")
                    raise
        return children

    def _is_tensor(self, leaf: object) -> bool:
        # Text is left alone, even as bytes or as NumPy's string scalars.
        if isinstance(leaf, (str, bytes, *_CONTAINERS)):
            return False
        cls = type(leaf)
        is_known = cls is _native.Capsule or _native.route_of(leaf).adapter is not None
        if is_known or any(hasattr(cls, name) for name in _PROTOCOLS):
            self._tensor_types.add(cls)
            return True
        own = {} if isinstance(leaf, type) else getattr(leaf, "__dict__", {})
        return any(name in own for name in _PROTOCOLS)

    def _container(self, node: Any, keys: tuple[object, ...]) -> Any:
        if id(node) in self._ancestors:
            raise ValueError(f"at {_path(keys)}: the container holds itself")
        pairs: _Pairs = node.items() if isinstance(node, Mapping) else enumerate(node)
        if type(node) not in (dict, list, tuple):
            self._held.append(pairs := list(pairs))
        self._ancestors.add(id(node))
        children = self.children(pairs, keys)
        self._ancestors.remove(id(node))
        return _rebuilt(node, children)


def _rebuilt(node: Any, children: dict[Any, Any]) -> Any:
    if type(node) is dict:
        return children
    if isinstance(node, dict | list):
        twin = copying.copy(node)  # keeps a default factory, or a state dict's metadata
        for key, child in children.items():
            twin[key] = child
        return twin
    if isinstance(node, Mapping):
        try:
            return type(node)(children)  # type: ignore[call-arg]
        except TypeError:
            return children
    return getattr(type(node), "_make", type(node))(list(children.values()))
