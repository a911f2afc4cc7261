"""Quantizing with computed scales, and with given ones."""

import functools
from collections.abc import Callable, Iterator, Sequence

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

TILE_ROWS, TILE_COLUMNS = 64, 32


def with_torch(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x = x.float()
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    scale = (high - low) / 255
    offset = low + 128 * scale
    codes = ((x - offset) / scale).round().clamp(-128, 127).to(torch.int8)
    tiles = codes.view(-1, TILE_ROWS, x.shape[1] // TILE_COLUMNS, TILE_COLUMNS)
    sums = tiles.sum(3, dtype=torch.int32).flatten(0, 1).t().contiguous()
    return tiles.transpose(1, 2).contiguous(), sums, scale[:, 0], offset[:, 0]


def checker(block: Tensor, rows: int) -> Callable[[Sequence[Tensor]], None]:
    """Checks the last row of tiles, which may be partly padding."""
    expected = last_rows(block, rows, (rows - 1) % TILE_ROWS + 1)
    count, columns = expected.shape

    def check(packed: Sequence[Tensor]) -> None:
        tiles, sums = gpuops.to_host(packed[0][-1]), gpuops.to_host(packed[1][:, -TILE_ROWS:])
        scale, offset = (gpuops.to_host(t[-count:, None]).double() for t in packed[2:4])
        assert torch.equal(tiles.sum(2, dtype=torch.int32), sums)
        restored = tiles.transpose(0, 1).flatten(1)[:count, :columns] * scale + offset
        assert ((restored - expected).abs() <= 0.5001 * scale).all()
        assert (scale <= block.abs().max().double() / 127).all()

    return check


def on_resident(rows: int, columns: int) -> Contender:
    block = torch.randn(TILE_ROWS, columns, dtype=torch.bfloat16)
    x, check = repeated(block, rows, gpuops.resident), checker(block, rows)
    return Contender("quantize_pack_int8", "vulkan", lambda _: gpuops.quantize_pack_int8(x), check)


def other_form(rows: int, columns: int, layout: str, is_given: bool) -> Contender:
    block = torch.randn(TILE_ROWS, columns, dtype=torch.bfloat16)
    x = repeated(block, rows, torch.clone)
    x = x.unflatten(1, (-1, 4)).transpose(0, 1).contiguous() if layout == "c4" else x
    scale = (
        gpuops.resident(torch.full([rows], block.abs().max().item() / 127.25)) if is_given else None
    )
    quantize = functools.partial(
        gpuops.quantize_pack_int8, gpuops.resident(x), scale, layout=layout
    )
    name = f"quantize_pack_int8, {layout}{', given scales' if is_given else ''}"
    return Contender(name, "vulkan", lambda _: quantize(), checker(block, rows))


def contenders(rows: int, columns: int) -> Iterator[Contender]:
    yield from device_copies(rows * columns * 3 + rows * (columns // TILE_COLUMNS * 4 + 8))
    yield on_resident(rows, columns)
    for layout, is_given in ("c4", False), ("c4", True), ("rows", True):
        yield other_form(rows, columns, layout, is_given)
    block = torch.randn(TILE_ROWS, columns, dtype=torch.bfloat16)
    check = checker(block, rows)
    x = repeated(block.to("cuda" if HAS_CUDA else "cpu"), rows, torch.clone)
    yield Contender("eager", "cuda" if HAS_CUDA else "cpu", lambda _: with_torch(x), check)
    if HAS_CUDA:
        compiled = torch.compile(with_torch, dynamic=False)
        yield Contender("compiled", "cuda", lambda _: compiled(x), check)


def cases() -> Iterator[Case]:
    for rows, columns in [(1024, 4096)] if on_software() else [(16384, 4096), (16384, 14336)]:
        title = f"quantize kernel {rows}x{columns} bfloat16"
        yield Case(
            title, functools.partial(contenders, rows, columns), device_bytes=6 * rows * columns
        )
