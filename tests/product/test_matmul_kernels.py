"""The Vulkan matrix product, on each kernel that the device can run."""

from itertools import product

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


def among_nans(matrix, transposed, skew=0):
    """A resident view, so that the kernel itself meets what lies around it. Its lines are aligned
    unless there is a skew."""
    lines = matrix.t() if transposed else matrix
    width = lines.shape[1] // 8 * 8 + 16 + skew
    block = torch.full((len(lines) + 1, width), torch.nan, dtype=lines.dtype)
    own = slice(-1), slice(skew, skew + lines.shape[1])
    block[own] = lines
    view = gpuops.resident(block)[own]
    return view.t() if transposed else view


def assert_product(result, a, b):
    exact = a.double() @ b.double()
    terms = a.double().abs() @ b.double().abs()
    allowed = torch.finfo(a.dtype).eps / 2 * exact.abs() + 1e-6 * terms + 1e-7
    assert result.shape == exact.shape and ((host(result) - exact).abs() <= allowed).all()


def assert_shapes(shapes, dtype, layouts):
    for (m, k, n), skews in product(shapes, [(0, 0), (3, 0), (0, 1)]):
        a, b = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
        operands = [
            among_nans(x, how == "T", skew)
            for x, how, skew in zip((a, b), layouts, skews, strict=True)
        ]
        assert_product(matmul(*operands), a, b)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layouts", ["NT", "NN", "TN", "TT"])
def test_layouts_and_edges(kernel, dtype, layouts):
    assert_shapes([(131, 301, 263), (128, 256, 256), (33, 1, 40)], dtype, layouts)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("layouts", ["NT", "TN"])
def test_narrow_matrices(kernel, dtype, layouts):
    assert_shapes([(140, 131, 16), (70, 64, 27), (16, 131, 140), (23, 64, 70)], dtype, layouts)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layouts", ["NT", "NN"])
def test_a_few_rows(dtype, layouts):
    assert_shapes([(1, 1, 1), (3, 35, 2), (1, 2048, 64), (8, 301, 139), (5, 0, 9)], dtype, layouts)


@pytest.mark.parametrize("layouts", ["NT", "TT"])
def test_a_few_columns_take_the_kernel_for_a_few_rows(layouts):
    with gpuops.profile() as profile:
        assert_shapes([(139, 301, 1), (70, 64, 7)], torch.float32, layouts)
    assert {k.name for k in profile.kernels if "matmul" in k.name} <= {
        "matmul_rows",
        "matmul_sum_splits",
    }


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_long_sums_split_across_workgroups(kernel, dtype, tune):
    tune({"matmul.splits": 5})
    assert_shapes([(70, 3001, 45), (2, 3001, 44)], dtype, "NT")


def test_a_sum_longer_than_any_drivers_loops():
    a, b = torch.ones(9, 600_000), torch.ones(9, 600_000).t()
    assert (host(matmul(a, b)) == 600_000).all()


def test_float16_takes_the_kernel_that_is_allowed(kernel):
    with gpuops.profile() as profile:
        matmul(torch.ones(40, 8).half(), torch.ones(8, 40).half())
    assert kernel in [k.name.removesuffix("_float16") for k in profile.kernels]


@pytest.mark.parametrize("rival", range(5))
def test_each_portable_tile_and_more_than_one_band(rival, tune):
    tune({"tuner.least_flops": 0, "tuner.rival": rival})
    a, b = torch.randn(17 * 128 + 5, 49), torch.randn(49, 131)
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
