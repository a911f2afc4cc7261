"""torch's own samples for convolution, pooling, resampling and the norms over channels."""

import opinfo
import pytest
import torch
from same_as_cpu import channels_last

FUNCTIONAL = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    interpolate.nearest interpolate.nearest-exact interpolate.linear interpolate.bilinear
    interpolate.bicubic interpolate.trilinear interpolate.area pad.reflect pad.replicate
    pad.replicate_negative pad.circular unfold grid_sample pixel_shuffle pixel_unshuffle
    local_response_norm batch_norm group_norm instance_norm
"""
NAMES = [
    *(f"nn.functional.{name}" for name in FUNCTIONAL.split()),
    *("_upsample_bilinear2d_aa", "grid_sampler_2d", "grid_sampler_3d"),
]


@pytest.mark.parametrize("name", NAMES)
def test_an_op_matches_the_cpu_in_each_dtype_and_layout(name):
    # The CPU lacks 16-bit antialiasing and avg_pool3d, which test_stencils.py covers.
    for dtype in opinfo.all_ops()[name].supported_dtypes("cpu") & {*opinfo.FLOATS}:
        most = 40 if dtype == torch.float32 else 8
        assert opinfo.check(name, dtype, most, layouts={"channels last": channels_last}) > 0


@pytest.mark.parametrize("name", ["pad.reflect", "pad.replicate", "interpolate.nearest"])
def test_what_only_copies_takes_bytes_too(name):
    assert opinfo.check(f"nn.functional.{name}", torch.uint8, 8) > 0
