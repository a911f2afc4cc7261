"""Tiny random models, and their comparison with an unpatched float64 copy."""

import copy
import inspect

import tokenizers
import torch
import transformers
from torch.testing import assert_close
from transformers.masking_utils import eager_mask
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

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


MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 4},
    "qwen2": MIXED | {"use_sliding_window": True},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": MIXED,
}


def capped_attention(module, query, key, value, mask, **options):
    """Gemma 2's eager softmax is float32, where float64's mask would be -inf and padding NaN."""
    return eager_attention_forward(module, query, key, value, mask.clamp(min=-1e30), **options)


transformers.AttentionInterface.register("capped", capped_attention)
transformers.AttentionMaskInterface.register("capped", eager_mask)


def decoder(family="llama", device="cpu", **settings):
    model = tiny_model(family, num_hidden_layers=2, **(SETTINGS.get(family, {}) | settings))
    model.generation_config.eos_token_id = None
    reference = exact_copy(model.eval().to(device))
    if family == "gemma2":  # transformers' sdpa ignores the soft cap
        reference.set_attn_implementation("capped")
    return model, reference


def prompt(device="cpu", padding=(0, 3), length=7):
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    input_ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": input_ids.to(device), "attention_mask": mask.to(device)}


def number_tokenizer():
    """Each token is a number of two digits."""
    words = {f"{n:02}": n for n in range(VOCABULARY)} | {"abcdef": VOCABULARY}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "03"))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
