"""Attention in float64, over keys and values indexed by position."""

import torch
from placement import host

from gpuops._selfcheck.attention import attention_weights, grouped


def per_sequence(positions, batch):
    return torch.as_tensor(positions).cpu().expand(batch).tolist()


def attention_reference(
    query,
    k,
    v,
    starts,
    *,
    scale=None,
    window=None,
    softcap=None,
    first_pos=0,
    key_mask=None,
    sinks=None,
):
    """Returns the result, and the same weighted sum of the values' magnitudes."""
    batch, length, q_heads, _ = query.shape
    both = torch.zeros(2, batch, length, q_heads, v.shape[-1], dtype=torch.double)
    firsts = per_sequence(first_pos, batch)
    for b, start in enumerate(per_sequence(starts, batch)):
        for i in range(length if start != -1 else 0):
            end = start + i + 1
            seen = range(max(firsts[b], end - (window or end)), end)
            hidden = set() if key_mask is None else set((~key_mask[b]).nonzero()[:, 0].tolist())
            seen = [j for j in seen if j not in hidden] if hidden else slice(seen.start, end)
            keys, values = (t[None, b, seen].double().transpose(1, 2) for t in (k, v))
            weights = attention_weights(
                query[None, b, i, :, None].double(), keys, 0, scale, softcap, sinks
            )
            both[:, b, i] = torch.cat([grouped(weights, t) for t in (values, values.abs())])[
                :, :, 0
            ]
    return both.unbind()


def assert_attention(result, expected, roundings=0):
    """`roundings` counts the operands that a matrix kernel rounds to the result's type."""
    exact, magnitude = expected
    unit = torch.finfo(result.dtype).eps / 2
    allowed = unit * exact.abs() + (1e-5 + roundings * unit) * magnitude + 1e-7
    assert result.shape == exact.shape
    assert ((host(result).double() - exact).abs() <= allowed).all()
