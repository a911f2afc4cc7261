"""`KVCache.attend` over textures, beside the same over buffers."""

import functools
from collections.abc import Iterator

import torch

import gpuops
from benchmarks.attention.cached_attention import DIM, HEADS, checker, one_sequence
from benchmarks.harness import Case, Contender, on_software, repeated


def contender(storage: str, batch: int, tokens: int, positions: int) -> Contender:
    one = one_sequence(tokens, positions)
    query, k, v = (repeated(each, batch, gpuops.resident) for each in one)
    cache = gpuops.nn.KVCache(batch, positions, HEADS, DIM, dtype=torch.bfloat16, storage=storage)
    cache.update(k, v)
    return Contender(
        f"KVCache, {storage}",
        "vulkan",
        lambda _: cache.attend(query, k[:, -tokens:], v[:, -tokens:]),
        checker(one[0], one[1], one[2], 0.01),
        lambda: cache.crop(positions - tokens),
    )


def contenders(*shape: int) -> Iterator[Contender]:
    for storage in ("buffer", "texture"):
        yield contender(storage, *shape)


def cases() -> Iterator[Case]:
    small, full = [(1, 1, 1024), (1, 128, 128)], [(16, 1, 8192), (1, 1, 8192), (1, 4096, 4096)]
    for batch, tokens, positions in small if on_software() else full:
        yield Case(
            f"texture batch {batch}, {tokens} of {positions} positions",
            functools.partial(contenders, batch, tokens, positions),
            device_bytes=8 * batch * positions * HEADS * DIM,
        )
