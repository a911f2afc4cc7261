"""kv_cache_update against torch's own indexing, bit for bit and with the surroundings checked."""

import pytest
import torch
from int8_reference import check_computed_scales, check_packed
from kv_cache_reference import random_bits, write_token_by_token
from placement import FLOATS, Counted, host, same_bits

import gpuops
from gpuops import kv_cache_update

pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("ignore:.*torch's own copy")]

OTHER_TYPES = [torch.int8, torch.bool, torch.float8_e4m3fn, torch.int64, torch.complex64]


def check(place, base, value, input_pos, *, ring=False, view=lambda t: t, value_view=lambda t: t):
    placed = place(base)
    position = place(input_pos) if isinstance(input_pos, torch.Tensor) else input_pos
    kv_cache_update(view(placed), value_view(place(value)), position, ring=ring)
    expected = base.clone()
    write_token_by_token(view(expected), value_view(value), input_pos, ring)
    assert same_bits(placed, expected)


POSITIONS = {
    "int": 3,
    "up to the end": 7,
    "scalar": torch.tensor(2),
    "scalar skip": torch.tensor(-1),
    "starts": torch.tensor([7, -1, 0]),
    "int32 starts": torch.tensor([1, 2, 3], dtype=torch.int32),
    "tokens": torch.tensor([[11, 0, 5, -1, 2], [-1] * 5, [4, 3, 2, 1, 0]]),
    "strided tokens": torch.arange(15).view(5, 3).t() % 11,
}
any_position = pytest.mark.parametrize("input_pos", POSITIONS.values(), ids=POSITIONS)


def test_each_sequence_gets_its_own_value(place):
    cache = place(torch.zeros(2, 4, 1, 1))
    kv_cache_update(cache, place(torch.tensor([1.0, 2.0]).view(2, 1, 1, 1)), 1)
    assert host(cache).view(2, 4).tolist() == [[0, 1, 0, 0], [0, 2, 0, 0]]


@any_position
@pytest.mark.parametrize("dim", [16, 3], ids=["vectors", "odd"])
@pytest.mark.parametrize("dtype", FLOATS + OTHER_TYPES, ids=str)
def test_types_and_positions(place, dtype, dim, input_pos):
    check(place, random_bits((4, 12, 3, dim), dtype), random_bits((3, 5, 3, dim), dtype), input_pos)


VIEWS = {
    "heads before positions": lambda t: t[: 4 * 12 * 2 * 8].view(4, 2, 12, 8).transpose(1, 2),
    "positions last": lambda t: t[: 4 * 12 * 2 * 8].view(4, 2, 8, 12).permute(0, 3, 1, 2),
    "odd start": lambda t: t[1 : 1 + 4 * 12 * 2 * 8].view(4, 12, 2, 8),
    "inside a larger cache": lambda t: t.view(5, 14, 3, 10)[1:, 1:13, 1:, 1:9],
}


