"""The small layers of a transformer, each as one kernel."""

import torch
from torch import Tensor

from gpuops._native import ops


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, weight_offset: float = 0.0) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * (weight_offset + weight)` over the last dimension.

    The result has the dtype of `x`. Gemma's norms have a `weight_offset` of 1.
    """
    return ops.rms_norm.default(x, weight, eps, weight_offset=weight_offset)


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Rotates queries and keys, as transformers' `apply_rotary_pos_emb` does.

    Args:
        q, k: Usually `[batch, heads, seq, dim]`. Each result has its input's shape and dtype.
        cos, sin: Usually `[batch, seq, dim]`. If they are narrower than a head, the rest of it is
            left as it is. They get no gradient.
        unsqueeze_dim: Where `cos` and `sin` lack the dimension of the heads.
    """
    return ops.rope.default(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, for "silu" or "gelu_tanh". The two have one shape and dtype."""
    return ops.gated_activation.default(gate, up, activation)


def plain_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """`rope` as tensor expressions."""
    half = cos.size(-1) // 2

    def rotated(x: Tensor) -> Tensor:
        a, b, rest = x.split([half, half, x.size(-1) - 2 * half], -1)
        turned = torch.cat([a, b], -1) * cos.unsqueeze(unsqueeze_dim)
        return torch.cat([turned + torch.cat([-b, a], -1) * sin.unsqueeze(unsqueeze_dim), rest], -1)

    return rotated(q), rotated(k)
