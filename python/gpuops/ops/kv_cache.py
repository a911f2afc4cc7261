"""Writing keys and values into a cache, and attending to them."""

import torch
from torch import Tensor

from gpuops._native import ops

_FOR_TENSORS = ops.kv_cache_update.default, ops.kv_cache_update.tensor
_FOR_LISTS = ops.kv_cache_update.list, ops.kv_cache_update.list_tensor


def kv_cache_update(
    cache: Tensor | list[Tensor] | tuple[Tensor, ...],
    value: Tensor | list[Tensor] | tuple[Tensor, ...],
    input_pos: int | Tensor,
    *,
    ring: bool = False,
    scales: Tensor | list[Tensor] | tuple[Tensor, ...] | None = None,
) -> None:
    """Copies `value` `[batch, seq, heads, dim]` into `cache` `[max_batch, max_seq, heads, dim]`.

    Lists of caches and values are written in one submission.

    Args:
        input_pos: Where the first token goes. As a tensor: `[]` or `[batch]` for start positions,
            or `[batch, seq]` for one position a token, in which -1 skips that sequence or token.
        ring: Wrap positions modulo `max_seq` instead of raising `IndexError`.
        scales: float32 `[max_batch, max_seq, heads]`, for an int8 cache. Each head of a floating
            `value` is then stored as codes, with its `absmax / 127` here.
    """
    listed = isinstance(cache, (list, tuple))
    if listed != isinstance(value, (list, tuple)):
        raise TypeError(
            "kv_cache_update: expected cache and value to be both tensors or both lists, "
            f"got {type(cache).__name__} and {type(value).__name__}"
        )
    if listed and not cache:
        raise RuntimeError("kv_cache_update: expected at least one cache, got an empty list")
    if scales is not None and listed != isinstance(scales, (list, tuple)):
        raise TypeError(
            "kv_cache_update: expected cache and scales to be both tensors or both lists, "
            f"got {type(cache).__name__} and {type(scales).__name__}"
        )
    # A decoding step is mostly overhead, and asking for Tensor or passing a keyword is slow.
    by_int, by_tensor = _FOR_LISTS if listed else _FOR_TENSORS
    op = by_int if isinstance(input_pos, int) or not isinstance(input_pos, Tensor) else by_tensor
    if ring or scales is not None:
        op(cache, value, input_pos, ring=ring, scales=scales)
    else:
        op(cache, value, input_pos)


def cached_attention(
    query: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    input_pos: int | Tensor,
    *,
    key: Tensor | None = None,
    value: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    ring: bool = False,
    softcap: float | None = None,
    first_pos: int | Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> Tensor:
    """Causal attention of `query` `[batch, seq, q_heads, dim]` over the caches. Inference only.

    The caches are `[max_batch, max_seq, heads, dim]`.
    The result is `[batch, seq, q_heads, v_dim]`.

    Args:
        input_pos: The first token's position: an int, `[]` or `[batch]`. In a tensor, -1 skips the
            sequence, whose result is zeros.
        key, value: Written to the caches first, in the same submission.
        scale: Multiplies the scores; `dim ** -0.5` by default.
        window: A token sees at most this many positions, its own included.
        ring: Positions wrap modulo `max_seq`, which must be at least `window + seq - 1`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        first_pos: The first position that a sequence sees, for left padding.
        k_scales, v_scales: Those of int8 caches; see `kv_cache_update`.
    """
    if first_pos is not None and not isinstance(first_pos, Tensor):
        first_pos = torch.full((), first_pos, device=query.device)
    overloads = ops.cached_attention
    return (overloads.tensor if isinstance(input_pos, Tensor) else overloads.default)(
        query,
        k_cache,
        v_cache,
        input_pos,
        key=key,
        value=value,
        scale=scale,
        window=window,
        ring=ring,
        softcap=softcap,
        first_pos=first_pos,
        k_scales=k_scales,
        v_scales=v_scales,
    )
