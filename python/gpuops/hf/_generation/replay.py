"""A model's decoding step, captured once in each `generate` call and replayed for every position.

Nothing outlives the call, so whatever changed before it is in the capture.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from gpuops.hf._architectures import architecture_of
from gpuops.hf._generation.attention import is_stock_attention, padding_of
from gpuops.hf._generation.cache import ResidentCache
from gpuops.hf._generation.loan import Loan, can_lend
from gpuops.hf._generation.make_cache import CachedModel
from gpuops.hf._generation.replay_obstacles import obstacle_in_model
from gpuops.hf._generation.sampling import Sampler
from gpuops.hf._generation.snapshot import Snapshot
from gpuops.hf._generation.states import has_state
from gpuops.hf._generation.trial import on_trial

FED = ("input_ids", "position_ids")


class Step:
    """A graph, and the tensors that it reads and writes. Its logits hold until the next replay."""

    def __init__(
        self,
        model: Any,
        cache: ResidentCache,
        inputs: dict[str, Any],
        is_listed: bool,
        sampler: Sampler | None,
    ) -> None:
        from gpuops.device._graph import Graph, capturing  # importing it registers the device

        self.cache, self.capacity = cache, cache.max_seq
        self.has_state = any(map(has_state, cache.layers))
        self.fed = {name: inputs[name].clone() for name in FED if inputs.get(name) is not None}
        tokens, length = self.fed["input_ids"], cache.get_seq_length()
        self.position = tokens.new_full((), length, dtype=torch.int64)
        self.padding = padding_of(inputs.get("attention_mask"), len(tokens), length + 1)
        self.shown_keys = None
        self.drawn: Tensor | None = None

        def capture(mask: Tensor | None) -> None:
            self.graph, self.mask = Graph(), mask  # which unused ops may have read
            with capturing(self.graph):
                output = model(**inputs | self.fed | {"attention_mask": mask})
                if sampler is not None and sampler.can_be_replayed(output.logits):
                    self.drawn = sampler.draw(output.logits[:, -1])
            self.output_type, self.logits = type(output), output.logits

        cache.captured_padding = self.padding._replace(position=self.position)
        try:
            if is_listed:
                capture(None)
            else:
                self.shown_keys = on_trial(model, cache, len(tokens), capture)
        finally:
            cache.captured_padding = None

    def is_outgrown(self) -> bool:
        is_short = self.shown_keys is not None and self.cache.get_seq_length() >= self.shown_keys
        return is_short or self.capacity != self.cache.max_seq

    def replay(self, inputs: dict[str, Any], cache_name: str) -> Any:
        self.position.fill_(self.cache.get_seq_length())
        for name, tensor in self.fed.items():
            tensor.copy_(inputs[name])
        self.graph.replay()
        self.cache.count_replayed(*inputs["input_ids"].shape)
        return self.output_type(logits=self.logits, **{cache_name: self.cache})


class Decoder:
    """Stands in for the model in the steps of one `generate` call."""

    def __init__(
        self, model: Any, cache_name: str, max_length: int, may_change: bool, is_kept: bool
    ) -> None:
        self.model = model
        self.cache_name = cache_name
        self.max_length = max_length
        self.may_change = may_change  # whether the user's own code runs between steps
        self.is_kept = is_kept  # whether the user gets the cache afterwards
        self.parts: CachedModel | None = None
        self.loan: Loan | None = None
        self.step: Step | None = None
        self.sampler: Sampler | None = None
        self.snapshot: Snapshot | None = None
        self.planned_cache: Any = self  # no step has been planned yet

    @property
    def is_listed(self) -> bool:
        return self.parts is not None and self.parts.is_listed

    def __call__(self, **inputs: Any) -> Any:
        cache = inputs.get(self.cache_name)
        if isinstance(cache, ResidentCache):
            cache.begin_step(len(inputs["input_ids"]), cache.get_seq_length() + 1)
        if (
            cache is not self.planned_cache  # Phi-3 drops it past its original length
            or (self.step is not None and self.step.is_outgrown())
            or (self.snapshot is not None and not self.snapshot.is_current())
        ):
            self.plan(inputs)
        if self.step is not None:
            if self.sampler is not None:
                self.sampler.replayed = self.step.drawn
            return self.step.replay(inputs, self.cache_name)
        with self.attending(self.planned_cache):
            return self.model(**inputs)

    def plan(self, inputs: dict[str, Any]) -> None:
        """Puts the cache to use into `inputs`, and captures the step if it can."""
        self.step = self.snapshot = None
        can_replay = self.can_replay(obstacle_in_inputs(self.model, inputs))
        cache = inputs.get(self.cache_name)
        if self.loan is not None and not (can_replay and cache is self.loan.cache):
            cache = self.end_loan(cache)
        if can_replay:
            cache = self.borrowed(cache, *inputs["input_ids"].shape)
        self.planned_cache = inputs[self.cache_name] = cache
        if can_replay and isinstance(cache, ResidentCache):
            try:
                with self.attending(cache):
                    self.step = Step(self.model, cache, inputs, self.is_listed, self.sampler)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the step itself then raises again, unless it can run
                warn_not_replayed(f"capturing a step failed: {error}")
                if not self.is_listed:
                    self.planned_cache = inputs[self.cache_name] = self.end_loan(cache)
        if self.may_change:
            self.snapshot = Snapshot(self.model)

    def can_replay(self, obstacle: str | None = None) -> bool:
        """Warns if not. The model then keeps the cache that it was given."""
        try:
            self.parts = CachedModel(self.model)
        except TypeError as error:
            warn_of_slower_cache(error)
            return False
        obstacle = obstacle or obstacle_in_model(self.model)
        if not obstacle and not is_stock_attention(self.parts.earlier, self.parts.attentions[0]):
            obstacle = f"transformers' {self.parts.earlier} attention has been replaced"
        if obstacle:
            warn_not_replayed(obstacle)
        return obstacle is None

    def borrowed(self, cache: Any, batch: int, tokens: int) -> Any:
        """A resident cache with the same tokens, or else `cache`."""
        if self.parts is None or not can_lend(cache, self.parts):
            if not self.is_listed and type(cache) is DynamicCache:
                warn_not_replayed("its cache has a state of its own, or heads larger than 512")
            return cache
        try:
            length = int(cache.get_seq_length()) + tokens  # a hybrid's may be a tensor
            self.loan = Loan(cache, self.parts, batch, length, self.max_length)
        except ValueError as error:
            warn_of_slower_cache(error)
            return cache
        return self.loan.cache

    def end_loan(self, cache: Any) -> Any:
        """Gives what stands for `cache` afterwards."""
        loan, self.loan, self.step = self.loan, None, None
        if loan is None:
            return cache
        lender = loan.repay()
        return lender if cache is loan.cache else cache

    def attending(self, cache: Any) -> AbstractContextManager[None]:
        if self.parts is None or not isinstance(cache, ResidentCache):
            return nullcontext()
        return self.parts.attention_selected()


def obstacle_in_inputs(model: Any, inputs: dict[str, Any]) -> str | None:
    # Without positions, a listed model takes the cache's length, which is a tensor only on trial.
    for name in FED if architecture_of(model) else FED[:1]:
        if not isinstance(inputs.get(name), Tensor):
            return f"the step has no {name}"
    if inputs.get("output_hidden_states") or model.config.output_hidden_states:
        return "output_hidden_states is set"
    others = [
        name for name in inputs.keys() - {*FED, "attention_mask"} if torch.is_tensor(inputs[name])
    ]
    return f"the step takes {others[0]}" if others else None


def warn_not_replayed(cause: str) -> None:
    warnings.warn(f"optimize: decoding is not replayed, and so is slower: {cause}", stacklevel=2)


def warn_of_slower_cache(error: Exception) -> None:
    warnings.warn(f"optimize: generate uses transformers' slower cache. {error}", stacklevel=2)
