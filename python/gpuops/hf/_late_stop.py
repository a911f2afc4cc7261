"""Learns whether generation is over one step late, so that the GPU never waits for Python."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from gpuops._native import ops
from gpuops.hf._replay import Decoder

POSITION_LIMITS = ("max_position_embeddings", "original_max_position_embeddings")


class LateStopCheck:
    """Has the interface of transformers' `DeferredStopCheck`, whose copies would wait here."""

    def __init__(self, decoder: Decoder, _: Tensor, max_length: int | None, *rest: Any) -> None:
        self.decoder = decoder
        self.streamer = rest[-1]
        self.pending: deque[tuple[Tensor, torch.Event]] = deque()
        # From this length on, a step too many would be wasted, would fail or would drop the cache.
        config = decoder.model.config.get_text_config()
        limits = max_length, *(getattr(config, name, None) for name in POSITION_LIMITS)
        self.last_length = min((limit for limit in limits if limit and limit > 0), default=2**63)

    def may_run_ahead(self, length: int) -> bool:
        """Only a replayed step can be undone without a trace."""
        if self.decoder.step is None:
            return False
        cache = self.decoder.step.cache
        needed = cache.get_seq_length() + 1
        is_full = not cache.grows and 0 <= cache.max_seq <= needed
        return not is_full and max(length, needed) < self.last_length

    def __call__(self, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        wanted = unfinished if self.streamer is None else torch.cat([unfinished, tokens])
        report = ops._start_download.default(wanted)
        arrived = torch.Event(tokens.device)
        arrived.record()
        self.pending.append((report, arrived))
        lead = int(self.may_run_ahead(length))
        while len(self.pending) > lead:
            report, arrived = self.pending.popleft()
            arrived.synchronize()
            if self.streamer is not None:
                self.streamer.put(report[len(tokens) :].clone())
            if not any(report.tolist()[: len(tokens)]):
                return True
        return False

    def finish(self) -> int:
        """How many steps came after the last."""
        if self.pending:
            self.decoder.planned_cache.crop(-len(self.pending))
        return len(self.pending)
