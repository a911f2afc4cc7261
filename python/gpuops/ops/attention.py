"""Attending to a cache."""

import torch
from torch import Tensor

from gpuops._native import ops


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
    key_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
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
        key_mask: Bool `[batch, positions]`, false at the positions that no token sees. Positions
            past its end are seen.
        sinks: `[q_heads]`: one more logit in each head's softmax, which has no value.
        block_table: Integer `[batch, pages]`. The caches are then `[blocks, block_size, heads,
            dim]`, position `p` of sequence `b` is in block `block_table[b, p // block_size]`, and
            `input_pos` is a tensor. Pages that no token sees may hold any number.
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
        key_mask=key_mask,
        sinks=sinks,
        block_table=block_table,
    )
