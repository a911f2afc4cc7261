"""The stored form of `KVCache`, which docs/kv-cache.md describes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpuops.nn._formats.format import described
from gpuops.nn._kv_cache.append import converted, move
from gpuops.nn._residency import readable
from gpuops.ops.kv_cache import kv_cache_update

# Version 2 adds key_offsets. A cache without them writes version 1, which every release reads.
VERSIONS = (1, 2)
FIELDS = ("keys", "values", "key_scales", "value_scales")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def stored_form(caches: list[Tensor], cursor: Tensor, offsets: Tensor | None) -> dict[str, Tensor]:
    """Copies of the tokens held, oldest first, so that it does not depend on the capacity."""
    batch, oldest, length = cursor.tolist()
    version = 1 if offsets is None else 2
    stored = {"format": torch.tensor([version, length], device=caches[0].device)}
    for name, cache in zip(FIELDS, caches, strict=False):
        start = oldest % cache.size(1)
        end = start + length - oldest
        runs = cache[:batch, start:end], cache[:batch, : max(0, end - cache.size(1))]
        stored[name] = torch.cat([readable(run) for run in runs], 1)
    if offsets is not None:
        stored["key_offsets"] = offsets[:batch].clone()
    return stored


def keys_of(stored: Mapping[str, Tensor]) -> Tensor:
    """The keys as they were appended, but for rounding."""
    keys = readable(stored["keys"])
    if "key_scales" in stored:
        keys = keys * readable(stored["key_scales"])[..., None]
    return keys + readable(stored["key_offsets"])[:, None] if "key_offsets" in stored else keys


def values_of(stored: Mapping[str, Tensor]) -> Tensor:
    values = stored["values"]
    return values * stored["value_scales"][..., None] if "value_scales" in stored else values


def restore(
    caches: list[Tensor],
    cursor: Tensor,
    offsets: Tensor | None,
    window: int,
    stored: Mapping[str, Any],
) -> None:
    """Raises ValueError, and changes nothing, unless `stored` fits these caches."""
    version, length = read_format(stored)
    check_fields(stored, caches)
    check_offsets(stored, version)
    batch, held = stored["keys"].shape[:2]
    max_batch, slots = caches[0].shape[:2]
    if batch > max_batch:
        raise ValueError(f"expected at most {max_batch} sequences, got {batch}")
    if not window and length > slots:
        raise ValueError(f"expected at most {slots} positions, got {length}")
    needed = min(length, window - 1) if window else length
    if not needed <= held <= length:
        raise ValueError(f"expected the last {needed} to {length} tokens of {length}, got {held}")

    device, start, ring = caches[0].device, length - held, window > 0
    fields = {
        name: (value if value.device == device else readable(value).to(device)).detach()
        for name, value in stored.items()
    }
    values = [converted(fields[n], cache.dtype) for n, cache in zip(FIELDS, caches, strict=False)]
    kv_cache_update(as_vectors(caches), as_vectors(values), start, ring=ring)
    if offsets is not None:
        offsets[:batch] = readable(fields["key_offsets"]) if version == 2 else 0
    elif version == 2:  # this cache has nowhere to keep the offsets, so its keys get them back
        keys, scales = keys_of(fields), caches[2] if len(caches) == 4 else None
        keys = keys.to(caches[0].dtype) if scales is None else keys
        kv_cache_update(caches[0], keys, start, ring=ring, scales=scales)
    move(cursor, batch, length - min(held, slots), length)


def as_vectors(tensors: list[Tensor]) -> list[Tensor]:
    """Gives scales a last dimension, so that `kv_cache_update` can copy them."""
    return [tensor if tensor.dim() == 4 else tensor.unsqueeze(3) for tensor in tensors]


def read_format(stored: Mapping[str, Any]) -> list[int]:
    """The version and the length."""
    for name, value in stored.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"expected {name} to be a tensor, got {type(value).__name__}")
    if "format" not in stored:
        raise ValueError("expected all the fields of the cache, got no format")
    format_ = stored["format"]
    empty = [2 if "key_offsets" in stored else 1, 0]
    values = empty if format_.is_meta else readable(format_).flatten().tolist()
    if values and values[0] not in VERSIONS:
        raise ValueError(
            f"expected format version 1 or 2, got {values[0]}; a newer gpuops may read it"
        )
    if format_.dtype != torch.int64 or format_.shape != (2,):
        raise ValueError(f"expected format to be torch.int64 [2], got {described(format_)}")
    return values


def check_fields(stored: Mapping[str, Tensor], caches: list[Tensor]) -> None:
    for name, cache in zip(FIELDS, caches, strict=False):
        if name not in stored:
            raise ValueError(f"expected all the fields of the cache, got no {name}")
        value = stored[name]
        dtypes = FLOATS if len(caches) == 2 else (cache.dtype,)
        shape = [*stored["keys"].shape[:2], *cache.shape[2:]]
        if value.dtype not in dtypes or list(value.shape) != shape or value.dim() != cache.dim():
            raise ValueError(f"expected {name} to be {cache.dtype} {shape}, got {described(value)}")


def check_offsets(stored: Mapping[str, Tensor], version: int) -> None:
    offsets = stored.get("key_offsets")
    if offsets is None:
        if version == 2:
            raise ValueError("expected all the fields of the cache, got no key_offsets")
        return
    if version == 1:
        raise ValueError("expected format version 2 with key_offsets, got 1")
    batch, _, heads, dim = stored["keys"].shape
    if offsets.dtype != torch.float32 or offsets.shape != (batch, heads, dim):
        raise ValueError(
            f"expected key_offsets to be torch.float32 {[batch, heads, dim]}, "
            f"got {described(offsets)}"
        )
