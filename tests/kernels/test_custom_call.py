"""A declared kernel under JAX's transforms. The oracle is the same function in jax.numpy."""

import ctypes
import importlib.util
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge import _native
from tests.kernels import building, declared
from tests.kernels.declared import SOURCES, calls_made
from tests.support import need, since

jax = need("jax")
jnp, export = jax.numpy, need("jax.export")
X = jnp.arange(1.0, 7.0).reshape(2, 3) / 4
WEIGHTS = jnp.array([1.0, -2.0, 0.5])


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def loss(affine, product, x):
    return product(affine(x.T, 2, 1), x.T).sum()


def scanned(f):
    return lambda x: jax.lax.scan(lambda c, row: (c + f(c * row), f(row)), x, jnp.stack([x, -x]))


TRANSFORMS = {
    "none": lambda f: f,
    "grad": jax.grad,
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x + 1,)),
    "hessian": jax.hessian,
    "jacfwd of jacfwd": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "vmap": lambda f: jax.vmap(f, 1),
    "vmap of vmap of grad": lambda f: jax.vmap(jax.vmap(jax.grad(f))),
    "vmap of nothing": lambda f: lambda x: jax.vmap(f)(x[:0]),
    "scan": scanned,
    "grad of scan": lambda f: jax.grad(lambda x: scanned(f)(x)[0].sum()),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(lambda x: f(x) ** 2)),
    "grad of cond": lambda f: jax.grad(lambda x: jax.lax.cond(x[0, 0] > 0, f, jnp.sum, x)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(wrapped, name):
    ours = TRANSFORMS[name](partial(loss, wrapped.affine, wrapped.product))
    expected = jax.jit(TRANSFORMS[name](partial(loss, lambda x, a, b: a * x + b, jnp.multiply)))(X)
    assert_same(ours(X), expected)
    assert_same(jax.jit(ours)(X), expected)
    assert "callback" not in jax.jit(ours).lower(X).as_text()


def test_no_python_runs_inside(wrapped):
    """Another thread holds the GIL for as long as XLA works."""
    step = jax.jit(lambda x: jax.lax.fori_loop(0, 200_000, lambda _, x: wrapped.affine(x, 1, 1), x))
    x = jnp.zeros(3)
    step(x).block_until_ready()
    calls_made()
    worker = threading.Thread(target=lambda: step(x).block_until_ready())
    worker.start()
    while not (before := calls_made()):
        pass
    count = np.zeros((), "i8")
    ctypes.PyDLL(None).usleep(200_000)
    declared.kernels().count_calls(count)
    worker.join()
    assert count >= min(2000, 200_000 - before)


def test_overloads_and_every_dtype(wrapped):
    for x in X, jnp.arange(3):
        assert_same(jax.jit(lambda x: wrapped.affine(x, 2, 1))(x), 2 * x + 1)
    assert jax.grad(lambda x: wrapped.affine(x, 2, 1))(1.0) == 2
    names = "bool int8 int16 uint8 uint16 uint32 float16 bfloat16 complex64 float8_e5m2"
    for name in *names.split(), "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz":
        x = np.arange(4).astype(getattr(jnp, name, bool))
        raw, fields = jax.jit(wrapped.bytes)(x)
        dtype = db.DType(name)
        assert (np.asarray(raw).tobytes(), fields.tolist()) == (
            x.tobytes(),
            [dtype.code, dtype.bits],
        )


def test_64_bits(wrapped):
    with pytest.raises(db.DTypeError, match="jax_enable_x64"):
        jax.jit(lambda x: wrapped.product(x, np.ones(3)))(WEIGHTS)
    jax.config.update("jax_enable_x64", True)
    try:
        x = jnp.full(2, 0.1, "float64")
        assert jax.jit(wrapped.affine)(x, 0.3, 2**40).tolist() == [0.3 * 0.1 + 2**40] * 2
    finally:
        jax.config.update("jax_enable_x64", False)


def test_scalars_as_literals_and_as_tracers(wrapped):
    given, expected = (True, -5, 7, 0.25), [1, -5, 7, 0.25, 10, ord("!"), 9]
    call = lambda *numbers: wrapped.scalars(X, *numbers, "nine é !!", np.int8(9))  # noqa: E731
    assert call(*given).tolist() == jax.jit(lambda: call(*given))().tolist() == expected
    assert jax.jit(call)(*given).tolist() == expected
    assert jax.jit(call)(True, jnp.int8(-5), jnp.uint16(7), jnp.bfloat16(0.25)).tolist() == expected
    assert_same(jax.vmap(lambda a: wrapped.affine(X, a, 0))(WEIGHTS), WEIGHTS[:, None, None] * X)
    with pytest.raises(Exception, match="argument 'small': its value does not fit"):
        jax.jit(call)(True, 128, 0, 0).block_until_ready()
    with pytest.raises(TypeError, match="argument 'small': found float, needed int"):
        jax.eval_shape(call, True, 1.0, 0, 0)
    with pytest.raises(db.LayoutError, match=r"argument 'real': found a tensor of shape \(2, 3\)"):
        jax.eval_shape(call, True, 1, 0, X)


def test_a_traced_number_has_its_gradient_or_an_error(wrapped, kernels):
    with pytest.raises(db.BridgeError, match="gives None for argument 'a', a number that is being"):
        jax.grad(lambda a: wrapped.affine(X, a, 1).sum())(2.0)
    vjp = lambda dy, y, x, a, b: (a * dy, (dy * x).sum(), None)  # noqa: E731
    affine = db.wrap(kernels.affine, returns=lambda x, a, b: x, vjp=vjp)
    assert jax.grad(lambda a: affine(X, a, 1).sum())(2.0) == X.sum()


@pytest.mark.parametrize("derive", [jax.grad, jax.jacfwd, lambda f: jax.jit(jax.grad(f))])
def test_with_no_vjp_a_derivative_is_an_error(wrapped, derive):
    with pytest.raises(db.BridgeError, match=r"doubled\(\) is a kernel with no gradient"):
        derive(lambda x: wrapped.doubled(x).sum())(X)
    assert_same(derive(lambda x: (x * wrapped.doubled(jax.lax.stop_gradient(x))).sum())(X), 2 * X)


def test_optional_tensors_and_several_results(wrapped):
    def native(x, weights=None):
        return (x, None) if weights is None else (x * weights, (x * weights).sum(-1))

    def total(function, *args):
        return sum((y**2).sum() for y in jax.tree.leaves(function(*args)))

    for args in (X,), (X, WEIGHTS), (X, np.asarray(WEIGHTS)):
        assert_same(jax.jit(wrapped.weighted)(*args), native(*args))
        ours, theirs = (
            jax.grad(lambda args, f=f: total(f, *args)) for f in (wrapped.weighted, native)
        )
        assert_same(jax.jit(ours)(args), theirs(args))
    assert_same(jax.jit(lambda x: wrapped.weighted(x, np.asarray(WEIGHTS)))(X), native(X, WEIGHTS))


@pytest.mark.parametrize(
    ("name", "axes", "calls"),
    [
        ("product", (0, 0), 1),
        ("product", (0, None), 2),  # it would read past the end of the second
        ("weighted", (0, None), 1),
        ("weighted", (0, 0), 2),
        ("weighted", (None, 0), 2),
    ],
)
def test_vmap_makes_one_call_only_where_that_is_right(wrapped, name, axes, calls):
    args = [x if axis == 0 else x[0] for x, axis in zip((X, X + 1), axes, strict=True)]
    calls_made()
    found = jax.tree.leaves(jax.jit(jax.vmap(getattr(wrapped, name), axes))(*args))[0]
    assert_same(found, jax.vmap(jnp.multiply, axes)(*args))
    assert calls_made() == calls


def test_a_change_in_place(wrapped):
    for call in wrapped.add_to, jax.jit(wrapped.add_to):
        with pytest.raises(db.ReadOnlyError, match=r"argument 'total': .* a JAX array cannot be"):
            call(X, X + 1)
    since("jax", 0, 8)
    total = jax.new_ref(X)
    assert wrapped.add_to(X, total) is None
    assert_same(jax.jit(lambda x: wrapped.accumulate(x, total))(X), 3 * X)
    assert_same(total[...], 3 * X)
    assert X[0, 0] == 0.25
    with pytest.raises(db.BridgeError, match="no gradient"):
        jax.grad(lambda x: (own := jax.new_ref(X), wrapped.add_to(x, own), own[...].sum())[2])(X)


@pytest.mark.parametrize(
    ("name", "order"),
    [("c_order", (0, 1, 2, 3)), ("f_order", (3, 2, 1, 0)), ("channels_last", (0, 2, 3, 1))],
)
def test_xla_supplies_the_layout(wrapped, name, order):
    base = jnp.arange(120.0).reshape(5, 2, 4, 3)

    def run(base):
        y, seen = getattr(wrapped, name)(jnp.transpose(base + 1, (1, 3, 0, 2)))
        return y.T * 2, seen

    x = np.transpose(np.asarray(base) + 1, (1, 3, 0, 2))
    for y, seen in run(base), jax.jit(run)(base):
        np.testing.assert_array_equal(y, 2 * x.T)
        np.testing.assert_array_equal(seen.ravel(), x.transpose(order).ravel())


def test_a_wrong_argument_is_refused_when_it_is_traced(wrapped, kernels):
    wrong_result = db.wrap(kernels.axpy, returns=lambda a, x, y: x[0])
    for function, args, error, message in (
        (wrapped.product, (X, X.astype("float16")), db.DTypeError, "'y': found dtype float16"),
        (partial(wrapped.axpy, 1), (X[0], X), db.LayoutError, r"'x': .* shape \(3\)"),
        (wrapped.weighted, (X, WEIGHTS[1:]), db.LayoutError, "'weights': found width=2"),
        (wrapped.doubled, (jax.random.key(0),), (db.DTypeError, TypeError), "doubled"),
        (partial(wrong_result, 1), (X, X), db.LayoutError, "result 'out'"),
    ):
        with pytest.raises(error, match=message):
            jax.eval_shape(function, *args)


def test_what_a_kernel_does_inside_xla(wrapped):
    run = jax.jit(wrapped.misbehave, static_argnums=1)
    for how, message in (
        ("throw", "failed: x{300}!"),
        ("throw an int", "no std::exception"),
        ("keep", "only lent"),
    ):
        with pytest.raises(Exception, match=f"misbehave: .*{message}"):
            run(X, how).block_until_ready()
    run(X, "drop").block_until_ready()
    assert_same(jax.jit(wrapped.via_scratch)(X), -X)
    assert jax.jit(wrapped.doubled)(X[:0]).shape == (0, 3)


IN_ANOTHER_PROCESS = """
import os, pathlib
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
import jax, jax.export
folder, factor = pathlib.Path({folder!r}), {factor}
jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: "cache_hits" in name and hits.append(1))
affine = db.wrap(door.affine, returns=lambda x, a, b: x,
                 vjp=lambda dy, y, x, a, b: (affine(dy, factor * a, 0), None, None))
x = np.ones(2, "f")
if (saved := folder / "exported").exists():
    print(jax.export.deserialize(bytearray(saved.read_bytes())).call(np.ones(3, "f")))
else:
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    saved.write_bytes(jax.export.export(jax.jit(lambda x: affine(x, 2, 1)))(shape).serialize())
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    spec = jax.sharding.PartitionSpec("x")
    sharded = jax.device_put(np.arange(4, dtype="f"), jax.sharding.NamedSharding(mesh, spec))
    slopes = jax.grad(lambda x: (affine(x, 2, 1) * x).sum())
    if hasattr(jax, "shard_map"):
        slopes = jax.shard_map(slopes, mesh=mesh, in_specs=spec, out_specs=spec)
    print(affine(sharded, 2, 1), jax.jit(slopes)(sharded))
hits.clear()
print(jax.jit(jax.value_and_grad(lambda x: affine(x, 2, 1).sum()))(x)[1], len(hits))
print(jax.jit(lambda x: affine(x, 5, 1))(x), len(hits))
"""


def test_a_cached_or_exported_program_runs_in_another_process(kernels, tmp_path):
    need("flatbuffers")
    first, changed = (
        building.run_with(kernels, IN_ANOTHER_PROCESS.format(folder=str(tmp_path), factor=factor))
        for factor in (1, 3)
    )
    assert first.splitlines() == ["[1. 3. 5. 7.] [ 1.  5.  9. 13.]", "[2. 2.] 0", "[6. 6.] 0"]
    assert changed.splitlines() == ["[3. 3. 3.]", "[6. 6.] 0", "[6. 6.] 1"]


def test_an_exported_program_has_a_gradient_and_a_fixed_format(wrapped):
    exported = export.export(jax.jit(lambda x: wrapped.affine(x, 2, 1)))(X)
    assert_same(jax.grad(lambda x: exported.call(x).sum())(X), jnp.full_like(X, 2))
    # Users store these, so neither the target nor the words may change.
    assert "@dlpack_bridge.declared_kernels.affine(" in exported.mlir_module()
    words = "[-348328033119123196, 1, 0, 3, 4611686018427387904, 3, 4607182418800017408, 2, 0]"
    assert words in exported.mlir_module()


def test_a_symbolic_size_as_a_number(wrapped):
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("n"), "float32")
    exported = export.export(jax.jit(lambda x: wrapped.affine(x, x.shape[0], 1)))(shape)
    assert_same(exported.call(WEIGHTS), 3 * WEIGHTS + 1)


