"""Makes a resident cache for a model, and selects the attention that reads it."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from gpuops.hf._attention import IMPLEMENTATIONS
from gpuops.hf._cache import ResidentCache, ResidentLayer, store_for
from gpuops.hf._config import unshare_config
from gpuops.nn._kv_cache.cache import check_size

# Each backbone, and its attention class, which hands what the cache returns straight to the
# attention function, with a causal mask and no bias.
ARCHITECTURES = {
    "GPT2Model": "GPT2Attention",
    "LlamaModel": "LlamaAttention",
    "MistralModel": "MistralAttention",
    "Qwen2Model": "Qwen2Attention",
    "Qwen3Model": "Qwen3Attention",
    "GemmaModel": "GemmaAttention",
    "Gemma2Model": "Gemma2Attention",
    "Gemma3TextModel": "Gemma3Attention",
}
REFUSED_SETTINGS = ("add_cross_attention", "use_bidirectional_attention", "output_attentions")


def make_cache(
    model: torch.nn.Module, max_batch: int, max_seq: int, *, dtype: torch.dtype | None = None
) -> Cache:
    """A resident cache for `generate(past_key_values=...)`, or for the model's `forward`.

    Calls with it use `cached_attention`, and others keep the model's earlier attention. If it
    raises, the model is unchanged.

    Args:
        model: A GPT-2, Llama, Mistral, Qwen or Gemma model, or a PEFT model of one.
        max_batch: The most sequences, counting each beam.
        max_seq: The most tokens in a sequence: padding, prompt and output.
        dtype: The model's by default; `torch.int8` quantizes the cache.
    """
    base = without_adapters(model)
    attentions = attention_modules(base)
    implementation = implementation_for(base)
    check_size("max_seq", max_seq)
    dtype = base.dtype if dtype is None else dtype
    layers = [layer_for(attention, max_batch, max_seq, dtype) for attention in attentions]
    if base.config._attn_implementation != implementation:
        unshare_config(model)
        base.config._attn_implementation = implementation
    return ResidentCache(layers)


def without_adapters(model: Any) -> Any:
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise TypeError("make_cache: PEFT's prompt learning puts its own tokens in the cache")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            "make_cache: expected model to be a transformers PreTrainedModel, "
            f"got {type(model).__name__}"
        )
    return model


def stock_class_name(module: torch.nn.Module) -> str | None:
    """The transformers class whose forward the module runs, if there is one."""
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return owner.__name__ if owner.__module__.startswith("transformers.models.") else None


def attention_modules(model: Any) -> list[Any]:
    name, backbone, config = type(model).__name__, model.base_model, model.config
    wanted = ARCHITECTURES.get(stock_class_name(backbone) or "")
    if wanted is None:
        raise TypeError(
            f"make_cache: cannot tell how {name} attends; expected a model built on transformers' "
            f"{', '.join(ARCHITECTURES)}. In a model of your own, use gpuops.nn.KVCache"
        )
    for setting in REFUSED_SETTINGS:
        if getattr(config, setting, False):
            raise TypeError(f"make_cache: this {name} has {setting} set, which is not supported")
    if not getattr(config, "is_causal", True):
        raise TypeError(f"make_cache: this {name} has is_causal=False, which is not supported")
    found = [module for module in backbone.modules() if stock_class_name(module) == wanted]
    if not found or [each.layer_idx for each in found] != list(range(config.num_hidden_layers)):
        raise TypeError(
            f"make_cache: expected each of the {config.num_hidden_layers} layers of this {name} to "
            f"have transformers' {wanted}, got it in layers {[each.layer_idx for each in found]}"
        )
    return found


def implementation_for(model: Any) -> str:
    current = model.config._attn_implementation
    if current in IMPLEMENTATIONS.values():
        return current
    if current not in IMPLEMENTATIONS:
        usual = "sdpa" if model._supports_sdpa else "eager"
        raise TypeError(
            f"make_cache: expected this {type(model).__name__} to use sdpa or eager attention, "
            f"got {current}; call model.set_attn_implementation('{usual}') first"
        )
    return IMPLEMENTATIONS[current]


def layer_for(attention: Any, max_batch: int, max_seq: int, dtype: torch.dtype) -> ResidentLayer:
    config = attention.config
    heads = config.num_attention_heads // getattr(attention, "num_key_value_groups", 1)
    # Mistral's layers all slide, and do not say so themselves.
    holder = config if stock_class_name(attention) == "MistralAttention" else attention
    window = getattr(holder, "sliding_window", None)
    is_capped = getattr(attention, "attn_logit_softcapping", None) is not None
    store = store_for(
        max_batch,
        max_seq,
        heads,
        attention.head_dim,
        window,
        dtype=dtype,
        center_keys=dtype == torch.int8 and not is_capped,
        device=next(iter([*attention.parameters(), *attention.buffers()])).device,
    )
    return ResidentLayer(store, window)
