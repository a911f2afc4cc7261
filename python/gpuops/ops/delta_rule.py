"""Linear attention."""

import torch
from torch import Tensor

from gpuops._native import ops


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    normalize_qk: bool = False,
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped like `v`, and the last state. All inputs get gradients.

    For each token, `S *= exp(g)`, then `S += outer(k, beta * (v - k @ S))`, and the output is
    `scale * q @ S`.

    Args:
        q, k: `[batch, tokens, heads, dk]`.
        v: `[batch, tokens, v_heads, dv]`, of their dtype. `v_heads` is a multiple of `heads`.
        g, beta: `[batch, tokens, v_heads]`, each of any floating dtype.
        scale: `dk ** -0.5` by default.
        initial_state: float32 `[batch, v_heads, dk, dv]`; zeros by default. It is not changed.
        normalize_qk: Divides each head of `q` and `k` by `sqrt(sum(x * x) + 1e-6)` first.
    """
    return ops.gated_delta_rule.default(
        q, k, v, g, beta, scale=scale, initial_state=initial_state, normalize_qk=normalize_qk
    )


def plain_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
) -> tuple[Tensor, Tensor]:
    """`gated_delta_rule` as tensor expressions, in the inputs' dtype."""
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (q.size(3) ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.size(2) // x.size(2), 2).unsqueeze(3) for x in (q, k))
    zeros = v.new_zeros(len(v), v.size(2), k.size(4), v.size(3))
    state, outputs = zeros if initial_state is None else initial_state, []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(x.unbind(1) for x in (q, k, v, g, beta)), strict=True):
        state = state * g_t.exp()[..., None, None]
        state = state + k_t.mT * beta_t[..., None, None] * (v_t.unsqueeze(2) - k_t @ state)
        outputs.append((q_t @ state).squeeze(2))
    return torch.stack(outputs, 1), state
