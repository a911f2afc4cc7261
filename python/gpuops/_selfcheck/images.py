"""torch's ops over images on the device: convolution, pooling, resampling and channel norms."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops._selfcheck.case import BF16, F16, F32, FLOATS, Example, Op, against_float64
from gpuops._selfcheck.layers import noise_of, results_and_gradients

STENCILS: dict[str, Callable[[Tensor], Tensor]] = {
    "max_pool": partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
    "wide_max_pool": partial(F.adaptive_max_pool2d, output_size=1),
    "wide_avg_pool": partial(F.adaptive_avg_pool2d, output_size=2),
    "nearest": partial(F.interpolate, scale_factor=2),
    "bicubic": partial(F.interpolate, scale_factor=0.5, mode="bicubic", antialias=True),
}
NORMS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "batch": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
    "group": lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
}


def with_gradients(
    function: Callable[..., Tensor], dtype: torch.dtype, last: bool = False, **sizes: list[int]
) -> Example:
    """With `last`, the channels of `x` come last."""
    inputs = {name: torch.randn(size).to(dtype) for name, size in sizes.items()}
    if last:
        inputs["x"] = inputs["x"].contiguous(memory_format=torch.channels_last)
    return against_float64(
        inputs,
        lambda **given: results_and_gradients(function, list(given.values()), len(given)),
        noise_of,
    )


def convolution(dtype: torch.dtype, channels: tuple[int, int], stride: int = 1) -> Example:
    weight = [channels[1], channels[0], 3, 3]
    convolve = partial(F.conv2d, stride=stride, padding=1)
    return with_gradients(
        convolve, dtype, x=[2, channels[0], 19, 21], weight=weight, bias=weight[:1]
    )


def depthwise(dtype: torch.dtype, last: bool) -> Example:
    convolve = partial(F.conv2d, padding=3, groups=10)
    return with_gradients(convolve, dtype, last, x=[2, 10, 19, 21], weight=[10, 1, 7, 7], bias=[10])


def stencil(name: str, dtype: torch.dtype, last: bool = False) -> Example:
    return with_gradients(STENCILS[name], dtype, last, x=[2, 10, 40, 44])


def grid_sample(dtype: torch.dtype, mode: str, axes: int = 2) -> Example:
    def sample(x: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(x, grid, mode, "reflection", align_corners=False)

    return with_gradients(sample, dtype, x=[2, 6, *[4] * axes], grid=[2, *[7] * axes, axes])


def norm(name: str, dtype: torch.dtype, last: bool, channels: int = 24) -> Example:
    sizes = {"x": [3, channels, 33, 35], "weight": [channels], "bias": [channels]}
    return with_gradients(NORMS[name], dtype, last, **sizes)


add = Op("aten.convolution with windows", convolution).add
add(dtype=FLOATS, channels=(72, 136))
add(dtype=[F32, BF16], channels=(3, 64), stride=2)
add(dtype=[F32, BF16], channels=(128, 256), model_size=True)
Op("aten.convolution with a stencil", depthwise).add(dtype=[F32, BF16], last=[False, True])
add = Op("aten.stencil", stencil).add
add(name=list(STENCILS), dtype=F32)
add(name=["max_pool", "wide_avg_pool", "nearest"], dtype=[F16, BF16], last=True)
add = Op("aten.grid_sample", grid_sample).add
add(dtype=BF16, mode=["bilinear", "bicubic"])
add(dtype=F16, mode="bilinear", axes=3)
add = Op("aten.channel_norm", norm).add
add(name=list(NORMS), dtype=[F32, BF16], last=[False, True])
add(name="batch", dtype=F16, last=True, channels=6)
