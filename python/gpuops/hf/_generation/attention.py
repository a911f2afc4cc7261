"""The attention and mask functions that `make_cache` selects.

Each knows a call with a `ResidentCache` or with pages by its arguments, and gives any other
to the implementation that the model had before, which is part of the name they are registered by.
"""

import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers.integrations import sdpa_attention
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    AttentionMaskInterface,
    causal_mask_function,
    eager_mask,
    sdpa_mask,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from gpuops.hf._architectures import forward_owner
from gpuops.hf._fused_layers.function_recognition import eager_attention_kind
from gpuops.hf._generation.cache import KeyCount, Padding, Unwritten, WrongCallerError
from gpuops.hf._serving.pages import Paged
from gpuops.hf._stock_code import is_as_shipped
from gpuops.ops.attention import cached_attention

# By the earlier implementation. Flash attention is absent: it picks its kernel by this name.
IMPLEMENTATIONS = {"sdpa": "gpuops_sdpa", "eager": "gpuops_eager"}
STOCK_MASKS = {"sdpa": sdpa_mask, "eager": eager_mask}
SDPA_OPTIONS = inspect.signature(sdpa_attention.sdpa_attention_forward).parameters.keys()
UNSUPPORTED_OPTIONS = SDPA_OPTIONS - {"dropout", "scaling", "is_causal"}


SELECTING = threading.Lock()
SELECTIONS: Counter[int] = Counter()  # by a config's id, since threads may share a model


@contextmanager
def selected_for_now(configs: list[Any]) -> Iterator[None]:
    """Leaves the configs as they were, since transformers refuses our names in other uses."""
    with SELECTING:
        changed = [
            each
            for each in configs
            if SELECTIONS[id(each)] or each._attn_implementation in IMPLEMENTATIONS
        ]
        for config in changed:
            SELECTIONS[id(config)] += 1
            name = config._attn_implementation
            config._attn_implementation = IMPLEMENTATIONS.get(name, name)
    try:
        yield
    finally:
        with SELECTING:
            for config in changed:
                SELECTIONS[id(config)] -= 1
                if SELECTIONS[id(config)] == 0:
                    del SELECTIONS[id(config)]
                    config._attn_implementation = config._attn_implementation.removeprefix(
                        "gpuops_"
                    )


class Mask(NamedTuple):
    padding: Padding
    window: int | None
    # The earlier implementation's mask, if it is more than causal, as with an image.
    overlaid: Tensor | None
    in_full: Callable[[], Tensor]
    is_on_trial: bool
    shown_keys: int | None


class UnusualMask:
    """On trial, one that is neither causal, a sliding window nor chunks."""


def make_mask(earlier: str, **arguments: Any) -> Any:
    key_count = arguments["kv_length"]
    if not isinstance(key_count, KeyCount):
        return ALL_MASK_ATTENTION_FUNCTIONS[earlier](**arguments)

    config, window = arguments["config"], arguments.get("local_size")
    overlay = "unknown" if arguments.get("use_vmap") else overlay_of(arguments["mask_function"])
    is_chunked = key_count.cache.is_on_trial and overlay == "chunked_overlay"
    is_overlaid = not is_chunked and overlay != (window and "sliding_window_overlay")
    if is_overlaid and key_count.cache.is_on_trial:
        return UnusualMask()  # some models make one that no layer uses
    if not getattr(config, "is_causal", True):
        raise ValueError(
            "make_cache: expected a causal mask, got a bidirectional one; "
            "use transformers' own cache"
        )
    cache, batch = key_count.cache, arguments["batch_size"]
    if not cache.is_on_trial and config.num_hidden_layers != len(cache.layers):
        raise ValueError(
            f"make_cache: expected a model of {len(cache.layers)} layers, as the cache has, "
            f"got {config.num_hidden_layers}"
        )
    padding = cache.captured_padding or padding_of(
        arguments["attention_mask"], batch, int(key_count)
    )
    if is_chunked:
        padding = from_start_of_chunk(padding, arguments["local_size"])
    cache.begin_step(batch, key_count)
    arguments |= {"kv_length": int(key_count), "allow_is_causal_skip": False}
    if "allow_is_bidirectional_skip" in arguments:
        arguments["allow_is_bidirectional_skip"] = False
    in_full = functools.partial(ALL_MASK_ATTENTION_FUNCTIONS[earlier], **arguments)
    overlaid = in_full() if is_overlaid else None
    return Mask(padding, window, overlaid, in_full, cache.is_on_trial, cache.shown_keys)


def overlay_of(mask_function: Any) -> str | None:
    """The name of what narrows a causal mask, if anything does."""
    if mask_function is causal_mask_function:
        return None
    is_intersection = mask_function.__qualname__.startswith("and_masks.")
    parts = mask_function.__closure__[0].cell_contents if is_intersection else ()
    names = [each.__qualname__.partition(".")[0] for each in parts]
    return names[0] if names[1:] == ["causal_mask_function"] else "unknown"


def from_start_of_chunk(padding: Padding, size: int) -> Padding:
    """Chunks count from a sequence's first token."""
    position: Any = padding.position
    seen = position if padding.first_pos is None else position - padding.first_pos
    return padding._replace(first_pos=position - seen % size)


