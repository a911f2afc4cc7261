"""Each row of the table of architectures, against the stock model in float64."""

import pytest
import torch
from architectures import NAMES, VISION, model_and_reference, with_an_image
from hf_models import (
    CACHE,
    FAMILIES,
    FLOAT32,
    assert_same_training_step,
    make_batch,
    prompt,
    tiny_model,
)
from torch.testing import assert_close

from gpuops.hf import make_cache, patch_loss
from gpuops.hf._architectures import BY_DECODER, decoder_of

pytestmark = pytest.mark.filterwarnings("error:patch_loss")


def test_every_row_is_tested():
    models = [*map(tiny_model, FAMILIES), *(model_and_reference(name)[0] for name in NAMES)]
    assert {type(decoder_of(model)).__name__ for model in models} == BY_DECODER.keys()


@pytest.mark.parametrize("name", NAMES)
def test_loss_gradients_and_logits(name):
    (model, reference), batch = model_and_reference(name), make_batch()
    if name in VISION:
        batch = with_an_image(name, prompt(padding=(0, 0)))
        batch["labels"] = batch["input_ids"]
    assert_same_training_step(patch_loss(model).train(), reference.train(), batch)
    output, expected = model(**batch, return_logits=True), reference(**batch)
    assert_close(output.logits, expected.logits.float(), **FLOAT32)
    assert_close(output.loss, expected.loss.float())


@pytest.mark.parametrize("return_logits", [False, True])
def test_loss_options_come_after_the_models_own_scale(return_logits):
    (model, reference), ids = model_and_reference("granite"), make_batch()["input_ids"]
    logits = 3 * torch.tanh(reference(ids).logits[:, :-1] * 2 / 3)
    patch_loss(model, softcap=3.0, logit_scale=2.0)
    loss = model(ids, labels=ids, return_logits=return_logits).loss
    assert_close(loss, torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:]).float())


def generated(model, inputs, **options):
    output = model.generate(
        **inputs, max_new_tokens=5, return_dict_in_generate=True, output_logits=True, **options
    )
    return output.sequences, output.logits


@pytest.mark.parametrize(
    ("name", "has_image"), [*((name, False) for name in NAMES), *((name, True) for name in VISION)]
)
def test_generating_with_make_cache(name, has_image):
    routing = {"output_router_logits": False} if name in ("mixtral", "qwen3_moe") else {}
    model, reference = model_and_reference(name, **routing)
    inputs = with_an_image(name, prompt()) if has_image else prompt()
    cache = make_cache(model, 2, 24)
    assert_close(
        generated(model, inputs, **{CACHE: cache}), generated(reference, inputs), **FLOAT32
    )
    assert cache.get_seq_length() == inputs["input_ids"].size(1) + 4


@torch.no_grad()
@pytest.mark.parametrize("length", [3, 300], ids=["short", "past the ring"])
def test_an_image_may_follow_cached_text(length):
    model, reference = model_and_reference("gemma3")
    inputs = with_an_image("gemma3", prompt(padding=(0, 1), length=length + 2))
    cache, ids = make_cache(model, 2, 320), inputs["input_ids"]
    model(ids[:, :length], attention_mask=inputs["attention_mask"][:, :length], **{CACHE: cache})
    logits = model(**inputs | {"input_ids": ids[:, length:], CACHE: cache}).logits
    assert_close(logits, reference(**inputs).logits[:, length:].float(), **FLOAT32)
