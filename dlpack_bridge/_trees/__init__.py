"""The one walker of nested containers: flatten, unflatten and paths."""

from dlpack_bridge._trees.leaves import is_tensor
from dlpack_bridge._trees.nodes import is_container
from dlpack_bridge._trees.treedef import TreeDef, flatten, map_tensors, tensors_in

__all__ = ["TreeDef", "flatten", "is_container", "is_tensor", "map_tensors", "tensors_in"]
