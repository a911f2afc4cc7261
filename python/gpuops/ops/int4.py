"""Quantizing weights to 4 bits, multiplying by them, and going back."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuops._native import ops


class PackedInt4(NamedTuple):
    """An `[N, K]` matrix in 4 bits. A code `c` stands for `c * (abs(c) + 12)` times its scale.

    Attributes:
        data: int8 `[N, groups, group_size / 2]`. A byte holds two signed codes, the first in its
            low half.
        scale: bfloat16 `[N, groups]`.
        columns: `K`.
    """

    data: Tensor
    scale: Tensor
    columns: int


def quantize_pack_int4(weight: Tensor, *, group_size: int = 32) -> PackedInt4:
    """Quantizes `weight` `[N, K]`, with a scale for every `group_size` elements of a row.

    `group_size` is a multiple of 16, up to 1024. A weight takes `4 + 16 / group_size` bits.
    """
    data, scale = ops.quantize_pack_int4.default(weight, group_size=group_size)
    return PackedInt4(data, scale, weight.shape[1])


def dequantize_int4(packed: PackedInt4, dtype: torch.dtype = torch.float32) -> Tensor:
    """The `[N, K]` matrix that `packed` stands for. It is exact in float32."""
    check_packed("dequantize_int4", "packed", packed)
    return ops.dequantize_int4.default(*packed, dtype)


def int4_linear(x: Tensor, weight: PackedInt4, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with the dequantized `weight`. Gradients reach `x` and `bias`.

    `x` `[..., K]` is not quantized, and gives `[..., N]` in its dtype, or in that of autocast.
    """
    check_packed("int4_linear", "weight", weight)
    return ops.int4_linear.default(x, *weight, bias)


def check_packed(op: str, name: str, value: object) -> None:
    if not isinstance(value, PackedInt4):
        raise TypeError(
            f"{op}: expected {name} to be a PackedInt4 from quantize_pack_int4, "
            f"got {type(value).__name__}"
        )
