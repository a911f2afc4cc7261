"""The float64 and complex64 arithmetic that stays on the device, against the CPU."""

import math

import pytest
import torch
from same_as_cpu import DTYPES, assert_same

from gpuops._selfcheck.layers import results_and_gradients

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 5e-324, 2.3e-308, 1.7e308, 1.0, 0.5, -3.0]


def any_doubles(count=20_000):
    """Every exponent, and then the moderate ones."""
    drawn = torch.randint(-(2**63), 2**63 - 1, (count,)).view(torch.float64)
    moderate = torch.randn(count).double() * 2.0 ** torch.randint(-160, 140, (count,)).double()
    return torch.cat([drawn, moderate * (1 + drawn.sin() / 8), torch.tensor(SPECIAL).double()])


def assert_same_with_signs(call, *tensors):
    found, expected = call(*(each.to("vulkan") for each in tensors)).cpu(), call(*tensors)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() | found.isnan(), expected.signbit() | expected.isnan())


def test_products_are_exact():
    special = torch.tensor(SPECIAL, dtype=torch.float64)
    assert_same_with_signs(torch.mul, any_doubles(), any_doubles())
    assert_same_with_signs(torch.mul, special[:, None], special)
    assert_same_with_signs(lambda x: 0.1 * x * 3, any_doubles())
    # Many of these lie halfway between two values.
    assert_same_with_signs(torch.mul, *torch.randint(2**27, (2, 9999)).double())


def test_quotients_are_exact():
    special = torch.tensor(SPECIAL, dtype=torch.float64)
    assert_same_with_signs(torch.div, any_doubles(), any_doubles())
    assert_same_with_signs(torch.div, special[:, None], special)
    assert_same_with_signs(lambda x: 1 / x / 7, any_doubles())


@pytest.mark.parametrize("base", [2, 10000.0, 3.7e200])
def test_powers_are_within_two_units(base):
    x = torch.cat([any_doubles(), (torch.rand(9999).double() - 0.5) * 2200 / math.log2(base)])
    found = (base ** x.to("vulkan")).cpu()
    torch.testing.assert_close(found, base**x, rtol=2**-51, atol=1e-323, equal_nan=True)


def test_a_range_of_whole_doubles():
    found = torch.arange(-3, 40, 2, dtype=torch.float64, device="vulkan")
    assert (found.dtype, found.tolist()) == (torch.float64, list(range(-3, 40, 2)))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_narrowing_rounds_as_on_the_cpu(dtype):
    halfway = (
        torch.randint(2**26, (9999,)).double() * 2.0 ** torch.randint(-180, 0, (9999,)).double()
    )
    assert_same_with_signs(lambda x: x.to(dtype), torch.cat([any_doubles(), halfway]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_widening_is_exact(dtype):
    bits = torch.randint(-(2**63), 2**63 - 1, (5000,)) >> torch.randint(64, (5000,))
    values = bits > 0 if dtype == torch.bool else bits.view(dtype)
    assert_same_with_signs(torch.Tensor.double, values.view(50, -1).t())


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_are_within_one_unit(name):
    near_zeros = torch.arange(-500, 500).double() * (math.pi / 2)
    x = torch.cat([any_doubles(), near_zeros])
    exact = [getattr(math, name)(each) if math.isfinite(each) else math.nan for each in x.tolist()]
    found = getattr(x.to("vulkan"), name)().cpu()
    torch.testing.assert_close(found, x.new_tensor(exact), rtol=2**-52, atol=0, equal_nan=True)


def test_a_rotation_by_complex_numbers_and_its_gradient():
    def rotate(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles) * 0.5
        return torch.view_as_real(torch.view_as_complex(x) * turns[:, None])

    tensors = [torch.randn(5, 3, 4, 2), 100 * torch.randn(5, 4)]
    found = results_and_gradients(rotate, [each.to("vulkan") for each in tensors], 1)
    torch.testing.assert_close(found, results_and_gradients(rotate, tensors, 1), check_device=False)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: a.conj() * b,
        lambda a, b: b.real * a.t().conj()[:, :1],
        lambda a, b: a.conj().resolve_conj(),
        lambda a, b: a.conj().copy_(b).resolve_conj(),
    ],
)
def test_conjugates(call):
    assert_same(call, *torch.randn(2, 4, 4, dtype=torch.complex64), rtol=1e-6, atol=1e-6)
