"""Convolutions and both their gradients, against float64 on the CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchscript
from hypothesis import given
from hypothesis import strategies as st
from placement import FLOATS, Counted, same_bits
from same_as_cpu import LAYOUTS, assert_near_float64, channels_last, laid_out, small_integers
from strategies import fuzzed, seed_torch, specializing

import gpuops
from gpuops._selfcheck.layers import results_and_gradients

# The input's shape, the weight's, and the options.
KINDS = {
    "3x3": ((2, 72, 11, 13), (136, 72, 3, 3), {"padding": 1}),
    "stem": ((2, 3, 30, 31), (40, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": ((3, 40, 7, 7), (50, 40, 1, 1), {}),
    "shortcut": ((2, 40, 8, 9), (48, 40, 1, 1), {"stride": 2}),
    "patches": ((2, 3, 2, 8, 12), (40, 3, 2, 4, 4), {"stride": (2, 4, 4)}),
    "grouped": ((2, 18, 9, 9), (15, 6, 3, 2), {"groups": 3, "dilation": (2, 3), "padding": 2}),
    "multiplier": ((2, 5, 9, 9), (10, 1, 3, 3), {"groups": 5}),
    "depthwise": ((2, 10, 14, 15), (10, 1, 7, 7), {"groups": 10, "padding": 3}),
    "strided depthwise": ((2, 7, 9, 12), (7, 1, 3, 5), {"groups": 7, "stride": 2, "padding": 1}),
    "speech": ((2, 40, 301), (48, 40, 3), {"stride": 2, "padding": 1}),
}


def convolution(x, weight, bias=None, transposed=False, **options):
    name = f"conv{'_transpose' if transposed else ''}{x.dim() - 2}d"
    return getattr(F, name)(x, weight, bias, **options)


def problem(kind, dtype=torch.float32, transposed=False, make=torch.randn):
    shape, weight, options = KINDS[kind]
    channels = weight[0]
    if transposed:
        weight = shape[1], channels // options.get("groups", 1), *weight[2:]
    tensors = [make(*each).to(dtype) for each in (shape, weight, [channels])]
    return partial(convolution, transposed=transposed, **options), tensors


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_both_layouts_are_right_and_kept(kind, transposed, dtype):
    convolve, tensors = problem(kind, dtype, transposed)
    for layout in LAYOUTS.values():
        for each in assert_near_float64(convolve, [*map(layout, tensors)]):
            assert layout(each) is each


def test_a_weight_with_its_channels_last_gives_such_a_result():
    convolve, (x, weight, bias) = problem("3x3")
    y = assert_near_float64(convolve, [x, channels_last(weight), bias])[0]
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_no_unfolded_copy_is_made(tune):
    tune({"matmul.splits": 1})  # a large GPU splits so small a product, and keeps partial sums
    x = channels_last(torch.randn(4, 16, 48, 48, device="vulkan"))
    weight = torch.randn(16, 16, 5, 5, device="vulkan")
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_allocated()
    with gpuops.profile() as profile:
        F.conv2d(x, weight, padding=2)
    assert torch.vulkan.max_memory_allocated() - before < 1.5 * x.nbytes
    assert [each.name for each in profile.kernels].count("matmul") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {"submission_flops": 100_000},
        {"matmul.splits": 3},
        {"convolution.places": 70},
        {"matmul.extensions": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["3x3", "pointwise", "grouped", "depthwise"])
def test_cut_work_gives_the_same_integers(kind, settings, dtype, tune):
    convolve, tensors = problem(kind, dtype, make=small_integers)
    whole = assert_near_float64(convolve, tensors)
    tune(settings)
    assert all(map(torch.equal, assert_near_float64(convolve, tensors), whole))


@pytest.mark.parametrize("kind", ["3x3", "depthwise"])
def test_the_gradients_bits_repeat(kind):
    convolve, tensors = problem(kind)
    first, second = (assert_near_float64(convolve, tensors) for _ in range(2))
    assert all(map(same_bits, first, second))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["stem", "grouped", "strided depthwise"])
def test_an_infinity_reaches_only_its_own_windows(kind, transposed, dtype):
    convolve, (x, weight, _) = problem(kind, dtype, transposed)
    spots = torch.zeros(x.shape, dtype=torch.float64)
    spots[0, 1, 4, 4] = spots[1, 2, -1, 0] = 1
    y = convolve(x.masked_fill(spots > 0, torch.inf).to("vulkan"), weight.to("vulkan"))
    assert torch.equal(y.isfinite().cpu(), convolve(spots, torch.ones_like(weight).double()) == 0)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bfloat16_keeps_its_range(size):
    convolve, (x, weight, _) = problem("3x3", torch.bfloat16)
    x = (x * torch.tensor([size, 1.0]).view(2, 1, 1, 1)).bfloat16()
    found = convolve(x.to("vulkan"), weight.to("vulkan")).cpu().double()
    for ours, exact in zip(found, convolve(x.double(), weight.double()), strict=True):
        torch.testing.assert_close(ours, exact, rtol=2**-8, atol=3e-6 * exact.abs().max())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_image_size_compiles_nothing(layout):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 40, 3, 2, 1),
        torch.nn.BatchNorm2d(40),
        torch.nn.MaxPool2d(3, 2, 1),
        torch.nn.Conv2d(40, 40, 1),
        torch.nn.Conv2d(40, 40, 3, padding=1, groups=40, padding_mode="reflect"),
        torch.nn.GroupNorm(4, 40),
        torch.nn.Upsample(scale_factor=1.5, mode="bilinear"),
        torch.nn.ConvTranspose2d(40, 8, 4, 2, 1),
        torch.nn.AdaptiveAvgPool2d(3),
    ).to("vulkan")

    def step(*sides):
        x = LAYOUTS[layout](torch.randn(2, 3, *sides)).to("vulkan")
        return results_and_gradients(model, [x], 1)[1].cpu(), model(x).sum().backward()

    step(32, 32), step(32, 32)
    with Counted() as counted:
        for sides in [(9, 11), (37, 50), (64, 45)]:
            step(*sides)
    assert counted["pipelines"] == 0


def test_a_graph_replays_a_convolution_with_its_gradients():
    convolve, tensors = problem("stem")
    placed = [each.to("vulkan").requires_grad_() for each in tensors]

    def step():
        y = F.max_pool2d(F.batch_norm(convolve(*placed), None, None, training=True), 2)
        return y, *torch.autograd.grad(y.square().sum(), placed)

    graph = torch.vulkan.Graph()
    with torch.vulkan.graph(graph):
        replayed = step()
    for _ in range(2):
        placed[0].detach().normal_()
        graph.replay()
        assert all(map(same_bits, replayed, step()))


@pytest.mark.parametrize("kind", ["stem", "depthwise", "speech"])
def test_a_trace_follows_its_new_inputs(kind, recwarn):
    convolve, tensors = problem(kind)
    placed = [each.to("vulkan") for each in tensors]
    traced = torchscript.trace(lambda *given: convolve(*given), placed, check_trace=False)
    assert_near_float64(traced, problem(kind)[1])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("lengths", [(5, 1, 1), (1, 1, 3)])
def test_weight_norm(lengths, dtype):
    normalize = partial(torch._weight_norm, dim=0 if lengths[0] > 1 else 2)
    assert_near_float64(normalize, [torch.randn(each).to(dtype) for each in ((5, 4, 3), lengths)])


def test_an_empty_batch_has_gradients_of_zero():
    convolve, (x, weight, bias) = problem("stem")
    found = results_and_gradients(convolve, [t.to("vulkan") for t in (x[:0], weight, bias)], 3)
    torch.testing.assert_close(
        [t.cpu() for t in found], results_and_gradients(convolve, [x[:0], weight, bias], 3)
    )


def test_a_second_derivative_matches_the_cpu():
    def penalty(x, weight):
        y = F.conv2d(x, weight, stride=2, padding=1)
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

    assert_near_float64(penalty, [torch.randn(2, 3, 7, 8), torch.randn(4, 3, 3, 3)])


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ((4, 2, 3, 3), {}, "to have 2 channels, but got 3"),
        ((4, 3, 9, 3), {}, "Kernel size can't be greater"),
        ((4, 3, 3, 3), {"stride": 0}, "non-positive stride"),
    ],
)
def test_bad_arguments_get_the_cpus_errors(weight, options, message, fallback):
    with pytest.raises(RuntimeError, match=message):
        F.conv2d(*(torch.ones(each, device="vulkan") for each in ((1, 3, 5, 5), weight)), **options)


@fuzzed
@given(data=st.data(), axes=st.integers(1, 3), transposed=st.booleans(), depthwise=st.booleans())
def test_drawn_geometries_and_layouts(data, axes, transposed, depthwise):
    seed_torch(data.draw)

    def each_axis(least, most):
        return data.draw(st.lists(st.integers(least, most), min_size=axes, max_size=axes))

    taps, stride, dilation, padding = [each_axis(*r) for r in [(1, 5), (1, 4), (1, 3), (0, 3)]]
    spans = [d * (t - 1) + 1 for t, d in zip(taps, dilation, strict=True)]
    sides = [
        more + (2 * p + 1 if transposed else max(span - 2 * p, 1))
        for more, span, p in zip(each_axis(0, 12 // axes), spans, padding, strict=True)
    ]
    groups = data.draw(st.integers(1, 3))
    ins, outs = (1, 1) if depthwise else (data.draw(st.integers(1, 9)) for _ in range(2))
    weight = (groups * ins, outs) if transposed else (groups * outs, ins)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if transposed:
        options["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in stride]
    dtype = data.draw(specializing([torch.float32], st.sampled_from(FLOATS)))
    sizes = (2, groups * ins, *sides), (*weight, *taps), (groups * outs,)
    tensors = [laid_out(data.draw, torch.randn(each).to(dtype)) for each in sizes]
    assert_near_float64(partial(convolution, transposed=transposed, **options), tensors)
