"""Convolutions in one dimension, against float64 on the CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from placement import FLOATS, Counted, same_bits
from same_as_cpu import assert_near_float64, laid_out
from strategies import fuzzed, seed_torch, sizes, specializing

import gpuops
from gpuops._selfcheck.layers import results_and_gradients


def problem(shape, taps, dtype=torch.float32, results=None, groups=None):
    channels = shape[1]
    weight = results or channels, channels // (groups or channels), taps
    return [torch.randn(each).to(dtype) for each in (shape, weight, weight[:1])]


def assert_right(tensors, **options):
    convolve = partial(F.conv1d, groups=tensors[0].size(1) // tensors[1].size(1), **options)
    found = assert_near_float64(convolve, tensors)
    assert found[0].is_contiguous()
    return found


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [1, 5, 64, 2501])
@pytest.mark.parametrize("turns", [1, 4])
def test_a_causal_depthwise_convolution(dtype, length, turns, tune):
    tune({"depthwise.turns": turns})
    with gpuops.profile() as profile:
        assert_right(problem((3, 7, length), 4, dtype), padding=3)
    assert [each.name for each in profile.kernels].count("depthwise") == 3


@pytest.mark.parametrize(("taps", "dilation"), [(1, 5), (2, 1), (9, 1), (31, 1), (4, 3)])
@pytest.mark.parametrize("padding", [0, 40, "same"])
def test_taps_and_padding(taps, dilation, padding, recwarn):
    assert_right(problem((2, 5, 70), taps, torch.bfloat16)[:2], padding=padding, dilation=dilation)


@pytest.mark.parametrize(("results", "groups"), [(6, 6), (12, 6), (4, 2), (5, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides_and_groups(results, groups, dtype):
    assert_right(problem((2, 6, 50), 3, dtype, results, groups), stride=3, padding=2, dilation=2)


def test_the_most_taps_over_nothing_but_edges():
    assert_right(problem((1, 2, 255), 256, torch.bfloat16), padding=767)


def test_an_infinity_reaches_only_its_own_windows():
    x, weight, _ = problem((2, 3, 13), 4)
    x[0, 1, -1] = x[1, 0, 0] = torch.inf
    convolve = partial(F.conv1d, groups=3)
    found = results_and_gradients(convolve, [x.to("vulkan"), weight.to("vulkan")], 2)
    for ours, exact in zip(
        found, results_and_gradients(convolve, [x.double(), weight.double()], 2), strict=True
    ):
        assert torch.equal(ours.isfinite().cpu(), exact.isfinite())


def test_new_lengths_and_cut_work_compile_nothing_and_keep_the_bits(tune):
    tensors = problem((2, 8, 3000), 4)
    whole = assert_right(tensors, padding=3)
    tune({"submission_flops": 1000})
    assert all(map(same_bits, assert_right(tensors, padding=3), whole))
    x, weight, bias = (each.to("vulkan") for each in problem((1, 3, 77), 4))
    with Counted() as counted:
        F.conv1d(x, weight, bias, groups=3).cpu()
    assert counted["pipelines"] == 0


def test_a_kernel_longer_than_the_input_is_refused_as_on_the_cpu(fallback):
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        F.conv1d(*(each.to("vulkan") for each in problem((1, 2, 3), 4)), groups=2)


@fuzzed
@given(data=st.data(), length=sizes(300, 1), channels=st.integers(1, 9), padding=st.integers(0, 9))
def test_drawn_shapes_and_layouts(data, length, channels, padding):
    seed_torch(data.draw)
    taps = min(data.draw(specializing([1, 4], st.integers(1, 12))), length + 2 * padding)
    tensors = problem((2, channels, length), taps, torch.bfloat16)
    assert_right([laid_out(data.draw, each) for each in tensors], padding=padding)
