"""convert_tree and assert_close on the objects of attrs, Transformers and other libraries."""

import functools

import numpy as np
import pytest

import dlpack_bridge as db
from dlpack_bridge.testing import assert_close
from tests.support import need

pytestmark = pytest.mark.filterwarnings("error::dlpack_bridge.BridgeWarning")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("slots", [False, True])
def test_an_attrs_class(frozen, slots):
    attrs, torch = need("attrs"), need("torch")

    @attrs.define(frozen=frozen, slots=slots)
    class Sample:
        _x = attrs.field(converter=np.asarray, validator=attrs.validators.instance_of(np.ndarray))
        doubled = attrs.field(init=False, default=attrs.Factory(lambda self: 2 * self._x, True))
        name = attrs.field(default="a")

    given = Sample([1, 2], name="b")
    result = db.convert_tree(given, "torch")
    assert (type(result), result.name, type(given._x)) == (Sample, "b", np.ndarray)
    assert result._x.data_ptr() == given._x.ctypes.data
    assert torch.equal(result.doubled, torch.tensor([2, 4]))
    assert_close(result, given)


@pytest.mark.parametrize("slots", [False, True])
def test_an_attrs_class_computes_its_cached_properties_again(slots):
    attrs = need("attrs")

    @attrs.define(slots=slots)
    class Sample:
        x = attrs.field()

        @functools.cached_property
        def kind(self):
            return type(self.x)

    given = Sample(db.from_dlpack(b"a"))
    assert given.kind is db.Tensor
    assert db.convert_tree(given, "numpy").kind is np.ndarray


def test_a_sorted_dict_does_not_share_its_index_of_keys():
    given = need("sortedcontainers").SortedDict(str.lower, B=db.from_dlpack(b"a"))
    result = db.convert_tree(given, "numpy")
    result["a"] = None
    assert (type(result), type(result["B"])) == (type(given), np.ndarray)
    assert (list(result), list(given)) == (["a", "B"], ["B"])


def test_a_tokenizers_output():
    torch, transformers, tokenizers = need("torch"), need("transformers"), need("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "cat": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    given = tokenizer(["a cat", "cat"], padding=True, return_tensors="np")
    result = db.convert_tree(given, "torch")
    assert (type(result), list(result)) == (type(given), list(given))
    assert torch.equal(result.input_ids, torch.tensor([[1, 2], [2, 0]]))
    assert (result.word_ids(1), result.tokens(0)) == ([0, None], ["a", "cat"])
    assert (result.encodings is given.encodings, type(given.input_ids)) == (True, np.ndarray)


def test_a_models_output():
    torch, transformers = need("torch"), need("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        given = model(ids, output_hidden_states=True, use_cache=False)
    result = db.convert_tree(given, "numpy")
    assert (type(result), list(result), result.loss) == (type(given), list(given), None)
    assert result.logits is result["logits"] is result[0]
    assert result.logits.ctypes.data == given.logits.data_ptr()
    assert [*map(type, result.hidden_states)] == [np.ndarray] * 2
    assert_close(model(ids, output_hidden_states=True, use_cache=False), result)
    given.loss = torch.ones(())  # this sets a field, and no item
    assert type(db.convert_tree(given, "numpy").loss) is np.ndarray


def test_an_equinox_model():
    equinox, jax, torch = need("equinox"), need("jax"), need("torch")
    model, x = equinox.nn.MLP(2, 3, 4, 2, key=jax.random.key(0)), jax.numpy.ones(2)
    result = db.convert_tree(model, "torch")
    assert jax.tree.structure(result) == jax.tree.structure(model)
    assert (type(result.layers[2].bias), result.activation) == (torch.Tensor, model.activation)
    np.testing.assert_array_equal(db.convert_tree(result, "jax")(x), model(x))
    assert_close(result, model)
    changed = equinox.tree_at(lambda m: m.layers[1].bias, model, jax.numpy.ones(4))
    with pytest.raises(AssertionError, match=r"At actual\.layers\[1\]\.bias: 4 of 4"):
        assert_close(result, changed)


@pytest.mark.parametrize("library", ["astropy", "pint"])
def test_quantities_must_have_one_unit(library):
    quantity = need("astropy.units" if library == "astropy" else "pint").Quantity
    metres = quantity(np.ones(2), "m")
    assert_close(metres, quantity(np.ones(2), "m"))
    with pytest.raises(AssertionError, match=r"At actual\[0\]: Units differ"):
        assert_close([metres], [quantity(np.ones(2), "km")])
