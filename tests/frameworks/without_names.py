"""What each framework's private names serve, run in a forked process for each missing name."""

import contextlib
import functools
import importlib
import json
import os
import pickle
import pkgutil
import traceback
import types

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge._model.private_names import Name, PrivateNames

VALUES = [1.0, 2.0]
ARRAY = np.array(VALUES, "f")


def tables():
    """The table of each framework that has one."""
    importlib.import_module("dlpack_bridge._adapters.registry")
    importlib.import_module("dlpack_bridge._sources.choice")
    return {table.framework: table for table in PrivateNames.__subclasses__()}


def names_in(table):
    """The spelling of each of its names, by alias. It must not have been used yet."""
    return {
        alias: name.path if isinstance(name, Name) else name
        for alias, name in vars(table).items()
        if alias[0] != "_" and alias not in ("framework", "releases")
    }


def holds_values(x):
    assert np.asarray(db.convert(x, "numpy")).tolist() == VALUES


@contextlib.contextmanager
def refused(match):
    """Passes on the error for a missing name, which is a refusal too."""
    with pytest.raises(db.BridgeError) as caught:
        yield
    if match not in str(caught.value):
        raise caught.value


# Each function imports a framework and gives its uses. Those named plain_* need no private name.


def uses_of_torch():
    import jax
    import torch
    import torch._dynamo
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    def ones(**keywords):
        return torch.tensor(VALUES, **keywords)

    def through_numpy(x):
        return torch.from_numpy(db.convert(x, "numpy"))

    def plain_conversions():
        for x in ones(), ones().share_memory_(), torch.nn.Parameter(ones(), requires_grad=False):
            holds_values(x)
            assert db.convert(x, "torch").data_ptr() == x.data_ptr()
        holds_values((-1j * ones()).conj().imag)
        assert db.convert(ARRAY, "torch").tolist() == VALUES
        assert db.accepts(x=db.Spec("F"))(lambda x: x)(torch.ones(2, 3)).stride() == (1, 2)

    def plain_gradient():
        x = ones(requires_grad=True)
        assert db.convert(x, "torch") is x
        assert db.convert(x, "numpy", detach=True).tolist() == VALUES
        with refused("requires grad"):
            db.convert(x, "numpy")

    def plain_write():
        x = ones()
        before = x._version
        db.copyto(x, 2 * ARRAY)
        assert (x.tolist(), x._version > before) == ([2, 4], True)

    def plain_resize():
        x = ones()
        shared = db.convert(x, "numpy")
        with contextlib.suppress(RuntimeError):
            x.resize_(10**6).fill_(7)
        assert shared.tolist() == VALUES

    def dual():
        with forward_ad.dual_level(), refused("gradient"):
            db.convert(forward_ad.make_dual(ones(), ones()), "numpy")

    def jit_trace():
        with refused("tracing"):
            torch.jit.trace(through_numpy, ones())

    def fx_trace():
        with refused("tracing"):
            make_fx(through_numpy)(ones())

    def transforms():
        for transform in torch.vmap, torch.func.functionalize, torch.func.jacrev:
            with pytest.raises(db.BridgeError):
                transform(through_numpy)(torch.ones(2, 2))
        if hasattr(torch.func, "debug_unwrap"):  # 2.5 has no public way to see the values
            cast = torch.vmap(lambda x: db.convert(x, "torch", dtype="int8"))
            assert cast(ones()).tolist() == VALUES

    def beside_a_transform():
        constant = ones()
        gradient = torch.func.grad(lambda x: x * float(db.convert(constant, "numpy")[1]))
        assert gradient(torch.tensor(1.0)) == 2

    def fake():
        mode = torch._subclasses.FakeTensorMode()
        with refused("fake"):
            db.convert(mode.from_tensor(ones()), "numpy")

    def lazy():
        assert db.convert(torch._efficientzerotensor(2), "numpy").tolist() == [0, 0]
        z = 1j * ones()
        assert db.overlaps(z.conj().imag, z)

    def calling():
        double = db.wrap(lambda x: 2 * x, "numpy", returns=lambda x: x)
        assert double(ones()).tolist() == [2, 4]
        assert make_fx(lambda x: double(x))(ones())(2 * ones()).tolist() == [4, 8]
        with pytest.raises(db.BridgeError):
            double(ones(requires_grad=True)).sum().backward()

    def being_called():
        shape = jax.ShapeDtypeStruct((2, 3), "float32")
        assert jax.eval_shape(db.wrap(lambda x: x.T, "torch"), shape).shape == (3, 2)

    def enforced():
        @db.integrations.torch.enforce(x=db.Spec("C"))
        @torch.library.custom_op("without_names::strides", mutates_args=())
        def strides(x: torch.Tensor) -> torch.Tensor:
            return torch.tensor(x.stride())

        assert strides(torch.zeros(3, 2).T).tolist() == [3, 1]

    def registered_node():
        class Box:
            def __init__(self, x):
                self.x = x

        torch.utils._pytree.register_pytree_node(
            Box, lambda box: ([box.x], None), lambda parts, _: Box(*parts)
        )
        assert type(db.convert_tree([Box(ones())], "numpy")[0].x) is np.ndarray

    def plain_tree():
        found = db.convert_tree({"x": [ones()], "step": 3}, "numpy")
        assert (type(found["x"][0]), found["step"]) == (np.ndarray, 3)

    def compiled():
        double = db.wrap(lambda xs: 2 * xs[0], "numpy", returns=lambda xs: xs[0])
        assert torch.compile(double, backend="eager")([ones()]).tolist() == [2, 4]

    def compiled_with_attributes():
        double = db.wrap(lambda box: 2 * box.x, "numpy", returns=lambda box: box.x)
        box = types.SimpleNamespace(x=ones())
        assert torch.compile(double, backend="eager")(box).tolist() == [2, 4]

    torch.compile(lambda x: x + 1, backend="eager")(ones())  # so that no child loads the compiler
    return locals()


