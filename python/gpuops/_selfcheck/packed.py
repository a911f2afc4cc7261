"""Quantizing to each weight format, going back, and multiplying."""

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import BF16, F16, F32, FLOATS, Example, Op, Shape, against_float64
from gpuops._selfcheck.comparison import Comparison
from gpuops.nn._formats import FORMATS
from gpuops.nn._int8.rotation import hadamard_matrix


def quantize_int8(
    shape: Shape, dtype: torch.dtype = F32, coop_k: int = 32, layout: str = "rows"
) -> Example:
    values = torch.randn(shape).to(dtype)

    def call(x: Tensor) -> tuple[Tensor, ...]:
        if layout == "c4":
            x = x.unflatten(1, (-1, 4)).transpose(0, 1).contiguous()
            return gpuops.quantize_pack_int8(x, layout=layout)[:4]
        x = gpuops.resident(x.t().contiguous()).t() if layout == "transposed" else x
        return gpuops.quantize_pack_int8(x, coop_k=coop_k)[:4]

    def compare(*fields: Tensor) -> list[Comparison]:
        tiles, sums, scale, offset = map(gpuops.to_host, fields)
        codes, (low, high) = (
            tiles.transpose(1, 2).flatten(2).flatten(0, 1),
            values.double().aminmax(dim=1),
        )
        step, quotients = (high - low) / 255, (values.double() - offset[:, None]) / scale[:, None]
        padding = (0, -shape[1] % coop_k, 0, -shape[0] % 64)
        return [
            Comparison("the scales", scale, step, 2e-7 * step),
            Comparison("the offsets", offset, low + 128 * step, 2e-7 * (high - low)),
            Comparison("the codes", codes, F.pad(quotients, padding), 4e-5),
            Comparison("the sums", sums, codes.unflatten(1, (-1, coop_k)).sum(2).t()),
        ]

    return Example({"x": values}, call, compare)


def quantize_by_given_scales(
    shape: Shape, dtype: torch.dtype = F32, layout: str = "rows"
) -> Example:
    codes, scale = torch.randint(-128, 128, shape), torch.randint(-4, 4, shape[:1]).exp2()
    values = (codes * scale[:, None]).to(dtype)
    x = values.unflatten(1, (-1, 4)).transpose(0, 1).contiguous() if layout == "c4" else values
    tiles = F.pad(codes, (0, -shape[1] % 32, 0, -shape[0] % 64)).unflatten(1, (-1, 32))
    return Example(
        {"x": x, "scale": scale},
        lambda x, scale: gpuops.quantize_pack_int8(x, scale, layout=layout)[:2],
        lambda data, sums: [
            Comparison("the codes", data, tiles.unflatten(0, (-1, 64)).transpose(1, 2)),
            Comparison("the sums", sums, tiles.sum(2).t()),
        ],
    )


def quantize_int4(shape: Shape, dtype: torch.dtype = F32) -> Example:
    values = torch.randn(shape).to(dtype)

    def compare(*fields: Tensor) -> list[Comparison]:
        data, scale = map(gpuops.to_host, fields)
        errors = (FORMATS["int4"].decoded([data, scale], shape[1]) - values).abs().float()
        codes, scales = torch.arange(-8, 8), scale.double().repeat_interleave(32, 1)[:, : shape[1]]
        least = (codes * (codes.abs() + 12) * scales[..., None] - values[..., None]).abs().amin(-1)
        # A good scale leaves normal values an error of about 0.075.
        excess = (errors.square().mean().sqrt() - 0.08).clamp(min=0)
        return [
            Comparison("the codes' errors", errors, least, 1e-5),
            Comparison(
                "the scales' excess error", excess, torch.zeros(()), 0.2 / values.numel() ** 0.5
            ),
        ]

    return Example(
        {"weight": values}, lambda weight: gpuops.quantize_pack_int4(weight)[:2], compare
    )


@lru_cache(maxsize=2)
def lossless(rows: int, columns: int, seed: int) -> Tensor:
    """A matrix that every floating type holds, and that quantizing to int8 leaves as it is."""
    generator = torch.Generator().manual_seed(seed)
    steps = torch.randint(256, (rows, columns), generator=generator, dtype=torch.uint8)
    steps[:, 0], steps[:, 1] = 0, 255
    low = torch.randint(-160, -96, (rows, 1), generator=generator).float()
    return (steps + low).mul_(2.0 ** torch.randint(-8, -5, (rows, 1), generator=generator))


def packed(name: str, shape: Shape, **options: Any) -> tuple[Any, dict[str, Tensor]]:
    """A weight's constructor from its tensors, and those by name."""
    matrix = lossless(*shape, int(torch.randint(1 << 30, ())))
    weight = getattr(gpuops, f"quantize_pack_{name}")(matrix, **options)
    kind: Any = type(weight)
    fields = weight._asdict()
    return partial(kind, columns=fields.pop("columns")), fields


