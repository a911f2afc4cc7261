"""Compares `generate` on the device with that of the plain model on the CPU."""

import copy

import peft
import torch
import transformers
from hf_models import FLOAT32, decoder
from torch.testing import assert_close

from gpuops.hf import optimize


def pair(family="llama", change=lambda model: model, **settings):
    model, reference = decoder(family, **settings)
    torch.manual_seed(1)
    model = change(model)
    if family == "gemma2":
        return optimize(model).to("vulkan"), reference
    return optimize(copy.deepcopy(model)).to("vulkan"), model


def on_device(inputs):
    return {name: tensor.to("vulkan") for name, tensor in inputs.items()}


class Logits(transformers.LogitsProcessor):
    def __init__(self, at_third_token=lambda: None):
        self.seen, self.at_third_token = [], at_third_token

    def __call__(self, input_ids, scores):
        self.seen.append(scores.cpu())
        if len(self.seen) == 3:
            self.at_third_token()
        return scores


def assert_generates_alike(model, reference, inputs, change=lambda _: None, own=(), **options):
    """`change` is made to each model in the middle. Only the device's gets the `own` options."""
    results = []
    for each, given in (model, on_device(inputs) | dict(own)), (reference, inputs):
        logits = Logits(lambda each=each: change(each))
        tokens = each.generate(
            **given, logits_processor=[logits], **{"max_new_tokens": 7} | options
        )
        results.append((tokens.cpu(), logits.seen))
    assert_close(*results, **FLOAT32)
    return results[1][0]


def assert_same_cache(cache, expected, mask):
    """But for the padded positions, which mean nothing. `mask` is that of the prompt."""
    length = expected.get_seq_length()
    assert type(cache) is type(expected) and cache.get_seq_length() == length
    seen = torch.nn.functional.pad(mask, (0, length - mask.size(1)), value=1)
    for found, wanted in zip(cache, expected, strict=True):
        kept = seen[:, None, -wanted[0].size(2) :, None]
        found, wanted = ([each.cpu().float() * kept for each in x[:2]] for x in (found, wanted))
        assert_close(found, wanted, **FLOAT32)


def with_adapters(model, **options):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    model.add_adapter("second", config)
    return model.eval()
