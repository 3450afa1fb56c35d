"""Nested containers: what is a leaf, and how a node is taken apart, rebuilt and named."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dlpack_bridge._trees import forms, nodes
from dlpack_bridge._trees.forms import is_tensor, map_tensors

__all__ = ["TreeDef", "flatten", "is_container", "is_tensor", "map_tensors", "tensors_in"]


class TreeDef(NamedTuple):
    form: Any

    def unflatten(self, tensors: Sequence[Any]) -> Any:
        return forms.rebuilt(self.form, tensors)


def flatten(tree: object) -> tuple[list[Any], TreeDef]:
    walk = forms.Walk()
    treedef = TreeDef(walk.form(tree))
    return walk.tensors, treedef


def tensors_in(tree: object) -> list[Any]:
    return flatten(tree)[0]


def is_container(x: object) -> bool:
    return not is_tensor(x) and nodes.kind_of(x) is not None
