"""transformers' manager of continuous batching, with `cached_attention` over its pages."""

# mypy sees the oldest transformers, which never runs this.
# mypy: disable-error-code="arg-type, attr-defined, misc, union-attr"

import operator
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
from transformers.generation.continuous_batching.model_runner import ModelRunner

from gpuops import _C
from gpuops.hf._serving.steps import Steps, attention_selected
from gpuops.hf._subclass import rebound

# Beyond these, a logit or a tensor of settings would overflow.
SETTINGS = {"temperature": (1e-20, 1e20), "top_k": (-1, 2**31 - 1)}


class Cache(PagedAttentionCache):
    most_tokens: int | None

    def _max_num_sectors(self, *memory: Any) -> int:
        """The cache is one tensor, of which two sectors are spare."""
        limits = [_C.largest_allocation(self.device.index) // self.bytes_per_sector - 2]
        if self.most_tokens is not None:
            needed = (
                -(-self.most_tokens // (each.tokens_per_page * each.blocks_per_sector))
                for each in self.cache_allocators.values()
            )
            limits.append(sum(needed))
        return min(super()._max_num_sectors(*memory), *limits)


class Inputs(ContinuousBatchingIOs):
    def prepare_batch_tensors(self, *arguments: Any, **options: Any) -> None:
        """Lists no earlier token's slot, since the kernel finds those through the table."""
        super().prepare_batch_tensors(*arguments, **options | {"max_kv_read": 0})


class Runner(ModelRunner):
    # The cache on which it measures a batch would otherwise take 2 GiB for an 8B model.
    _probe_max_rows, _probe_read_tokens = 8, 2048
    # From two lengths it would extrapolate, but a prompt copies its keys once whatever its length.
    _probe_query_tokens = (64,)
    steps: Steps

    def _forward_process_and_sample(self, model: Any, *rest: Any) -> None:
        step: Any = partial(self.steps.run, model, self.inputs_and_outputs.requests_in_batch)
        super()._forward_process_and_sample(step, *rest)


def add_if_harmless(scheduler: Any, vocabulary: int, state: Any) -> None:
    """Fails one request, where its step would fail all."""
    tokens, settings = list(map(operator.index, state.initial_tokens)), state.logit_processor_kwargs
    if not tokens:
        raise ValueError("expected a prompt of at least one token, got none")
    for token in min(tokens), max(tokens):
        if not 0 <= token < vocabulary:
            raise ValueError(f"expected tokens from 0 to {vocabulary - 1}, got {token}")
    for name, (least, most) in SETTINGS.items():
        if name in settings and not least <= settings[name] <= most:
            raise ValueError(f"expected {name} from {least} to {most}, got {settings[name]}")
    scheduler.__class__.add_waiting_request(scheduler, state)


class Manager(ContinuousBatchingManager):
    hints: Any

    _run_probe_and_infer_num_sectors = rebound(
        ContinuousBatchingManager._run_probe_and_infer_num_sectors, ModelRunner=Runner
    )

    def switch_to_cb_friendly_attn(self, *_: Any, **__: Any) -> None:
        """Each step selects ours."""

    def _build_cache_and_batch_processor(self, *arguments: Any) -> Any:
        with attention_selected(self.model):  # or it would make a mask as long as the cache
            processor: Any = super()._build_cache_and_batch_processor(*arguments)
        cache, runner, scheduler = processor.cache, processor.model_runner, processor.scheduler
        cache.__class__, cache.most_tokens = Cache, self.count_most_tokens()
        runner.__class__, runner.steps = Runner, Steps(cache)
        processor.inputs_and_outputs.__class__ = Inputs
        config = self.model.config.get_text_config()
        # Past a table of positions, a request would raise from the whole batch too.
        if not hasattr(config, "rope_parameters") and (longest := self.longest_text()):
            cache.max_single_request_tokens = min(cache.max_single_request_tokens, longest)
        scheduler.add_waiting_request = partial(
            add_if_harmless, weakref.proxy(scheduler), config.vocab_size
        )
        return processor

    def longest_text(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    def count_most_tokens(self) -> int | None:
        """What the requests can fill, with a margin that the scheduler keeps free."""
        hints, config, longest = self.hints, self.continuous_batching_config, self.longest_text()
        if longest is None:
            return None
        is_known = hints is not None and hints.num_requests and hints.max_generated_length
        each = hints.max_prompt_length + hints.max_generated_length if is_known else longest
        # A manager may be kept for longer requests than it was told of.
        return max(longest, config.max_requests_per_batch * (each + config.page_size) * 5 // 4)

    @contextmanager
    def pause(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        """The model may change meanwhile, and the cache may move."""
        with super().pause(*arguments, **options) as released:
            self.batch_processor.model_runner.steps.forget()
            yield released
