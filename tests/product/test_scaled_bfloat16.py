"""bfloat16 products at the ends of its range. Where they must, they use float16 matrices."""

import pytest
import torch
from placement import host

import gpuops

pytestmark = pytest.mark.kernel
each_layout = pytest.mark.parametrize("layouts", ["NT", "NN", "TN"])


def multiplied(a, b, layouts):
    laid_out = (
        x.T.contiguous().T if how == "T" else x for x, how in zip((a, b), layouts, strict=True)
    )
    return host(torch.ops.gpuops._matmul(*laid_out))


def assert_rounded_once(result, a, b):
    exact, terms = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    assert ((result - exact).abs() <= 2**-8 * exact.abs() + 1e-6 * terms).all()


def powers(low, high, *shape):
    return torch.randint(low, high + 1, shape).double().exp2()


def test_the_device_uses_the_matrices_that_it_has():
    features = gpuops.current_device().features
    with gpuops.profile() as profile:
        multiplied(torch.ones(70, 64).bfloat16(), torch.ones(64, 70).bfloat16(), "NN")
    expected = ["matmul"]
    if "cooperative_matrix" in features:
        is_native = "bfloat16_matrices" in features
        expected = ["matmul_khr_bfloat16"] if is_native else ["matmul_ranges", "matmul_khr_float16"]
    assert [each.name for each in profile.kernels if "matmul" in each.name] == expected


@each_layout
@pytest.mark.parametrize("seed", range(3))
def test_each_row_and_column_has_a_size_of_its_own(layouts, seed, tune):
    torch.manual_seed(seed)
    tune({"matmul.splits": 1 + seed})
    m, k, n = (int(torch.randint(40, most, ())) for most in (200, 700, 200))
    a = (torch.randn(m, k) * powers(-50, 50, m, 1)).bfloat16()
    b = (torch.randn(k, n) * powers(-50, 50, 1, n)).bfloat16()
    assert_rounded_once(multiplied(a, b, layouts), a, b)


@each_layout
def test_the_ends_of_the_range_meet(layouts):
    a, b = (
        (torch.randn(70, 5000) * 2.0**120).bfloat16(),
        (torch.rand(5000, 70) + 1).mul(2.0**-120).bfloat16(),
    )
    assert_rounded_once(multiplied(a, b, layouts), a, b)


@each_layout
def test_a_line_is_exact_down_to_2_to_the_minus_28_of_its_largest(layouts):
    a = ((torch.rand(70, 96) + 1) * powers(-27, 0, 70, 96) * 1e4).bfloat16()
    identity = torch.eye(96).bfloat16()
    assert multiplied(a, identity, layouts).equal(a)
    assert multiplied(identity, a.T.contiguous(), layouts).equal(a.T)


@each_layout
def test_infinities_and_nan_reach_only_their_own_sums(layouts):
    a, b = (torch.rand(70, 300) + 1).bfloat16(), (torch.randn(300, 70).sign() * 1e-9).bfloat16()
    a[3, 7], a[4, 299], a[5, 0], b[100, 9] = torch.inf, -torch.inf, torch.nan, torch.inf
    result, exact = multiplied(a, b, layouts), a.double() @ b.double()
    special = ~exact.isfinite()
    torch.testing.assert_close(result[special].double(), exact[special], equal_nan=True)
    assert_rounded_once(result[6:, 10:], a[6:], b[:, 10:])


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_a_packed_weight_of_any_size(size):
    weight = gpuops.quantize_pack_int4(torch.randn(70, 256) * size)
    x, upstream = torch.randn(40, 256).bfloat16().requires_grad_(), torch.randn(40, 70).bfloat16()
    result, exact = gpuops.int4_linear(x, weight), host(gpuops.dequantize_int4(weight)).double()
    [gradient] = torch.autograd.grad(result, x, upstream)
    for found, left, right in (result, x.double(), exact.T), (gradient, upstream.double(), exact):
        assert ((host(found) - left @ right).abs() <= 2**-7 * left.abs() @ right.abs()).all()
