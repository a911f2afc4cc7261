"""Cases of the 4-bit ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison


def level_of(codes: Tensor) -> Tensor:
    return codes * (codes.abs() + 12)


def unpacked(packed: gpuops.PackedInt4) -> tuple[Tensor, Tensor]:
    """Each element's code and scale in float64, by the documented form."""
    data, scale = gpuops.to_host(packed.data).int(), gpuops.to_host(packed.scale).double()
    codes = torch.stack([data << 28 >> 28, data >> 4], -1).flatten(2).double()
    scales = scale[..., None].expand_as(codes)
    return codes.flatten(1)[:, : packed.columns], scales.flatten(1)[:, : packed.columns]


def round_trip(device: str, dtype: torch.dtype, shape: tuple[int, int]) -> Reference:
    weight = torch.randn(shape).to(dtype)
    packed = gpuops.quantize_pack_int4(weight.to(device))
    result = gpuops.dequantize_int4(packed, dtype)

    def reference() -> list[Comparison]:
        codes, scales = unpacked(packed)
        exact = level_of(codes) * scales
        levels = level_of(torch.arange(-8.0, 8.0)) * scales[..., None]
        least = (levels - weight[..., None]).abs().amin(-1)
        # A good scale leaves normal values an error of about 0.075.
        spread = (exact - weight).square().mean().sqrt()
        return [
            Comparison("the codes' errors", (exact - weight).abs().float(), least, 1e-5),
            Comparison("the scales' error", spread.float(), torch.tensor(0.07), 0.01),
            Comparison("the dequantized weight", result, exact),
        ]

    return reference


def linear(
    device: str, dtype: torch.dtype, rows: int, columns: int, group_size: int = 32
) -> Reference:
    x, bias = torch.randn(rows, columns).to(dtype), torch.randn(300).to(dtype)
    packed = gpuops.quantize_pack_int4(torch.randn(300, columns).to(device), group_size=group_size)
    result = gpuops.int4_linear(x.to(device), packed, bias.to(device))

    def reference() -> list[Comparison]:
        codes, scales = unpacked(packed)
        weight = level_of(codes) * scales
        noise = 1e-6 * F.linear(x.double().abs(), weight.abs(), bias.double().abs())
        return [
            Comparison("the result", result, F.linear(x.double(), weight, bias.double()), noise)
        ]

    return reference


BFLOAT16 = torch.bfloat16
CASES = [
    *cases("quantize_pack_int4", round_trip, dtype=FLOATS, shape=(40, 256)),
    *cases("dequantize_int4", round_trip, dtype=BFLOAT16, shape=(40, 251)),
    *cases("int4_linear", linear, dtype=FLOATS, rows=[1, 6], columns=576),
    *cases("int4_linear", linear, dtype=BFLOAT16, rows=[1, 6], columns=75, group_size=16),
    *cases("int4_linear", linear, dtype=BFLOAT16, rows=[1, 6], columns=4096, model_size=True),
]
