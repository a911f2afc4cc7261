"""Reorders a `KVCache`'s sequences on the GPU, in code that TorchScript can compile."""

import torch
from torch import Tensor

from gpuops.nn._kv_cache.append import write
from gpuops.nn._residency import readable, resident


def checked_sources(index: Tensor, batch: int, max_batch: int) -> list[int]:
    if not isinstance(index, Tensor) or index.dtype not in [torch.int64, torch.int32]:
        raise TypeError(f"KVCache.reorder: expected an int64 or int32 tensor, got {index}")
    if index.dim() != 1 or index.numel() < 1 or index.numel() > max_batch:
        raise ValueError(
            f"KVCache.reorder: expected index to have shape [1] to [{max_batch}], the cache's "
            f"max_batch, got {list(index.shape)}"
        )
    sources: list[int] = readable(index).long().tolist()
    if min(sources) < 0 or max(sources) >= batch:
        raise IndexError(f"KVCache.reorder: expected indices from 0 to {batch - 1}, got {sources}")
    return sources


def gather(caches: list[Tensor], sources: list[int]) -> None:
    """`cache[:len(sources)] = cache[sources]`. Sequences that stay in place are not copied."""
    moved: list[int] = []
    overwritten: list[int] = []
    for target, source in enumerate(sources):
        if source != target:
            moved.append(target)
            if source < len(sources) and sources[source] != source:
                overwritten.append(source)
    if len(moved) == 0:
        return

    first, end = (min(overwritten), max(overwritten) + 1) if len(overwritten) > 0 else (0, 0)
    targets: list[Tensor] = []
    values: list[Tensor] = []
    for cache in caches:
        saved = resident(cache[first:end]) if end > 0 else cache
        for target in moved:
            source = sources[target]
            is_saved = source >= first and source < end
            targets.append(cache.narrow(0, target, 1))
            values.append(
                saved.narrow(0, source - first, 1) if is_saved else cache.narrow(0, source, 1)
            )
    write(targets, values, 0)
