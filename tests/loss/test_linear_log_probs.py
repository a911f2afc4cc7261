"""linear_log_probs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_reference import assert_gradients, head
from module_copies import reloaded
from placement import FLOATS, PLACEMENTS, host, same_bits
from score_reference import assert_scores, scores_reference

import gpuops


def check(place, problem, chunk_rows=None, **options):
    upstreams = torch.randn(2, *problem.target.shape)
    expected, exact, terms = scores_reference(problem, upstreams, **options)
    x, w, b = leaves = [place(t).requires_grad_() for t in problem.tensors]
    scores = gpuops.linear_log_probs(
        x, w, place(problem.target), linear_bias=b, chunk_rows=chunk_rows, **options
    )
    assert_scores(scores, expected)
    assert not scores.mean_logits.requires_grad and not scores.log_sum_sq_probs.requires_grad
    outputs = [scores.log_probs, scores.entropy]
    gradients = torch.autograd.grad(outputs, leaves, [place(each) for each in upstreams])
    assert_gradients(gradients, exact, terms, x.dtype)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("classes", "options"), [(33, {}), (4099, {"softcap": 3.0, "logit_scale": -1.5}), (1, {})]
)
def test_scores_and_gradients(place, dtype, classes, options):
    check(place, head((2, 5), 12, classes, dtype), chunk_rows=4, **options)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), max_size=3), st.integers(1, 70), st.integers(1, 9))
def test_any_shape_and_chunk(rows, classes, chunk_rows):
    check(PLACEMENTS["plain"], head(rows, 8, classes), chunk_rows)


def test_masked_classes_and_ignored_rows_that_hold_nan(place):
    problem = head((6,), 8, 20)
    problem.bias[3], problem.target[problem.target == 3] = -torch.inf, 4
    expected, exact, terms = scores_reference(problem)
    problem.input[problem.target == -100] = torch.nan
    x, w, b = leaves = [place(t).requires_grad_() for t in problem.tensors]
    scores = gpuops.linear_log_probs(x, w, place(problem.target.int()), linear_bias=b)
    assert_scores(scores, expected)
    gradients = torch.autograd.grad((scores.log_probs + scores.entropy).sum(), leaves)
    assert_gradients(gradients, exact, terms, torch.float32)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_row_counts(place, rows):
    x, w = (place(torch.randn(size, 8)).requires_grad_() for size in (rows, 5))
    scores = gpuops.linear_log_probs(x, w, place(torch.full((rows,), 2)), ignore_index=2)
    scores.entropy.sum().backward()
    assert same_bits(scores.log_probs, torch.zeros(rows)) and (host(scores.prediction) == -1).all()
    assert not host(x.grad).any() and not host(w.grad).any()


def test_a_target_out_of_range_raises(place):
    x, w = place(torch.randn(2, 8)), place(torch.randn(5, 8))
    with pytest.raises(IndexError, match=r"linear_log_probs.*7"):
        host(gpuops.linear_log_probs(x, w, place(torch.tensor([1, 7]))).log_probs)
        gpuops.synchronize()


def test_autocast_and_saving(device):
    problem = head((7,), 8, 20)
    x, w, b, target = (t.to(device) for t in (*problem.tensors, problem.target))
    with torch.autocast(device, torch.bfloat16):
        scores = gpuops.linear_log_probs(x, w.bfloat16(), target, linear_bias=b)
    assert_scores(reloaded(scores), scores_reference(problem)[0])
