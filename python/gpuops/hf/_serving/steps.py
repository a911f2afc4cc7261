"""Runs a model on the batches that transformers schedules, and replays those that only decode."""

# mypy sees the oldest transformers, which never runs this.
# mypy: disable-error-code="override"

import warnings
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache, RequestStatus

from gpuops.device._graph import Graph, capturing
from gpuops.hf._generation.attention import selected_for_now
from gpuops.hf._generation.make_cache import CachedModel
from gpuops.hf._generation.replay_obstacles import obstacle_in_model
from gpuops.hf._serving.pages import Layout, Paged, Sequence
from gpuops.ops.attention import cached_attention

# Each graph keeps its memory.
MOST_GRAPHS, MOST_REPLAYED_ROWS = 4, 256
LEAST_REACH = 1024


class Batch(PagedAttentionCache):
    """The cache as the model sees it in one step. For this class, it makes no masks."""

    def __init__(self, layouts: list[Layout]) -> None:
        self.layouts = {layer: each for each in layouts for layer in each.allocator.layer_indices}

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any) -> Any:
        paged = Paged(self.layouts[layer_idx], layer_idx, key_states, value_states)
        return paged, paged


def attention_selected(model: Any) -> AbstractContextManager[None]:
    return selected_for_now(CachedModel(model).configs())


def logits_of(model: Any, cache: Batch, **inputs: Any) -> Tensor:
    with attention_selected(model):
        return model(**inputs, attention_mask=None, cache=cache, use_cache=False).logits


class Unstored(Paged):
    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.caches = key.transpose(1, 2), value.transpose(1, 2)

    def attend(self, query: Tensor, **settings: Any) -> Tensor:
        return cached_attention(query, self.caches[0], self.caches[1], 0, **settings)


class Trial(Batch):
    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any) -> Any:
        unstored = Unstored(key_states, value_states)
        return unstored, unstored


def obstacle_to_paging(model: Any) -> str | None:
    """Whatever takes the keys for tensors, other than the attention function, raises here."""
    if len({each.device for each in model.parameters()}) > 1:
        return "the model is spread over devices"
    tokens = torch.arange(2, device=model.device)[None]
    try:
        with torch.no_grad():
            logits_of(model, Trial([]), input_ids=tokens, position_ids=tokens)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


class Replay:
    def __init__(self, model: Any, layouts: list[Layout]) -> None:
        self.layouts, self.graph = layouts, Graph()
        zeros = torch.zeros(2, 1, layouts[0].rows, dtype=torch.int64, device=model.device)
        self.fed = dict(zip(("input_ids", "position_ids"), zeros, strict=True))
        with capturing(self.graph):
            self.logits = logits_of(model, Batch(layouts), **self.fed)

    def __call__(self, sequences: list[Sequence], inputs: dict[str, Any]) -> Tensor:
        for layout in self.layouts:
            layout.renew(sequences)
        for name, tensor in self.fed.items():
            tensor[:, : len(sequences)] = inputs[name]
        self.graph.replay()
        return self.logits[:, inputs.get("logits_to_keep", slice(len(sequences)))]


class Steps:
    def __init__(self, cache: Any) -> None:
        self.allocators = list(cache.cache_allocators.values())
        self.last_states: list[Any] = []
        self.forget()

    def forget(self) -> None:
        self.replays: dict[tuple[int, int], Replay] = {}
        self.can_replay = True

    def run(self, model: Any, requests: list[Any], **inputs: Any) -> Any:
        states = [each.state for each in requests]
        # Whatever changed in the model while it was idle is in the next capture.
        if set(map(id, states)).isdisjoint(map(id, self.last_states)):
            self.forget()
        self.last_states = states
        sequences = [
            Sequence(state.request_id, state.position_offset - each.query_length, each.query_length)
            for state, each in zip(states, requests, strict=True)
        ]
        reach = max(state.position_offset for state in states)
        is_decoding = all(
            state.status == RequestStatus.DECODING and each.new == 1
            for state, each in zip(states, sequences, strict=True)
        )
        with torch.accelerator.device_index(model.device.index):
            if is_decoding and (replay := self.replay_for(model, sequences, reach)):
                return SimpleNamespace(logits=replay(sequences, inputs))
            names = inputs.keys() & {"input_ids", "position_ids", "logits_to_keep"}
            batch = Batch(self.lay_out(sequences, len(sequences), reach))
            return SimpleNamespace(logits=logits_of(model, batch, **{n: inputs[n] for n in names}))

    def lay_out(self, sequences: list[Sequence], rows: int, reach: int) -> list[Layout]:
        return [Layout(each, sequences, rows, reach) for each in self.allocators]

    def replay_for(self, model: Any, sequences: list[Sequence], reach: int) -> Replay | None:
        """Sizes are rounded up to powers of two, so that a graph serves many steps."""
        rows, reach = (1 << (n - 1).bit_length() for n in (len(sequences), max(reach, LEAST_REACH)))
        if not self.can_replay or rows > MOST_REPLAYED_ROWS:
            return None
        replay = self.replays.pop((rows, reach), None)
        if replay is None:
            self.replays = dict(list(self.replays.items())[1 - MOST_GRAPHS :])
            obstacle = obstacle_in_model(model)
            try:
                replay = None if obstacle else Replay(model, self.lay_out(sequences, rows, reach))
            except Exception as error:  # the step itself then raises again, unless it can run
                obstacle = f"capturing a step failed: {error}"
            if replay is None:
                warnings.warn(
                    f"gpuops: batches are not replayed, and so are slower: {obstacle}", stacklevel=1
                )
                self.replays, self.can_replay = {}, False
                return None
        self.replays[rows, reach] = replay  # the last is the most recently used
        return replay
