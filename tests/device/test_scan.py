"""Running sums, products and extremes, and nonzero."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from same_as_cpu import DTYPES, assert_same, laid_out, shapes, small_integers
from strategies import fuzzed


@pytest.mark.kernel
@fuzzed
@given(st.data(), shapes(3, 19), st.sampled_from([torch.float32, torch.int8]))
def test_any_dimension_and_length_scans_as_on_the_cpu(data, shape, dtype):
    dim = data.draw(st.integers(0, len(shape) - 1))
    shape[dim] = data.draw(st.sampled_from([1, 7, 8, 9, 33, 512, 513, 2049]))
    x = laid_out(data.draw, small_integers(*shape, dtype=dtype))
    assert_same(torch.cumsum, x, dim)
    assert_same(torch.Tensor.cumsum_, x, dim)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_long_row_is_summed_exactly_and_rounded_once(dtype):
    x = small_integers(300_000, dtype=dtype)
    exact = x.long().cumsum(0)
    expected = exact.to(dtype) if dtype.is_floating_point else exact
    torch.testing.assert_close(x.to("vulkan").cumsum(0).cpu(), expected, rtol=0, atol=0)


def test_int64_stays_exact_and_wraps():
    assert_same(torch.cumsum, torch.randint(-(2**62), 2**62, (3000,)), 0)
    assert_same(torch.cumprod, torch.randint(50, (3000,)) * 2 + 1, 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16], ids=str)
def test_a_given_dtype_converts_each_element_first(dtype):
    assert_same(lambda x: x.cumsum(1, dtype=dtype), small_integers(3, 40) + 2**-10)


def test_float_scans_are_as_accurate_as_float32_allows():
    x = torch.rand(2, 70_000)
    x[0, :3] = -torch.inf
    for scan, own in [(torch.cumsum, x[1:]), (torch.logcumsumexp, x)]:
        result = scan(own.to("vulkan"), 1).cpu().double()
        torch.testing.assert_close(result, scan(own.double(), 1), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("scan", [torch.cummax, torch.cummin])
def test_running_extremes_keep_the_last_tie_and_spread_nan(scan):
    x = small_integers(3, 3000, most=200)
    assert_same(scan, x.long() + 2**60, 1)
    x[1, 2500] = x[1, 2700] = torch.nan
    assert_same(scan, x, 1)


@pytest.mark.kernel
@pytest.mark.parametrize("share", [0, 0.01, 1])
@pytest.mark.parametrize("shape", [(), (300_000,), (7, 30, 50)])
def test_nonzero_lists_places_in_order(shape, share):
    assert_same(torch.nonzero, torch.rand(shape) < share)


def test_nonzero_counts_nan_and_denormals_but_not_negative_zero():
    assert_same(torch.nonzero, torch.tensor([0.0, -0.0, torch.nan, 1e-42, -1.0]))
