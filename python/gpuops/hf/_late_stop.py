"""Learns whether generation is over one step late, so that the GPU never waits for Python."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from gpuops._native import ops
from gpuops.hf._cache import ResidentCache


class LateStopCheck:
    """Has the interface of transformers' `DeferredStopCheck`, whose copies would wait here."""

    def __init__(
        self,
        input_ids: Tensor,
        max_length: int | None,
        cache: ResidentCache,
        _: bool,
        streamer: Any,
    ) -> None:
        self.cache = cache
        self.streamer = streamer
        self.pending: deque[tuple[Tensor, torch.Event]] = deque()
        # From this length on, a step too many would be wasted or would fail.
        limits = max_length, cache.position_limit, None if cache.grows else cache.max_seq
        self.last_length = min((limit for limit in limits if limit and limit > 0), default=2**63)

    @staticmethod
    def is_supported(*_: Any, **__: Any) -> bool:
        return True

    def __call__(self, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        wanted = unfinished if self.streamer is None else torch.cat([unfinished, tokens])
        report = ops._start_download.default(wanted)
        arrived = torch.Event(tokens.device)
        arrived.record()
        self.pending.append((report, arrived))
        is_last = max(length, self.cache.get_seq_length() + 1) >= self.last_length
        while len(self.pending) > (0 if is_last else 1):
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
            self.cache.crop(-len(self.pending))
        return len(self.pending)
