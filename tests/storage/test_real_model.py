"""A published model's weights, against the safetensors package's reading of them."""

from pathlib import Path

import numpy as np
import pytest

import dlpack_bridge as db
from tests.support import need

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = [[101, 7592, 2088, 102]]


@pytest.fixture(scope="module")
def weights():
    return need("huggingface_hub").hf_hub_download(MODEL, "model.safetensors")


@pytest.fixture(scope="module")
def folder(weights):
    need("huggingface_hub").hf_hub_download(MODEL, "config.json")
    return Path(weights).parent


@pytest.fixture(scope="module")
def reference(folder):
    return need("transformers").BertModel.from_pretrained(folder).eval()


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert len(ours) > 100
    for name, found in ours.items():
        needed = theirs[name]
        assert (type(found), found.dtype, found.shape) == (type(needed), needed.dtype, needed.shape)
        assert np.asarray(found).tobytes() == np.asarray(needed).tobytes(), name


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_weights_load_bit_for_bit(framework, mmap, weights):
    need(framework)
    theirs = need(f"safetensors.{framework}").load_file(weights)
    assert_same_bits(db.load(weights, framework, mmap=mmap), theirs)


@pytest.mark.parametrize("mmap", [True, False])
def test_weights_load_bit_for_bit_into_jax(mmap, weights):
    with need("jax").enable_x64(True):  # the position ids are int64
        theirs = need("safetensors.flax").load_file(weights)
        assert_same_bits(db.load(weights, "jax", mmap=mmap), theirs)


def test_weights_saved_again_are_the_same_to_the_ordinary_reader(weights, path):
    load_file = need("safetensors.numpy").load_file
    db.save(path, db.load(weights), metadata=db.load_metadata(weights))
    assert_same_bits(load_file(path), load_file(weights))


@pytest.mark.parametrize("mmap", [True, False])
def test_a_folder_feeds_load_state_dict(mmap, folder, reference):
    torch, model = need("torch"), type(reference)(reference.config).eval()
    state = db.load(folder, "torch", mmap=mmap)
    del state["embeddings.position_ids"]  # a buffer that Transformers no longer saves
    model.load_state_dict(state, assign=mmap)
    with torch.no_grad():
        tokens = torch.tensor(TOKENS)
        torch.testing.assert_close(model(tokens)[0], reference(tokens)[0])


def test_a_folder_feeds_a_jitted_function(folder, reference):
    jax, torch = need("jax"), need("torch")

    @jax.jit
    def first_queries(weights, tokens):
        def part(name):
            return weights[f"embeddings.{name}"]

        positions = part("position_ids")[:, : tokens.shape[1]]
        x = part("word_embeddings.weight")[tokens] + part("position_embeddings.weight")[positions]
        x = jax.nn.standardize(x + part("token_type_embeddings.weight")[0], epsilon=1e-12)
        x = x * part("LayerNorm.weight") + part("LayerNorm.bias")
        query = "encoder.layer.0.attention.self.query"
        return x @ weights[f"{query}.weight"].T + weights[f"{query}.bias"]

    with pytest.raises(db.DTypeError, match=r"tensor 'embeddings.position_ids': .*narrow=True"):
        db.load(folder, "jax")
    found = first_queries(db.load(folder, "jax", narrow=True), np.array(TOKENS))
    with torch.no_grad():
        embedded = reference.embeddings(torch.tensor(TOKENS))
        needed = reference.encoder.layer[0].attention.self.query(embedded)
    np.testing.assert_allclose(found, needed.numpy(), atol=1e-4)