def uses_of_jax():
    import jax

    def plain_conversions():
        x = db.convert(ARRAY, "jax")
        assert x.tolist() == db.convert(ARRAY, x).tolist() == VALUES
        holds_values(x)
        assert not db.convert(ARRAY, "jax").committed

    def plain_tracer():
        with refused("traced"):
            jax.eval_shape(lambda x: db.convert(x, "numpy"), ARRAY)

    def plain_jitted_callee():
        scale = db.wrap(jax.jit(lambda x, n: x * int(n), static_argnums=1), "jax")
        assert scale(ARRAY, 2).tolist() == [2, 4]

    return locals()


def uses_of_tensorflow():
    import tensorflow as tf

    def plain_conversions():
        holds_values(tf.constant(VALUES))
        holds_values(tf.Variable(VALUES))
        assert db.convert(ARRAY, "tensorflow").numpy().tolist() == VALUES
        assert db.convert(tf.constant(VALUES), "tensorflow", copy=True).numpy().tolist() == VALUES

    def plain_refusals():
        with refused("no dtype"):
            db.convert(tf.constant("text"), "numpy")
        with refused("dense"):
            db.convert(tf.sparse.from_dense(VALUES), "numpy")

    def tape():
        with tf.GradientTape(), refused("gradient"):
            db.convert(tf.Variable(VALUES) * 2, "numpy")

    return locals()


def uses_of_paddle():
    import paddle

    def plain_conversions():
        holds_values(paddle.to_tensor(VALUES))
        assert db.convert(ARRAY, "paddle").tolist() == VALUES

    def plain_cleared():
        x = paddle.to_tensor(VALUES)
        x._clear_data()
        with refused("no data"):
            db.convert(x, "numpy")

    def write():
        x = paddle.zeros([2])
        before = x.inplace_version
        db.copyto(x, ARRAY)
        assert x.inplace_version > before

    return locals()


def uses_of_onnxruntime():
    import onnxruntime

    make = onnxruntime.OrtValue.ortvalue_from_numpy

    def conversions():
        holds_values(make(ARRAY))
        assert db.convert(ARRAY, "onnxruntime").numpy().tolist() == VALUES

    if hasattr(onnxruntime.OrtValue, "from_dlpack"):  # 1.20 has no public way in or out
        plain_conversions = conversions

    def read_only():
        assert db.from_dlpack(make(np.frombuffer(bytes(8), "f"))).readonly

    return locals()


