"""Learns whether generation is over one step late, so that the GPU never waits for Python."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from gpuops._native import ops
from gpuops.hf._generation.replay import Decoder

POSITION_LIMITS = ("max_position_embeddings", "original_max_position_embeddings")


def needs_only_the_last_token(criteria: StoppingCriteriaList) -> bool:
    return all(type(each) in (EosTokenCriteria, MaxLengthCriteria) for each in criteria)


class NeverMet(StoppingCriteriaList):
    def __call__(self, *_: Any, **__: Any) -> Any:
        return 0  # a tensor would take two kernels


class LateStopCheck:
    """Has the interface of transformers' `DeferredStopCheck`, whose copies would wait here.

    It applies `criteria` itself, on the host, if it has been given them in place of the loop.
    """

    def __init__(
        self,
        decoder: Decoder,
        criteria: StoppingCriteriaList | None,
        _: Tensor,
        max_length: int | None,
        *rest: Any,
    ) -> None:
        self.decoder = decoder
        self.criteria = criteria
        self.streamer = rest[-1]
        self.pending: deque[tuple[Tensor, torch.Event, int]] = deque()
        # From this length on, a step too many would be wasted, would fail or would drop the cache.
        config = decoder.model.config.get_text_config()
        max_length = max_length if criteria is None else criteria.max_length
        limits = max_length, *(getattr(config, name, None) for name in POSITION_LIMITS)
        self.last_length = min((limit for limit in limits if limit and limit > 0), default=2**63)

    def may_run_ahead(self, length: int) -> bool:
        """Only a replayed step can be undone without a trace, and only if it changes no state."""
        if self.decoder.step is None or (self.decoder.is_kept and self.decoder.step.has_state):
            return False
        cache = self.decoder.step.cache
        needed = cache.get_seq_length() + 1
        is_full = not cache.grows and 0 <= cache.max_seq <= needed
        return not is_full and max(length, needed) < self.last_length

    def __call__(self, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        wanted = tokens
        if self.criteria is None:
            wanted = unfinished if self.streamer is None else torch.cat([unfinished, tokens])
        report = ops._start_download.default(wanted)
        arrived = torch.Event(tokens.device)
        arrived.record()
        self.pending.append((report, arrived, length))
        lead = int(self.may_run_ahead(length))
        while len(self.pending) > lead:
            report, arrived, length = self.pending.popleft()
            arrived.synchronize()
            if self.streamer is not None:
                self.streamer.put(report[-len(tokens) :].clone())
            if self.is_over(report[: len(tokens)], length):
                return True
        return False

    def is_over(self, report: Any, length: int) -> bool:
        if self.criteria is None:
            return not any(report.tolist())
        return any(each(report.expand(1, length), None) for each in self.criteria)

    def finish(self) -> int:
        """How many steps came after the last."""
        if self.pending and (self.decoder.is_kept or self.decoder.loan is None):
            self.decoder.planned_cache.crop(-len(self.pending))
        return len(self.pending)
