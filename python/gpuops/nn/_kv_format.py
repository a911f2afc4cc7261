"""The stored form of `KVCache`, which docs/generation.md describes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpuops._kv_cache import kv_cache_update
from gpuops.nn._int8_format import described
from gpuops.nn._kv_append import converted, move
from gpuops.nn._residency import readable

VERSION = 1
FIELDS = ("keys", "values", "key_scales", "value_scales")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def stored_form(caches: list[Tensor], cursor: Tensor) -> dict[str, Tensor]:
    """Copies of the tokens held, oldest first, so that it does not depend on the capacity."""
    batch, oldest, length = cursor.tolist()
    stored = {"format": torch.tensor([VERSION, length], device=caches[0].device)}
    for name, cache in zip(FIELDS, caches, strict=False):
        start = oldest % cache.size(1)
        end = start + length - oldest
        runs = cache[:batch, start:end], cache[:batch, : max(0, end - cache.size(1))]
        stored[name] = torch.cat([readable(run) for run in runs], 1)
    return stored


def restore(caches: list[Tensor], cursor: Tensor, window: int, stored: Mapping[str, Any]) -> None:
    """Raises ValueError, and changes nothing, unless `stored` fits these caches."""
    length = stored_length(stored)
    check_fields(stored, caches)
    batch, held = stored["keys"].shape[:2]
    max_batch, slots = caches[0].shape[:2]
    if batch > max_batch:
        raise ValueError(f"expected at most {max_batch} sequences, got {batch}")
    if not window and length > slots:
        raise ValueError(f"expected at most {slots} positions, got {length}")
    needed = min(length, window - 1) if window else length
    if not needed <= held <= length:
        raise ValueError(f"expected the last {needed} to {length} tokens of {length}, got {held}")

    values = [
        converted(stored[name].detach(), cache.dtype)
        for name, cache in zip(FIELDS, caches, strict=False)
    ]
    device = caches[0].device
    values = [value if value.device == device else readable(value).to(device) for value in values]
    kv_cache_update(as_vectors(caches), as_vectors(values), length - held, ring=window > 0)
    move(cursor, batch, length - min(held, slots), length)


def as_vectors(tensors: list[Tensor]) -> list[Tensor]:
    """Gives scales a last dimension, so that `kv_cache_update` can copy them."""
    return [tensor if tensor.dim() == 4 else tensor.unsqueeze(3) for tensor in tensors]


def stored_length(stored: Mapping[str, Any]) -> int:
    for name, value in stored.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"expected {name} to be a tensor, got {type(value).__name__}")
    if "format" not in stored:
        raise ValueError("expected all the fields of the cache, got no format")
    format_ = stored["format"]
    values = [VERSION, 0] if format_.is_meta else readable(format_).flatten().tolist()
    if values and values[0] != VERSION:
        raise ValueError(
            f"expected format version {VERSION}, got {values[0]}; a newer gpuops may read it"
        )
    if format_.dtype != torch.int64 or format_.shape != (2,):
        raise ValueError(f"expected format to be torch.int64 [2], got {described(format_)}")
    return values[1]


def check_fields(stored: Mapping[str, Tensor], caches: list[Tensor]) -> None:
    for name, cache in zip(FIELDS, caches, strict=False):
        if name not in stored:
            raise ValueError(f"expected all the fields of the cache, got no {name}")
        value = stored[name]
        dtypes = FLOATS if len(caches) == 2 else (cache.dtype,)
        shape = [*stored["keys"].shape[:2], *cache.shape[2:]]
        if value.dtype not in dtypes or list(value.shape) != shape or value.dim() != cache.dim():
            raise ValueError(f"expected {name} to be {cache.dtype} {shape}, got {described(value)}")
