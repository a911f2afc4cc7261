"""Cases of writing a cache, and of copying to and from resident memory."""

from functools import partial

import torch
import torch.nn.functional as F

import gpuops
from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison

BATCH, CAPACITY, HEADS, START = 2, 16, 2, 9


def update(
    device: str, dtype: torch.dtype, dim: int, tokens: int, positions: str = "int"
) -> Reference:
    """More than seven tokens wrap round the cache, which is then a ring."""
    before, value = (torch.randn(BATCH, n, HEADS, dim).to(dtype) for n in (CAPACITY, tokens))
    cache = gpuops.resident(before.to(device))
    each = torch.arange(START, START + tokens).repeat(BATCH, 1)
    indices = {"sequence": each[:, 0].to(device), "token": each.int().to(device)}
    ring = START + tokens > CAPACITY
    gpuops.kv_cache_update(cache, value.to(device), indices.get(positions, START), ring=ring)
    return lambda: [Comparison("the cache", cache, before.index_copy(1, each[0] % CAPACITY, value))]


def int8_update(device: str, dtype: torch.dtype, dim: int, tokens: int) -> Reference:
    value = torch.randn(BATCH, tokens, HEADS, dim).to(dtype)
    cache = gpuops.resident(torch.zeros(value.shape, dtype=torch.int8, device=device))
    scales = gpuops.resident(torch.zeros(value.shape[:3], device=device))
    gpuops.kv_cache_update(cache, value.to(device), 0, scales=scales)
    exact = value.double().abs().amax(-1) / 127
    return lambda: [
        Comparison("the scales", scales, exact, 2e-7 * exact),
        Comparison("the codes", cache, value / exact[..., None], 1e-4),
    ]


def texture(device: str, dtype: torch.dtype, dim: int, tokens: int) -> Reference:
    cache = gpuops.nn.KVCache(BATCH, 300, HEADS, dim, dtype=dtype, device=device, storage="texture")
    q, k, v = (
        torch.randn(BATCH, n, h, dim).to(dtype) for n, h in [(tokens, 8), *[(290, HEADS)] * 2]
    )
    cache.update(k[:, :-tokens].to(device), v[:, :-tokens].to(device))
    result = cache.attend(q.to(device), k[:, -tokens:].to(device), v[:, -tokens:].to(device))
    stored = cache.state_dict()

    def reference() -> list[Comparison]:
        query, keys, values = (each.transpose(1, 2).double() for each in (q, k, v))
        seen = torch.ones(tokens, 290, dtype=torch.bool).tril(290 - tokens)
        exact = F.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=True)
        return [
            Comparison("the attention", result, exact.transpose(1, 2), 1e-5),
            Comparison("the keys", stored["keys"], k),
            Comparison("the values", stored["values"], v),
        ]

    return reference


def round_trip(device: str, dtype: torch.dtype, step: int) -> Reference:
    values = torch.randn(70, 300).to(dtype)
    copy = gpuops.to_host(gpuops.resident(values.to(device))[:, ::step])
    return lambda: [Comparison("the copy", copy, values[:, ::step])]


updates = partial(cases, "kv_cache_update", update)
int8_updates = partial(cases, "kv_cache_update", int8_update)
CASES = [
    *updates(
        dtype=torch.float16, dim=64, tokens=[1, 5, 11], positions=["int", "sequence", "token"]
    ),
    *updates(dtype=[torch.float32, torch.bfloat16], dim=3, tokens=5),
    *int8_updates(dtype=FLOATS, dim=128, tokens=3),
    *int8_updates(dtype=FLOATS, dim=[64, 128, 256], tokens=[1, 100], model_size=True),
    *cases("KVCache texture", texture, dtype=FLOATS[:2], dim=[22, 128], tokens=1),
    *cases("KVCache texture", texture, dtype=torch.float16, dim=64, tokens=40),
    *cases("resident", round_trip, dtype=[torch.float32, torch.bfloat16], step=[1, 3]),
]