def test_for_cuda_it_needs_an_overload_and_static_numbers(wrapped, kernels):
    for_cuda = lambda function: export.export(jax.jit(function), platforms=["cuda"])  # noqa: E731
    assert "@dlpack_bridge.declared_kernels.where(" in for_cuda(wrapped.where)(X).mlir_module()
    with pytest.raises(db.DeviceError, match="argument 'in_': found device cuda:0, needed cpu"):
        for_cuda(wrapped.doubled)(X)
    with pytest.raises(db.DeviceError, match="argument 'unused': a number that JAX traces"):
        for_cuda(wrapped.where)(X, 1.0)
    with pytest.raises(db.DeviceError, match="only on a CPU or with CUDA"):
        export.export(jax.jit(wrapped.where), platforms=["tpu"])(X)


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is built for Linux")
def test_on_cuda_the_kernel_gets_xlas_stream(kernels, wrapped, tmp_path):
    """XLA's CPU runtime calls our CUDA handler, through one that adds a stream and a device."""
    ffi = getattr(jax, "ffi", None) or need("jax.extend.ffi")
    ours = Path(importlib.util.find_spec("dlpack_bridge").origin).with_name("_native") / "kernels"
    flags = "-isystem", ffi.include_dir(), "-I", ours, "-fvisibility=default", *building.WARNINGS
    shim = ctypes.CDLL(str(building.build(SOURCES / "as_if_on_cuda.cpp", tmp_path, *flags)))
    handler = _native.xla_handler(ctypes.cast(shim.second_device, ctypes.c_void_p).value)
    shim.forward_to(ctypes.py_object(handler))
    ffi.register_ffi_target("as_if_on_cuda", ffi.pycapsule(shim.handle), platform="cpu")
    text = export.export(jax.jit(wrapped.where), platforms=["cuda"])(X).mlir_module()
    words = np.array(eval(text.partition("call = dense<")[2].partition(">")[0]), np.int64)
    call = ffi.ffi_call("as_if_on_cuda", jax.ShapeDtypeStruct((4,), "int32"))
    assert call(X, call=words).tolist() == [2, 1, 0xA000, 0xA000]
    words[0] += 1
    with pytest.raises(Exception, match="its signature has changed"):
        call(X, call=words).block_until_ready()
