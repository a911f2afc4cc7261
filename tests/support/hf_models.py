"""Tiny random models, and their comparison with an unpatched float64 copy."""

import copy
import inspect

import torch
import transformers
from torch.testing import assert_close

from gpuops.hf import patch_loss

VOCABULARY = 67
FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]
FLOAT32 = {"rtol": 1e-4, "atol": 1e-5}
# Newer releases of transformers have renamed the argument.
IS_RENAMED = "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters
CACHE = "cache" if IS_RENAMED else "past_key_values"


def tiny_model(family="llama", **settings):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "gpt2":
        shape |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        shape |= {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.2, **(shape | tokens | settings)
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def exact_copy(model):
    return copy.deepcopy(model).double()


def make_batch(device="cpu"):
    input_ids = torch.randint(3, VOCABULARY, (3, 7), device=device)
    attention_mask = torch.ones_like(input_ids)
    attention_mask[0, 5:] = 0
    labels = input_ids.masked_fill(attention_mask == 0, -100)
    labels[1, :3] = -100
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}


def gradients(model):
    return {name: p.grad.double() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_training_step(patched, reference, inputs):
    output, expected = patched(**inputs), reference(**inputs)
    assert output.logits is None and type(output) is type(expected)
    assert list(output) == [name for name in expected if name != "logits"]
    assert_close(output.loss, expected.loss.float(), rtol=1e-5, atol=0)
    output.loss.backward()
    expected.loss.backward()
    assert gradients(reference)
    assert_close(gradients(patched), gradients(reference), **FLOAT32)


def assert_patch_changes_nothing(model, inputs):
    reference = exact_copy(model)
    assert patch_loss(model) is model
    assert_same_training_step(model, reference, inputs)
