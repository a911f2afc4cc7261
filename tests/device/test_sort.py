"""Sorting, selecting, searching and sampling."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from same_as_cpu import DTYPES, assert_same, laid_out, shapes, small_integers
from strategies import fuzzed

import gpuops


def with_extremes(count, dtype):
    """Values over the whole range, with ties."""
    if dtype == torch.bool:
        return small_integers(count, dtype=dtype)
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        special = [0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, info.tiny / 4, info.min]
        usual = torch.randn(count).to(dtype)
    else:
        info = torch.iinfo(dtype)
        special = [0, 1, info.min, info.max]
        usual = torch.randint(info.min, info.max, (count,), dtype=dtype)
    picks = torch.tensor(special, dtype=dtype)[torch.randint(len(special), (count,))]
    return torch.where(torch.rand(count) < 0.1, picks, usual)


def assert_top(x, k, dim, largest):
    """Ties go to the earlier element, as in a stable sort."""
    found = x.to("vulkan").topk(k, dim, largest)
    expected = x.sort(stable=True, dim=dim, descending=largest)
    for own, whole in zip(found, expected, strict=True):
        torch.testing.assert_close(
            own.cpu(), whole.narrow(dim, 0, k), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.kernel
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_long_row_sorts_stably_with_nan_as_the_largest(dtype, descending):
    assert_same(lambda x: x.sort(stable=True, descending=descending), with_extremes(9001, dtype))


@pytest.mark.kernel
@fuzzed
@given(st.data(), shapes(3), st.sampled_from([torch.bfloat16, torch.int64]), st.booleans())
def test_any_dimension_and_length_sorts_and_selects(data, shape, dtype, largest):
    dim = data.draw(st.integers(0, len(shape) - 1))
    shape[dim] = data.draw(st.sampled_from([1, 2, 3, 31, 128, 1000, 2048, 2049, 4100]))
    x = laid_out(data.draw, small_integers(*shape, dtype=dtype, most=100))
    assert_same(lambda x: x.sort(stable=True, dim=dim, descending=largest), x)
    assert_top(x, data.draw(st.integers(0, shape[dim])), dim, largest)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("rows", "length", "k"), [(1, 128256, 50), (2, 40000, 1), (2, 9000, 3000), (500, 128, 8)]
)
def test_topk_of_a_vocabulary_and_of_many_short_rows(rows, length, k):
    assert_top(torch.randn(rows, length), k, 1, True)


def test_a_new_length_compiles_nothing():
    def run(length):
        x, index = torch.randn(length).to("vulkan"), torch.randint(9, (length,)).to("vulkan")
        x.sort(), x.topk(3), x.cumsum(0), x[index], torch.cat([x, x[1:]])
        x.index_add(0, index, x), x.scatter(0, index, x)
        return gpuops.stats()["pipelines"]

    assert run(16) == run(4999)


def test_medians_and_kthvalue_match_the_cpu_with_nan():
    x = torch.randn(6, 2500)
    x[1, 7] = x[2] = x[3, ::2] = torch.nan
    assert_same(lambda x: (x.median(1), x.nanmedian(1).values, x.median(), x.nanmedian()), x)
    assert_same(lambda x: x[4:].kthvalue(2100), x)


@pytest.mark.parametrize("tests", [0, 3, 500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_isin_finds_values_in_short_and_long_lists(dtype, tests):
    values = with_extremes(1000, dtype)
    assert_same(
        lambda v, t: (torch.isin(v, t), torch.isin(v, t, invert=True)), values, values[:tests]
    )


@pytest.mark.parametrize("right", [False, True])
def test_searching_compares_in_the_common_dtype(right):
    edges = torch.randint(-50, 50, (3, 300)).sort().values
    values = torch.randint(-120, 120, (3, 90)) / 2
    assert_same(lambda e, v: torch.searchsorted(e, v, right=right), edges, values)
    assert_same(lambda e: torch.bucketize(2.5, e[0], right=right), edges)
    assert_same(lambda e: torch.searchsorted(e + 2**60, e + 2**60, right=right), edges)


@pytest.mark.kernel
@pytest.mark.parametrize("bins", [7, 128, 3000])
def test_counting_matches_the_cpu_for_values_on_the_edges(bins):
    values = torch.randint(bins, (20000,))
    assert_same(lambda v: v.float().histc(bins, 0, bins), values)
    assert_same(lambda v: v.float().histc(bins), values)
    assert_same(lambda v: (v.bincount(), v.bincount(v.float(), bins + 2)), values)
    assert_same(lambda v: v.unique(return_inverse=True, return_counts=True), values)
    counts = values.int().to("vulkan").histc(bins, 0, bins - 1)
    assert torch.equal(counts.cpu(), values.bincount(minlength=bins).int())


def assert_frequencies(draws, probabilities):
    """Within five standard deviations."""
    expected = probabilities.double() * draws.numel()
    counts = draws.cpu().flatten().bincount(minlength=len(probabilities))
    assert ((counts - expected).abs() <= 5 * (expected * (1 - probabilities)).sqrt()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_multinomial_draws_in_proportion_to_the_weights(dtype):
    weights = torch.tensor([0, 1, 8, 0, 3, 0.125, 0])
    p = weights / weights.sum()
    own = weights.to("vulkan", dtype)
    assert_frequencies(own.multinomial(20000, replacement=True), p)
    assert_frequencies(own.expand(20000, -1).multinomial(1), p)
    pairs = own.expand(20000, -1).multinomial(2).cpu()
    assert_frequencies(pairs[:, 0], p)
    assert_frequencies(pairs[:, 1], p * ((p / (1 - p)).sum() - p / (1 - p)))


def test_draws_follow_the_seed_and_advance_it():
    def draw():
        weights = torch.ones(500).to("vulkan")
        return [
            weights.multinomial(20).tolist(),
            weights.multinomial(20, replacement=True).tolist(),
            torch.randperm(3000, device="vulkan").tolist(),
        ]

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert draw() == first
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert sorted(first[2]) == list(range(3000))


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize(
    ("row", "message"),
    [([1, -1], "< 0"), ([1, torch.nan], "nan"), ([torch.inf, 1], "inf"), ([0, 0], "sum of prob")],
)
def test_a_bad_distribution_raises_at_the_next_read(row, message, samples):
    draws = torch.tensor([[1.0, 1.0], row]).to("vulkan").multinomial(samples, replacement=True)
    with pytest.raises(RuntimeError, match=message):
        draws.cpu()
    assert set(draws.flatten().tolist()) <= {0, 1}


def test_an_asynchronous_assertion_raises_its_message_at_the_next_read():
    torch._assert_async(torch.tensor(1e-40).to("vulkan"))
    torch.vulkan.synchronize()
    torch._assert_async(torch.tensor([[False]]).to("vulkan"), "the set {} is empty")
    with pytest.raises(RuntimeError, match=r"the set .* is empty"):
        torch.vulkan.synchronize()


@pytest.mark.parametrize(
    ("repeats", "size", "message"), [([2, -1], None, "negative"), ([2, 1], 4, "output_size")]
)
def test_bad_repeats_raise(repeats, size, message):
    with pytest.raises(RuntimeError, match=message):
        torch.repeat_interleave(torch.tensor(repeats).to("vulkan"), output_size=size).cpu()
