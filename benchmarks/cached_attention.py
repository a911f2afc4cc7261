"""Attention from a cache, with 32 query and 8 cache heads of 128, in bfloat16."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import gpuops
from benchmarks.harness import HAS_CUDA, Case, Contender, assert_near, on_software, repeated

QUERY_HEADS, HEADS, DIM = 32, 8, 128
CHECKED_TOKENS = 4


def checker(query: Tensor, k: Tensor, v: Tensor, tolerance: float) -> Callable[[Tensor], None]:
    q, k, v = (t.double().transpose(1, 2) for t in (query[:, -CHECKED_TOKENS:], k, v))
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    expected = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(1, 2)
    return lambda out: assert_near(gpuops.to_host(out[-1:, -CHECKED_TOKENS:]), expected, tolerance)


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def sdpa(backend: SDPBackend, query: Tensor, k: Tensor, v: Tensor, _: None) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (query, k, v))
    with sdpa_kernel(backend):
        result = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return result.transpose(1, 2)


def contenders(batch: int, tokens: int, positions: int) -> Iterator[Contender]:
    """Every sequence repeats one, in memory of its own. Caches are heads first, as SDPA's are."""
    one = [torch.randn(1, tokens, QUERY_HEADS, DIM).bfloat16()]
    one += [torch.randn(1, positions, HEADS, DIM).bfloat16() for _ in "kv"]
    check = checker(one[0], one[1], one[2], 0.01)
    query, k, v = (repeated(t, batch, torch.clone) for t in one)
    attend = functools.partial(
        gpuops.cached_attention, gpuops.resident(query), input_pos=positions - tokens
    )
    for name, layout in [("", heads_first), (", positions first", Tensor.contiguous)]:
        caches = [gpuops.resident(layout(t)) for t in (k, v)]
        run = functools.partial(lambda c, _: attend(*c), caches)
        yield Contender(f"cached_attention{name}", "vulkan", run, check)

    codes = [gpuops.resident(heads_first(torch.empty(k.shape, dtype=torch.int8))) for _ in "kv"]
    scales = [gpuops.resident(heads_first(torch.empty(k.shape[:3]))) for _ in "kv"]
    gpuops.kv_cache_update(codes, caches, 0, scales=scales)
    yield Contender(
        "cached_attention, int8",
        "vulkan",
        lambda _: attend(*codes, k_scales=scales[0], v_scales=scales[1]),
        checker(one[0], one[1], one[2], 0.02),
    )
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION) if HAS_CUDA else ():
        q, key, value = (heads_first(repeated(t.cuda(), batch, torch.clone)) for t in one)
        name = f"SDPA {backend.name.removesuffix('_ATTENTION').lower()}"
        yield Contender(name, "cuda", functools.partial(sdpa, backend, q, key, value), check)


def cases() -> Iterator[Case]:
    shapes = [(16, 1, 8192), (1, 1, 8192), (1, 4096, 4096)]
    for batch, tokens, positions in [(1, 1, 1024)] if on_software() else shapes:
        kind = "decode" if tokens == 1 else "prefill"
        title = f"attention {kind} batch {batch}, {positions} positions"
        yield Case(title, functools.partial(contenders, batch, tokens, positions))
