"""Quantizing to int8 tiles, multiplying them, and going back."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuops._native import ops


class PackedInt8(NamedTuple):
    """An `[M, K]` matrix as int8 tiles, with `x ≈ code * scale + offset` in each row.

    Attributes:
        data: int8 `[padM / coop_m, padK / coop_k, coop_m, coop_k]`; padding is 0.
        partial_sums: int32 `[padK / coop_k, padM]`, each row's codes summed in each tile column.
        scale: float32 `[M]`.
        offset: float32 `[M]`.
        columns: `K`.
    """

    data: Tensor
    partial_sums: Tensor
    scale: Tensor
    offset: Tensor
    columns: int


def quantize_pack_int8(
    x: Tensor,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    *,
    coop_m: int = 64,
    coop_k: int = 32,
    symmetric: bool = False,
    layout: str = "rows",
    columns: int | None = None,
) -> PackedInt8:
    """Quantizes the rows of `x` `[..., K]` and lays the codes out in `coop_m x coop_k` tiles.

    A code is `clamp(round_half_even((x - offset) / scale), -128, 127)`. `scale` and `offset` are
    `[M]` or one element. Without them each row's are computed from its range, or with `symmetric`
    from its largest magnitude.

    With `layout="c4"`, `x` is `[ceil(K / 4), M, 4]`, and `x[j, m, i]` is in column `4 * j + i` of
    row `m`. `columns` is then `K`, if that is not a multiple of 4. Lanes past it may hold anything.
    """
    data, partial_sums, scale, offset = ops.quantize_pack_int8.default(
        x,
        scale,
        offset,
        coop_m=coop_m,
        coop_k=coop_k,
        symmetric=symmetric,
        layout=layout,
        columns=columns,
    )
    if columns is None:
        columns = 4 * x.shape[0] if layout == "c4" else x.shape[-1]
    return PackedInt8(data, partial_sums, scale, offset, columns)


def dequantize_int8(packed: PackedInt8, dtype: torch.dtype = torch.float32) -> Tensor:
    """The `[M, K]` matrix that `packed` stands for."""
    return ops.dequantize_int8.default(*packed, dtype)


def int8_linear(x: Tensor | PackedInt8, weight: PackedInt8, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with exact integer products, for a `weight` packed from `[N, K]`.

    A floating `x` `[..., K]` is quantized by row on the way, and gives `[..., N]` in its dtype. A
    packed one gives float32 `[M, N]`. Gradients reach a floating `x`, as if it had not been
    rounded, and `bias`.
    """
    if not isinstance(weight, PackedInt8):
        raise TypeError(
            "int8_linear: expected weight to be a PackedInt8 from quantize_pack_int8, "
            f"got {type(weight).__name__}"
        )
    if isinstance(x, PackedInt8):
        return ops.int8_linear.packed(*x, *weight, bias)
    return ops.int8_linear.default(x, *weight, bias)
