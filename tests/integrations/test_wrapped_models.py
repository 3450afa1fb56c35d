"""`wrap` around the models and solvers of other libraries."""

import numpy as np
import pytest

import dlpack_bridge as db
from tests.functions.sides import VALUES, jax, jnp, torch
from tests.storage.test_real_model import MODEL
from tests.support import need


def assert_gradients(found, module, tolerance):
    for name, parameter in module.named_parameters():
        expected = np.zeros(parameter.shape) if parameter.grad is None else parameter.grad.numpy()
        np.testing.assert_allclose(found[name], expected, 1e-3, tolerance, err_msg=name)


def test_a_pretrained_model_has_pytorchs_own_gradients_under_jit():
    pretrained = need("transformers").BertModel.from_pretrained(MODEL).eval()
    ids = torch.tensor([[101, 7592, 2088, 999, 102], [101, 23435, 2015, 102, 0]])

    def loss(weights, ids):
        arguments = {"input_ids": ids, "attention_mask": ids > 0}
        return torch.func.functional_call(pretrained, weights, (), arguments).pooler_output.sum()

    parameters = dict(pretrained.named_parameters())
    given = db.convert_tree((parameters, ids), "jax", detach=True, narrow=True)
    found = jax.jit(jax.grad(db.wrap(loss, "torch")))(*given)
    loss(parameters, ids).backward()
    assert_gradients(found, pretrained, 1e-4)


def test_a_language_model_with_tied_weights_dropout_and_a_cache():
    transformers = need("transformers")
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 16, "n_positions": 8}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    ids, parameters = torch.randint(16, (2, 5)), dict(model.named_parameters())

    def output(weights, ids, **keywords):
        arguments = {"input_ids": ids, "labels": ids.long()} | keywords
        return torch.func.functional_call(model, weights, (), arguments)

    def gradient(f, **keywords):
        return jax.jit(jax.grad(lambda weights: f(weights, given, **keywords).loss))(weights)

    weights, given = db.convert_tree((parameters, ids), "jax", detach=True, narrow=True)
    f = db.wrap(output, "torch")
    with pytest.raises(db.BridgeError, match="returned a DynamicCache"):
        gradient(f)
    output(parameters, ids).loss.backward()
    assert_gradients(gradient(f, use_cache=False), model, 1e-6)
    model.train().zero_grad()
    keyed = f.with_key(jax.random.key(0))
    keyed(parameters, ids).loss.backward()
    assert_gradients(gradient(keyed, use_cache=False), model, 1e-6)


@pytest.mark.parametrize("has_gradient", [False, True])
def test_an_nnx_module_keeps_its_statistics_and_draws_new_masks(has_gradient):
    nnx = need("flax.nnx")

    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, oracle, f = make(), make(), db.wrap(lambda model, x: model(x), "jax")
    values = np.tile(VALUES, (8, 1))
    x = torch.tensor(values, requires_grad=True)
    for _ in range(3):
        with torch.set_grad_enabled(has_gradient):
            np.testing.assert_allclose(f(model, x).detach(), oracle(jnp.asarray(values)), 1e-5)
    np.testing.assert_allclose(model.layers[0].mean[...], oracle.layers[0].mean[...], 1e-6)
    np.testing.assert_allclose(model(values), oracle(values), 1e-5)


def test_flaxs_apply_takes_the_parameters_first():
    layer = need("flax.linen").Dense(2)
    parameters, x = layer.init(jax.random.key(0), VALUES), torch.tensor(VALUES, requires_grad=True)
    db.wrap(layer.apply, "jax")(parameters, x).sum().backward()
    np.testing.assert_allclose(x.grad[0], parameters["params"]["kernel"].sum(1), 1e-6)


def test_an_implicit_solver_of_diffrax():
    diffrax = need("diffrax")

    def write(xp):
        return lambda y, rate: xp.stack([y[1], -rate * y[1] - xp.sin(y[0])])

    def solved(field):
        def end(rate):
            term = diffrax.ODETerm(lambda t, y, rate: field(y, rate))
            steps = diffrax.PIDController(1e-4, 1e-4)
            start = jnp.array([1.0, 0.0])
            solver = diffrax.Kvaerno3()
            return diffrax.diffeqsolve(
                term, solver, 0, 1, 0.1, start, rate, stepsize_controller=steps
            ).ys[0, 0]

        return jax.value_and_grad(end)(jnp.float32(30))

    np.testing.assert_allclose(solved(db.wrap(write(torch), "torch")), solved(write(jnp)), 1e-3)
