"""Runs transformers' own greedy and sampling loop with a resident cache and a replayed step."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PrefixConstrainedLogitsProcessor,
)
from transformers.cache_utils import DynamicCache

from gpuops.hf._generation.cache import ResidentCache
from gpuops.hf._generation.late_stop import LateStopCheck, NeverMet, needs_only_the_last_token
from gpuops.hf._generation.loan import is_the_users
from gpuops.hf._generation.replay import Decoder
from gpuops.hf._generation.sampling import Sampler
from gpuops.hf._stand_in import StandIn
from gpuops.hf._stock_code import is_foreign
from gpuops.hf._subclass import home_of, rebound

# Newer releases of transformers have renamed the argument.
CACHE_NAMES = ("cache", "past_key_values")
# These inputs grow with each token, whatever it is, so they can be made many tokens ahead.
FORESEEN, TOKENS_AHEAD = ("attention_mask", "position_ids"), 256


def sample(model: Any, stock_loop: Any, input_ids: Tensor, **arguments: Any) -> Any:
    """Takes the place of `GenerationMixin._sample`, which is `stock_loop`."""
    config = arguments["generation_config"]
    name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)
    if name is None or is_foreign(stock_loop) or not is_ordinary(model, input_ids, arguments):
        return stock_loop(model, input_ids, **arguments)
    cache = arguments[name]
    helpers = *arguments["logits_processor"], *arguments["stopping_criteria"]
    may_change = any(map(runs_users_code, (*helpers, arguments.get("streamer"))))
    # The user's code may look at the user's cache, which would be out of date while it is lent.
    may_borrow = type(cache) is DynamicCache and not (may_change and is_the_users(cache))
    if config.cache_implementation or not (may_borrow or isinstance(cache, ResidentCache)):
        return stock_loop(model, input_ids, **arguments)

    is_kept = bool(config.return_dict_in_generate) or is_the_users(cache)
    decoder, loop = Decoder(model, name, config.max_length, may_change, is_kept), stock_loop
    shows_scores = config.return_dict_in_generate and config.output_scores
    processors = arguments["logits_processor"]
    if config.do_sample and not shows_scores and type(processors) is LogitsProcessorList:
        arguments["logits_processor"] = decoder.sampler = Sampler(processors, may_change)
    # One more step may follow the last, which the user's own code should not see.
    if not may_change and not arguments.get("synced_gpus"):
        criteria = None
        # A lone text is never padded, so the GPU need not know of its end. That spares ten kernels.
        if len(input_ids) == 1 and needs_only_the_last_token(arguments["stopping_criteria"]):
            criteria = arguments["stopping_criteria"]
            arguments["stopping_criteria"] = NeverMet()
        stop_check: Any = partial(LateStopCheck, decoder, criteria)
        stop_check.is_supported = lambda *_, **__: True
        loop = rebound(stock_loop, DeferredStopCheck=stop_check)
    with torch.accelerator.device_index(model.device.index):
        result = loop(Replaying(model, decoder), input_ids, **arguments)
        if config.return_dict_in_generate:
            result[name] = decoder.end_loan(result[name])
        elif is_the_users(cache):
            decoder.end_loan(cache)
    return result


def runs_users_code(helper: Any) -> bool:
    is_stock = helper is None or type(helper).__module__.startswith("transformers.")
    return not is_stock or isinstance(helper, PrefixConstrainedLogitsProcessor)


def is_ordinary(model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> bool:
    """Whether each step adds one token that sees all the earlier ones, on the device."""
    config = arguments["generation_config"]
    if input_ids.device.type != "vulkan" or input_ids.device != model.device:
        return False
    if config.is_assistant or config.disable_compile or config.output_attentions:
        return False
    mask = arguments.get("attention_mask")
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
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


def sdpa_needs_no_mask(model: Any, cache: Any, batch: int, tokens: int, mask: Any) -> bool:
    """Whether transformers' own attention reads this prompt as quickly as ours would."""
    config = model.config.get_text_config()
    windows = [getattr(layer, "sliding_window", None) or tokens + 1 for layer in cache.layers]
    return (
        config._attn_implementation in ("sdpa", "gpuops_sdpa")
        and getattr(config, "attn_logit_softcapping", None) is None
        and cache.get_seq_length() == 0
        and all(tokens < window for window in windows)
        and (batch == 1 or mask is None or bool(mask.all()))
    )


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
        self._ahead: dict[str, Tensor] = {}

    def _prefill(self, input_ids: Tensor, config: Any, arguments: Any, **options: Any) -> Any:
        """Where it can, it has the first token before it makes the resident cache."""
        decoder, name = self._decoder, self._decoder.cache_name
        embedded = arguments.get("inputs_embeds")
        batch, tokens = (input_ids if embedded is None else embedded).shape[:2]
        cache, mask = arguments[name], arguments.get("attention_mask")
        can_wait = type(cache) is DynamicCache and config.prefill_chunk_size is None
        can_wait = can_wait and sdpa_needs_no_mask(self._original, cache, batch, tokens, mask)
        if not can_wait and decoder.can_replay() and decoder.is_listed:
            arguments[name] = decoder.borrowed(cache, batch, tokens)
        with decoder.attending(arguments[name]):
            return self._original._prefill(input_ids, config, arguments, **options)

    def _update_model_kwargs_for_generation(
        self, outputs: Any, arguments: dict[str, Any], **options: Any
    ) -> Any:
        """Takes views of longer inputs, since extending them takes six kernels."""
        update = self._original._update_model_kwargs_for_generation
        is_plain = home_of(update) == GenerationMixin.__module__
        if self._decoder.step is None or not is_plain:
            return update(outputs, arguments, **options)
        now = {name: arguments.pop(name) for name in FORESEEN if arguments.get(name) is not None}
        if any(self._ahead.get(name, each).size(-1) <= each.size(-1) for name, each in now.items()):
            self._ahead = update({}, dict(now), num_new_tokens=TOKENS_AHEAD)
        longer = {name: self._ahead[name][..., : each.size(-1) + 1] for name, each in now.items()}
        return update(outputs, arguments, **options) | longer

    def _optimize_model_for_decode(self) -> AbstractContextManager[None]:
        """It would visit every module twice, to change experts that choose their own way here."""
        return nullcontext()

    def _valid_auto_compile_criteria(self, *_: Any) -> bool:
        return True

    def get_compiled_call(self, *_: Any) -> Decoder:
        return self._decoder
