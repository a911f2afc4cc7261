"""Ops that write at indices."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from same_as_cpu import DTYPES, ONE_OF_EACH_SIZE, assert_same, laid_out, shapes, small_integers
from strategies import fuzzed
from torch import Tensor

import gpuops

embedding_backward = torch.ops.aten.embedding_dense_backward.default


def skewed(count, limit):
    """Indices of which a few repeat very often, as the tokens of a text do."""
    return (torch.rand(count) ** 8 * limit).long()


@pytest.mark.kernel
@fuzzed
@given(st.data(), shapes(6, 4), st.sampled_from(ONE_OF_EACH_SIZE))
def test_scattering_in_place_matches_the_cpu_in_any_layout(data, shape, dtype):
    def tensor(*sizes):
        return laid_out(data.draw, small_integers(*sizes, dtype=dtype))

    x = tensor(*shape)
    dim = data.draw(st.integers(0, len(shape) - 1))
    longer = [*shape[:dim], 6, *shape[dim + 1 :]]
    index, source = laid_out(data.draw, torch.randint(shape[dim], longer)), tensor(*longer)
    listed = torch.randint(shape[dim], (6,))
    assert_same(Tensor.scatter_, x, dim, index, source)
    assert_same(Tensor.scatter_, x, dim, index, 7)
    assert_same(Tensor.scatter_add_, x, dim, index, source)
    assert_same(Tensor.index_copy_, x, dim, listed, source)
    assert_same(Tensor.index_fill_, x, dim, listed - 1, 7)
    assert_same(lambda x, i, s: x.index_add_(dim, i, s, alpha=2), x, listed, source)
    assert_same(Tensor.masked_scatter_, x, torch.rand(shape) < 0.5, tensor(x.numel()))

    indices = [torch.randint(-size, size, (2, 3)) for size in shape[: dim + 1]]
    values = tensor(*data.draw(st.sampled_from([(2, 3), (3,), (1,)])), *shape[dim + 1 :])
    assert_same(Tensor.index_put_, x, indices, values, True)
    # Of two writes to a place, the CPU keeps that which comes later in the values' memory.
    assert_same(Tensor.index_put_, x, indices, values.contiguous())


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [1, 12])
def test_long_runs_of_one_index_are_summed_exactly_and_rounded_once(dtype, columns):
    index, source = skewed(9000, 50), small_integers(9000, columns, dtype=dtype)
    x = small_integers(50, columns, dtype=dtype)
    result = x.to("vulkan").index_add(0, index.to("vulkan"), source.to("vulkan"))
    assert torch.equal(result.cpu(), x.long().index_add(0, index, source.long()).to(dtype))


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_each_reduction_matches_the_cpu_over_long_runs(dtype, reduce, include_self):
    index = skewed(1500, 400)[:, None].expand(-1, 4)
    source = torch.randint(2, (1500, 4)).to(dtype) * 2 - 1
    if dtype.is_floating_point:
        source[700, 1] = torch.nan
    assert_same(
        lambda x, i, s: x.scatter_reduce(0, i, s, reduce, include_self=include_self),
        *(small_integers(400, 4, dtype=dtype), index, source),
        rtol=1e-6 if reduce == "mean" and dtype.is_floating_point else 0,
    )


def test_sums_of_int64_stay_exact_past_what_a_float_holds():
    source = torch.randint(-(2**55), 2**55, (100,))
    assert_same(Tensor.scatter_add, torch.zeros(3).long(), 0, torch.randint(3, (100,)), source)


@pytest.mark.kernel
@pytest.mark.parametrize("places", [40, 3_000_000], ids=["owners", "sorted"])
def test_the_last_of_several_writes_to_a_place_wins(places):
    index = torch.randint(40, (5000,)) * (places // 40)
    result = torch.zeros(places, dtype=torch.int16).to("vulkan")
    result[index.to("vulkan")] = torch.arange(5000, dtype=torch.int16).to("vulkan")
    last = torch.zeros(places).long().scatter_reduce(0, index, torch.arange(5000), "amax")
    assert torch.equal(result.cpu().long(), last)


@pytest.mark.kernel
@pytest.mark.parametrize("by_frequency", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_embeddings_gradient_is_accurate_and_its_bits_repeat(dtype, by_frequency):
    ids, gradient = skewed(6000, 300).view(4, -1), torch.randn(4, 1500, 20).to(dtype)
    first, second = (
        embedding_backward(gradient.to("vulkan"), ids.to("vulkan"), 310, 1, by_frequency).cpu()
        for _ in range(2)
    )
    exact = embedding_backward(gradient.double(), ids, 310, 1, by_frequency)
    bound = 1e-6 * embedding_backward(gradient.double().abs(), ids, 310, 1, by_frequency)
    assert ((first - exact).abs() <= bound + exact.abs() * torch.finfo(dtype).eps / 2).all()
    assert torch.equal(first, second)


@pytest.mark.parametrize("accumulate", [False, True])
def test_one_value_under_a_mask_is_written_without_counting_the_mask(accumulate):
    x, mask, value = small_integers(4, 5, 6), torch.rand(4, 5) < 0.5, torch.tensor(3.0)
    with gpuops.profile() as profile:
        assert_same(lambda x, mask: x.index_put_((mask,), value, accumulate), x, mask)
        assert_same(lambda x, mask, v: x.index_put_((mask,), v, accumulate), x, mask, value)
    assert "scan" not in {kernel.name for kernel in profile.kernels}


def test_assigning_under_a_mask_of_later_dimensions_matches_the_cpu():
    def assign(x, mask, value):
        x[:, mask] = value
        return x

    x, mask = small_integers(4, 5, 6), torch.tensor([True, False, True, True, False])
    assert_same(assign, x, mask, -1.5)
    assert_same(assign, x, mask, small_integers(3, 6))


BAD_WRITES = {
    "scatter": lambda x, i, s: x.scatter_(0, i[:, None].expand(-1, 3), s),
    "scatter_add": lambda x, i, s: x.scatter_add_(0, i[:, None].repeat(1, 3), s),
    "index_copy": lambda x, i, s: x.index_copy_(0, i, s),
    "index_add": lambda x, i, s: x.index_add_(0, i, s),
    "index_fill": lambda x, i, s: x.index_fill_(0, i, 1),
    "index_put": lambda x, i, s: x.index_put_((i,), s),
}


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1])
@pytest.mark.parametrize("op", BAD_WRITES)
def test_an_index_out_of_range_writes_nothing_and_raises_at_the_next_read(op, bad):
    whole = torch.zeros(25, 3).to("vulkan")
    BAD_WRITES[op](whole[10:15], torch.tensor([bad, 2]).to("vulkan"), torch.ones(2, 3).to("vulkan"))
    with pytest.raises(IndexError, match=f"{op}: index {bad} is out of bounds .* size 5"):
        whole.cpu()
    assert torch.equal(whole.cpu(), F.one_hot(torch.tensor([12] * 3), 25).t().float())


def test_a_source_too_short_for_its_mask_raises_at_the_next_read():
    x = torch.zeros(5).to("vulkan")
    x.masked_scatter_(torch.ones(5).bool().to("vulkan"), torch.ones(3).to("vulkan"))
    with pytest.raises(RuntimeError, match="source has fewer elements"):
        x.cpu()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i: x.scatter_(0, i[:, None], x[:1].clone()), "no larger"),
        (lambda x, i: x.index_add_(0, i, x.clone()), "Number of indices"),
        (lambda x, i: x.index_put_((i,), x.clone()), "cannot be broadcast"),
        (lambda x, i: x.index_put_((i,), i), "dtypes match"),
        (lambda x, i: x.index_put_((i,), torch.ones(3)), "same device"),
        (lambda x, i: x.index_copy_(0, i, x[:2]), "single memory location"),
    ],
)
def test_bad_arguments_raise_before_anything_is_written(call, message):
    x = torch.arange(15.0).view(5, 3).to("vulkan")
    with pytest.raises((RuntimeError, IndexError), match=message):
        call(x, torch.tensor([3, 1]).to("vulkan"))
    assert x.cpu().flatten().tolist() == list(range(15))


@pytest.mark.parametrize("value", [torch.tensor(3), torch.tensor([2.5]), torch.tensor(True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("value_device", ["cpu", "vulkan"])
def test_one_value_under_a_mask_is_converted(value, dtype, value_device):
    expected, mask = torch.zeros(3, 2, dtype=dtype), torch.tensor([True, False, True])
    x = expected.to("vulkan")
    x[mask.to("vulkan")] = value.to(value_device)
    expected[mask] = value
    assert torch.equal(x.cpu(), expected)
