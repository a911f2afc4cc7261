"""Runs transformers' own greedy and sampling loop with a resident cache and a replayed step."""

import functools
import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PrefixConstrainedLogitsProcessor
from transformers.cache_utils import DynamicCache

from gpuops.hf._attention import IMPLEMENTATIONS
from gpuops.hf._cache import ResidentCache, capacity_for
from gpuops.hf._late_stop import LateStopCheck
from gpuops.hf._make_cache import make_cache
from gpuops.hf._replay import RECORDINGS, Decoder
from gpuops.hf._subclass import home_of, rebound

# The cache of each model's last call, for its next one: a recording serves only its own cache.
SPARE_CACHES: WeakKeyDictionary[Any, ResidentCache] = WeakKeyDictionary()
# Newer releases of transformers have renamed the argument.
CACHE_NAMES = ("cache", "past_key_values")
# A new cache has room for at most so many new tokens, and grows if more come.
FIRST_ROOM = 2048


def forget_recordings(model: Any) -> None:
    SPARE_CACHES.pop(model, None)
    RECORDINGS.pop(model, None)


def sample(model: Any, stock_loop: Any, input_ids: Tensor, **arguments: Any) -> Any:
    """Takes the place of `GenerationMixin._sample`, which is `stock_loop`."""
    config = arguments["generation_config"]
    name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)
    if name is None or not is_ordinary(model, input_ids, arguments):
        return stock_loop(model, input_ids, **arguments)
    cache = arguments[name]
    is_ours = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False)
    if is_ours and config.cache_implementation is None:
        cache = arguments[name] = own_cache(model, input_ids, config.max_length) or cache
    if not isinstance(cache, ResidentCache):
        return stock_loop(model, input_ids, **arguments)

    # One more step may follow the last, which the user's own code should not see.
    steps = (*arguments["logits_processor"], *arguments["stopping_criteria"])
    has_own_steps = any(map(runs_users_code, steps))
    loop = (
        stock_loop if has_own_steps or arguments.get("synced_gpus") else with_late_stop(stock_loop)
    )
    streamer = arguments.get("streamer")
    may_change = has_own_steps or (streamer is not None and runs_users_code(streamer))
    cache.position_limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    with torch.accelerator.device_index(model.device.index):
        result = loop(
            Replaying(model, Decoder(model, cache, name, may_change)), input_ids, **arguments
        )
    if is_ours and not config.return_dict_in_generate:
        SPARE_CACHES[model] = cache
    return result


def runs_users_code(helper: Any) -> bool:
    is_stock = type(helper).__module__.startswith("transformers.")
    return not is_stock or isinstance(helper, PrefixConstrainedLogitsProcessor)


def is_ordinary(model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> bool:
    """Whether each step adds one token that sees all the earlier ones, on the device."""
    config = arguments["generation_config"]
    if input_ids.device.type != "vulkan" or input_ids.device != model.device:
        return False
    if config.is_assistant or config.disable_compile or config.output_attentions:
        return False
    text_config = model.config.get_text_config()
    dropout = getattr(text_config, "attention_dropout", getattr(text_config, "attn_pdrop", 0))
    if not config.use_cache or (model.training and (dropout or model.is_gradient_checkpointing)):
        return False
    prepare = model.prepare_inputs_for_generation
    adapter = getattr(getattr(prepare, "__self__", None), "active_peft_config", None)
    return not getattr(adapter, "is_prompt_learning", False) and all(
        home_of(method).startswith(("transformers.", "peft."))
        for method in (prepare, model._update_model_kwargs_for_generation)
    )


def own_cache(model: Any, input_ids: Tensor, max_length: int) -> ResidentCache | None:
    batch, prompt = input_ids.shape
    length = min(max_length, prompt + FIRST_ROOM)
    spare = SPARE_CACHES.pop(model, None)
    text_config = model.config.get_text_config()
    if spare is not None and text_config._attn_implementation in IMPLEMENTATIONS.values():
        keys = spare.layers[0].store.k_cache
        wanted = batch, text_config.num_hidden_layers, model.dtype, model.device
        if (spare.max_batch, len(spare.layers), keys.dtype, keys.device) == wanted:
            spare.reset()
            spare.make_room(batch, length)
            return spare
    del spare
    try:
        cache: Any = make_cache(model, batch, capacity_for(length))
    except (TypeError, ValueError) as error:
        warnings.warn(f"optimize: generate uses transformers' slower cache. {error}", stacklevel=2)
        return None
    cache.grows = True
    return cache


@functools.cache
def with_late_stop(stock_loop: Any) -> Any:
    return rebound(stock_loop, DeferredStopCheck=LateStopCheck)


class StandIn:
    """`original`, but for the attributes that it has itself."""

    def __init__(self, original: Any, **own: Any) -> None:
        vars(self).update(own, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def with_quick_config(model: Any, prepare: Any) -> Any:
    """transformers builds a whole config in each call, to find settings that are seldom there."""
    settings = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
    config = model.config
    if prepare is not GenerationMixin._prepare_generation_config or any(
        name in vars(config) or hasattr(type(config), name) for name in settings
    ):
        return model
    return StandIn(model, config=StandIn(config, _get_generation_parameters=dict))


class Replaying(StandIn):
    """The model, as the loop sees it. Where that would compile its step, it gets the decoder."""

    def __init__(self, model: Any, decoder: Decoder) -> None:
        super().__init__(model)
        self._decoder = decoder

    def __call__(self, **inputs: Any) -> Any:
        return self._decoder.read_prompt(**inputs)

    def _prefill(self, input_ids: Tensor, config: Any, *args: Any, **kwargs: Any) -> Any:
        prefill = type(self._original)._prefill
        is_plain = prefill is GenerationMixin._prefill and config.prefill_chunk_size is None
        return prefill(self if is_plain else self._original, input_ids, config, *args, **kwargs)

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        return True

    def get_compiled_call(self, *_: Any) -> Decoder:
        return self._decoder
