"""Appends tokens to a `KVCache`'s tensors, in code that TorchScript can compile.

The storage is `caches`: the keys and values, then their scales if they are int8. With `textures`,
those hold the tokens, and `caches` only describes them. The sequences' state is `cursor`: a CPU
tensor of the batch in use, the oldest position still held, and the length. A `window` of 0 is none.
"""

from typing import Any, Optional, TypeAlias

import torch
from torch import Tensor

from gpuops.nn._residency import is_resident, readable, resident_zeros

Textures: TypeAlias = torch.classes.gpuops._Textures  # type: ignore[name-defined]
MaybeTextures: TypeAlias = Optional[Textures]  # noqa: UP045  # a script class has no `|`


def append(
    caches: list[Tensor],
    cursor: Tensor,
    window: int,
    query: Tensor | None,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    softcap: float | None,
    first_pos: Tensor | None,
    key_mask: Tensor | None = None,
    textures: MaybeTextures = None,
) -> Tensor:
    """The attention of `query`, or an empty tensor without one."""
    counters: list[int] = cursor.tolist()
    batch, _, length = counters
    check_tokens(query, key, value)
    slots, tokens = caches[0].size(1), key.size(1)
    check_room(batch, length, slots if window == 0 else -1, key.size(0), tokens)
    if len(caches) == 2:
        key, value = converted(key, caches[0].dtype), converted(value, caches[0].dtype)

    if query is None:
        if textures is not None:
            textures.write(key, value, length, window > 0)
        else:
            scales = caches[2:] if len(caches) == 4 else None
            write(caches[:2], [key, value], length, window > 0, scales)
        advance(cursor, slots, key.size(0), tokens)
        return torch.empty(0, device=key.device)

    # A ring must keep the window of a piece's first token.
    piece = slots - window + 1
    results: list[Tensor] = []
    for start in range(0, max(tokens, 1), piece):
        q, k, v, at, end = query, key, value, length + start, start + piece
        if tokens > piece:
            q, k, v = q[:, start:end], k[:, start:end], v[:, start:end]
        if textures is not None:
            size = window if window > 0 else None
            result = textures.attend(q, k, v, at, scale, size, softcap, first_pos, key_mask)
        else:
            result = attend_at(caches, at, window, q, k, v, scale, softcap, first_pos, key_mask)
        results.append(result)
        # If a later piece is interrupted, the cursor still says what the ring holds.
        advance(cursor, slots, k.size(0), k.size(1))
    return results[0] if len(results) == 1 else joined(results, tokens)


def advance(cursor: Tensor, slots: int, batch: int, tokens: int) -> None:
    counters: list[int] = cursor.tolist()
    _, oldest, length = counters
    if length > 0 and length + tokens - slots <= oldest:
        cursor[2] = length + tokens
    else:
        move(cursor, batch, max(oldest, length + tokens - slots), length + tokens)


def write(
    caches: list[Tensor],
    values: list[Tensor],
    position: int,
    ring: bool = False,
    scales: list[Tensor] | None = None,
) -> None:
    # TorchScript cannot name an overload. Python must: a packet formats every tensor for an error
    # message at each overload that does not match.
    if not torch.jit.is_scripting():
        torch.ops.gpuops.kv_cache_update.list(caches, values, position, ring=ring, scales=scales)
    else:
        torch.ops.gpuops.kv_cache_update(caches, values, position, ring=ring, scales=scales)


def move(cursor: Tensor, batch: int, oldest: int, length: int) -> None:
    cursor.copy_(torch.tensor([batch if length > 0 else 0, oldest, length], device=cursor.device))


def check_tokens(query: Tensor | None, key: Tensor, value: Tensor) -> None:
    """What the ops cannot check, since they may see only a piece."""
    shape = key.shape
    if len(shape) != 4 or value.shape[:2] != shape[:2]:
        raise ValueError(
            "KVCache: expected key and value to be [batch, seq, heads, dim] with one batch and "
            f"seq, got {list(shape)} and {list(value.shape)}"
        )
    if query is not None and query.shape[:2] != shape[:2]:
        raise ValueError(
            f"KVCache: expected query to have the batch and seq of key, {list(shape[:2])}, "
            f"got {list(query.shape)}"
        )


