"""Cases of attention over a cache."""

from functools import partial

import torch

import gpuops
from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison

BATCH, HEADS = 2, 2
# New tokens, and keys in all.
STEPS = {"decode": (1, 50), "split": (1, 1100), "long": (1, 8200), "prompt": (70, 100)}


def attention(
    device: str,
    dtype: torch.dtype,
    dim: int,
    step: str,
    cache: str,
    group: int = 4,
    softcap: float | None = None,
    holes: bool = False,
) -> Reference:
    tokens, keys = STEPS[step]
    query = torch.randn(BATCH, tokens, HEADS * group, dim).to(dtype)
    # Every type holds these exactly. Values keep a sign in each column, so that sums do not cancel.
    codes = 25 * torch.randn(2, BATCH, keys, HEADS, dim)
    codes[1] += 64 * torch.randn(dim).sign()
    codes = codes.clamp(-127, 127).to(torch.int8)
    scales = 2.0 ** torch.randint(-5, -3, codes.shape[:-1])
    floats = codes * scales[..., None]

    def placed(pair: torch.Tensor) -> list[torch.Tensor]:
        return [gpuops.resident(tensor.to(device)) for tensor in pair]

    k_cache, v_cache = placed(codes if cache == "int8" else floats.to(dtype))
    k_scales, v_scales = placed(scales) if cache == "int8" else (None, None)
    shown = (torch.rand(BATCH, keys) < 0.7) | (torch.arange(keys) == 0) | (not holes)
    result = gpuops.cached_attention(
        query.to(device),
        k_cache,
        v_cache,
        keys - tokens,
        softcap=softcap,
        k_scales=k_scales,
        v_scales=v_scales,
        key_mask=shown.to(device) if holes else None,
    )

    def reference() -> list[Comparison]:
        k, v = floats.double().repeat_interleave(group, 3).transpose(2, 3)
        scores = query.double().transpose(1, 2) @ k.mT * dim**-0.5
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        future = torch.ones(tokens, keys, dtype=torch.bool).triu(keys - tokens + 1)
        weights = scores.masked_fill(future | ~shown[:, None, None], -torch.inf).softmax(-1)
        exact, terms = ((weights @ values).transpose(1, 2) for values in (v, v.abs()))
        # Matrix kernels round the weights to the query's type.
        return [Comparison("the result", result, exact, (1e-5 + torch.finfo(dtype).eps) * terms)]

    return reference


of = partial(cases, "cached_attention", attention, dtype=FLOATS, dim=[64, 128])
USUAL, CACHES = ["decode", "split", "prompt"], ["float", "int8"]
CASES = [
    *of(step=USUAL, cache=CACHES),
    *of(dtype=torch.float16, dim=20, step="prompt", cache="float", group=1, softcap=5.0),
    *of(dtype=torch.bfloat16, dim=128, step="long", cache="float"),
    *of(dtype=torch.bfloat16, dim=128, step=["split", "prompt"], cache="float", holes=True),
    *of(dim=256, step=USUAL, cache=CACHES, model_size=True),
    *of(dtype=torch.bfloat16, step=USUAL, cache=CACHES, group=[1, 8], model_size=True),
    *of(dtype=torch.bfloat16, dim=256, step=USUAL, cache="float", softcap=50.0, model_size=True),
]
