"""Pooling, interpolation, padding, folding and grid_sample, beyond torch's own samples."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from placement import FLOATS, same_bits
from same_as_cpu import LAYOUTS, assert_near_float64, assert_same, laid_out, small_integers
from strategies import fuzzed, seed_torch, sprinkle

from gpuops._selfcheck.layers import results_and_gradients

# Their scales are exact in float32, in which the device finds positions as the CPU does.
OPS = {
    "max": partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
    "average": partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "wide average": partial(F.adaptive_avg_pool2d, output_size=(1, 2)),
    "wide max": partial(F.adaptive_max_pool2d, output_size=1),
    "nearest": partial(F.interpolate, scale_factor=2),
    "bilinear": partial(F.interpolate, scale_factor=2, mode="bilinear"),
    "bicubic": partial(F.interpolate, scale_factor=(0.5, 4), mode="bicubic"),
    "smooth bilinear": partial(F.interpolate, size=(5, 3), mode="bilinear", antialias=True),
    "smooth bicubic": partial(F.interpolate, size=(10, 96), mode="bicubic", antialias=True),
    "reflect": partial(F.pad, pad=(47, 47, -2, 5), mode="reflect"),
    "replicate": partial(F.pad, pad=(90, 0, 70, -3), mode="replicate"),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPS)
def test_an_op_rounds_once_and_keeps_the_layout(name, layout, dtype):
    x = LAYOUTS[layout](torch.randn(2, 7, 40, 48).to(dtype))
    y = assert_near_float64(OPS[name], [x])[0]
    assert LAYOUTS[layout](y) is y
    leaf = x.to("vulkan").requires_grad_()
    [gradient] = torch.autograd.grad(OPS[name](leaf), leaf, y.detach())
    assert gradient.stride() == x.stride()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_average_over_volumes(layout, dtype):
    average = partial(F.avg_pool3d, kernel_size=(2, 3, 3), stride=2, padding=1, divisor_override=5)
    assert_near_float64(average, [LAYOUTS[layout](torch.randn(2, 5, 4, 7, 8).to(dtype))])


@pytest.mark.parametrize("name", ["max", "wide average", "nearest"])
def test_cut_work_keeps_the_bits(name, tune):
    x = torch.randn(2, 70, 40, 48)
    whole = assert_near_float64(OPS[name], [x])
    tune({"submission_flops": 100_000})
    assert all(map(same_bits, assert_near_float64(OPS[name], [x]), whole))


def test_a_long_signal_and_a_whole_large_image():
    signal = torch.randn(1, 2, 100_000)
    assert_near_float64(partial(F.pad, pad=(200, 200), mode="reflect"), [signal])
    assert_near_float64(partial(F.avg_pool1d, kernel_size=300, stride=7), [signal])
    assert_near_float64(OPS["wide max"], [torch.randn(1, 2, 700, 900)])


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.float64, torch.complex64, torch.int8], ids=str
)
def test_padding_moves_any_bits(dtype):
    assert_same(OPS["reflect"], small_integers(2, 3, 9, 50, dtype=dtype))


@fuzzed
@given(data=st.data(), wide=st.booleans())
def test_the_largest_is_the_cpus_among_ties_infinities_and_nan(data, wide):
    seed_torch(data.draw)
    x = sprinkle(data.draw, small_integers(1, 2, 20, 21), [torch.nan, torch.inf])
    x[0, 1, :12] = -torch.inf
    pool = partial(F.max_pool2d, kernel_size=11 if wide else 2, stride=3, return_indices=True)
    assert_same(pool, x)
    assert_same(lambda x: results_and_gradients(lambda x: pool(x)[0], [x], 1), x)


@fuzzed
@given(data=st.data(), rounds_up=st.booleans())
def test_drawn_windows(data, rounds_up):
    seed_torch(data.draw)
    taps, stride, dilation = (data.draw(st.tuples(*[st.integers(1, 4)] * 2)) for _ in range(3))
    padding = [data.draw(st.integers(0, each // 2)) for each in taps]
    sides = [d * t + data.draw(st.integers(0, 9)) for t, d in zip(taps, dilation, strict=True)]
    x = laid_out(data.draw, torch.randn(2, 5, *sides))
    window = {"kernel_size": taps, "stride": stride, "padding": padding}
    counts = data.draw(st.booleans())
    average = partial(F.avg_pool2d, **window, ceil_mode=rounds_up, count_include_pad=counts)
    assert_near_float64(average, [x])
    window["dilation"] = dilation
    assert_near_float64(partial(F.max_pool2d, **window, ceil_mode=rounds_up), [x])
    columns = assert_near_float64(partial(F.unfold, **window), [x])[0].detach().cpu()
    assert_near_float64(
        partial(F.fold, output_size=sides, **window), [laid_out(data.draw, columns)]
    )


@fuzzed
@given(
    data=st.data(),
    mode=st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]),
    sides=st.lists(st.integers(1, 40), min_size=4, max_size=4),
)
def test_drawn_interpolations_match_the_cpu(data, mode, sides):
    seed_torch(data.draw)
    options = {name: data.draw(st.booleans()) for name in ("align_corners", "antialias")}
    resize = partial(F.interpolate, size=sides[2:], mode=mode, **options if "bi" in mode else {})
    assume(not (options["antialias"] and sides[3] == 1))  # the CPU then repeats its first row
    x = torch.randn(1, 2, *sides[:2])
    assert_same(lambda x: results_and_gradients(resize, [x], 1), x, rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("axes", "mode"), [(2, "bicubic"), (2, "nearest"), (3, "bilinear")])
def test_many_points_on_few_pixels_add_up_in_one_order(axes, mode, padding):
    x = torch.randn(2, 6, *[4] * axes).bfloat16()
    grid = (torch.randn(2, *[1] * (axes - 2), 30, 41, axes) * 1.5).bfloat16()
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=False)
    first, second = (assert_near_float64(sample, [x, grid]) for _ in range(2))
    assert all(map(same_bits, first, second))


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_a_grid_that_is_not_finite_gives_what_the_cpu_does(padding):
    grid = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, 0.3])
    grid = torch.cartesian_prod(grid, grid).view(1, 5, 5, 2)
    sample = partial(F.grid_sample, padding_mode=padding, align_corners=True)
    assert_same(sample, torch.randn(1, 2, 4, 5), grid, atol=1e-6)


def test_an_affine_grid_trains():
    def warp(x, theta):
        grid = F.affine_grid(theta, [2, 3, 5, 6], align_corners=False)
        return F.grid_sample(x, grid, align_corners=False)

    assert_near_float64(warp, [torch.randn(2, 3, 7, 7), torch.randn(2, 2, 3)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(F.max_pool2d, kernel_size=9), "Output size is too small"),
        (partial(F.avg_pool2d, kernel_size=2, padding=2), "pad should be at most half"),
        (partial(F.pad, pad=(5, 0, 0, 0), mode="reflect"), "should be less than"),
        (partial(F.interpolate, size=0), "should be greater than 0"),
        (partial(F.unfold, kernel_size=6), "must be at least one"),
    ],
)
def test_bad_arguments_get_the_cpus_errors(call, message, fallback):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(1, 2, 5, 5, device="vulkan"))
