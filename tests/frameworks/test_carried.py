"""What a tensor carries stays with it in its own framework, and is never dropped in silence."""

import copy

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need, run_child

pytestmark = pytest.mark.filterwarnings(
    "error::dlpack_bridge.BridgeWarning", "ignore::DeprecationWarning"
)

DOORS = {
    "convert": lambda x: db.convert(x, "numpy"),
    "convert with a copy": lambda x: db.convert(x, "numpy", copy=True),
    "convert_tree": lambda x: db.convert_tree([x], "numpy"),
    "from_dlpack": db.from_dlpack,
    "to_dlpack": db.to_dlpack,
    "require": lambda x: db.require(x, "C"),
    "copyto": lambda x: db.copyto(np.empty(3, "f"), x),
}


def test_torch_keeps_its_gradient_in_its_own_framework():
    torch, forward_ad = need("torch"), need("torch.autograd.forward_ad")
    leaf = torch.ones(2, 3, requires_grad=True)
    for keywords in {}, {"copy": False}, {"device": "cpu"}:
        assert db.convert(leaf, "torch", **keywords) is leaf
        assert db.explain(leaf, "torch", **keywords).action == "share"
    assert db.explain(leaf, "torch", copy=True).action == "copy"
    clone = db.convert(leaf.T, "torch", copy=True)
    assert clone.stride() == (1, 3)
    assert clone.data_ptr() != leaf.data_ptr()
    (clone * 2).sum().backward()
    assert leaf.grad.tolist() == [[2] * 3] * 2
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.full((1,), 5.0))
        for copies in None, True:
            assert forward_ad.unpack_dual(db.convert(dual, "torch", copy=copies)).tangent == 5


@pytest.mark.parametrize("copies", [None, True])
def test_a_tracer_stays_one_in_its_own_framework(copies):
    torch, jax, tf, mx = map(need, ["torch", "jax", "tensorflow", "mlx.core"])

    def twice(to):
        return lambda x: db.convert(x, to, copy=copies) * 2

    assert torch.vmap(twice("torch"))(torch.ones(2)).tolist() == [2, 2]
    assert torch.jit.trace(twice("torch"), torch.ones(1))(torch.zeros(1)) == 0
    assert jax.jit(jax.grad(twice("jax")))(1.0) == 2
    assert mx.grad(twice("mlx"))(mx.array(1.0)) == 2
    assert mx.vmap(twice("mlx"))(mx.ones(2)).tolist() == [2, 2]
    for function in twice("tensorflow"), tf.function(twice("tensorflow"), autograph=False):
        for x in tf.constant(1.0), tf.Variable(1.0):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x)
            assert tape.gradient(y, x) == 2


@pytest.mark.parametrize("copies", [None, True])
def test_paddle_keeps_its_gradient_in_its_own_framework(copies):
    leaf = need("paddle").to_tensor([1.0], stop_gradient=False)
    (db.convert(leaf, "paddle", copy=copies) * 2).sum().backward()
    assert leaf.grad.tolist() == [2]


@pytest.mark.parametrize("copies", [None, True])
def test_a_weak_jax_array_stays_weak(copies):
    jax, jnp = need("jax"), need("jax.numpy")
    two = db.convert(jnp.asarray(2.0), "jax", copy=copies)
    assert (two * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16
    key = jax.random.key(3)
    assert db.convert(key, "jax", copy=copies) == key


def test_a_jax_array_stays_on_its_devices():
    need("jax")
    code = """
        import jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        first, second = jax.devices()
        spread = NamedSharding(Mesh([first, second], ["d"]), PartitionSpec("d"))
        for x in (jax.device_put(np.arange(4), where) for where in (second, spread)):
            assert db.convert(x, "jax") is db.convert_tree([x], "jax")[0] is x
            assert db.explain(x, "jax", copy=False).action == "share"
            copy = db.convert(x, "jax", copy=True)
            assert copy.sharding == x.sharding and copy.tolist() == x.tolist()
            assert not db.overlaps(copy, x) and db.overlaps(x, x.addressable_data(0))
            assert db.convert(x, "jax", device="cpu:0").devices() == {first}
    """
    run_child(code, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})


def test_copyto_over_a_saved_tensor_is_noticed_by_autograd():
    torch = need("torch")
    for view in (lambda x: x), (lambda x: x.T), (lambda x: x.detach()):
        weight, saved = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
        loss = (weight * saved).sum()
        db.copyto(view(saved), np.zeros((2, 2), "f"))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_copyto_over_a_saved_paddle_tensor_is_noticed():
    paddle = need("paddle")
    weight, saved = paddle.to_tensor([1.0], stop_gradient=False), paddle.ones([1])
    loss = (weight * saved).sum()
    db.copyto(saved, np.zeros(1, "f"))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3)])
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_copyto_changes_no_other_mlx_array(shape, dtype):
    mx = need("mlx.core")
    x = mx.array(np.zeros(shape, dtype))
    twin, lazy = copy.deepcopy(x), x + 1
    for source in np.broadcast_to(np.ones((), dtype), shape), np.ones(shape, dtype):
        db.copyto(x, source)
        np.testing.assert_array_equal(np.array(x), np.ones(shape, dtype), strict=True)
    assert not np.array(twin).any()
    assert (np.array(lazy) == 1).all()


def test_a_masked_array_is_refused_only_if_it_hides_a_value(tmp_path):
    hiding = np.ma.masked_array([1.0, 2.0, 3.0], [0, 1, 0], "f")
    for door in (
        *(DOORS[name] for name in DOORS if not name.startswith("convert")),
        lambda x: db.convert(x, "torch"),
        lambda x: db.save(tmp_path / "masked", {"x": x}),
    ):
        with pytest.raises(db.BridgeError, match="lose its mask"):
            door(hiding)
        door(hiding[[0, 2, 0]])
    assert db.convert(hiding, "numpy") is hiding
    private = db.convert(hiding, "numpy", copy=True)
    assert private.tolist() == [1, None, 3]
    assert not np.shares_memory(private, hiding)


def test_a_proxy_does_not_hide_a_tensor_from_the_guards():
    torch = need("torch")

    class Proxy:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    assert db.convert(Proxy(torch.ones(1)._neg_view()), "numpy").tolist() == [-1]
    with pytest.raises(db.BridgeError, match="requires grad"):
        db.convert(Proxy(torch.ones(1, requires_grad=True)), "numpy")