def padding_of(mask: Tensor | None, batch: int, key_count: int) -> Padding:
    if mask is None:
        return Padding()
    if mask.dim() != 2 or mask.size(0) != batch or mask.size(1) < key_count:
        raise ValueError(
            f"make_cache: expected attention_mask to cover the cached and the new tokens, "
            f"{[batch, key_count]}, got {list(mask.shape)}; reset the cache before a new prompt"
        )
    mask = mask[:, :key_count].bool()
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
    if isinstance(attention_mask, UnusualMask):
        raise RuntimeError("its mask is neither causal, a sliding window nor chunks")
    if isinstance(key, Paged):
        return attend_over_pages(earlier, module, query, key, value, attention_mask, options), None
    has_cache, has_mask = isinstance(key, Unwritten), isinstance(attention_mask, Mask)
    if not has_cache and not has_mask:
        return attend_as_before(earlier, module, query, key, value, attention_mask, **options)
    if not has_mask:
        raise WrongCallerError
    if attention_mask.is_on_trial:
        return attend_on_trial(earlier, module, query, key, value, attention_mask, options), None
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
    if attention_mask.overlaid is not None:
        return attend_over_a_copy(earlier, module, query, key, attention_mask.overlaid, **options)
    if not is_stock_attention(earlier, module):
        return attend_over_a_copy(earlier, module, query, key, attention_mask.in_full(), **options)
    if attention_mask.window != layer.sliding_window:
        raise ValueError(
            f"make_cache: expected a sliding window of {layer.sliding_window}, as the cache has, "
            f"got {attention_mask.window}"
        )
    q, k, v = query.transpose(1, 2), key.key.transpose(1, 2), key.value.transpose(1, 2)
    first_pos, key_mask, position = attention_mask.padding
    settings = options.get("scaling"), options.get("softcap"), first_pos, key_mask
    if position is None:
        return layer.store.attend(q, k, v, *settings), None
    return layer.store._attend_at(position, q, k, v, *settings), None


def attend_on_trial(
    earlier: str, module: Any, query: Tensor, key: Any, value: Any, mask: Mask, options: Any
) -> Tensor:
    """Raises unless our kernel computes what the earlier implementation would."""
    if query.size(2) != 1:
        raise RuntimeError("its attention has several queries for a token")
    kind = "plain" if earlier == "sdpa" else eager_kind_of(module)
    if kind is None:
        raise RuntimeError("it has an attention of its own")
    check_options(earlier, module, options)
    q, (first_pos, key_mask, position) = query.transpose(1, 2), mask.padding
    settings = {"scale": options.get("scaling"), "first_pos": first_pos, "key_mask": key_mask}
    settings |= {"sinks": module.sinks if kind == "sinks" else None, "window": mask.window}
    if isinstance(key, Unwritten) and value is key:
        if mask.window != key.layer.sliding_window:
            raise RuntimeError("its mask and its cache have different windows")
        keys, values = key.layer.store._storage()
        settings["ring"] = key.layer.store.window is not None
        if not key.is_written:
            settings["key"] = key.key.transpose(1, 2).to(keys.dtype)
            settings["value"] = key.value.transpose(1, 2).to(keys.dtype)
        key.is_written = True
    elif mask.shown_keys is not None and key.size(2) == value.size(2) == mask.shown_keys:
        keys, values = key.transpose(1, 2), value.transpose(1, 2).to(key.dtype)
    else:
        raise WrongCallerError
    return cached_attention(q, keys, values, cast(Tensor, position), **settings)


def attend_over_pages(
    earlier: str, module: Any, query: Tensor, key: Paged, value: Any, mask: Any, options: Any
) -> Tensor:
    if value is not key or mask is not None:
        raise RuntimeError("it has values or a mask of its own")
    check_options(earlier, module, options)
    # Only a listed model gets here with an eager attention of no known kind, which has a cap.
    kind = eager_kind_of(module) if earlier == "eager" else None
    return key.attend(
        query.transpose(1, 2),
        scale=options.get("scaling"),
        softcap=None if kind else options.get("softcap"),
        sinks=module.sinks if kind == "sinks" else None,
    )


def check_options(earlier: str, module: Any, options: Any) -> None:
    if not is_stock_attention(earlier, module):
        raise RuntimeError("it has an attention of its own")
    for name in UNSUPPORTED_OPTIONS if earlier == "sdpa" else ():
        if options.get(name) is not None:
            raise RuntimeError(f"its attention takes {name}")
    if options.get("dropout") or options.get("output_attentions"):
        raise RuntimeError("its attention has dropout, or gives its weights")


def eager_kind_of(module: Any) -> str | None:
    return eager_attention_kind(getattr(source_of(module), "eager_attention_forward", None))


def attend_over_a_copy(
    earlier: str, module: Any, query: Tensor, new: Unwritten, mask: Tensor, **options: Any
) -> Any:
    """By the earlier implementation, for what our kernel does not compute."""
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
    if earlier in ALL_ATTENTION_FUNCTIONS:
        return ALL_ATTENTION_FUNCTIONS[earlier](module, *tensors, **options)
    if getattr(module, "reorder_and_upcast_attn", False):  # GPT-2 does this only under "eager"
        return module._upcast_and_reordered_attn(*tensors)
    return source_of(module).eager_attention_forward(module, *tensors, **options)


def source_of(module: Any) -> Any:
    """The registry has no eager attention: each model's file has its own."""
    return sys.modules[forward_owner(type(module)).__module__]


def is_stock_attention(earlier: str, module: Any) -> bool:
    """Whether the earlier implementation computes what our kernel does."""
    if earlier == "eager":
        source, name = source_of(module), "eager_attention_forward"
    else:
        source, name = sdpa_attention, "sdpa_attention_forward"
    shipped = getattr(source, name)
    return (
        ALL_ATTENTION_FUNCTIONS.get(earlier, shipped) is shipped
        and shipped.__module__ == source.__name__
        and is_as_shipped(source, name)
        and ALL_MASK_ATTENTION_FUNCTIONS[earlier] is STOCK_MASKS[earlier]
    )


for earlier_name, name in IMPLEMENTATIONS.items():
    AttentionInterface.register(name, functools.partial(attend, earlier_name))
    AttentionMaskInterface.register(name, functools.partial(make_mask, earlier_name))
