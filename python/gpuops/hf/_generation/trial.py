"""Captures the step of a model that no table vouches for, so that whatever would go stale raises.

A capture runs no kernel, and a failed one is undone, so it leaves all as it was. In it:

- the cache's length is a tensor, which a graph may use but Python cannot read;
- the keys and the mask are stand-ins that only the attention function takes;
- the padding mask may meet no other tensor;
- nothing may change in the model or the cache, but a state on the device in place.

A model that works on its keys before it attends gets a second trial, with the keys as real tensors
that are longer than the text. transformers must vouch that it can take a cache of a fixed length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gpuops.hf._generation.cache import ResidentCache, WrongCallerError, capacity_for
from gpuops.hf._generation.snapshot import Containers, Snapshot
from gpuops.hf._generation.states import has_state


class SealedMask(Tensor):
    """So are the results of its ops."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not all(isinstance(each, cls) for each in tensors):
            raise RuntimeError("it works on the padding mask itself")
        return super().__torch_function__(func, types, args, kwargs)


def on_trial(
    model: Any, cache: ResidentCache, batch: int, capture: Callable[[Tensor], None]
) -> int | None:
    """`capture` takes the padding mask. Returns how many keys the step reads, if that is fixed."""
    fixed_keys = min(capacity_for(cache.get_seq_length() + 1), cache.max_seq)
    for shown_keys in [None, fixed_keys][: 1 + model._can_compile_fullgraph]:
        try:
            try_once(model, cache, batch, capture, shown_keys)
        except WrongCallerError:
            continue
        return shown_keys
    raise RuntimeError("it works on the cache's keys or the mask itself")


def try_once(
    model: Any,
    cache: ResidentCache,
    batch: int,
    capture: Callable[[Tensor], None],
    shown_keys: int | None,
) -> None:
    mask = torch.ones(batch, 1, dtype=torch.bool, device=model.device).as_subclass(SealedMask)
    states = Containers(*(vars(layer) for layer in cache.layers if has_state(layer)))
    host_tensors = [each for each in states.tensors if each.device != model.device]
    on_host = [each.clone() for each in host_tensors]
    cache.is_on_trial, cache.shown_keys = True, shown_keys
    snapshot, attributes = Snapshot(model), set(vars(cache))
    try:
        with snapshot.restored_on_error(), states.restored_on_error():
            capture(mask)
            is_same = snapshot.is_current() and states.is_current()
            is_same &= all(map(torch.equal, host_tensors, on_host))
            if not is_same or vars(cache).keys() != attributes:
                raise RuntimeError("it keeps a state of its own")
            if not cache.has_written_all():
                raise RuntimeError("it does not write every layer's cache")
    finally:
        cache.is_on_trial, cache.shown_keys = False, None
        for tensor, before in zip(host_tensors, on_host, strict=True):
            tensor.copy_(before)
