"""Which layers hf.quantize chooses, what it says of the rest, and the model's own methods after."""

import copy
import warnings

import every_model
import pytest
import torch
import transformers
from hf_models import VOCABULARY, make_batch, tiny_model
from int8_layers import assert_same_state, snapshot
from transformers.pytorch_utils import Conv1D

from gpuops.hf import quantize
from gpuops.nn import Int8Linear

SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 67}
SHAPES = {
    "distilbert": {"hidden_dim": 24},
    "bart": {"decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
    "gpt2": {},
    "bloom": {},
    "falcon": {},
}


def built(family, task=""):
    shape = SHAPE | SHAPES.get(family, {"intermediate_size": 24})
    config = transformers.AutoConfig.for_model(family, **shape)
    return getattr(transformers, f"AutoModel{task}").from_config(config).eval()


def float_layers(model):
    return {name for name, each in model.named_modules() if type(each) in (torch.nn.Linear, Conv1D)}


@pytest.mark.parametrize(
    ("family", "task", "heads"),
    [
        ("bert", "", "pooler.dense"),
        ("bert", "ForSequenceClassification", "bert.pooler.dense classifier"),
        ("bert", "ForMultipleChoice", "bert.pooler.dense classifier"),
        ("bert", "ForTokenClassification", "classifier"),
        ("bert", "ForQuestionAnswering", "qa_outputs"),
        ("bert", "ForMaskedLM", "cls.predictions.transform.dense cls.predictions.decoder"),
        ("albert", "ForSequenceClassification", "albert.pooler classifier"),
        ("roberta", "ForSequenceClassification", "classifier.dense classifier.out_proj"),
        ("distilbert", "ForSequenceClassification", "pre_classifier classifier"),
        ("distilbert", "ForMaskedLM", "vocab_transform vocab_projector"),
        ("gpt2", "ForSequenceClassification", "score"),
        ("bart", "", ""),
        ("bart", "ForSeq2SeqLM", "lm_head"),
    ],
)
def test_task_heads_stay_float_by_default(family, task, heads):
    assert float_layers(quantize(built(family, task))) == set(heads.split())


def test_the_heads_of_a_model_with_no_base_model_stay_float():
    encoder, decoder = built("bert"), built("gpt2", "ForCausalLM")
    model = transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder)
    assert float_layers(quantize(model)) == {"encoder.pooler.dense", "decoder.lm_head"}


def test_a_given_skip_is_all_that_is_skipped():
    assert float_layers(quantize(built("bert", "ForMultipleChoice"), skip=())) == set()


@pytest.mark.parametrize("skip", [None, (), ["pooler"]])
@pytest.mark.parametrize(
    ("family", "task"),
    [("bloom", "ForCausalLM"), ("falcon", "ForCausalLM"), ("bert", "ForQuestionAnswering")],
)
def test_a_layer_that_cannot_be_quantized_needs_no_skip(family, task, skip):
    model = built(family, task)
    model.pooler = torch.nn.Linear(4, 4)
    model.base_model.plain = torch.nn.Linear(4, 4)
    model.base_model.hooked = torch.nn.Linear(4, 4)
    model.base_model.hooked.register_forward_hook(print)
    left = float_layers(quantize(model, skip=skip and iter(skip)))
    assert any(name.endswith("hooked") for name in left)
    assert bool(left & {"lm_head", "qa_outputs"}) == (skip is None)
    assert ("pooler" in left) == (skip != ())
    assert any(isinstance(each, Int8Linear) for each in model.modules())


def test_unusual_experts_warn_with_the_share_left():
    model = every_model.tiny_model("llama4_text")
    total = model.num_parameters()
    with pytest.warns(UserWarning, match="of this Llama4ForCausalLM's .*experts") as caught:
        quantize(model)
    left = sum(parameter.numel() for parameter in model.parameters())
    assert f"quantize: {left / total:.0%} of" in str(caught[0].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantize(tiny_model())


@pytest.mark.parametrize("skip", [None, ()])
@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_model(tie_word_embeddings=False),
        lambda: tiny_model("gpt2", tie_word_embeddings=True),
        lambda: built("bert", "ForMaskedLM"),
    ],
)
def test_num_parameters_is_the_float_models(tmp_path, make, skip):
    def counts(model):
        whole = model.num_parameters(), model.num_parameters(exclude_embeddings=True)
        return *whole, model.base_model.num_parameters()

    model = make()
    expected = counts(model)
    quantize(model, skip=skip).save_pretrained(tmp_path)
    assert counts(model) == counts(copy.deepcopy(model)) == expected
    assert counts(type(model).from_pretrained(tmp_path)) == expected
    assert model.num_parameters(True) == sum(each.numel() for each in model.parameters())


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_an_int8_head_is_refused_and_changes_nothing(tied):
    model = quantize(tiny_model(tie_word_embeddings=tied), skip=())
    before = snapshot(model)
    for options in ({"new_num_tokens": 70}, {"new_num_tokens": 60}, {"pad_to_multiple_of": 8}):
        with pytest.raises(RuntimeError, match="Int8Linear, which cannot be resized"):
            model.resize_token_embeddings(**options)
    assert model.resize_token_embeddings() is model.resize_token_embeddings(VOCABULARY)
    model.init_weights()
    assert_same_state(model.state_dict(), before)
    assert model.config.vocab_size == VOCABULARY


@pytest.mark.parametrize("tied", [False, True])
def test_a_float_head_can_be_resized(tied):
    model = quantize(tiny_model(tie_word_embeddings=tied))
    model.resize_token_embeddings(70, mean_resizing=False)
    assert model(make_batch()["input_ids"]).logits.size(-1) == 70
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
