"""Makes a resident cache for a model, and selects the attention that reads it."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from gpuops.hf._architectures import BY_DECODER, Architecture, decoder_of, stock_class_name
from gpuops.hf._attention import IMPLEMENTATIONS
from gpuops.hf._cache import ResidentCache, ResidentLayer, store_for
from gpuops.hf._config import unshare_config
from gpuops.nn._kv_cache.checks import check_size

CURE = "use transformers' own cache"
REFUSED_SETTINGS = ("add_cross_attention", "use_bidirectional_attention", "output_attentions")


def make_cache(
    model: torch.nn.Module, max_batch: int, max_seq: int, *, dtype: torch.dtype | None = None
) -> Cache:
    """A resident cache for `generate(past_key_values=...)`, or for the model's `forward`.

    Calls with it use `cached_attention`, and others keep the model's earlier attention. If it
    raises, the model is unchanged.

    Args:
        model: A model that docs/fine-tuning.md lists, under any head, or a PEFT model of one.
        max_batch: The most sequences, counting each beam.
        max_seq: The most tokens in a sequence: padding, prompt and output.
        dtype: The model's by default; `torch.int8` quantizes the cache.
    """
    base = without_adapters(model)
    decoder = decoder_of(base)
    architecture = architecture_of(base, decoder)
    attentions = attention_modules(type(base).__name__, decoder, architecture.attention)
    implementation = implementation_for(base, decoder.config._attn_implementation)
    check_size("max_seq", max_seq)
    dtype = decoder.dtype if dtype is None else dtype
    layers = [layer_for(each, architecture, max_batch, max_seq, dtype) for each in attentions]
    # A layer that was copied, or taken from another model, has a config of its own.
    readers = decoder, *attentions
    if any(each.config._attn_implementation != implementation for each in readers):
        unshare_config(model)
        for each in readers:
            each.config._attn_implementation = implementation
    return ResidentCache(layers)


def without_adapters(model: Any) -> Any:
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise TypeError(
                f"make_cache: PEFT's prompt learning puts its own tokens in the cache; {CURE}"
            )
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            "make_cache: expected model to be a transformers PreTrainedModel, "
            f"got {type(model).__name__}"
        )
    return model


def architecture_of(model: Any, decoder: Any) -> Architecture:
    if (architecture := BY_DECODER.get(stock_class_name(decoder) or "")) is None:
        raise TypeError(
            f"make_cache: cannot tell how {type(model).__name__} attends; expected a model built "
            f"on transformers' {', '.join(BY_DECODER)}. In a model of your own, use "
            "gpuops.nn.KVCache"
        )
    return architecture


def attention_modules(name: str, decoder: Any, wanted: str) -> list[Any]:
    config = decoder.config
    for setting in REFUSED_SETTINGS:
        if getattr(config, setting, False):
            raise TypeError(
                f"make_cache: this {name} has {setting} set, which is not supported; {CURE}"
            )
    if not getattr(config, "is_causal", True):
        raise TypeError(
            f"make_cache: this {name} has is_causal=False, which is not supported; {CURE}"
        )
    found = [module for module in decoder.modules() if stock_class_name(module) == wanted]
    if not found or [each.layer_idx for each in found] != list(range(config.num_hidden_layers)):
        raise TypeError(
            f"make_cache: expected each of the {config.num_hidden_layers} layers of this {name} to "
            f"have transformers' {wanted}, got it in layers {[each.layer_idx for each in found]}"
        )
    return found


def implementation_for(model: Any, current: str) -> str:
    if current in IMPLEMENTATIONS.values():
        return current
    if current not in IMPLEMENTATIONS:
        usual = "sdpa" if model._supports_sdpa else "eager"
        raise TypeError(
            f"make_cache: expected this {type(model).__name__} to use sdpa or eager attention, "
            f"got {current}; call model.set_attn_implementation('{usual}') first"
        )
    return IMPLEMENTATIONS[current]


def layer_for(
    attention: Any, architecture: Architecture, max_batch: int, max_seq: int, dtype: torch.dtype
) -> ResidentLayer:
    config = attention.config
    heads = config.num_attention_heads // getattr(attention, "num_key_value_groups", 1)
    holder = config if architecture.all_layers_slide else attention
    window = getattr(holder, "sliding_window", None)
    is_capped = getattr(attention, "attn_logit_softcapping", None) is not None
    device = next(iter([*attention.parameters(), *attention.buffers()])).device
    if device.type == "meta" and any(hasattr(each, "_hf_hook") for each in attention.modules()):
        raise TypeError(
            f"make_cache: a device_map has offloaded layer {attention.layer_idx}, which is not "
            f"supported; quantize the model so that it fits, or {CURE}"
        )
    store = store_for(
        max_batch,
        max_seq,
        heads,
        getattr(attention, "head_dim", None) or attention.head_size,
        window,
        dtype=dtype,
        center_keys=dtype == torch.int8 and not is_capped,
        device=device,
    )
    return ResidentLayer(store, window)
