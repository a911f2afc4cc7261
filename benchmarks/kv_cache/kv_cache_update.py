"""Cache writes: a whole prompt for bandwidth, and one token for overhead."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import gpuops
from benchmarks.harness import (
    HAS_CUDA,
    Case,
    Contender,
    device_copies,
    last_rows,
    on_software,
    repeated,
)

BATCH, HEADS, DIM = 8, 8, 128
START = 16
BLOCK_TOKENS = 251  # a prime, so that every sequence differs


class Prompt:
    """`length` tokens for each sequence, written into a cache of twice as many."""

    def __init__(self, length: int, heads_first: bool = False) -> None:
        self.length, self.heads_first = length, heads_first
        self.block = torch.randn(BLOCK_TOKENS, HEADS, DIM, dtype=torch.bfloat16)

    def value(self, place: Callable[[Tensor], Tensor]) -> Tensor:
        return repeated(self.block, BATCH * self.length, place).unflatten(0, (BATCH, -1))

    def blank_cache(self, place: Callable[[Tensor], Tensor]) -> Tensor:
        slots = repeated(torch.zeros_like(self.block), 2 * BATCH * self.length, place)
        if self.heads_first:
            return slots.view(BATCH, HEADS, -1, DIM).transpose(1, 2)
        return slots.view(BATCH, -1, HEADS, DIM)

    def check(self, cache: Tensor) -> None:
        for sequence, written in enumerate(cache[:, START : START + self.length]):
            expected = last_rows(self.block, (sequence + 1) * self.length, self.length)
            assert torch.equal(gpuops.to_host(written), expected)

    def contender(self, name: str, position: int | Tensor) -> Contender:
        cache, value = self.blank_cache(gpuops.resident), self.value(gpuops.resident)

        def run(_: None) -> Tensor:
            gpuops.kv_cache_update(cache, value, position)
            return cache

        return Contender(name, "vulkan", run, self.check)


def on_resident(length: int, heads_first: bool = False) -> Contender:
    return Prompt(length, heads_first).contender("kv_cache_update", START)


def whole_prompt(length: int, heads_first: bool) -> Iterator[Contender]:
    prompt = Prompt(length, heads_first)
    yield from device_copies(2 * BATCH * length * prompt.block[0].nbytes)
    yield on_resident(length, heads_first)
    positions = torch.arange(START, START + length).repeat(BATCH, 1)
    yield prompt.contender("kv_cache_update, a position a token", positions)

    place = Tensor.cuda if HAS_CUDA else torch.clone
    cache, value = prompt.blank_cache(place), prompt.value(place)

    def slice_copy(_: None) -> Tensor:
        cache[:, START : START + length] = value
        return cache

    yield Contender("slice copy", "cuda" if HAS_CUDA else "cpu", slice_copy, prompt.check)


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
        contenders = functools.partial(whole_prompt, length, layout == "heads first")
        yield Case(f"cache kernel 8x{length}x8x128 bfloat16, {layout}", contenders)
    for device in ["cpu", "cuda"] if HAS_CUDA else ["cpu"]:
        yield Case(f"cache {device} one token", functools.partial(one_token, device), False)
