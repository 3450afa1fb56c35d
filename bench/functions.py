"""`wrap` beside the glue that people write by hand. Run: python -m bench.functions"""

import gc
import resource
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import dlpack_bridge as db
from bench._timing import Targets, machine, median_ratio, seconds_by_round

SMALL = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)
LARGE_BYTES, STEPS, MOST_GROWTH = 64 * 2**20, 10_000, 2 * 2**20


def in_torch(x: Any) -> Any:
    return torch.sin(x)


@jax.jit
def in_jax(x: Any) -> Any:
    return jnp.sin(x)


def by_pure_callback(x: Any) -> Any:
    def callback(x: Any) -> Any:
        return in_torch(torch.from_numpy(np.array(x))).numpy()

    return jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


class ByVjp(torch.autograd.Function):
    """As it is usually written."""

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        y, context.pull = jax.vjp(in_jax, jnp.from_dlpack(x.detach()))
        return torch.from_dlpack(y)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return torch.from_dlpack(context.pull(jnp.from_dlpack(gradient.contiguous()))[0])


_jitted_pull = jax.jit(lambda x, gradient: jax.vjp(in_jax, x)[1](gradient)[0])


class ByJittedVjp(torch.autograd.Function):
    """At its best: both passes are compiled, and the input is converted once."""

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        context.x = jnp.from_dlpack(x.detach())
        return torch.from_dlpack(in_jax(context.x))

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return torch.from_dlpack(_jitted_pull(context.x, jnp.from_dlpack(gradient.contiguous())))


def under_jit(function: Callable[..., Any], values: Any = SMALL) -> Callable[[], Any]:
    jitted, x = jax.jit(function), jnp.asarray(values)
    return lambda: jitted(x).block_until_ready()


def both_passes(function: Callable[..., Any]) -> Callable[[], Any]:
    x, gradient = torch.tensor(SMALL, requires_grad=True), torch.ones(SMALL.shape)
    return lambda: torch.autograd.grad(function(x), x, gradient)[0]


def batch_of_sines() -> tuple[Callable[[], Any], Callable[[], Any]]:
    def by_callback(x: Any) -> Any:
        return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")

    ours = db.wrap(np.sin, "numpy", returns=lambda x: x, batched=True)
    values = np.linspace(0, 1, 10_000, dtype=np.float32)
    return under_jit(jax.vmap(ours), values), under_jit(jax.vmap(by_callback), values)


def transformer_gradient(width: int, length: int) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Of two layers, on 8 sequences. Each call returns the gradient of the first weight."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2), torch.randn(8, length, width)
    weights = dict(model.named_parameters())
    f = db.wrap(lambda w, x: torch.func.functional_call(model, w, x).sin().mean(), "torch")
    gradient, given = jax.jit(jax.grad(f)), db.convert_tree((weights, x), "jax", detach=True)
    first = next(iter(weights))
    return (
        lambda: jax.block_until_ready(gradient(*given))[first],
        lambda: torch.autograd.grad(model(x).sin().mean(), [*weights.values()])[0],
    )


def compare(targets: Targets) -> None:
    from_jax, from_torch = db.wrap(in_torch, "torch"), db.wrap(in_jax, "jax")
    trusted = db.wrap(in_torch, "torch", assume_pure=True)
    in_numpy, x = db.wrap(np.sin, "numpy"), torch.tensor(SMALL)
    rows: list[tuple[str, Any, Any, float | None]] = [
        ("torch under jax.jit; pure_callback", *map(under_jit, (from_jax, by_pure_callback)), 0.4),
        ("the same with assume_pure", *map(under_jit, (trusted, by_pure_callback)), 0.2),
        ("batched vmap; pure_callback", *batch_of_sines(), 1),
        ("transformer of width 128; torch", *transformer_gradient(128, 64), 2),
        ("of width 64", *transformer_gradient(64, 32), 2),
        ("of width 32", *transformer_gradient(32, 8), None),
        ("jitted jax from torch; jax.vjp", *map(both_passes, (from_torch, ByVjp.apply)), 1),
        ("the same; a jitted vjp", *map(both_passes, (from_torch, ByJittedVjp.apply)), 1),
        (
            "numpy from torch; from_numpy",
            lambda: in_numpy(x),
            lambda: torch.from_numpy(np.sin(x.numpy())),
            2,
        ),
    ]
    print(f"{'call; peer':38} {'ours, us':>9} {'peer, us':>9} {'ratio':>6} {'target':>7}")
    for label, ours, peer, most in rows:
        np.testing.assert_allclose(ours(), peer(), 1e-5, 1e-7)
        times = seconds_by_round({"ours": ours, "peer": peer}, batch_seconds=0.02)
        ratio = median_ratio(times["ours"], times["peer"])
        verdict = f"{most:7.2f} {targets.verdict(label, ratio <= most)}" if most else ""
        least = [1e6 * min(times[name]) for name in times]
        print(f"{label:38} {least[0]:9.1f} {least[1]:9.1f} {ratio:6.2f} {verdict}")


def count_copies(targets: Targets) -> None:
    """By address, and not by our own record of copies."""
    count, seen = LARGE_BYTES // 4, []

    def first_in_torch(x: Any) -> Any:
        seen.append(x.data_ptr())
        return x[:1]

    tensor, array = torch.ones(count), jnp.ones(count)
    db.wrap(lambda x: seen.append(x.unsafe_buffer_pointer()), "jax")(tensor)
    promised = db.wrap(first_in_torch, "torch", returns=lambda x: x[:1], assume_no_writes=True)
    promised(array), jax.jit(promised)(array).block_until_ready()
    addresses = [tensor.data_ptr(), *[array.unsafe_buffer_pointer()] * 2]
    labels = "torch to jax", "jax to torch, promised", "the same under jit"
    for label, found, address in zip(labels, seen, addresses, strict=True):
        is_shared = found == address
        print(f"64 MiB, {label}: {'shared' if is_shared else 'copied'}, ", end="")
        print(targets.verdict(label, is_shared))


def resident_bytes() -> int:
    gc.collect()
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize()


def watch_memory(targets: Targets) -> None:
    noisy = db.wrap(lambda x: torch.nn.functional.dropout(x).sum(), "torch")
    from_jax = noisy.with_key(jax.random.key(0))
    steps = {
        "torch, jitted jax": both_passes(db.wrap(in_jax, "jax")),
        "torch, plain jax": both_passes(db.wrap(lambda x: jnp.sin(x), "jax")),
        "jax.jit(jax.grad)": under_jit(jax.grad(from_jax)),
        "jax.jit(jax.hessian)": under_jit(jax.hessian(from_jax), SMALL[0]),
        "jax.grad": lambda: jax.grad(from_jax)(jnp.asarray(SMALL)),
    }
    for label, step in steps.items():
        sizes = []
        for count in STEPS // 4, STEPS:
            for _ in range(count):
                step()
            sizes.append(resident_bytes())
        growth = sizes[1] - sizes[0]
        verdict = targets.verdict(f"memory, {label}", growth <= MOST_GROWTH)
        print(f"{STEPS} steps, {label}: {growth / 2**20:+.2f} MiB, {verdict}")


def main() -> None:
    print(f"{machine()}, torch {torch.__version__}, jax {jax.__version__}")
    targets = Targets()
    compare(targets)
    count_copies(targets)
    watch_memory(targets)
    targets.exit()


if __name__ == "__main__":
    main()
