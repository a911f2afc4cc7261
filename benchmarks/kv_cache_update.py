"""Cache writes: a whole prompt for bandwidth, and one token for overhead."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import gpuops
from benchmarks.harness import HAS_CUDA, Case, Contender, device_copies, on_software


def prompt(length: int, heads_first: bool) -> Iterator[Contender]:
    value = torch.randn(8, length, 8, 128, dtype=torch.bfloat16)
    blank = torch.zeros(8, 2 * length, 8, 128, dtype=torch.bfloat16)
    if heads_first:
        blank = blank.transpose(1, 2).contiguous().transpose(1, 2)

    def check(cache: Tensor) -> None:
        assert torch.equal(gpuops.to_host(cache[:, 16 : 16 + length]), value)

    def ours(name: str, position: int | Tensor) -> Contender:
        cache, source = gpuops.resident(blank), gpuops.resident(value)

        def run(_: None) -> Tensor:
            gpuops.kv_cache_update(cache, source, position)
            return cache

        return Contender(name, "vulkan", run, check)

    yield from device_copies(2 * value.nbytes)
    yield ours("kv_cache_update", 16)
    yield ours("kv_cache_update, a position a token", torch.arange(16, 16 + length).repeat(8, 1))

    device = "cuda" if HAS_CUDA else "cpu"
    cache, source = blank.to(device), value.to(device)

    def slice_copy(_: None) -> Tensor:
        cache[:, 16 : 16 + length] = source
        return cache

    yield Contender("slice copy", "cuda" if HAS_CUDA else "cpu", slice_copy, check)


def one_token(device: str) -> Iterator[Contender]:
    values = [torch.randn(1, 1, 8, 128, dtype=torch.bfloat16, device=device) for _ in range(2)]
    blank = torch.zeros(1, 4096, 8, 128, dtype=torch.bfloat16, device=device)
    caches = [gpuops.resident(blank) for _ in values]

    def check(_: None) -> None:
        for cache, value in zip(caches, values, strict=True):
            assert torch.equal(gpuops.to_host(cache[:, 77:78]), value.cpu())

    def run(_: None) -> None:
        gpuops.kv_cache_update(caches, values, 77)

    submit_nothing = torch.ops.gpuops._submit_nothing.default
    yield Contender("kv_cache_update of K and V", "vulkan", run, check, repeats=301)
    yield Contender(
        "empty submission", "vulkan", lambda _: submit_nothing(blank), check, repeats=301
    )


def cases() -> Iterator[Case]:
    length = 256 if on_software() else 4096
    for layout in ("positions first", "heads first"):
        contenders = functools.partial(prompt, length, layout == "heads first")
        yield Case(f"cache kernel 8x{length}x8x128 bfloat16, {layout}", contenders)
    for device in ["cpu", "cuda"] if HAS_CUDA else ["cpu"]:
        yield Case(f"cache {device} one token", functools.partial(one_token, device), False)
