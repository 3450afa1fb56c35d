"""The declared kernels, built once for every Python and set of frameworks, and their wrappers.

`python -m tests.kernels.declared` builds them ahead of the tests.
"""

import functools
import hashlib
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import dlpack_bridge as db
from tests.kernels import building

SOURCES = Path(__file__).with_name("sources")
WRITABLE = db.Spec(writable=True)


@functools.cache
def built():
    source = SOURCES / "declared_kernels.cpp"
    inputs = [source, *SOURCES.glob("*.h*"), *Path(db.get_include()).rglob("*.h*")]
    text = b"".join(map(Path.read_bytes, sorted(inputs))) + os.environb.get(b"CFLAGS", b"")
    folder = SOURCES.parents[2] / "build" / f"kernels-{hashlib.sha256(text).hexdigest()[:12]}"
    if not (result := folder / "declared_kernels.so").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own:  # another worker may be building too
            building.build(source, own, *building.WARNINGS, building.LIMITED_API).replace(result)
    return result


@functools.cache
def kernels():
    return building.load(built())


def example(shape, dtype="float32"):
    return SimpleNamespace(shape=shape, dtype=dtype)


@functools.cache
def wrappers(module=None):
    module = module or kernels()
    affine = db.wrap(
        module.affine,
        returns=lambda x, a, b: x,
        batched=True,
        vjp=lambda dy, y, x, a, b: (affine(dy, a, 0), None, None),
    )
    product = db.wrap(
        module.product,
        returns=lambda x, y: x,
        batched=True,
        vjp=lambda dz, z, x, y: (product(dz, y), product(dz, x)),
    )

    def weighted_vjp(cotangents, results, x, weights):
        dy, dsums = cotangents
        if weights is None:
            return dy, None
        dy = dy + dsums[..., None]
        return weighted(dy, weights)[0], (dy * x).reshape(-1, x.shape[-1]).sum(0)

    weighted = db.wrap(
        module.weighted,
        inputs={"x": db.Spec(shape=(..., "width")), "weights": db.Spec(shape=("width",))},
        returns=lambda x, weights: (x, None if weights is None else example(x.shape[:-1])),
        batched=True,
        vjp=weighted_vjp,
    )
    orders = "c_order", "f_order", "channels_last"
    return SimpleNamespace(
        affine=affine,
        product=product,
        weighted=weighted,
        axpy=db.wrap(module.axpy, returns=lambda a, x, y: y),
        axpy_into=db.wrap(module.axpy, inputs={"out": WRITABLE}),
        doubled=db.wrap(module.doubled, returns=lambda x: x),
        add_to=db.wrap(module.add_to, inputs={"total": WRITABLE}),
        accumulate=db.wrap(
            module.accumulate,
            inputs={"total": db.Spec("C", writable=True)},
            returns=lambda x, total: x,
            vjp=lambda dy, y, x, total: (3 * dy, None),
        ),
        scalars=db.wrap(module.scalars, returns=lambda *args: example((7,))),
        bytes=db.wrap(
            module.bytes,
            returns=lambda x: (
                example((x.size * x.dtype.itemsize,), "uint8"),
                example((2,), "int32"),
            ),
        ),
        via_scratch=db.wrap(module.via_scratch, returns=lambda x: x),
        misbehave=db.wrap(module.misbehave, returns=lambda x, how: x),
        where=db.wrap(module.where, returns=lambda x, unused: example((4,), "int32")),
        count_calls=db.wrap(module.count_calls, returns=lambda: example((), "int64")),
        **{name: db.wrap(getattr(module, name), returns=lambda x: (x, x)) for name in orders},
    )


def calls_made():
    """How often a counting kernel has run since this was last asked."""
    return wrappers().count_calls().item()


if __name__ == "__main__":
    print(built())
