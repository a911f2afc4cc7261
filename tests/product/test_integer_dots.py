"""Inference over GGUF weights with the input quantized by blocks, where there are no matrices."""

import pytest
import torch
from placement import host

import gpuops
from gpuops._selfcheck.planes import drawn_fields
from gpuops.nn._formats import FORMATS
from gpuops.nn._quantized.foreign import PackedLinear

pytestmark = pytest.mark.kernel
BLOCKS = dict.fromkeys(
    ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "iq4_nl", "iq4_xs"], 32
)
BLOCKS |= dict.fromkeys(["q2_k", "q3_k", "q6_k"], 16)
HAS_DOTS = "integer_dot" in gpuops.current_device().features


@pytest.fixture(autouse=True)
def without_matrices(tune):
    tune({"matmul.extensions": 0, "matmul.dots": 1})


def lossless(rows, columns, block):
    """Each block is whole steps of a size of its own, up to 127 of them."""
    steps = torch.randint(-127, 128, (rows, columns // block, block)).float()
    steps[..., 3] = 127
    return (steps * torch.randint(-9, 3, (rows, columns // block, 1)).exp2()).flatten(1).bfloat16()


def assert_exact_but_for_the_sums(result, x, weight):
    exact, terms = x.double() @ weight.T, x.double().abs() @ weight.abs().T
    assert ((host(result) - exact).abs() <= 2**-8 * exact.abs() + 2e-6 * terms).all()


@pytest.mark.parametrize("name", BLOCKS)
def test_each_format(name, place, tune):
    columns = 768 if "k" in name or "xs" in name else 352
    tune({"matmul.splits": 1 + len(name) % 2})
    fields, x = drawn_fields(name, 75, columns), lossless(133, columns, BLOCKS[name])
    result = torch.ops.gpuops._packed_linear(
        place(x), [*map(place, fields)], name, columns, None, True
    )
    assert_exact_but_for_the_sums(result, x, FORMATS[name].decoded(fields, columns))


def test_experts(place):
    fields, x = drawn_fields("q4_k", 3 * 40, 256), lossless(150, 256, 32)
    ends, weights = [7, 7, 150], FORMATS["q4_k"].decoded(fields, 256).view(3, 40, 256)
    choice = place(torch.tensor(ends).int())
    result = torch.ops.gpuops._packed_experts(
        place(x), [*map(place, fields)], "q4_k", 256, 3, choice, True, True
    )
    assert_exact_but_for_the_sums(result[:7], x[:7], weights[0])
    assert_exact_but_for_the_sums(result[7:], x[7:], weights[2])


@pytest.mark.parametrize(
    ("training", "grad", "dtype"),
    [
        (False, False, torch.bfloat16),
        (True, False, torch.bfloat16),
        (False, True, torch.bfloat16),
        (False, False, torch.float32),
    ],
)
def test_only_16_bit_inference_quantizes_its_input(training, grad, dtype):
    layer = PackedLinear.of("q4_0", drawn_fields("q4_0", 40, 64), 64).train(training)
    with gpuops.profile() as profile, torch.set_grad_enabled(grad):
        layer(torch.randn(20, 64).to(dtype))
    is_quantized = "matmul_dots" in {each.name for each in profile.kernels}
    assert is_quantized == (HAS_DOTS and not training and not grad and dtype != torch.float32)


def test_a_value_that_is_not_finite_spoils_its_own_row(place):
    fields, x = drawn_fields("q8_0", 40, 64), lossless(20, 64, 32)
    x[3, 40], x[5, 0] = torch.inf, torch.nan
    result = host(
        torch.ops.gpuops._packed_linear(place(x), [*map(place, fields)], "q8_0", 64, None, True)
    )
    assert result.isfinite().sum(1).tolist() == [0 if row in (3, 5) else 40 for row in range(20)]
