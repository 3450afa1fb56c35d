"""One call's arguments, sorted into the caller's tensors, constants and a form."""

import operator
from typing import Any

import numpy as np

from dlpack_bridge import _native
from dlpack_bridge._trees import nodes, registries
from dlpack_bridge._trees.leaves import ATOMS
from dlpack_bridge._wrap.forms import NUMBERS, Branch, Fixed, Form, Walk, is_tensor, path_to


def _whole(by_position: tuple[Form, ...], by_name: dict[str, Form]) -> Branch:
    positions = Branch(tuple, tuple(range(len(by_position))), by_position)
    return Branch(tuple, (0, 1), (positions, Branch(dict, tuple(by_name), (*by_name.values(),))))


# The forms of calls that pass nothing but their tensors, by their count.
_FLAT = [_whole(tuple(range(count)), {}) for count in range(16)]


def is_flat(whole: Any, count: int) -> bool:
    return count < len(_FLAT) and whole is _FLAT[count]


def _is_incidental(x: Any) -> bool:
    """A NumPy scalar or a random key of JAX, which does not show who the caller is."""
    return isinstance(x, np.generic) or type(x).__name__ == "PRNGKeyArray"


class Arguments(Walk):
    """`tensors` are of the caller's framework, and `constants` of others.

    The form indexes the list `tensors + constants[::-1]`. `traced` says which positions and
    keywords a compiled function takes as data: the numbers in those are constants too.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], traced: Any = None) -> None:
        super().__init__()
        self.given = args, kwargs
        self.constants: list[Any] = []
        self.adapter: Any = None  # the caller's
        self._indices: dict[int, int] = {}
        self._traced, self._is_data = traced, False
        by_position = self._forms(enumerate(args))
        if not kwargs and len(args) < len(_FLAT) and by_position == tuple(range(len(args))):
            self.whole = _FLAT[len(args)]
        else:
            self.whole = _whole(
                by_position, dict(zip(kwargs, self._forms(kwargs.items()), strict=True))
            )

    def _forms(self, pairs: Any) -> tuple[Form, ...]:
        forms = []
        for key, value in pairs:
            if self._traced:
                self._is_data = self._traced(key)
                self.keeps_containers = not self._is_data
            forms.append(self.form(value))
        return tuple(forms)

    def index(self, leaf: Any) -> int | None:
        if type(leaf) in ATOMS:
            return self._constant(leaf) if self._is_data and type(leaf) in NUMBERS else None
        if (index := self._indices.get(id(leaf))) is not None:
            return index  # tied tensors stay tied
        if not is_tensor(leaf):
            return None
        adapter = _native.dispatch_entry(leaf).adapter
        if not self.tensors and not _is_incidental(leaf):
            self.adapter = adapter
        elif not self.tensors or adapter is not self.adapter:
            index = self._indices[id(leaf)] = self._constant(leaf)
            return index
        index = self._indices[id(leaf)] = len(self.tensors)
        self.tensors.append(leaf)
        return index

    def _constant(self, leaf: object) -> int:
        self.constants.append(leaf)
        return -len(self.constants)

    def maker(self, node: nodes.Node) -> object:
        """A compiled function's containers are JAX's, which it can describe without holding one."""
        if self._is_data:
            children, structure, *_ = registries.by_jax(node.container)
            ours = [child for _, child in node.pairs()]
            if len(ours) == len(children) and all(map(operator.is_, ours, children)):
                return structure
        return super().maker(node)


def where(index: int, whole: Any) -> str:
    """Which argument has the tensor of this index, such as `'state'['x']`."""
    for group in whole.children:
        for key, form in zip(group.keys, group.children, strict=True):
            if type(form) is not Fixed and (path := path_to(index, form)) is not None:
                return f"argument {key!r}{path}"
    return "argument"
