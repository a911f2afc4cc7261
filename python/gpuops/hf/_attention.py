"""The attention and mask functions that `make_cache` selects.

They hold no state. Each knows a call with a `ResidentCache` by its arguments, and gives any other
to the implementation that the model had before, which is part of the name they are registered by.
"""

import functools
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    AttentionMaskInterface,
    causal_mask_function,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from gpuops.hf._cache import WRONG_CALLER, KeyCount, Padding, Unwritten
from gpuops.ops.kv_cache import kv_cache_update

# By the earlier implementation. Flash attention is absent: it picks its kernel by this name.
IMPLEMENTATIONS = {"sdpa": "gpuops_sdpa", "eager": "gpuops_eager"}


class CausalMask(NamedTuple):
    padding: Padding
    window: int | None


class OverlaidMask(NamedTuple):
    """The earlier implementation's mask, such as one in which an image's tokens see each other."""

    mask: Tensor


def make_mask(earlier: str, **arguments: Any) -> Any:
    key_count = arguments["kv_length"]
    if not isinstance(key_count, KeyCount):
        return ALL_MASK_ATTENTION_FUNCTIONS[earlier](**arguments)

    config, window = arguments["config"], arguments.get("local_size")
    is_overlaid = arguments.get("use_vmap") or (
        window is None and arguments["mask_function"] is not causal_mask_function
    )
    if not getattr(config, "is_causal", True):
        raise ValueError(
            "make_cache: expected a causal mask, got a bidirectional one; "
            "use transformers' own cache"
        )
    cache, batch = key_count.cache, arguments["batch_size"]
    if config.num_hidden_layers != len(cache.layers):
        raise ValueError(
            f"make_cache: expected a model of {len(cache.layers)} layers, as the cache has, "
            f"got {config.num_hidden_layers}"
        )
    padding = cache.captured_padding
    if padding is None:
        padding = cache.padding = padding_of(arguments["attention_mask"], batch, int(key_count))
    cache.begin_step(batch, key_count)
    if not is_overlaid:
        return CausalMask(padding, window)
    in_full = {"kv_length": int(key_count), "allow_is_causal_skip": False}
    if "allow_is_bidirectional_skip" in arguments:
        in_full["allow_is_bidirectional_skip"] = False
    return OverlaidMask(ALL_MASK_ATTENTION_FUNCTIONS[earlier](**arguments | in_full))


def padding_of(mask: Tensor | None, batch: int, key_count: int) -> Padding:
    if mask is None:
        return Padding()
    if mask.dim() != 2 or mask.size(0) != batch or mask.size(1) < key_count:
        raise ValueError(
            f"make_cache: expected attention_mask to cover the cached and the new tokens, "
            f"{[batch, key_count]}, got {list(mask.shape)}; reset the cache before a new prompt"
        )
    mask = mask[:, :key_count]
    if mask.all():
        return Padding()
    first_pos = (mask.cumsum(1) == 0).sum(1)
    has_holes = (mask[:, :-1] > mask[:, 1:]).any()
    return Padding(first_pos, mask.clone() if has_holes else None)


def attend(
    earlier: str,
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    has_cache, has_mask = (
        isinstance(key, Unwritten),
        isinstance(attention_mask, CausalMask | OverlaidMask),
    )
    if not has_cache and not has_mask:
        return attend_as_before(earlier, module, query, key, value, attention_mask, **options)
    if not has_mask:
        raise RuntimeError(WRONG_CALLER)
    if not has_cache or options.get("dropout"):
        raise ValueError(
            "make_cache: the cache is for inference, without attention dropout or gradient "
            "checkpointing; call model.eval()"
        )
    if options.get("output_attentions"):
        raise ValueError(
            "make_cache: output_attentions needs scores, which are never stored; "
            "use transformers' own cache to get them"
        )
    layer = key.layer
    if isinstance(attention_mask, OverlaidMask):
        return attend_overlaid(earlier, module, query, key, attention_mask.mask, **options)
    if attention_mask.window != layer.sliding_window:
        raise ValueError(
            f"make_cache: expected a sliding window of {layer.sliding_window}, as the cache has, "
            f"got {attention_mask.window}"
        )
    q, k, v = query.transpose(1, 2), key.key.transpose(1, 2), key.value.transpose(1, 2)
    first_pos, key_mask, position = attention_mask.padding
    if is_plain_prompt(query, key, attention_mask, options):
        if position is None:
            layer.store.update(k, v)
        else:
            kv_cache_update([layer.store.k_cache, layer.store.v_cache], [k, v], 0)
        return F.scaled_dot_product_attention(
            query, key.key, key.value, is_causal=True, scale=options.get("scaling"), enable_gqa=True
        ).transpose(1, 2), None
    settings = options.get("scaling"), options.get("softcap"), first_pos, key_mask
    if position is None:
        return layer.store.attend(q, k, v, *settings), None
    return layer.store._attend_at(position, q, k, v, *settings), None


def is_plain_prompt(query: Tensor, new: Unwritten, mask: CausalMask, options: Any) -> bool:
    """Training's kernels can take it, and are far quicker on GPUs other than NVIDIA's."""
    store = new.layer.store
    return (
        query.size(2) >= 32
        and query.device.type == "vulkan"
        and not torch.compiler.is_compiling()
        and mask.padding.first_pos is None
        and (mask.window is None or mask.window >= query.size(2))
        and options.get("softcap") is None
        and query.dtype == new.key.dtype == new.value.dtype == store.k_cache.dtype
        and store.length == 0
    )


def attend_overlaid(
    earlier: str, module: Any, query: Tensor, new: Unwritten, mask: Tensor, **options: Any
) -> Any:
    """By the earlier implementation, over a copy of the cache. Only prompts have such masks."""
    layer, keys, values = new.layer, new.key, new.value
    if layer.store.length > 0:
        keys = torch.cat([layer.keys.to(keys), keys], 2)
        values = torch.cat([layer.values.to(values), values], 2)
    overwritten = mask.size(-1) - keys.size(2)  # by a ring
    unseen = mask[..., :overwritten]
    if overwritten and (unseen if mask.dtype == torch.bool else unseen == 0).any():
        raise ValueError(
            "make_cache: expected a mask within the sliding window, got a wider one; "
            "use transformers' own cache"
        )
    result = attend_as_before(
        earlier, module, query, keys, values, mask[..., overwritten:], **options
    )
    layer.store.update(new.key.transpose(1, 2), new.value.transpose(1, 2))
    return result


def attend_as_before(earlier: str, module: Any, *tensors: Any, **options: Any) -> Any:
    if earlier != "eager":
        return ALL_ATTENTION_FUNCTIONS[earlier](module, *tensors, **options)
    if getattr(module, "reorder_and_upcast_attn", False):  # GPT-2 does this only under "eager"
        return module._upcast_and_reordered_attn(*tensors)
    # The registry has no eager attention: each model's file has its own.
    source = sys.modules[type(module).forward.__module__]
    return source.eager_attention_forward(module, *tensors, **options)


for earlier_name, name in IMPLEMENTATIONS.items():
    AttentionInterface.register(name, functools.partial(attend, earlier_name))
    AttentionMaskInterface.register(name, functools.partial(make_mask, earlier_name))
