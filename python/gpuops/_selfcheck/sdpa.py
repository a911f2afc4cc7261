"""Cases of scaled_dot_product_attention and its gradients."""

from functools import partial

import torch
import torch.nn.functional as F

from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison

HEADS, GROUP = 2, 4
# Sequences, queries and keys.
STEPS = {
    "prompt": (1, 150, 150),
    "decode": (1, 1, 300),
    "split": (1, 1, 5000),
    "batch": (32, 1, 40),
}


def attention(
    device: str, dtype: torch.dtype, dim: int, step: str, biased: bool = False, dropout: float = 0
) -> Reference:
    batch, queries, keys = STEPS[step]
    training = queries > 1
    # Some keep a sign in each column, so that sums do not cancel.
    query, key, value, gradient = (
        (torch.randn(batch, heads, length, dim) + offset * torch.randn(dim).sign()).to(dtype)
        for heads, length, offset in [
            (HEADS * GROUP, queries, 0),
            (HEADS, keys, 0),
            (HEADS, keys, 1),
            (HEADS * GROUP, queries, 1),
        ]
    )
    future = torch.full((queries, keys), -torch.inf if training else 0).triu(1)
    bias = (torch.randn(queries, keys) * biased + future).to(dtype)
    inputs = [t.to(device).requires_grad_(training) for t in (query, key, value)]
    mask = bias.to(device).requires_grad_(dropout > 0) if biased else None
    q, k, v = inputs
    is_causal = training and not biased  # torch takes either that or a mask
    result = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, enable_gqa=True)
    gradients = torch.autograd.grad(result, inputs, gradient.to(device)) if training else None

    def reference() -> list[Comparison]:
        q, do = query.double() * dim**-0.5, gradient.double()
        k, v = (t.double().repeat_interleave(GROUP, 1) for t in (key, value))
        weights = (q @ k.mT + bias).softmax(-1)
        # Matrix kernels round the weights to the query's type.
        noise = 1e-5 + torch.finfo(dtype).eps
        exact, terms = weights @ v, weights @ v.abs()
        found = [Comparison("the result", result.cpu(), exact, noise * terms)]
        if gradients is None:
            return found
        slopes = weights * (do @ v.mT - (do * exact).sum(-1, keepdim=True))
        slope_terms = slopes.abs() + weights * (do.abs() * terms).sum(-1, keepdim=True)
        products = {
            "query": (slopes, slope_terms, k * dim**-0.5),
            "key": (slopes.mT, slope_terms.mT, q),
            "value": (weights.mT, weights.mT, do),
        }
        for (name, (left, bound, right)), ours in zip(products.items(), gradients, strict=True):
            total, most = (
                t.unflatten(1, (ours.shape[1], -1)).sum(2)
                for t in (left @ right, bound @ right.abs())
            )
            found.append(Comparison(f"the {name}'s gradient", ours.cpu(), total, noise * most))
        return found

    return reference


of = partial(cases, "aten.scaled_dot_product_attention", attention, dtype=FLOATS, dim=64)
CASES = [
    *of(step=["prompt", "decode"]),
    *of(dtype=torch.bfloat16, step=list(STEPS), biased=True),
    *of(dim=[96, 128, 256], step=["prompt", "batch"], model_size=True),
    *of(dim=[64, 128], step="prompt", biased=[False, True], dropout=0.1, model_size=True),
]
