"""The kernels of a decoding step: a few rows times a weight, routing, sampling and their joins."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import BF16, F16, F32, Example, Op, against_float64
from gpuops._selfcheck.comparison import EXP_NOISE, Comparison
from gpuops._selfcheck.planes import drawn_fields, product_of
from gpuops.nn._formats import FORMATS

ops = torch.ops.gpuops


def drawn_weight(name: str, rows: int, columns: int, dtype: torch.dtype) -> list[Tensor]:
    """The name "" stands for floats."""
    if name not in ("", "int4", "int8"):
        return drawn_fields(name, rows, columns)
    floats = (torch.randn(rows, columns) * columns**-0.5).to(dtype)
    packed = getattr(gpuops, f"quantize_pack_{name}")(floats)[:-1] if name else [floats]
    return [gpuops.to_host(each) for each in packed]


def decoded(name: str, fields: list[Tensor], columns: int) -> Tensor:
    return FORMATS[name].decoded(fields, columns) if name else fields[0].double()


def named(fields: list[Tensor]) -> dict[str, Tensor]:
    return {f"field{i}": each for i, each in enumerate(fields)}


def fixed_point(format_name: str, rows: int, columns: int = 512) -> Example:
    """Its inputs fit 15 bits."""
    fields, x = drawn_fields(format_name, 200, columns), torch.randint(-255, 256, (rows, columns))
    x = (x << torch.randint(6, x.shape)).to(BF16)
    weight = decoded(format_name, fields, columns)
    return Example(
        {"x": x} | named(fields),
        lambda x, **own: [ops._packed_linear(x, [*own.values()], format_name, columns, None, True)],
        lambda result: [product_of("the result", result, x, weight.t(), False)],
    )


def chosen(format_name: str, dtype: torch.dtype, summed: bool) -> Example:
    fields = drawn_weight(format_name, 5 * 72, 256, dtype)
    choices, shares = torch.tensor([[4, 0, 2], [1, 4, 3]]), torch.rand(2, 3).to(dtype)
    x = torch.randn(6 if summed else 2, 256).to(dtype)
    matrices = decoded(format_name, fields, 256).view(5, 72, 256)[choices].mT
    left = x.view(2, -1, 1, 256)
    if summed:
        left = x.view(2, 1, -1)
        matrices = (matrices * shares[..., None, None]).flatten(1, 2)

    def call(x: Tensor, choices: Tensor, shares: Tensor, **own: Tensor) -> list[Tensor]:
        weight = [*own.values()], format_name, 5
        return [ops._chosen_linear(x, *weight, choices, shares if summed else None)]

    return Example(
        {"x": x, "choices": choices, "shares": shares} | named(fields),
        call,
        lambda result: [product_of("the result", result, left, matrices, False)],
    )


def route(dtype: torch.dtype, normalized: bool) -> Example:
    def formula(logits: Tensor) -> list[Tensor]:
        choices = logits.sort(descending=True, stable=True).indices[:, :8]
        shares = logits.softmax(1).gather(1, choices)
        return [shares / shares.sum(1, keepdim=True) if normalized else shares, choices]

    return against_float64(
        {"logits": torch.randn(40, 128).to(dtype)},
        lambda logits: ops._route(logits, 8, normalized, False),
        lambda exact: EXP_NOISE * exact,
        formula,
    )


def sample(top_k: int, top_p: float, min_p: float) -> Example:
    """Only one token passes: the one that the penalty leaves in front."""
    logits = torch.rand(3, 5000).to(BF16)
    order = torch.randperm(5000)[:6].view(3, 2)
    logits.scatter_(1, order, torch.tensor([[8.0, 7.0]] * 3).to(BF16))
    seen = torch.zeros(3, 5000, dtype=torch.bool).scatter_(1, order[:, :1], True)
    return Example(
        {"logits": logits, "seen": seen},
        lambda logits, seen: [ops._sample(logits, seen, 1.5, 0.9, top_k, top_p, min_p)],
        lambda drawn: [Comparison("the tokens", drawn, order[:, 1])],
    )


def linear_of(name: str, rows: int, columns: int, dtype: torch.dtype) -> Callable[..., Tensor]:
    fields = [each.to("vulkan") for each in drawn_weight(name, rows, columns, dtype)]
    if name == "int8":
        return lambda x: ops.int8_linear(x, *fields, columns, None)
    if name:
        return lambda x: ops._packed_linear(x, fields, name, columns, None, True)
    return partial(F.linear, weight=fields[0])


def llama_layer(
    name: str, dtype: torch.dtype, rows: int, width: int = 256, norms_heads: bool = False
) -> Callable[[Tensor], list[Tensor]]:
    """It gives the layer's result and its caches. Its heads have 64 elements."""
    q, o, gate, up, down = (linear_of(name, width, width, dtype) for _ in range(5))
    k, v = (linear_of(name, width // 2, width, dtype) for _ in range(2))
    weight, angles = torch.rand(width).to("vulkan", dtype), torch.randn(rows, 1, 64)
    cos, sin = angles.cos().to("vulkan", dtype), angles.sin().to("vulkan", dtype)
    caches = [torch.randn(rows, 300, width // 128, 64).to("vulkan", dtype) for _ in range(2)]
    positions = torch.randint(200, 300, (rows,)).to("vulkan")

    def rotated(x: Tensor) -> Tensor:
        return ops._rotate_rows(x, 64) if name == "int8" else x

    def layer(x: Tensor) -> list[Tensor]:
        normalized = gpuops.rms_norm(x, weight)
        heads = [each(normalized).view(rows, 1, -1, 64) for each in (q, k, v)]
        if norms_heads:
            heads[:2] = [gpuops.rms_norm(each, weight[:64]) for each in heads[:2]]
        query, key = gpuops.rope(heads[0], heads[1], cos, sin, unsqueeze_dim=2)
        gpuops.kv_cache_update(caches, [key, heads[2]], positions)
        attended = gpuops.cached_attention(query, caches[0], caches[1], positions)
        x = x + o(attended.view(rows, width))
        normalized = rotated(gpuops.rms_norm(x, weight))
        inner = rotated(gpuops.gated_activation(gate(normalized), up(normalized)))
        return [x + down(inner), *caches]

    return layer


def replayed_layer(
    format_name: str, dtype: torch.dtype, rows: int, width: int = 256, norms_heads: bool = False
) -> Example:
    """The reference is the separate kernels, which other cases check."""

    def call(x: Tensor) -> list[Tensor]:
        layer = llama_layer(format_name, dtype, rows, width, norms_heads)
        vulkan: Any = torch.get_device_module("vulkan")
        with vulkan.graph(graph := vulkan.Graph()):
            results = layer(x)
        graph.replay()
        return [each.clone() for each in results] + layer(x)

    def compare(*results: Tensor) -> list[Comparison]:
        separate = [each.cpu().double() for each in results[3:]]
        return [
            Comparison(title, found, exact, 4 * torch.finfo(dtype).eps * exact.abs().max())
            for title, found, exact in zip(
                ("the result", "the keys", "the values"), results, separate, strict=False
            )
        ]

    return Example({"x": torch.randn(rows, width).to(dtype)}, call, compare)


add = Op("_packed_linear with a fixed-point input", fixed_point).add
add(format_name=["q4_k", "q6_k"], rows=[1, 3])
add(format_name=["q4_0", "q4_k", "q8_0", "q2_k"], rows=[1, 8], columns=4096, model_size=True)
add = Op("_chosen_linear", chosen).add
add(format_name=["", "mxfp4"], dtype=BF16, summed=[False, True])
Op("_route", route).add(dtype=[F32, BF16], normalized=[False, True])
add = Op("_sample", sample).add
add(top_k=1, top_p=1.0, min_p=0.0)
add(top_k=50, top_p=0.5, min_p=0.0)
add(top_k=5000, top_p=1.0, min_p=0.5)
add = Op("Graph with a decoding layer", replayed_layer).add
add(format_name=["", "int8", "q4_k"], dtype=BF16, rows=1)
add(format_name="int4", dtype=F16, rows=3, norms_heads=True)
add(format_name=["", "int8", "int4", "q4_k"], dtype=BF16, rows=[1, 4], width=2048, model_size=True)
