"""linear_distillation_loss."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_reference import assert_gradients, head
from placement import FLOATS, PLACEMENTS, host
from score_reference import distillation_reference
from torch.testing import assert_close

import gpuops


def pair(rows, classes, dtype=torch.float32, teacher_dtype=None):
    student, teacher = (
        head(rows, 12, classes, dtype),
        head(rows, 20, classes, teacher_dtype or dtype),
    )
    return student.input, student.weight, teacher.input, teacher.weight


def check(place, tensors, upstream=1.0, mask=None, chunk_rows=None, **options):
    expected, exact, terms = distillation_reference(
        *tensors, mask=mask, upstream=upstream, **options
    )
    leaves = [place(t).requires_grad_() for t in tensors]
    mask = None if mask is None else place(mask)
    loss = gpuops.linear_distillation_loss(*leaves, mask=mask, chunk_rows=chunk_rows, **options)
    assert_close(host(loss), expected, rtol=1e-5, atol=2e-6)
    loss.backward(place(torch.as_tensor(upstream)))
    assert leaves[2].grad is None and leaves[3].grad is None
    assert_gradients([leaf.grad for leaf in leaves[:2]], exact, terms, tensors[0].dtype)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("beta", "reduction"), [(0.0, "mean"), (0.3, "none"), (1.0, "sum")])
def test_loss_and_gradients(place, dtype, beta, reduction):
    upstream = torch.randn(2, 5) if reduction == "none" else 3.0
    options = {"beta": beta, "reduction": reduction, "temperature": 0.7, "chunk_rows": 4}
    check(place, pair((2, 5), 1027, dtype), upstream, torch.rand(2, 5) > 0.3, **options)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 4), max_size=3),
    st.integers(1, 70),
    st.integers(1, 9),
    st.sampled_from([0.0, 0.01, 0.5, 0.99, 1.0]),
)
def test_any_shape_chunk_and_beta(rows, classes, chunk_rows, beta):
    check(PLACEMENTS["plain"], pair(rows, classes), chunk_rows=chunk_rows, beta=beta)


def test_a_teacher_of_another_dtype_and_an_integer_mask(place):
    check(place, pair((6,), 33, teacher_dtype=torch.bfloat16), mask=torch.arange(6) % 2, beta=0.5)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_float16_models_that_are_far_apart(place, beta):
    x, w, teacher_x, teacher_w = pair((6,), 33, torch.float16)
    check(place, (x, w, 32 * teacher_x, teacher_w), beta=beta)


def test_masked_rows_may_hold_nan(place):
    tensors, mask = pair((4,), 9), torch.tensor([True, False, True, True])
    expected, exact, terms = distillation_reference(*tensors, mask=mask)
    tensors[0][1] = tensors[2][1] = torch.nan
    leaves = [place(t).requires_grad_() for t in tensors]
    loss = gpuops.linear_distillation_loss(*leaves, mask=place(mask))
    assert_close(host(loss), expected)
    assert_gradients(torch.autograd.grad(loss, leaves[:2]), exact, terms, torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta": 1.5}, "beta between 0 and 1, got 1.5"),
        ({"temperature": 0.0}, "temperature to be positive"),
        ({"reduction": "batchmean"}, "reduction to be"),
        ({"mask": torch.ones(3)}, "mask to be bool or of an integer type, got float32"),
        ({"mask": torch.ones(4).bool()}, r"mask to have shape \[3\], got \[4\]"),
        ({"teacher_weight": torch.ones(8, 20)}, r"teacher_weight to have shape \[9, 20\]"),
        ({"teacher_input": torch.ones(2, 20)}, r"teacher_input to have shape \[3, 20\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = "input", "linear_weight", "teacher_input", "teacher_weight"
    with pytest.raises(RuntimeError, match=f"linear_distillation_loss: expected {message}"):
        gpuops.linear_distillation_loss(**dict(zip(names, pair((3,), 9), strict=True)) | change)
