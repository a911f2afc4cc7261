"""patch_loss warns when another loss trains the model, and only then."""

import copy
import pickle
import types

import peft
import pytest
import torch
from hf_models import FAMILIES, assert_same_training_step, exact_copy, make_batch, tiny_model

from gpuops.hf import patch_loss

pytestmark = pytest.mark.filterwarnings("error:patch_loss")
REPLACED = "patch_loss: the model's forward was replaced.*have no effect"


def own_loss(model, input_ids, **_):
    return model.lm_head(model.base_model(input_ids).last_hidden_state).mean()


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_forward_that_goes_round_the_patch_gets_a_warning(family, adapted):
    inner = patch_loss(tiny_model(family), label_smoothing=0.3)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=family == "gpt2")
    model = peft.get_peft_model(inner, lora) if adapted else inner
    inner.forward = types.MethodType(own_loss, inner)
    for each in (model, copy.deepcopy(model)):
        with pytest.warns(match=REPLACED):
            each(**make_batch())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forward_that_wraps_the_patch_gets_none(family):
    model, batch = tiny_model(family), make_batch()
    reference, patched = exact_copy(model), patch_loss(model).forward
    model.forward = lambda **inputs: patched(**inputs)
    assert_same_training_step(model, reference, batch)
    assert model(**batch, return_logits=True).logits is not None
    del model.forward
    pickle.loads(pickle.dumps(model)).generate(batch["input_ids"], max_new_tokens=2)
    model.eval().base_model(batch["input_ids"])


def test_a_loss_from_the_logits_gets_a_warning_that_the_options_are_unused():
    ids = make_batch()["input_ids"]
    patch_loss(tiny_model())(ids).logits.mean().backward()
    logits = patch_loss(tiny_model(), z_loss=0.1)(ids).logits
    with pytest.warns(match="got no labels.*have no effect"):
        logits.mean().backward()


@pytest.mark.parametrize("adapted", [False, True])
def test_trls_trainer_gets_a_warning(tmp_path, adapted):
    trl = pytest.importorskip("trl", reason="scripts/test-transformers installs it")
    import datasets
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"0": 0, "1": 1, "2": 2}))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    )
    trainer = trl.SFTTrainer(
        patch_loss(tiny_model(), label_smoothing=0.3),
        trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, max_steps=1, save_strategy="no"),
        train_dataset=datasets.Dataset.from_dict({"input_ids": torch.randint(3, 60, (8, 7))}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if adapted else None,
    )
    with pytest.warns(match=REPLACED):
        trainer.train()
