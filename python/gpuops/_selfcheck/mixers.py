"""torch's ops that hybrid models and rotary tables need on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops._selfcheck.case import BF16, F32, FLOATS, Example, Op, against_float64
from gpuops._selfcheck.images import with_gradients
from gpuops._selfcheck.layers import noise_of


def depthwise(dtype: torch.dtype, taps: int, dilation: int = 1) -> Example:
    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv1d(x, weight, bias, padding=taps - 1, dilation=dilation, groups=24)

    return with_gradients(convolve, dtype, x=[2, 24, 1100], weight=[24, 1, taps], bias=[24])


def triangular(upper: bool) -> Example:
    inputs = {"a": torch.randn(3, 40, 40) / 20 + torch.eye(40), "b": torch.randn(3, 40, 70)}
    return against_float64(
        inputs, lambda a, b: [torch.linalg.solve_triangular(a, b, upper=upper)], noise_of
    )


def rotary_table(function: str) -> Example:
    def call(positions: Tensor, frequencies: Tensor) -> list[Tensor]:
        table = getattr(positions.double() * frequencies.double(), function)()
        return [table, table.float()]

    inputs = {"positions": torch.randint(2**24, (50, 1)), "frequencies": torch.rand(32)}
    return against_float64(inputs, call, lambda _: 3e-16)


def rotary_frequencies() -> Example:
    inputs = {"steps": torch.arange(0, 128, 2)}
    return against_float64(
        inputs, lambda steps: [1 / 10000 ** (steps.double() / 126)], lambda exact: 7e-16 * exact
    )


add = Op("aten.convolution", depthwise).add
add(dtype=FLOATS, taps=4)
add(dtype=[F32, BF16], taps=3, dilation=2)
Op("aten.linalg_solve_triangular", triangular).add(upper=[False, True])
Op("aten.float64", rotary_table).add(function=["sin", "cos"])
Op("aten.float64 with powers", rotary_frequencies).add()