@any_position
@pytest.mark.parametrize("budget", [None, 200], ids=["whole", "chunked"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(place, view, input_pos, budget, tune):
    tune({"submission_bytes": budget})
    base, value = random_bits((5 * 14 * 3 * 10,), torch.half), random_bits((3, 2, 5, 8), torch.half)
    check(place, base, value, input_pos, view=view, value_view=lambda t: t.transpose(1, 2))


def test_expanded_value(place):
    cache, value = torch.randn(3, 9, 4, 8), torch.randn(3, 2, 1, 8)
    check(place, cache, value, 4, value_view=lambda t: t.expand(3, 2, 4, 8))


@pytest.mark.parametrize("length", [1, 4, 6, 15])
@pytest.mark.parametrize(
    "positions",
    [
        lambda n: 4,
        lambda n: 2**40 + 1,
        lambda n: -2,
        lambda n: torch.tensor(11),
        lambda n: torch.tensor([2**40 + 1, -1, -9]),
        lambda n: torch.arange(n) + torch.tensor([[3], [-1], [2**33]]),
    ],
)
def test_ring_wraps_and_the_last_tokens_win(place, positions, length):
    check(
        place, torch.randn(3, 6, 2, 4), torch.randn(3, length, 2, 4), positions(length), ring=True
    )


def test_paged_cache(place):
    slots = torch.randperm(8 * 16)[:50].view(1, 50)
    pages, value = torch.randn(8, 16, 2, 32), torch.randn(1, 50, 2, 32)
    check(place, pages, value, slots, view=lambda t: t.view(1, 8 * 16, 2, 32))


@pytest.mark.parametrize("input_pos", [100, torch.tensor([0, 212])])
def test_prompt_sized_write(place, input_pos):
    cache, value = torch.randn(2, 512, 4, 64), torch.randn(2, 300, 4, 64)
    check(place, cache.bfloat16(), value.bfloat16(), input_pos)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_nothing_to_write(place, shape):
    cache = torch.randn(2, 5, *shape[2:])
    check(place, cache, torch.empty(shape), 1)
    check(place, cache, torch.empty(shape), torch.zeros(shape[:2], dtype=torch.long) - 1)


@any_position
def test_lists_share_one_submission(place, input_pos):
    both, values = torch.randn(3, 12, 2, 2, 8), [torch.randn(3, 5, 2, 8) for _ in range(2)]
    placed, placed_values = place(both), [place(value) for value in values]
    position = input_pos.to(place.device) if isinstance(input_pos, torch.Tensor) else input_pos
    with Counted() as grown:
        kv_cache_update(list(placed.unbind(2)), placed_values, position)
    assert grown["submissions"] == (0 if place.device == "cuda" and not place.in_place else 1)
    for cache, value in zip(both.unbind(2), values, strict=True):
        write_token_by_token(cache, value, input_pos, ring=False)
    assert same_bits(placed, both)


def test_plain_value_into_a_placed_cache(place):
    cache, value = place(torch.zeros(1, 4, 2, 8)), torch.randn(1, 2, 2, 8)
    kv_cache_update(cache, value.to(place.device), 2)
    assert same_bits(cache[:, 2:], value)


@pytest.mark.parametrize("input_pos", [5, torch.tensor([5, 4000])])
def test_cost_follows_the_value(place, input_pos):
    cache, value = place(torch.zeros(2, 4096, 4, 64)), place(torch.randn(2, 1, 4, 64))
    position = place(input_pos) if isinstance(input_pos, torch.Tensor) else input_pos
    with Counted() as grown, gpuops.profile() as profile:
        kv_cache_update(cache, value, position)
    assert grown["bytes_staged"] <= 3 * value.nbytes
    assert sum(kernel.threads * kernel.groups for kernel in profile.kernels) <= value.numel()


def test_version_is_bumped(place):
    caches = [place(torch.zeros(1, 4, 1, 4)) for _ in range(2)]
    before = [cache._version for cache in caches]
    kv_cache_update(caches, [place(torch.ones(1, 1, 1, 4))] * 2, 0)
    assert all(cache._version > old for cache, old in zip(caches, before, strict=True))


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (5, torch.half), (300, None)])
@pytest.mark.parametrize(
    "input_pos", [5, torch.tensor([[4, -1, 0], [1, 2, 9]])], ids=["int", "each"]
)
def test_an_int8_cache_stores_codes_and_scales(place, dim, dtype, input_pos):
    value = (torch.randn(2, 3, 2, dim) * torch.tensor([[1e-2], [30]])).to(dtype)
    expected = [random_bits((3, 6, 2, dim), torch.int8), torch.rand(3, 6, 2)]
    cache, scales = (place(t) for t in expected)
    position = place(input_pos) if isinstance(input_pos, torch.Tensor) else input_pos
    arguments = [cache], [place(value)], position
    with Counted() as counted:
        kv_cache_update(*arguments, ring=True, scales=[scales])
    assert counted["submissions"] == 1 and scales._version == cache._version == 1

    packed = gpuops.quantize_pack_int8(value, symmetric=True)
    check_computed_scales(packed, value, symmetric=True)
    stored = check_packed(packed, value).reshape(value.shape), packed.scale.view(2, 3, 2)
    for whole, part in zip(expected, stored, strict=True):
        write_token_by_token(whole, part, input_pos, ring=True)
    assert same_bits(cache, expected[0]) and same_bits(scales, expected[1])


def test_an_int8_cache_keeps_zeros_and_shows_nan(place):
    value = torch.tensor([[0.0, 0], [1, torch.nan], [-254, 2]]).view(1, 1, 3, 2)
    cache, scales = place(torch.ones(1, 1, 3, 2, dtype=torch.int8)), place(torch.ones(1, 1, 3))
    kv_cache_update(cache, place(value), 0, scales=scales)
    assert host(cache).flatten().tolist() == [0, 0, 0, 0, -127, 1]
    expected = torch.tensor([0, torch.nan, 2])
    torch.testing.assert_close(host(scales).flatten(), expected, equal_nan=True)
