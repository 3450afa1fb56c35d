"""A declared kernel beside the same one behind each framework's glue: python -m bench.operators"""

import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import dlpack_bridge as db
from bench._timing import Targets, machine, median_ratio, seconds_by_round
from tests.kernels import building

FLAGS = "-O3", "-DNDEBUG"
SMALL, LARGE = (2, 3), (1024, 1024)
STEPS, CHAIN = 1000, 100
NOISE = 1.1  # on the large tensor, both sides spend their time in the same loop
Affine = Callable[[Any, float, float], Any]
targets = Targets()


def build(folder: str) -> Any:
    flags = *FLAGS, "-isystem", jax.ffi.include_dir(), *building.nanobind_runtime(folder, *FLAGS)
    return building.load(
        building.build(Path(__file__).with_name("affine_operator.cpp"), folder, *flags)
    )


def with_jax_ffi(module: Any) -> Affine:
    jax.ffi.register_ffi_target("affine", module.handler)
    return lambda x, a, b: jax.ffi.ffi_call("affine", x)(x, a=np.float32(a), b=np.float32(b))


def with_custom_op(module: Any) -> Affine:
    @torch.library.custom_op("bench::affine", mutates_args=())
    def affine(x: torch.Tensor, a: float, b: float) -> torch.Tensor:
        module.plain(x, a, b, y := torch.empty_like(x, memory_format=torch.contiguous_format))
        return y

    def remember(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.a = inputs[1]

    affine.register_fake(lambda x, a, b: x.new_empty(x.shape))
    affine.register_autograd(
        lambda ctx, dy: (affine(dy, ctx.a, 0), None, None), setup_context=remember
    )
    return affine


def report(label: str, call: str, sides: list[Any], x: Any, most: float, steps: int = 1) -> None:
    """`call` has {} for a side. `steps` is how often it runs the kernel."""
    names = {"ours": sides[0], "theirs": sides[1], "x": x, "grad": torch.autograd.grad}
    calls = {name: call.format(name) for name in ("ours", "theirs")}
    db.testing.assert_close(*(eval(each, names) for each in calls.values()))
    ours, theirs = seconds_by_round(calls, names, rounds=80).values()
    ratio, label = median_ratio(ours, theirs), f"{label}, {tuple(x.shape)}"
    times = f"{min(ours) / steps * 1e6:9.3f}{min(theirs) / steps * 1e6:9.3f}"
    print(f"{times}{ratio:7.2f}{most:6.2f} {targets.verdict(label, ratio <= most):7}{label}")


def report_jax(sides: list[Affine]) -> None:
    def scanned(affine: Affine, steps: int) -> Any:
        return jax.jit(
            lambda x: jax.lax.scan(lambda x, _: (affine(x, 0.5, 1), None), x, length=steps)[0]
        )

    call = "{}(x).block_until_ready()"
    for shape, steps in (SMALL, STEPS), (LARGE, 10):
        x = jax.numpy.ones(shape)
        scans = [scanned(affine, steps) for affine in sides]
        report("a step of scan, beside jax.ffi", call, scans, x, 1.5, steps)
        jitted = [jax.jit(lambda x, affine=affine: affine(x, 2, 1)) for affine in sides]
        report("a jitted call, beside jax.ffi", call, jitted, x, 1.1)
    call = "{}(x, 2.0, 1.0).block_until_ready()"
    report("a call outside jit, beside jax.ffi", call, sides, jax.numpy.ones(SMALL), 1)


def report_torch(sides: list[Affine]) -> None:
    def chained(affine: Affine) -> Any:
        def chain(x: Any) -> Any:
            for _ in range(CHAIN):
                x = affine(x, 0.5, 1.0)
            return x

        return torch.compile(chain, fullgraph=True, dynamic=False)

    for shape in SMALL, LARGE:
        x, most = torch.ones(shape), (0.25, 0.6, 0.5) if shape == SMALL else (NOISE,) * 3
        report("an eager call, beside custom_op", "{}(x, 2.0, 1.0)", sides, x, most[0])
        label, call = "forward and backward, beside custom_op", "grad({}(x, 2.0, 1.0), x, x)"
        report(label, call, sides, x.clone().requires_grad_(), most[1])
        graphs = [*map(chained, sides)]
        report("a call in a compiled graph, beside custom_op", "{}(x)", graphs, x, most[2], CHAIN)


def main() -> None:
    print(f"{machine()}; {', '.join(f'{name} {version(name)}' for name in ('torch', 'jax'))}")
    with tempfile.TemporaryDirectory() as folder:
        module = build(folder)
    affine = db.wrap(
        module.affine,
        returns=lambda x, a, b: x,
        batched=True,
        vjp=lambda dy, y, x, a, b: (affine(dy, a, 0), None, None),
    )
    print(f"{'us':>9}{'peer':>9}{'ratio':>7}{'most':>6}")
    report_jax([affine, with_jax_ffi(module)])
    report_torch([affine, with_custom_op(module)])
    targets.exit()


if __name__ == "__main__":
    main()
