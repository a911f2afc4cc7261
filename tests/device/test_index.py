"""Ops that read at indices or rearrange elements."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from same_as_cpu import ONE_OF_EACH_SIZE, assert_same, laid_out, shapes, small_integers
from strategies import fuzzed

import gpuops

dtypes = st.sampled_from(ONE_OF_EACH_SIZE)


def dispatches(call):
    with gpuops.profile() as profile:
        call()
    return [kernel.name for kernel in profile.kernels]


@pytest.mark.kernel
@fuzzed
@given(st.data(), shapes(6, 4), dtypes)
def test_rearranging_matches_the_cpu_in_any_layout(data, shape, dtype):
    x = laid_out(data.draw, small_integers(*shape, dtype=dtype, most=100))
    dim = data.draw(st.integers(0, len(shape) - 1))
    lengths = data.draw(st.lists(st.integers(0, 9), max_size=4))
    others = [
        laid_out(data.draw, small_integers(*shape[:dim], n, *shape[dim + 1 :], dtype=dtype))
        for n in lengths
    ]
    assert_same(torch.cat, [x, *others], dim)
    assert_same(torch.flip, x, list({dim, 0}))
    assert_same(torch.roll, x, 3, dim)
    if len(shape) > 1:
        diagonal = data.draw(st.integers(-5, 5))
        assert_same(torch.tril, x, diagonal)
        assert_same(torch.Tensor.triu_, x, diagonal)


@pytest.mark.kernel
@fuzzed
@given(st.data(), shapes(6, 4), dtypes)
def test_gathering_matches_the_cpu_in_any_layout(data, shape, dtype):
    x = laid_out(data.draw, small_integers(*shape, dtype=dtype, most=100))
    dim = data.draw(st.integers(0, len(shape) - 1))
    assert_same(torch.gather, x, dim, laid_out(data.draw, torch.randint(shape[dim], shape)))
    assert_same(torch.index_select, x, dim, torch.randint(shape[dim], (14,)).int()[::2])
    assert_same(torch.take, x, torch.randint(-x.numel(), x.numel(), (2, 3)))
    assert_same(torch.masked_select, x, torch.rand(shape[dim:]) < 0.5)
    index_shapes = st.sampled_from([None, (3,), (2, 1), (2, 3)])
    indices = [
        torch.randint(-size, size, own) if (own := data.draw(index_shapes)) else slice(None)
        for size in shape
    ]
    assert_same(lambda x, indices: x[tuple(indices)], x, indices)


@pytest.mark.parametrize("dtype", [*ONE_OF_EACH_SIZE, torch.float64, torch.complex64], ids=str)
def test_rows_move_whole_at_every_alignment(dtype):
    for width in (1, 2, 6, 12, 16, 48):
        for start in (0, 1, 2, 8):
            table = small_integers(9, 64, dtype=dtype, most=100)[:, start : start + width]
            assert_same(F.embedding, torch.randint(9, (2, 5)), table)
            assert_same(torch.cat, [table, table[:, : width // 2]], 1)


def test_masks_and_indices_may_lie_on_the_cpu():
    x, mask, index = torch.randn(4, 5, 6), torch.rand(4, 5) < 0.5, torch.tensor([[5], [-1]])
    assert_same(lambda x: x[mask], x)
    assert_same(lambda x: x[mask, index], x)
    assert_same(lambda x, mask: x[mask, index], x, mask)
    with pytest.raises(RuntimeError, match="either on cpu or on the same device"):
        x[mask.to("vulkan")]


def test_cat_promotes_skips_placeholders_and_keeps_a_shared_memory_format():
    parts = [small_integers(2, 3, 4, 5, dtype=d) for d in (torch.int8, torch.half, torch.bool)]
    assert_same(torch.cat, [torch.empty(0), *parts], -3)
    images = [part.to("vulkan", memory_format=torch.channels_last) for part in parts]
    assert torch.cat(images, 1).is_contiguous(memory_format=torch.channels_last)
    assert torch.cat([images[0], images[1].contiguous()], 1).is_contiguous()


def test_the_calls_of_a_decoding_step_are_one_dispatch_each():
    q = torch.randn(2, 3, 4, 16).to("vulkan").transpose(1, 2)
    cache, table = torch.randn(2, 4, 9, 16).to("vulkan"), torch.randn(9, 8).to("vulkan")
    ids = torch.tensor([[3]]).to("vulkan")
    assert dispatches(lambda: torch.cat([q[..., 8:], q[..., :8]], -1)) == ["index_splice"]
    assert dispatches(lambda: torch.cat([cache, q], -2)) == ["index_splice"]
    assert dispatches(lambda: F.embedding(ids, table)) == ["index_move"]
    assert dispatches(lambda: cache.index_copy_(2, ids[0], q[:, :, :1])) == ["index_move"]
    assert dispatches(lambda: torch.isin(ids, ids[0])) == ["sort_search"]


def test_work_that_is_cut_into_many_submissions_gives_the_same(tune):
    tune({"submission_flops": 1 << 19, "max_groups_per_axis": 3})
    x, index = small_integers(7, 300, 9, most=100), torch.randint(300, (7, 700, 9))
    assert_same(torch.gather, x, 1, index)
    assert_same(torch.cat, [x, x[:, :5]], 1)
    assert_same(lambda x, index: x.scatter_add(1, index, index.float()), x, index)
    assert_same(lambda x, index: x.scatter(1, index, index.float().cumsum(1)), x, index)
    assert_same(lambda x: x.flatten().sort(stable=True), x)


BAD_READS = {
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i, i.clamp(0, 0)],
    "take": lambda x, i: x[:, 0].take(i),
}


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("op", BAD_READS)
def test_an_index_out_of_range_raises_at_the_next_read(op, bad):
    x = torch.ones(5, 3).to("vulkan")
    result = BAD_READS[op](x, torch.tensor([1, bad]).to("vulkan"))
    with pytest.raises(IndexError, match=f"{op}.*: index {bad} is out of bounds .* size 5"):
        result.cpu()
    assert x.cpu().eq(1).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, i: x[:0].index_select(0, i), IndexError, "dimension with size 0"),
        (lambda x, i: x.index_select(0, x[0]), RuntimeError, "int32 or int64"),
        (lambda x, i: x.gather(0, i), RuntimeError, "same number of dimensions"),
        (lambda x, i: x.gather(0, i.repeat(1, 2)), RuntimeError, "no larger than self"),
        (lambda x, i: x[i, i.repeat(2)], IndexError, "could not be broadcast"),
        (lambda x, i: x[i.bool()], IndexError, "shape of the mask"),
        (lambda x, i: x[x], IndexError, "must be long, int, byte or bool"),
        (lambda x, i: torch.cat([x, x.t()]), RuntimeError, "Sizes of tensors must match"),
        (lambda x, i: torch.cat([x, x.cpu()]), RuntimeError, "same device"),
    ],
)
def test_bad_shapes_and_dtypes_raise_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(5, 3).to("vulkan"), torch.tensor([0, 1]).to("vulkan"))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: F.pad(x, (2, -1, 1, 0), value=3),
        lambda x: torch.stack([x, x], 1),
        lambda x: x.repeat(2, 1, 3),
        lambda x: x.unfold(1, 3, 2),
        lambda x: x[1:, ::2],
        lambda x: x[2],
        lambda x: x.diagonal(1),
        lambda x: x * F.one_hot(x[:, 0].long().abs(), 7),
    ],
)
def test_torchs_composites_and_their_gradients_need_no_fallback(view):
    def with_gradient(x):
        y = view(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    assert_same(with_gradient, small_integers(5, 7))
