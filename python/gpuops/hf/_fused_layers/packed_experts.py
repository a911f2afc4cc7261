"""Runs the functions of transformers' `ExpertsInterface` over experts that stay packed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from transformers.integrations import moe

from gpuops._native import ops
from gpuops.hf._subclass import rebound
from gpuops.nn._quantized.foreign import may_quantize_input
from gpuops.nn._quantized.matrix import PackedMatrix

PARTS = {
    "gate_up_proj": ("packed_gate_up", "packed_up"),
    "up_proj": ("packed_first",),
    "down_proj": ("packed_down",),
}
# A part may have this buffer, which holds `PackedLinear.input_order` for each expert.
INPUT_ORDERS = "input_orders"


def part_name(matrix: str, index: int) -> str:
    """Not the parameter's, which transformers would convert as it saves and loads."""
    return PARTS[matrix][index]


class ExpertsProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, weight: tuple[Any, ...]) -> Tensor:
        fields, *ctx.settings = weight
        ctx.save_for_backward(ends, *fields)
        return ops._packed_experts.default(x, *weight, ends, True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        ends, *fields = ctx.saved_tensors
        return (
            ops._packed_experts.default(upstream, fields, *ctx.settings, ends, False),
            None,
            None,
        )


@dataclass
class PackedExperts:
    """One parameter of an experts module. A gate and an up in two formats are two parts."""

    module: Any
    matrix: str
    parts: list[PackedMatrix]

    @classmethod
    def of(cls, module: Any, matrix: str) -> "PackedExperts | None":
        parts = [module._modules[name] for name in PARTS[matrix] if name in module._modules]
        return cls(module, matrix, parts) if parts else None

    @property
    def count(self) -> int:
        return int(self.module.num_experts)

    def joined(self, parts: list[Tensor], dim: int) -> Tensor:
        return join_gate_and_up(self.module, parts, dim) if len(parts) > 1 else parts[0]

    def multiply(self, x: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        results = []
        for part in self.parts:
            part._check_tensors()
            weight = part._packed(), part._format_name, part.in_features, self.count
            rows = as_packed(x, ends, part)
            if may_quantize_input(self.module, x):
                results.append(ops._packed_experts.default(rows, *weight, ends, True, True))
            else:
                results.append(ExpertsProduct.apply(rows, ends, weight))
        result = self.joined(results, 1)
        return result if bias is None else result.add_(bias)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """[experts, outputs, inputs]"""
        results = []
        for part in self.parts:
            matrices = part.dequantize(dtype).unflatten(0, (self.count, -1))
            if (orders := part._buffers.get(INPUT_ORDERS)) is not None:
                matrices = matrices.gather(2, orders.argsort()[:, None].expand_as(matrices))
            results.append(matrices)
        return self.joined(results, 1)


def as_packed(x: Tensor, ends: Tensor, part: PackedMatrix) -> Tensor:
    """Puts each row's features in the order of its expert's columns."""
    if (orders := part._buffers.get(INPUT_ORDERS)) is None:
        return x
    rows = torch.arange(len(x), dtype=ends.dtype, device=x.device)
    return x.gather(1, orders[torch.searchsorted(ends[:-1], rows, right=True)])


def join_gate_and_up(module: Any, pair: list[Tensor], dim: int) -> Tensor:
    return torch.stack(pair, dim + (not module.is_concatenated)).flatten(dim, dim + 1)


def grouped_linear(
    x: Tensor, packed: Any, ends: Tensor, bias: Any = None, is_transposed: bool = False
) -> Tensor:
    if isinstance(packed, Tensor):  # a file may have one of the matrices in a type that is expanded
        return moe._grouped_linear(x, packed, ends, bias, is_transposed)
    return packed.multiply(x, ends, bias)


grouped_forward = rebound(moe.grouped_mm_experts_forward, _grouped_linear=grouped_linear)
