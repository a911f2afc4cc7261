"""PEFT over int8 layers: each use works, or is refused by name. LoRA's training and merging are
tested with hf.quantize."""

import pytest
import torch
import transformers
from hf_models import make_batch, tiny_model
from int8_layers import assert_same_state, snapshot
from placement import same_bits

from gpuops.hf import quantize

peft = pytest.importorskip("peft")

NOT_A_MATRIX = "Int8Linear: weight holds int8 tiles"


def one_tile_model():
    """up_proj is one whole tile, which broadcasts against the matrix that it stands for."""
    return quantize(tiny_model(hidden_size=32, intermediate_size=64)).eval()


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LoraConfig", {"init_lora_weights": False}),
        ("IA3Config", {"init_ia3_weights": False, "feedforward_modules": []}),
        ("VeraConfig", {"init_weights": False}),
    ],
)
def test_merging_one_layer_by_hand_is_refused_and_changes_nothing(kind, options, safe_merge):
    base, inputs = one_tile_model(), make_batch()
    unadapted = base(**inputs).logits
    model = peft.get_peft_model(base, getattr(peft, kind)(target_modules=["up_proj"], **options))
    before, expected = snapshot(model), model(**inputs).logits
    with pytest.raises(RuntimeError, match=NOT_A_MATRIX):
        base.model.layers[0].mlp.up_proj.merge(safe_merge=safe_merge)
    assert_same_state(model.state_dict(), before)
    assert same_bits(model(**inputs).logits, expected) and not same_bits(expected, unadapted)
    assert same_bits(model.unload()(**inputs).logits, unadapted)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("LoraConfig", {"use_dora": True}, NOT_A_MATRIX),
        ("LoraConfig", {"init_lora_weights": "pissa"}, "PiSSA under float32"),
        ("LoraConfig", {"init_lora_weights": "olora"}, "Unsupported data type .* torch.int8"),
        ("LoHaConfig", {}, NOT_A_MATRIX),
        ("LoKrConfig", {}, NOT_A_MATRIX),
    ],
)
def test_adapters_that_start_from_the_matrix_are_refused(kind, options, message):
    model = one_tile_model()
    before = snapshot(model)
    with pytest.raises((RuntimeError, TypeError), match=message):
        peft.get_peft_model(model, getattr(peft, kind)(target_modules=["up_proj"], **options))
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize("module", ["down_proj", "mlp"])
def test_modules_to_save_refuses_int8_layers(module):
    model, inputs = one_tile_model(), make_batch()
    expected = model(**inputs).logits
    with pytest.raises(RuntimeError, match="cannot be trained, but PEFT's modules_to_save"):
        peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[module])
        )
    assert same_bits(model(**inputs).logits, expected)


def test_the_head_of_a_classifier_trains():
    classifier = transformers.AutoModelForSequenceClassification.from_config(tiny_model().config)
    model = peft.get_peft_model(quantize(classifier), peft.LoraConfig(task_type="SEQ_CLS"))
    model(make_batch()["input_ids"], labels=torch.tensor([0, 1, 0])).loss.backward()
    assert classifier.score.modules_to_save["default"].weight.grad.any()


def test_dora_is_refused_by_name_in_4_bits_too():
    config = peft.LoraConfig(target_modules=["up_proj"], use_dora=True)
    with pytest.raises(RuntimeError, match=r"Int4Linear: .* so a DoRA adapter is refused"):
        peft.get_peft_model(quantize(tiny_model(), bits=4), config)
