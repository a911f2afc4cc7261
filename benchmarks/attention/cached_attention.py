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
PAGE = 256


def checker(query: Tensor, k: Tensor, v: Tensor, tolerance: float) -> Callable[[Tensor], None]:
    q, k, v = (t.double().transpose(1, 2) for t in (query[:, -CHECKED_TOKENS:], k, v))
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    # Query heads that share a cache head become its tokens, which spares copies of the caches.
    grouped, seen = q.reshape(1, HEADS, -1, DIM), seen.repeat(QUERY_HEADS // HEADS, 1)
    expected = F.scaled_dot_product_attention(grouped, k, v, seen).reshape(q.shape).transpose(1, 2)
    return lambda out: assert_near(gpuops.to_host(out[-1:, -CHECKED_TOKENS:]), expected, tolerance)


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def sdpa(backend: SDPBackend, query: Tensor, k: Tensor, v: Tensor, _: None) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (query, k, v))
    with sdpa_kernel(backend):
        result = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return result.transpose(1, 2)


def one_sequence(tokens: int, positions: int) -> list[Tensor]:
    """A query and its two caches. Every sequence of a batch repeats them, in memory of its own."""
    query = torch.randn(1, tokens, QUERY_HEADS, DIM).bfloat16()
    return [query, *(torch.randn(1, positions, HEADS, DIM).bfloat16() for _ in "kv")]


def on_resident(batch: int, tokens: int, positions: int) -> Contender:
    """The caches are heads first, as SDPA's are."""
    one = one_sequence(tokens, positions)
    query = repeated(one[0], batch, gpuops.resident)
    k, v = (
        repeated(t.transpose(1, 2).contiguous(), batch, gpuops.resident).transpose(1, 2)
        for t in one[1:]
    )
    return Contender(
        "cached_attention",
        "vulkan",
        lambda _: gpuops.cached_attention(query, k, v, positions - tokens),
        checker(one[0], one[1], one[2], 0.01),
    )


def contenders(batch: int, tokens: int, positions: int) -> Iterator[Contender]:
    yield on_resident(batch, tokens, positions)

    one = one_sequence(tokens, positions)
    check = checker(one[0], one[1], one[2], 0.01)
    query, *caches = (repeated(t, batch, gpuops.resident) for t in one)
    attend = functools.partial(gpuops.cached_attention, query, input_pos=positions - tokens)
    yield Contender("cached_attention, positions first", "vulkan", lambda _: attend(*caches), check)

    # All sequences are equal, so each page may come from any of them.
    count = positions // PAGE
    table = gpuops.resident(torch.rand(batch, count).argsort(0) * count + torch.arange(count))
    start = gpuops.resident(torch.full([batch], positions - tokens))
    pages = [cache.view(-1, PAGE, HEADS, DIM) for cache in caches]
    paged = functools.partial(attend, *pages, input_pos=start, block_table=table)
    yield Contender("cached_attention, paged", "vulkan", lambda _: paged(), check)

    shape = caches[0].shape
    codes = [gpuops.resident(heads_first(torch.empty(shape, dtype=torch.int8))) for _ in "kv"]
    scales = [gpuops.resident(heads_first(torch.empty(shape[:3]))) for _ in "kv"]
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
        yield Case(
            title,
            functools.partial(contenders, batch, tokens, positions),
            device_bytes=8 * batch * positions * HEADS * DIM,
        )
