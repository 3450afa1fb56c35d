"""Checkpoints of small models with random weights, to and from Transformers and Accelerate."""

import copy

import pytest

import dlpack_bridge as db
from tests.support import need

TEXT = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "bert": ("AutoModel", "float32", TEXT | {"intermediate_size": 37}),
    "llama": (
        "AutoModelForCausalLM",
        "bfloat16",
        TEXT | {"intermediate_size": 37, "tie_word_embeddings": True},
    ),
    "resnet": (
        "AutoModel",
        "float32",
        {"embedding_size": 8, "hidden_sizes": [16, 64], "depths": [2, 2], "layer_type": "basic"},
    ),
}


@pytest.fixture(scope="module")
def torch():
    return need("torch")


@pytest.fixture(scope="module", params=MODELS)
def model(request, torch):
    transformers, (kind, dtype, sizes) = need("transformers"), MODELS[request.param]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **sizes)
    return getattr(transformers, kind).from_config(config, dtype=getattr(torch, dtype)).eval()


def column_major(model):
    def relay(x):
        axes = tuple(reversed(range(x.ndim)))
        return x.permute(axes).contiguous().permute(axes)

    weights = {name: relay(x) for name, x in model.state_dict().items()}
    assert sum(not x.is_contiguous() for x in weights.values()) > 8
    return weights


def output(model, torch):
    image = torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)
    tokens = torch.tensor([[1, 75, 20, 2]])
    with torch.no_grad():
        return model.eval()(tokens if model.main_input_name == "input_ids" else image)[0]


def blank(model):
    fresh = type(model)(model.config).to(model.dtype)
    # The cast must spare the buffers that no checkpoint holds, as it does in `model`.
    for name, buffer in model.named_buffers():
        if name not in model.state_dict():
            fresh.get_buffer(name).data = buffer.clone()
    return fresh


@pytest.mark.parametrize("order", [None, "C"])
def test_transposed_weights_load_in_transformers(order, model, torch, tmp_path):
    model.config.save_pretrained(tmp_path)
    db.save(tmp_path / "model.safetensors", weights := column_major(model), order=order)
    loaded, notes = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values()), notes
    assert all(torch.equal(x, weights[name]) for name, x in loaded.state_dict().items())
    torch.testing.assert_close(output(loaded, torch), output(model, torch))


@pytest.mark.parametrize("model", ["resnet"], indirect=True)
def test_a_channels_last_model_loads_in_transformers_and_comes_back(model, torch, tmp_path):
    saved = copy.deepcopy(model).to(memory_format=torch.channels_last)
    saved.config.save_pretrained(tmp_path)
    db.save(tmp_path / "model.safetensors", weights := saved.state_dict())
    loaded, notes = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values()), notes
    torch.testing.assert_close(output(loaded, torch), output(saved, torch))
    ours = db.load(tmp_path, "torch")
    assert sum(not x.is_contiguous() for x in ours.values()) > 8
    torch.testing.assert_close(ours, dict(weights), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("order", [None, "C"])
def test_accelerate_loads_our_files(order, model, torch, path):
    db.save(path, column_major(model), metadata={"epoch": "7"}, order=order)
    fresh = blank(model)
    assert not torch.equal(output(fresh, torch), output(model, torch))
    need("accelerate").load_checkpoint_in_model(fresh, str(path))
    torch.testing.assert_close(output(fresh, torch), output(model, torch))
    assert db.load_metadata(path) == {"epoch": "7"}


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("shard_size", ["10KB", "1GB"])
def test_a_checkpoint_from_transformers_loads(shard_size, mmap, model, torch, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    files = list(tmp_path.glob("*.safetensors"))
    assert len(files) > 2 if shard_size == "10KB" else len(files) == 1
    written = {name for file in files for name in need("safetensors.torch").load_file(file)}
    weights = model.state_dict()
    assert weights.keys() - written <= {"lm_head.weight"}  # which is tied
    for path in (tmp_path, *tmp_path.glob("*.index.json")):
        loaded = db.load(path, mmap=mmap)
        assert loaded.keys() == written
        for name, tensor in loaded.items():
            torch.testing.assert_close(db.convert(tensor, "torch"), weights[name], rtol=0, atol=0)
        assert db.load_metadata(path) == {"format": "pt"}


@pytest.mark.parametrize("model", ["bert"], indirect=True)
@pytest.mark.parametrize("shard_size", ["10KB", "1GB"])
def test_variants_from_transformers_load(shard_size, model, torch, tmp_path):
    half = copy.deepcopy(model).half()
    half.save_pretrained(tmp_path, max_shard_size=shard_size, variant="fp16")
    assert (tmp_path / "model.safetensors.index.fp16.json").exists() == (shard_size == "10KB")
    torch.testing.assert_close(db.load(tmp_path, "torch"), half.state_dict(), rtol=0, atol=0)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert list(tmp_path.glob("*fp16*"))
    fresh = blank(model)
    fresh.load_state_dict(db.load(tmp_path, "torch"))
    assert torch.equal(output(fresh, torch), output(model, torch))