def dequantize(name: str, shape: Shape, dtype: torch.dtype = F32) -> Example:
    (make, fields), op = packed(name, shape), getattr(gpuops, f"dequantize_{name}")

    def compare(result: Tensor) -> list[Comparison]:
        exact = FORMATS[name].decoded(list(fields.values()), shape[1])
        return [Comparison("the result", result, exact)]

    return Example(fields, lambda **given: [op(make(**given), dtype)], compare)


def linear(
    name: str,
    shape: Shape,
    dtype: torch.dtype = F32,
    outputs: int = 20,
    backward: bool = False,
    **options: Any,
) -> Example:
    make, fields = packed(name, (outputs, shape[1]), **options)
    x = lossless(*shape, int(torch.randint(1 << 30, ()))).to(dtype)
    bias, upstream = torch.randn(outputs).to(dtype), torch.randn(shape[0], outputs).to(dtype)

    def call(x: Tensor, bias: Tensor, **given: Tensor) -> list[Tensor]:
        x = x.requires_grad_() if backward else x
        result = getattr(gpuops, f"{name}_linear")(x, make(**given), bias)
        return [result, *(torch.autograd.grad(result, x, upstream.to(x)) if backward else ())]

    def compare(result: Tensor, *gradient: Tensor) -> list[Comparison]:
        w, b = FORMATS[name].decoded(list(fields.values()), shape[1]), bias.double()
        # Matrix units take a decoded weight in the input's type.
        rounds = name != "int8" and shape[0] > 4 and dtype != F32
        noise, left, g = 1e-6 + rounds * torch.finfo(dtype).eps / 2, x.double(), upstream.double()
        terms = F.linear(left.abs(), w.abs(), b.abs())
        found = [Comparison("the result", result, F.linear(left, w, b), noise * terms)]
        return found + [
            Comparison("the gradient", each, g @ w, noise * g.abs() @ w.abs()) for each in gradient
        ]

    return Example({"x": x, "bias": bias} | fields, call, compare)


def rotate(dtype: torch.dtype, block: int) -> Example:
    return against_float64(
        {"x": torch.randn(37, 3 * block).to(dtype)},
        lambda x: [torch.ops.gpuops._rotate_rows(x, block)],
        lambda _: 2e-6,
        lambda x: [(x.view(-1, block) @ hadamard_matrix(block, x.device).double()).view_as(x)],
    )


add = Op("quantize_pack_int8", quantize_int8).add
add(dtype=[F32, BF16], shape=(70, 4096), layout="c4")
add(dtype=FLOATS, shape=[(5, 100), (70, 4096)])
add(dtype=BF16, shape=(70, 14336))
add(dtype=[F32, F16], shape=(70, 99), coop_k=12, layout="transposed")
add(dtype=FLOATS, shape=[(16, 4096), (16, 14336), (128, 14336)], model_size=True)
add(dtype=FLOATS, shape=(4096, 4096), layout=["rows", "c4"], model_size=True)
Op("quantize_pack_int8 with given scales", quantize_by_given_scales).add(
    shape=[(70, 1024), (70, 300)], dtype=BF16, layout=["rows", "c4"]
)
Op("dequantize_int8", partial(dequantize, "int8")).add(dtype=FLOATS, shape=(70, 1001))
add = Op("int8_linear", partial(linear, "int8")).add
add(dtype=FLOATS, shape=[(1, 1000), (16, 1000)], outputs=300)
add(dtype=FLOATS, shape=(130, 1000), outputs=300, backward=True)
add(dtype=BF16, shape=[(rows, 512) for rows in (1, 4, 16, 128)], outputs=8192)
# Llama 3 8B's keys, queries, and the two sides of its MLP.
for outputs, columns in (1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336):
    shapes = [(rows, columns) for rows in (1, 4, 16, 64, 256)]
    add(dtype=[F16, BF16], shape=shapes, outputs=outputs, model_size=True)
add(dtype=FLOATS, shape=(256, 4096), outputs=1024, backward=True, model_size=True)
Op("_rotate_rows", rotate).add(dtype=FLOATS, block=[64, 256])

Op("quantize_pack_int4", quantize_int4).add(dtype=FLOATS, shape=(40, 256))
Op("dequantize_int4", partial(dequantize, "int4")).add(dtype=FLOATS, shape=(40, 251))
add = partial(Op("int4_linear", partial(linear, "int4")).add, outputs=300)
add(dtype=FLOATS, shape=[(1, 576), (6, 576)])
add(dtype=BF16, shape=[(1, 75), (3, 75), (6, 75), (130, 75)], group_size=16)
add(dtype=FLOATS, shape=(130, 576), backward=True)
add(dtype=BF16, shape=[(1, 4096), (6, 4096)], model_size=True)
add(dtype=FLOATS, shape=(256, 4096), outputs=1024, backward=True, model_size=True)
