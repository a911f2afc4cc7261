"""The Vulkan matrix product, on each kernel that the device can run."""

import pytest
import torch
from placement import FLOATS, PLACEMENTS, host

import gpuops

pytestmark = pytest.mark.kernel
matmul = torch.ops.gpuops._matmul
FEATURES = gpuops.current_device().features
KERNELS = ["matmul", "matmul_khr"][: 1 + ("cooperative_matrix" in FEATURES)]


@pytest.fixture(params=KERNELS)
def kernel(request, tune):
    tune({"matmul.extensions": KERNELS.index(request.param)})
    return request.param


def padded_with_nan(matrix, transposed):
    """A resident view whose lines are aligned, so that the kernel itself meets the padding."""
    lines = matrix.t() if transposed else matrix
    block = torch.full((len(lines) + 1, lines.shape[1] // 8 * 8 + 8), torch.nan, dtype=lines.dtype)
    block[:-1, : lines.shape[1]] = lines
    view = gpuops.resident(block)[:-1, : lines.shape[1]]
    return view.t() if transposed else view


def assert_product(result, a, b):
    exact = a.double() @ b.double()
    terms = a.double().abs() @ b.double().abs()
    allowed = torch.finfo(a.dtype).eps / 2 * exact.abs() + 1e-6 * terms + 1e-7
    assert result.shape == exact.shape and ((host(result) - exact).abs() <= allowed).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layouts", ["NT", "NN", "TN", "TT"])
def test_layouts_and_edges(kernel, dtype, layouts):
    for m, k, n in [(1, 1, 1), (131, 301, 263), (3, 35, 2), (128, 256, 256)]:
        a, b = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
        operands = [padded_with_nan(x, how == "T") for x, how in zip((a, b), layouts, strict=True)]
        assert_product(matmul(*operands), a, b)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_long_sums_split_across_workgroups(kernel, dtype, tune):
    tune({"matmul.splits": 5})
    a, b = torch.randn(70, 3001).to(dtype), torch.randn(3001, 45).to(dtype)
    assert_product(matmul(a, b), a, b)


def test_float16_takes_the_kernel_that_is_allowed(kernel):
    with gpuops.profile() as profile:
        matmul(torch.ones(8, 8).half(), torch.ones(8, 8).half())
    assert kernel in [k.name.removesuffix("_float16") for k in profile.kernels]


@pytest.mark.parametrize("side", [64, 128])
def test_both_portable_tiles_and_more_than_one_band(side, tune):
    tune({"matmul.side": side})
    a, b = torch.randn(17 * side + 5, 9), torch.randn(9, side + 3)
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize("where", ["plain", "resident"])
def test_any_strides_and_empty_matrices(where):
    a, b = torch.randn(40, 66), torch.randn(1, 21)
    place = PLACEMENTS[where]
    assert_product(
        matmul(place(a)[1:, 1::2], place(b).expand(33, 21)), a[1:, 1::2], b.expand(33, 21)
    )
    for m, k, n in [(0, 3, 4), (3, 0, 4), (3, 4, 0)]:
        a, b = torch.ones(m, k), torch.ones(k, n)
        assert_product(matmul(place(a), place(b)), a, b)