def uses_of_mlx():
    import mlx.core as mx

    def plain_conversions():
        holds_values(mx.array(VALUES))
        with refused("gradient"):
            mx.grad(lambda x: mx.array(db.convert(x, "numpy")).sum())(mx.array(VALUES))

    return locals()


def uses_of_warp():
    import warp

    def plain_conversions():
        holds_values(warp.array(ARRAY, device="cpu"))
        vectors = warp.array(ARRAY.reshape(1, 2), dtype=warp.vec2, device="cpu")
        assert db.convert(vectors, "numpy").tolist() == [VALUES]

    def vectors_at_odd_strides():
        rows = np.array([(VALUES, 0)] * 3, [("vector", "2f"), ("byte", "u1")])
        x = warp.array(ptr=rows.ctypes.data, dtype=warp.vec2, shape=3, strides=(9,), device="cpu")
        assert db.convert(x, "numpy").tolist() == [VALUES] * 3

    return locals()


def uses_of_pandas():
    import pandas

    def plain_conversions():
        column = pandas.Series(VALUES)
        shared = db.convert(column, "numpy")
        column[0] = 7
        assert shared.tolist() == VALUES
        assert db.convert(pandas.DataFrame([VALUES]), "numpy").tolist() == [VALUES]

    return locals()


def uses_of_xarray():
    import xarray

    def plain_conversions():
        holds_values(xarray.DataArray(ARRAY))

    return locals()


def uses_of_keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    def plain_conversions():
        holds_values(keras.Variable(ARRAY, trainable=False))
        with refused("requires grad"):
            db.convert(keras.Variable(ARRAY), "numpy")

    return locals()


def rename(table, alias):
    """As when a release renames it: we look in vain, and the framework's own code still works."""
    name = vars(table)[alias]
    if isinstance(name, Name):
        name.path += "_gone"
    else:
        setattr(table, alias, name + "_gone")


def delete(path):
    """Takes the name away from the framework's own code too."""
    module, _, attributes = path.partition(":")
    *parents, last = attributes.split(".")
    # This release may lack it, or it may belong to a type that cannot be changed.
    with contextlib.suppress(AttributeError, TypeError, KeyError):
        delattr(pkgutil.resolve_name(f"{module}:{'.'.join(parents)}"), last)


def outcome(use, table):
    try:
        use()
    except BaseException as error:
        if isinstance(error, db.BridgeError) and table.releases in str(error):
            return "names a release"
        return traceback.format_exc(-3)
    return "right"


def outcomes_after(change, uses, table):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            change()
            with open(writing, "wb") as pipe:
                pickle.dump({name: outcome(use, table) for name, use in uses.items()}, pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    _, status = os.waitpid(child, 0)
    return pickle.loads(answer) if answer else {"process": f"ended with status {status}"}


def to_delete(table):
    """The names without which the framework itself still converts a tensor."""
    paths = [path for path in names_in(table).values() if ":" in path]
    if table.framework != "torch":
        return [path for path in paths if "Tape" in path]
    return [
        *paths,
        f"torch.autograd.forward_ad:{table.dual_level}",
        f"torch.utils._python_dispatch:{table.in_dispatch_mode}",
    ]


def report(framework):
    """Prints the outcome of each use, for each way to lose a name."""
    table, names = tables()[framework], globals()[f"uses_of_{framework}"]()
    uses = {
        name: use
        for name, use in names.items()
        if getattr(use, "__module__", "") == __name__ and name not in ("ones", "through_numpy")
    }
    plain = {name: use for name, use in uses.items() if name.startswith("plain")}
    importlib.import_module("dlpack_bridge._hooks")
    found = {"nothing": outcomes_after(lambda: None, uses, table)}
    for alias in names_in(table):
        found[alias] = outcomes_after(functools.partial(rename, table, alias), uses, table)
    for path in to_delete(table):
        found[f"del {path}"] = outcomes_after(functools.partial(delete, path), plain, table)
    print(json.dumps(found))
