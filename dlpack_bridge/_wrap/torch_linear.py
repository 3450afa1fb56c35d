"""The derivatives of one run of a PyTorch function, from autograd's graph. Loaded once PyTorch is.

Forward mode is the gradient of the gradient with respect to its cotangents. So it needs no second
run, and works for the layers that PyTorch's own forward mode lacks.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from dlpack_bridge._model.errors import BridgeError
from dlpack_bridge._wrap.callee import Callee, Indices, Tensors
from dlpack_bridge._wrap.torch_backward import guarded_grad
from dlpack_bridge._wrap.torch_formulas import hook_for

torch: Any = sys.modules["torch"]


def has_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Turns autograd on. XLA may call back on a thread whose program has turned it off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def recordable(x: Any) -> Any:
    return x.clone() if x.is_inference() else x


def _nodes_behind(results: Tensors) -> set[Any]:
    pending, seen = [x.grad_fn for x in results], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen


class TorchLinear:
    """`followed` are the tensors for which `results` have gradients."""

    def __init__(
        self,
        callee: Callee,
        results: Tensors,
        followed: Tensors,
        *,
        is_nested: bool,
        root: Any,
        before_use: Callable[[], None],
    ) -> None:
        """`is_nested` if its derivatives will be differentiated. `root` is the `Applied`."""
        self._callee, self._results, self._followed = callee, results, followed
        self._is_nested, self._before_use = is_nested, before_use
        self._checks = bool(root and root.is_checked)
        self._is_guarded = self._checks or bool(root and root.is_keyed)
        self._transposes: dict[Indices, tuple[Tensors, Tensors]] = {}

    def pull(self, given: Indices, cotangents: Tensors, /) -> list[Any]:
        self._before_use()
        return self._gradients([self._results[at] for at in given], self._followed, cotangents)

    def push(self, given: Indices, tangents: Tensors, /) -> list[Any]:
        if given not in self._transposes:
            # Any values would do, but zeros would hide a backward pass that leaves autograd.
            with recording():
                seeds = [_uneven(self._results[at]).requires_grad_() for at in given]
                self._transposes[given] = seeds, self.pull(given, seeds)
        seeds, gradients = self._transposes[given]  # type: ignore[assignment]
        return self._gradients(gradients, seeds, tangents)

    @recording()
    def _gradients(self, outputs: Tensors, inputs: Tensors, cotangents: Tensors) -> list[Any]:
        pairs = [pair for pair in zip(outputs, cotangents, strict=True) if has_gradient(pair[0])]
        outputs, seeds = [x for x, _ in pairs], [recordable(seed).to(x.dtype) for x, seed in pairs]
        is_nested = self._is_nested or any(map(has_gradient, seeds))
        gradients = [None] * len(inputs)
        if pairs:
            keywords = {"retain_graph": True, "create_graph": is_nested, "allow_unused": True}
            with self._differentiable(outputs) if is_nested else contextlib.nullcontext():
                if self._is_guarded:
                    callee, checks = self._callee, self._checks
                    gradients = guarded_grad(callee, outputs, inputs, seeds, checks, **keywords)
                else:
                    gradients = torch.autograd.grad(outputs, inputs, seeds, **keywords)
        found = zip(gradients, inputs, strict=True)
        return [torch.zeros_like(x) if each is None else each.to_dense() for each, x in found]

    @contextlib.contextmanager
    def _differentiable(self, outputs: Tensors) -> Iterator[None]:
        """For a backward pass that is itself differentiated."""
        with contextlib.ExitStack() as hooks:
            for node in _nodes_behind(outputs):
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    hooks.enter_context(node.register_hook(self._refuse_if_cut))
                elif hook := hook_for(node):
                    hooks.enter_context(node.register_hook(hook))
            yield

    def _refuse_if_cut(self, gradients: Tensors, cotangents: Tensors) -> None:
        """Autograd would take the derivative of such a backward pass for zero."""
        if not any(map(has_gradient, cotangents)):
            return
        for x in gradients:
            # The error node of `once_differentiable` leads to no input, so it would never run.
            is_cut = x is not None and (
                x.grad_fn.name() == "torch::autograd::Error"
                if x.grad_fn
                else not x.requires_grad and bool(x.any())
            )
            if is_cut:
                raise BridgeError(
                    f"{self._callee.label}() uses a function that is only once differentiable, "
                    "which rules out forward mode and the second order; write its backward pass "
                    "with PyTorch's operators"
                )


def _uneven(like: Any) -> Any:
    if not isinstance(like, torch.Tensor):
        like = torch.as_tensor(like)
    steps = torch.arange(like.numel(), dtype=torch.float32, device=like.device)
    return steps.cos().to(like.dtype).reshape(like.shape)
