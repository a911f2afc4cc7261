"""Attention in bfloat16 at the ends of its range. Without bfloat16 matrices, on float16 ones."""

from functools import partial

import pytest
import torch
from sdpa_problems import exact, fused, kernels_of, on_device, problem, with_gradients
from sdpa_reference import grouped_attention

import gpuops

pytestmark = pytest.mark.kernel
FEATURES = gpuops.current_device().features


@pytest.fixture(autouse=True, params=[1, 2][: 1 + ("cooperative_matrix2" in FEATURES)])
def with_matrices(request, tune):
    tune({"attention.extensions": request.param})


def assert_close_in_each_row(tensors, **options):
    for ours, theirs in zip(fused(tensors, **options), exact(tensors, **options), strict=True):
        errors, sizes = (ours.cpu() - theirs).norm(dim=-1), theirs.norm(dim=-1)
        assert (errors / sizes).mean() <= 2**-7 and (errors <= 2**-4 * sizes).all()


def test_the_device_uses_the_matrices_that_it_has():
    names = kernels_of(lambda: fused(problem(40, 40, torch.bfloat16)))
    is_scaled = "cooperative_matrix" in FEATURES and "bfloat16_matrices" not in FEATURES
    assert ("attention_scale" in names) == is_scaled == names[-1].endswith("_scaled")


@pytest.mark.parametrize(
    ("query", "value", "gradient"), [(1, 1, 1e-9), (1e-12, 1e4, 1e-20), (1e15, 1e-15, 1e10)]
)
def test_tiny_and_huge_operands(query, value, gradient):
    sizes = query, 1 / query, value, gradient
    tensors = [(each * size).bfloat16() for each, size in zip(problem(70, 150), sizes, strict=True)]
    assert_close_in_each_row(tensors)


def test_each_token_has_a_gradient_of_its_own_size():
    q, k, v, gradient = problem(70, 150, dims=(64, 40))
    gradient = gradient * torch.randint(-60, 1, (70, 1)).exp2()
    v[:, :, 100, 3] = 1e4
    found, expected = (
        attend([x.bfloat16() for x in (q, k, v, gradient)]) for attend in (fused, exact)
    )
    # The outlier makes the terms of a gradient cancel, so the rows are compared together.
    for index, unit in (0, 1), (1, gradient.norm(dim=-1, keepdim=True)), (2, 1), (3, 1):
        errors, sizes = (found[index].cpu() - expected[index]) / unit, expected[index] / unit
        assert errors.norm() <= 2**-7 * sizes.norm()


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_huge_values_behind_a_mask_cost_no_precision(hidden):
    tensors, mask = problem(40, 150, torch.bfloat16), torch.zeros(1, 150).bfloat16()
    tensors[2][:, :, :70], mask[:, :70] = 1e30, hidden
    ours, theirs = (attend(tensors, attn_mask=mask) for attend in (fused, exact))
    for found, expected in zip(ours, theirs, strict=True):
        assert (found.cpu() - expected).norm() <= 2**-7 * expected.norm()


def test_infinities_and_nan_stay_in_their_heads():
    tensors = problem(40, 70, torch.bfloat16, heads=(3, 3), batch=1)
    tensors[0][0, 0, 5, 0], tensors[2][0, 1, 9, 2] = torch.nan, torch.inf
    found, expected = fused(tensors)[0].cpu(), exact(tensors)[0]
    assert found.isnan().equal(expected.isnan()) and found.isinf().equal(expected.isinf())
    finite = expected.isfinite()
    assert (found - expected)[finite].norm() <= 2**-7 * expected[finite].norm()


def test_dropout_a_masks_gradient_and_a_prompt_agree_with_the_portable_kernel(tune):
    tensors = problem(70, 150, torch.bfloat16, dims=(64, 64))
    tensors.insert(3, torch.randn(1, 4, 70, 150).bfloat16())
    q, k, v = (on_device(each).transpose(1, 2) for each in tensors[:3])

    def results():
        torch.manual_seed(1)
        found = with_gradients(partial(grouped_attention, dropout_p=0.3), tensors, on_device)
        return [*found, gpuops.cached_attention(q, k, v, 80, window=90)]

    on_matrices = results()
    tune({"attention.extensions": 0})
    for found, expected in zip(on_matrices, results(), strict=True):
        assert (found - expected).float().norm() <= 2**-7 * expected.float().norm()