def check_room(batch: int, length: int, limit: int, new_batch: int, tokens: int) -> None:
    """A `limit` of -1 means none."""
    if length > 0 and new_batch != batch:
        raise ValueError(
            f"KVCache: expected a batch of {batch}, as the cache holds, got {new_batch}; "
            "reset or reorder the cache to change it"
        )
    if limit >= 0 and length + tokens > limit:
        raise IndexError(
            f"KVCache: the cache is full: it holds {length} of its {limit} positions, and got "
            f"{tokens} more; crop or reset it, or make one with a larger max_seq"
        )


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Other types than the three floating ones are left for the op to refuse."""
    if tensor.dtype == dtype or tensor.dtype not in [torch.float32, torch.float16, torch.bfloat16]:
        return tensor
    return readable(tensor).to(dtype)


def attend_at(
    caches: list[Tensor],
    position: int,
    window: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    softcap: float | None,
    first_pos: Tensor | None,
    key_mask: Tensor | None,
) -> Tensor:
    if not torch.jit.is_scripting():
        # Each keyword is slow enough to show in decoding, so those not needed are left out.
        options: dict[str, Any] = {"key": key, "value": value, "scale": scale}
        if window:
            options.update(window=window, ring=True)
        if len(caches) == 4:
            options.update(k_scales=caches[2], v_scales=caches[3])
        if softcap is not None or first_pos is not None:
            options.update(softcap=softcap, first_pos=first_pos)
        if key_mask is not None:
            options.update(key_mask=key_mask)
        return call_attention(query, caches, position, options)
    else:
        return torch.ops.gpuops.cached_attention(
            query,
            caches[0],
            caches[1],
            position,
            key=key,
            value=value,
            scale=scale,
            window=window if window > 0 else None,
            ring=window > 0,
            softcap=softcap,
            first_pos=first_pos,
            k_scales=caches[2] if len(caches) == 4 else None,
            v_scales=caches[3] if len(caches) == 4 else None,
            key_mask=key_mask,
        )


def call_attention(
    query: Tensor, caches: list[Tensor], position: int | Tensor, options: dict[str, Any]
) -> Tensor:
    """A function of its own, because TorchScript cannot parse `**` even in a branch it skips."""
    overloads = torch.ops.gpuops.cached_attention
    op = overloads.tensor if isinstance(position, Tensor) else overloads.default
    return op(query, caches[0], caches[1], position, **options)


def joined(pieces: list[Tensor], tokens: int) -> Tensor:
    """`torch.cat`, except that resident pieces are joined by the GPU and stay resident."""
    first = pieces[0]
    if not is_resident(first):
        return torch.cat(pieces, 1)
    shape = [first.size(0), tokens, first.size(2), first.size(3)]
    whole = resident_zeros(shape, first.dtype, first.device)
    for i, piece in enumerate(pieces):
        write([whole], [piece], i * first.size(1))
    return whole


# Opaque to torch.compile, which would otherwise compile again for every length.
traced_append = torch.library.custom_op(
    "gpuops::_kv_cache_append",
    append,
    mutates_args=("caches", "cursor"),
    schema="(Tensor(a0!)[] caches, Tensor(a1!) cursor, SymInt window, Tensor? query, Tensor key, "
    "Tensor value, float? scale, float? softcap, Tensor? first_pos, Tensor? key_mask=None) "
    "-> Tensor",
)


@traced_append.register_fake
def result_like(
    caches: list[Tensor], cursor: Tensor, window: int, query: Tensor | None, key: Tensor, *_: object
) -> Tensor:
    if query is None:
        return torch.empty(0, device=key.device)
    return query.new_empty(*query.shape[:3], caches[1].size(3))
