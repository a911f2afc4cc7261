"""Captures the step of a model that no table vouches for, so that whatever would go stale raises.

A capture runs no kernel, so a failed one leaves the cache as it was. In it:

- the cache's length is a tensor, which a graph may use but Python cannot read;
- the keys and the mask are stand-ins that only the attention function takes;
- the padding mask is freed afterwards, which a graph that has read it notices;
- nothing may change in the model or be left on the cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpuops.hf._generation.cache import WRONG_CALLER, ResidentCache
from gpuops.hf._generation.snapshot import Snapshot


def on_trial(
    model: Any, cache: ResidentCache, batch: int, capture: Callable[[Tensor], Any]
) -> None:
    """`capture` takes the padding mask, and returns the graph."""
    cache.is_on_trial = True
    try:
        snapshot, attributes = Snapshot(model), set(vars(cache))
        graph = capture(torch.ones(batch, 1, dtype=torch.bool, device=model.device))
    except RuntimeError as error:
        if str(error) == WRONG_CALLER:
            raise RuntimeError("it works on the cache's keys or the mask itself") from error
        raise
    finally:
        cache.is_on_trial = False
    if not snapshot.is_current() or vars(cache).keys() != attributes:
        raise RuntimeError("it keeps a state of its own")
    if cache._next_layer != len(cache.layers):
        raise RuntimeError("it does not write every layer's cache")
    graph.replay()  # the step's own replay writes the same again
