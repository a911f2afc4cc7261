"""What torch's small samples do not reach: whole ranges of values, long rows and odd layouts."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from opinfo import FLOATS
from placement import Counted

pytestmark = pytest.mark.kernel
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)

SPECIAL = [0.0, -0.0, 1, -1, 0.5, 2, -2, 3, -3, 1e-30, 1e30, -1e30, math.inf, -math.inf, math.nan]
# The most ULP by which each may be wrong.
FUNCTIONS = {
    **dict.fromkeys(["reciprocal", "sqrt"], 1),
    **dict.fromkeys(["rsqrt", "exp", "exp2", "log", "log2", "log10", "sin", "cos", "atan"], 4),
    **dict.fromkeys(["expm1", "log1p", "tan", "asin", "acos", "sinh", "cosh", "tanh", "erf"], 8),
    **dict.fromkeys(["asinh", "acosh", "atanh", "erfinv"], 8),
    **dict.fromkeys(["floor", "ceil", "round", "trunc", "frac", "sign", "neg", "abs"], 0),
}


def spread_out(count):
    """Magnitudes whose every bit is normal, the range of activations, and special values."""
    wide = torch.exp2(torch.rand(count) * 227 - 100) * torch.randn(count).sign()
    return torch.cat(
        [wide, torch.randn(count) * 20, torch.rand(count) * 2 - 1, torch.tensor(SPECIAL)]
    )


def assert_within_ulp(actual, exact, most):
    actual, rounded = actual.cpu(), exact.float()
    error = (actual.double() - exact).abs() / (exact.abs() * 2**-23)
    same = (actual == rounded) | (actual.isnan() & exact.isnan())
    flushed = (exact.abs() < 2**-125) & (actual.abs() < 2**-125)
    wrong = ~(same | flushed | (error <= most))
    assert not wrong.any(), (actual[wrong][:4], exact[wrong][:4], error[wrong].max())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_accurate_at_every_magnitude(name):
    x = spread_out(20000)
    function = getattr(torch, name)
    assert_within_ulp(function(x.to("vulkan")), function(x.double()), FUNCTIONS[name])


@pytest.mark.parametrize(
    ("name", "most"), [("div", 1), ("fmod", 0), ("remainder", 1), ("atan2", 4), ("hypot", 4)]
)
def test_a_function_of_two_is_accurate_at_every_magnitude(name, most):
    x = spread_out(100)
    a, b = x[:, None], x[None]
    function = getattr(torch, name)
    exact = function(a.double(), b.double())
    assert_within_ulp(function(a.to("vulkan"), b.to("vulkan")), exact, most)


def test_powers_are_accurate_and_have_the_special_values_of_c():
    bases = spread_out(300)[:, None]
    exponents = torch.cat([torch.randn(50) * 3, torch.arange(-8.0, 9), torch.tensor(SPECIAL)])
    actual = bases.to("vulkan") ** exponents.to("vulkan")
    assert_within_ulp(actual, bases.double() ** exponents.double(), 8)


def test_whole_quotients_roots_and_powers_are_exact():
    n = torch.arange(1.0, 2000, device="vulkan")
    assert torch.equal(n[:, None] * n / n, n[:, None].expand(-1, len(n)))
    assert torch.equal((n * n).sqrt(), n)
    assert (10 ** n[:10]).tolist() == [10.0**k for k in range(1, 11)]
    assert torch.equal((2 ** n[:100]).log2(), n[:100])


@seeded
@given(st.lists(st.integers(-(2**62), 2**62), min_size=2, max_size=9))
def test_int64_stays_exact_past_what_a_float_holds(numbers):
    x = torch.tensor(numbers)
    divisors = torch.where(x == 0, 3, x).flip(0) >> 7 | 1
    for function in (
        lambda a, b: a + b - (2**53 + 1),
        lambda a, b: a * b,
        lambda a, b: a // b,
        lambda a, b: a % b,
        lambda a, b: a.fmod(-(2**33) - 1),
        lambda a, b: a.sum() + a.max() + a.argmin(),
        lambda a, b: (a > 2**53) ^ (a == a[0] + 1),
    ):
        assert torch.equal(
            function(x.to("vulkan"), divisors.to("vulkan")).cpu(), function(x, divisors)
        )


def test_scalars_promote_as_on_the_cpu():
    small = torch.tensor([0, 1, 2, 200], dtype=torch.uint8)
    tenths = torch.tensor([0.1, math.nan, 3], dtype=torch.bfloat16)
    for tensor, function in [
        (small, lambda t: t < 1.5),
        (small, lambda t: t + -3),
        (small, lambda t: (t > 0).sum() + t.sum()),
        (tenths, lambda t: t == 0.1),
        (tenths, lambda t: t * 0),
        (tenths, lambda t: torch.add(t[:1], t, alpha=0)),
        (tenths, lambda t: t * torch.tensor(1.003, device=t.device)),
    ]:
        expected = function(tensor)
        actual = function(tensor.to("vulkan")).cpu()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1_200_001), (3, 50257), (70001, 8), (2051, 37), (9, 4, 1031)], ids=str
)
def test_long_reductions_match_float64_and_repeat_their_bits(shape, dtype):
    x = (torch.randn(shape) + 0.01).to(dtype)
    moved = x.to("vulkan")
    for dim in [None, *range(len(shape))]:
        for name in ("sum", "mean", "amax", "norm", "std"):
            if name == "std" and dim is not None and shape[dim] == 1:
                continue
            actual = getattr(torch, name)(moved, dim=dim)
            exact = getattr(torch, name)(x.double(), dim=dim)
            slack = 1e-6 * (x.numel() / exact.numel()) ** 0.5
            rtol = max(torch.finfo(dtype).eps, 1e-5)
            torch.testing.assert_close(actual.cpu().double(), exact, rtol=rtol, atol=slack)
            assert torch.equal(actual, getattr(torch, name)(moved, dim=dim))
        assert torch.equal(moved.argmax(dim).cpu(), x.argmax(dim))


def test_an_extreme_is_the_first_nan_or_else_the_first_of_its_equals():
    x = torch.full((3, 300_000), -math.inf)
    x[1, [70_001, 290_000]] = 5
    x[2, [5, 200_003, 250_000]] = torch.tensor([math.inf, math.nan, math.nan])
    for view in (x, x.t().contiguous().t()):
        assert view.to("vulkan").max(1).indices.tolist() == [0, 70_001, 200_003]


def test_a_variance_survives_a_large_mean():
    x = torch.randn(5, 40000) + 1e4
    exact = x.double().var(1).float()
    torch.testing.assert_close(x.to("vulkan").var(1).cpu(), exact, rtol=1e-3, atol=0)


ROWS = {
    "softmax": lambda x, w: x.softmax(-1) * w,
    "log_softmax": lambda x, w: x.log_softmax(-1) * w,
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
}


@pytest.mark.parametrize("name", ROWS)
@seeded
@given(
    rows=st.integers(1, 70),
    width=st.sampled_from([3, 8, 61, 576, 1027, 9001]),
    permuted=st.booleans(),
)
def test_rows_and_their_gradients_match_float64(name, rows, width, permuted):
    x = (
        torch.randn(width, rows).t()
        if permuted
        else torch.randn(rows * width + 1)[1:].view(rows, -1)
    )
    given = [x * 3 + 5, torch.randn(width), torch.randn(rows, width)]
    if name == "layer_norm":  # a float32 mean cannot serve three values that are nearly equal
        given[0][:, 0] += 20

    def results(x, weight, upstream):
        y = ROWS[name](x.requires_grad_(), weight.requires_grad_())
        return y, *torch.autograd.grad(y, [x, weight], upstream)

    ours = results(*(tensor.to("vulkan") for tensor in given))
    for actual, exact in zip(ours, results(*(t.double() for t in given)), strict=True):
        assert (actual.cpu() - exact).norm() <= 2e-5 * exact.norm()


def test_a_softmax_keeps_masked_entries_and_other_rows_apart():
    x = torch.randn(5, 13, dtype=torch.bfloat16)
    x[0, 3:], x[1], x[3, 0], x[4, 1:] = -math.inf, math.nan, math.inf, torch.finfo(x.dtype).min
    torch.testing.assert_close(x.to("vulkan").softmax(-1).cpu(), x.softmax(-1), equal_nan=True)


def test_batch_norm_moves_its_running_statistics():
    on_cpu, on_device = torch.nn.BatchNorm1d(5), torch.nn.BatchNorm1d(5).to("vulkan")
    for step in range(3):
        x = torch.randn(7, 5, 3) + step
        on_cpu(x), on_device(x.to("vulkan"))
    torch.testing.assert_close(on_device.state_dict(), on_cpu.state_dict(), check_device=False)


def test_new_lengths_and_scalars_compile_nothing(tune):
    tune({"measure_speed": 0})  # its kernel would come with the first large tensor

    def work(length):
        x = torch.ones(length, length + 1, device="vulkan")
        return ((x * length)[:, 1:] + x[0, 1:]).softmax(-1).sum(0).sum()

    work(16)
    with Counted() as counted:
        assert [round(work(length).item()) for length in (7, 64, 1001)] == [7, 64, 1001]
    assert counted["pipelines"] == 0


def test_float16_is_rounded_where_torch_rounds_it_within_an_op():
    """A compiler may drop a conversion that is undone at once."""
    x = torch.tensor([0.1, 0.7, 2047], dtype=torch.float16)
    near, whole = torch.tensor(0.1), torch.tensor([2049, 2051, 4097])
    for op, a, b in [(torch.eq, x, near), (torch.gt, whole, x + 1)]:
        assert torch.equal(op(a.to("vulkan"), b.to("vulkan")).cpu(), op(a, b))
    assert torch.rand(2**16, dtype=torch.float16, device="vulkan").max() < 1
