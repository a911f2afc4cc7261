"""Makes a resident cache for a model, and selects the attention that reads it."""

import functools
import inspect
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from gpuops.hf._architectures import BY_DECODER, architecture_of, decoder_of, stock_class_name
from gpuops.hf._config import unshare_config
from gpuops.hf._generation.attention import IMPLEMENTATIONS, eager_kind_of, selected_for_now
from gpuops.hf._generation.cache import ResidentCache, ResidentLayer, store_for
from gpuops.hf._subclass import modules_in, stock_class
from gpuops.nn._kv_cache.checks import check_size

CURE = "use transformers' own cache"
REFUSED_SETTINGS = ("add_cross_attention", "output_attentions")


def make_cache(
    model: torch.nn.Module, max_batch: int, max_seq: int, *, dtype: torch.dtype | None = None
) -> Cache:
    """A resident cache for `generate(past_key_values=...)`, or for the model's `forward`.

    Calls with it use `cached_attention`, and others keep the model's earlier attention. If it
    raises, the model is unchanged.

    Args:
        model: A model that docs/generation.md lists, under any head, or a PEFT model of one.
        max_batch: The most sequences, counting each beam.
        max_seq: The most tokens in a sequence: padding, prompt and output.
        dtype: The model's by default; `torch.int8` quantizes the cache.
    """
    inner = without_adapters(model)
    if architecture_of(inner) is None:
        raise TypeError(
            f"make_cache: cannot tell how {type(inner).__name__} attends; expected a model built "
            f"on transformers' {', '.join(BY_DECODER)}. In a model of your own, use "
            "gpuops.nn.KVCache"
        )
    parts = CachedModel(inner)
    check_size("max_seq", max_seq)
    layers = [parts.new_layer(i, max_batch, max_seq, dtype) for i in range(len(parts.attentions))]
    implementation = IMPLEMENTATIONS[parts.earlier]
    if any(config._attn_implementation != implementation for config in parts.configs()):
        unshare_config(model)
        for config in parts.configs():
            config._attn_implementation = implementation
    return ResidentCache(layers)


class CachedModel:
    """The parts of a model that use a cache. Raises TypeError if a resident one cannot serve.

    Unless the table lists the model, the cache serves only a step that `trial.py` has watched.
    """

    def __init__(self, model: Any) -> None:
        architecture = architecture_of(model)
        self.is_listed = architecture is not None
        self.decoder = decoder_of(model) if self.is_listed else unlisted_decoder(model)
        wanted = architecture and architecture.attention
        self.attentions = attention_modules(type(model).__name__, self.decoder, wanted)
        self.earlier = earlier_implementation(model, self.decoder.config._attn_implementation)
        if not self.is_listed and self.earlier == "eager" and not eager_kind_of(self.attentions[0]):
            raise TypeError(
                f"make_cache: this {type(model).__name__} has an eager attention of its own; {CURE}"
            )
        self.dtype = self.decoder.dtype
        slide_alike = architecture is not None and architecture.all_layers_slide
        holders = (each.config if slide_alike else each for each in self.attentions)
        self.windows = [getattr(each, "sliding_window", None) for each in holders]
        self.devices = [device_of(each) for each in self.attentions]

    def configs(self) -> list[Any]:
        """A layer that was copied, or taken from another model, has a config of its own."""
        return list(
            {id(each.config): each.config for each in (self.decoder, *self.attentions)}.values()
        )

    def new_layer(
        self, index: int, max_batch: int, max_seq: int, dtype: torch.dtype | None = None
    ) -> ResidentLayer:
        attention, window = self.attentions[index], self.windows[index]
        groups = getattr(attention, "num_key_value_groups", 1)
        is_capped = getattr(attention, "attn_logit_softcapping", None) is not None
        store = store_for(
            max_batch,
            max_seq,
            attention.config.num_attention_heads // groups,
            getattr(attention, "head_dim", None) or attention.head_size,
            window,
            dtype=self.dtype if dtype is None else dtype,
            center_keys=dtype == torch.int8 and not is_capped,
            device=self.devices[index],
        )
        return ResidentLayer(store, window)

    def attention_selected(self) -> AbstractContextManager[None]:
        return selected_for_now(self.configs())


def obstacle_to_caching(model: Any) -> str | None:
    try:
        CachedModel(model)
    except TypeError as error:
        return str(error).removeprefix("make_cache: ").removesuffix(f"; {CURE}")
    return None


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


def unlisted_decoder(model: Any) -> Any:
    decoder = model.get_decoder()  # in some models, this finds the head
    return decoder if isinstance(decoder, PreTrainedModel) else model.base_model


@functools.cache
def updates_a_cache(kind: Any) -> bool:
    """Whether its forward writes a cache, and then calls transformers' attention function."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return code is not None and {"update", "ALL_ATTENTION_FUNCTIONS"} <= set(code.co_names)


def attention_modules(name: str, decoder: Any, wanted: str | None) -> list[Any]:
    config = decoder.config
    # A trial sees the masks themselves.
    for setting in (
        (*REFUSED_SETTINGS, "use_bidirectional_attention") if wanted else REFUSED_SETTINGS
    ):
        if getattr(config, setting, False):
            raise TypeError(
                f"make_cache: this {name} has {setting} set, which is not supported; {CURE}"
            )
    modules = modules_in(decoder)
    samples = {type(module): module for module in modules}
    if wanted is None:
        kinds = {kind for kind, each in samples.items() if updates_a_cache(stock_class(each))}
    else:
        kinds = {kind for kind, each in samples.items() if stock_class_name(each) == wanted}
    found = [module for module in modules if type(module) in kinds]
    if not all(getattr(each, "is_causal", True) for each in (config, *found)):
        raise TypeError(
            f"make_cache: this {name} has is_causal=False, which is not supported; {CURE}"
        )
    found = [each for each in found if hasattr(each, "config")]
    if not found and wanted is None:
        raise TypeError(
            f"make_cache: no layer of this {name} has transformers' attention over a cache; {CURE}"
        )
    indices = [getattr(each, "layer_idx", None) for each in found]
    if wanted is not None and indices != list(range(layers := config.num_hidden_layers)):
        raise TypeError(
            f"make_cache: expected each of the {layers} layers of this {name} to "
            f"have transformers' {wanted}, got it in layers {indices}"
        )
    return found


def earlier_implementation(model: Any, current: str) -> str:
    for earlier, ours in IMPLEMENTATIONS.items():
        if current in (earlier, ours):
            return earlier
    usual = "sdpa" if model._supports_sdpa else "eager"
    raise TypeError(
        f"make_cache: expected this {type(model).__name__} to use sdpa or eager attention, "
        f"got {current}; call model.set_attn_implementation('{usual}') first"
    )


def device_of(attention: Any) -> torch.device:
    device = next(chain(attention.parameters(), attention.buffers())).device
    if device.type == "meta" and any(hasattr(each, "_hf_hook") for each in attention.modules()):
        index = getattr(attention, "layer_idx", "")
        raise TypeError(
            f"make_cache: a device_map has offloaded layer {index}, which is not "
            f"supported; quantize the model so that it fits, or {CURE}"
        )
    return device
