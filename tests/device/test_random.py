"""The device's generator and its distributions."""

import math

import pytest
import torch
import torch.nn.functional as F
from opinfo import FLOATS

COUNT = 200_001
# A call, and the distribution function that its results should follow.
DISTRIBUTIONS = {
    "uniform": (lambda t: t.uniform_(-1, 3), lambda x: (x + 1) / 4),
    "normal": (lambda t: t.normal_(1, 2), lambda x: torch.special.ndtr((x - 1) / 2)),
    "exponential": (lambda t: t.exponential_(2), lambda x: 1 - (-2 * x).exp()),
    "log_normal": (lambda t: t.log_normal_(0, 1), lambda x: torch.special.ndtr(x.log())),
    "cauchy": (lambda t: t.cauchy_(), lambda x: 0.5 + x.atan() / math.pi),
    "trunc_normal": (
        torch.nn.init.trunc_normal_,
        lambda x: 0.5 + (torch.special.ndtr(x) - 0.5) / math.erf(2**0.5),
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_follow_their_distribution_and_are_independent(name):
    draw, distribution = DISTRIBUTIONS[name]
    ranks = distribution(draw(torch.empty(COUNT, device="vulkan")).cpu().double())
    assert (ranks.sort().values - torch.linspace(0, 1, COUNT)).abs().max() < 2 / COUNT**0.5
    for lag in (1, 2, 4):
        assert torch.stack([ranks[lag:], ranks[:-lag]]).corrcoef()[0, 1].abs() < 0.01


def test_the_words_are_those_of_philox():
    """The first known answer of Random123's Philox4x32-10: a counter and a key of zero."""
    torch.manual_seed(0)
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert torch.rand(4, device="vulkan").tolist() == [(word >> 8) / 2**24 for word in words]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_uniform_draw_never_rounds_up_to_its_upper_end(dtype):
    drawn = torch.rand(COUNT, dtype=dtype, device="vulkan")
    assert 0 <= drawn.min() < drawn.max() < 1


def test_integers_cover_their_range_evenly():
    counts = torch.randint(-2, 5, (70000,), device="vulkan").cpu().add(2).bincount()
    assert len(counts) == 7 and (counts - 10000).abs().max() < 400
    wide = torch.randint(2**60, (1000,), device="vulkan").cpu()
    assert 2**59 < wide.max() < 2**60 and wide.min() >= 0 and len((wide % 8).unique()) == 8


def test_each_op_advances_the_generator_and_a_seed_or_a_state_repeats_it():
    def draws():
        ones = torch.ones(64, device="vulkan")
        return torch.stack([torch.rand_like(ones), torch.rand_like(ones), F.dropout(ones)]).cpu()

    torch.manual_seed(5)
    first, state = draws(), torch.vulkan.get_rng_state()
    second = draws()
    assert not torch.equal(first[0], first[1]) and not (first == second).all(1).any()
    torch.vulkan.set_rng_state(state)
    assert torch.equal(draws(), second)
    torch.manual_seed(5)
    assert torch.equal(draws(), first)


def test_a_generator_of_its_own_leaves_the_default_one_alone():
    state = torch.vulkan.get_rng_state()
    own = torch.Generator("vulkan")
    drawn = [torch.randn(9, device="vulkan", generator=own.manual_seed(1)) for _ in range(2)]
    assert torch.equal(*drawn) and torch.equal(torch.vulkan.get_rng_state(), state)
    with pytest.raises(RuntimeError, match=r"torch\.Generator"):
        torch.rand(3, device="vulkan", generator=torch.Generator())


def test_a_random_op_on_the_cpu_follows_the_devices_generator(fallback):
    rates = torch.full((50,), 9.0, device="vulkan")
    state = torch.vulkan.get_rng_state()
    first, second = torch.poisson(rates), torch.poisson(rates)
    torch.vulkan.set_rng_state(state)
    assert torch.equal(torch.poisson(rates), first) and not torch.equal(first, second)


def test_a_draw_into_a_view_writes_only_that():
    x = torch.zeros(5, 6, device="vulkan")
    x.t()[1::2].uniform_(1, 2)
    assert not x[:, ::2].any() and x[:, 1::2].ge(1).all()


def test_dropout_keeps_its_share_and_its_gradient_has_the_same_mask():
    x = torch.ones(COUNT, device="vulkan", requires_grad=True)
    y = F.dropout(x, 0.2)
    y.sum().backward()
    assert torch.equal(x.grad, y) and y.cpu().unique().tolist() == [0, 1.25]
    assert abs(y.mean().item() - 1) < 0.005


def test_bernoulli_follows_each_probability_and_refuses_a_bad_one():
    probabilities = torch.tensor([0, 0.3, 1], device="vulkan")
    shares = torch.bernoulli(probabilities.expand(40000, 3)).mean(0)
    torch.testing.assert_close(shares, probabilities, rtol=0.03, atol=0)
    with pytest.raises(RuntimeError, match="probabilities from 0 to 1"):
        torch.bernoulli(probabilities * 2).cpu()
