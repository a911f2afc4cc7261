"""A linear layer with int8 weights, quantization of its input included."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from benchmarks.harness import (
    HAS_CUDA,
    Case,
    Contender,
    assert_near,
    last_rows,
    on_software,
    repeated,
)


def w8a8(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    """Symmetric scales for each row of both operands, the usual recipe for `torch._int_mm`."""
    x_scale = x.float().abs().amax(1, keepdim=True) / 127
    x_codes = (x / x_scale).round().to(torch.int8)
    return (torch._int_mm(x_codes, codes.t()) * x_scale * scale).to(x.dtype)


@functools.lru_cache(1)
def random_weight(features: int, columns: int) -> Tensor:
    return (torch.randn(features, columns) / columns**0.5).bfloat16()


def checker(x: Tensor, weight: Tensor) -> Callable[[Tensor], None]:
    expected = x[-8:].double() @ weight[-1024:].double().t()
    return lambda result: assert_near(gpuops.to_host(result[-8:, -1024:]), expected, 0.02)


def on_resident(rows: int, columns: int, features: int) -> Contender:
    x_block, weight_block = torch.randn(64, columns).bfloat16(), random_weight(1024, columns)
    x = repeated(x_block, rows, gpuops.resident)
    weight = gpuops.quantize_pack_int8(repeated(weight_block, features, gpuops.resident))
    check = checker(last_rows(x_block, rows, 8), last_rows(weight_block, features, 1024))
    return Contender("int8_linear", "vulkan", lambda _: gpuops.int8_linear(x, weight), check)


def kernels(rows: int, columns: int, features: int) -> Iterator[Contender]:
    x, weight = torch.randn(rows, columns).bfloat16(), random_weight(features, columns)
    check = checker(x, weight)
    ours = gpuops.resident(x), gpuops.quantize_pack_int8(gpuops.resident(weight))
    yield Contender("int8_linear", "vulkan", lambda _: gpuops.int8_linear(*ours), check)
    if not HAS_CUDA:
        return
    x, weight = x.cuda(), weight.cuda()
    yield Contender("F.linear", "cuda", lambda _: F.linear(x, weight), check)
    if rows > 16:  # torch._int_mm refuses fewer
        scale = weight.float().abs().amax(1) / 127
        codes = (weight / scale[:, None]).round().to(torch.int8)
        compiled = torch.compile(w8a8, dynamic=False)
        yield Contender("compiled W8A8", "cuda", lambda _: compiled(x, codes, scale), check)


def cpu_calls(rows: int, columns: int, features: int) -> Iterator[Contender]:
    x, weight = torch.randn(rows, columns), random_weight(features, columns)
    check = checker(x, weight)
    packed = gpuops.quantize_pack_int8(gpuops.resident(weight))
    yield Contender("int8_linear", "vulkan", lambda _: gpuops.int8_linear(x, packed), check)
    wide, narrow = weight.float(), x.bfloat16()
    yield Contender("F.linear float32", "cpu", lambda _: F.linear(x, wide), check, repeats=7)
    yield Contender(
        "F.linear bfloat16", "cpu", lambda _: F.linear(narrow, weight), check, repeats=7
    )


def cases() -> Iterator[Case]:
    columns, features = (1024, 1024) if on_software() else (4096, 14336)
    for rows in () if on_software() else (1, 4, 16, 64, 512, 4096):
        title = f"int8 kernel {rows}x{columns}x{features} bfloat16"
        yield Case(title, functools.partial(kernels, rows, columns, features))
    for rows in (1, 512):
        title = f"int8 cpu {rows}x{columns}x{features} float32"
        yield Case(title, functools.partial(cpu_calls, rows, columns, features))
