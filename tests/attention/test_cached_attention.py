"""cached_attention, on each kernel that the device can run."""

import pytest
import torch
from attention_reference import assert_attention, attention_reference
from placement import FLOATS, Counted, host, same_bits

import gpuops
from gpuops import cached_attention

pytestmark = pytest.mark.filterwarnings("ignore:.*torch's own copy")

FEATURES = gpuops.current_device().features
# The feature that each needs, and the overrides that choose it where it applies.
KERNELS = {
    "attention_decode": (None, 0, 1000),
    "attention_tiles": (None, 0, 1),
    "attention_decode_khr": ("cooperative_matrix", 1, 1000),
    "attention_tiles_khr": ("cooperative_matrix", 1, 1),
    "attention_tiles_khr_nv2": ("cooperative_matrix2", 2, 1),
}


@pytest.fixture(params=[name for name, (need, *_) in KERNELS.items() if need in (None, *FEATURES)])
def kernel(request, tune):
    _, extensions, least_tokens = KERNELS[request.param]
    tune({"attention.extensions": extensions, "attention.least_tokens": least_tokens})
    return request.param


def problem(batch, length, capacity, heads=(4, 2), dims=(32, 32), dtype=torch.float32):
    """A query with scores wide enough to matter, and the keys and values of every position."""
    query = 2 * torch.randn(batch, length, heads[0], dims[0])
    k, v = (torch.randn(batch, capacity, heads[1], dim).to(dtype) for dim in dims)
    return query.to(dtype), k, v


def with_nan_outside(cache, firsts, ends):
    positions = torch.arange(cache.shape[1])
    outside = (positions < firsts[:, None]) | (positions >= ends[:, None])
    return cache.masked_fill(outside[..., None, None], torch.nan)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_decoding_reads_only_each_sequence_own_range(place, kernel, dtype):
    query, k, v = problem(4, 1, 300, (8, 2), (64, 64), dtype)
    starts, firsts = torch.tensor([299, 0, 130, 7]), torch.tensor([0, 0, 41, 9])
    caches = [place(with_nan_outside(t, firsts, starts + 1)) for t in (k, v)]
    result = cached_attention(place(query), *caches, place(starts), first_pos=place(firsts.int()))
    expected = attention_reference(query, k, v, starts, first_pos=firsts)
    assert_attention(result, expected, "khr" in kernel)
    assert gpuops.is_resident(result) == place.resident and not host(result[3]).any()


@pytest.mark.parametrize(
    ("heads", "dims"),
    [
        ((1, 1), (1, 3)),
        ((7, 1), (80, 80)),
        ((6, 2), (96, 40)),
        ((16, 1), (256, 256)),
        ((8, 2), (512, 512)),
        ((4, 1), (512, 64)),
    ],
    ids=str,
)
def test_head_counts_and_sizes(kernel, heads, dims):
    query, k, v = problem(2, 5, 70, heads, dims, torch.half)
    result = cached_attention(query, k, v, 62)
    assert_attention(result, attention_reference(query, k, v, 62), "khr" in kernel)


@pytest.mark.kernel
def test_a_head_that_does_not_fit_few_registers(tune):
    tune({"attention.extensions": 0})
    test_head_counts_and_sizes("attention_decode", (4, 2), (300, 380))


@pytest.mark.kernel
def test_a_prompt_takes_the_kernel_that_is_allowed(kernel):
    query, k, v = problem(2, 150, 290, dtype=torch.half)
    starts, firsts = torch.tensor([0, 131]), torch.tensor([37, 2])
    caches = [with_nan_outside(t, firsts, starts + 150) for t in (k, v)]
    with gpuops.profile() as profile:
        result = cached_attention(query, *caches, starts, first_pos=firsts)
    assert kernel in [k.name.removesuffix("_float16") for k in profile.kernels]
    expected = attention_reference(query, k, v, starts, first_pos=firsts)
    assert_attention(result, expected, "khr" in kernel)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("options", [{"window": 1}, {"window": 270, "softcap": 3.0, "scale": 0.3}])
def test_windows_and_soft_caps(kernel, dtype, options):
    query, k, v = problem(1, 140, 400, dtype=dtype)
    result = cached_attention(query, k, v, 250, **options)
    expected = attention_reference(query, k, v, 250, **options)
    assert_attention(result, expected, "khr" in kernel)


@pytest.mark.kernel
@pytest.mark.parametrize("length", [1, 40])
def test_a_key_mask_hides_positions_up_to_its_end(place, kernel, length):
    query, k, v = problem(3, length, 200, dtype=torch.half)
    starts, firsts, mask = (
        torch.tensor([150, 60, 0]),
        torch.tensor([5, 0, 0]),
        torch.rand(3, 90) < 0.5,
    )
    mask[2, :3] = False  # so these tokens see nothing
    options = {"first_pos": firsts, "key_mask": mask}
    placed = {name: place(tensor) for name, tensor in options.items()}
    result = cached_attention(*map(place, (query, k, v, starts)), **placed)
    assert_attention(result, attention_reference(query, k, v, starts, **options), "khr" in kernel)


@pytest.mark.kernel
@pytest.mark.parametrize(("length", "capacity"), [(1, 90), (1, 2000), (40, 90)])
def test_sinks_take_a_share_of_each_softmax(place, kernel, length, capacity):
    query, k, v = problem(3, length, capacity, dtype=torch.half)
    starts, firsts = torch.tensor([capacity - length, 20, 0]), torch.tensor([0, 5, 3])
    options = {"first_pos": firsts, "sinks": torch.tensor([-torch.inf, 2.0, 9.0, 300.0])}
    placed = {name: place(tensor) for name, tensor in options.items()}
    result = cached_attention(*map(place, (query, k, v, starts)), **placed)
    expected = [each.nan_to_num() for each in attention_reference(query, k, v, starts, **options)]
    assert_attention(result, expected, "khr" in kernel)


def test_a_key_mask_counts_a_rings_positions_and_not_its_slots(kernel):
    query, k, v = problem(2, 3, 100, dtype=torch.half)
    options = {"window": 20, "key_mask": (torch.rand(100, 2) < 0.6).t()}
    rings = [t[:, 76:].roll(76 % 24, 1) for t in (k, v)]
    result = cached_attention(query, *rings, 97, ring=True, **options)
    assert_attention(result, attention_reference(query, k, v, 97, **options), "khr" in kernel)


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_later_token_cannot_spoil_an_earlier_one(kernel, special):
    query, k, v = problem(2, 40, 40, dtype=torch.half)
    expected = attention_reference(query[:, :25], k, v, 0)
    v[0, 25, :, 3], k[1, 25] = special, torch.nan
    result = cached_attention(query, k, v, 0)
    assert_attention(result[:, :25], expected, "khr" in kernel)
    assert not result[:, 25:, :, 3].isfinite().any()


def test_scores_far_apart_and_far_from_zero(kernel):
    query, k, v = problem(1, 3, 200, dtype=torch.half)
    query = torch.zeros_like(query).index_fill(3, torch.tensor(0), 8)
    k[..., 0] = torch.stack([torch.arange(200) * 4 - 100, -20 - torch.arange(200) % 3], 1)
    result = cached_attention(query, k, v, 197, scale=0.125)
    assert_attention(result, attention_reference(query, k, v, 197, scale=0.125), 1)


@pytest.mark.kernel
@pytest.mark.parametrize("splits", [2, 37])
def test_a_long_cache_split_across_workgroups(kernel, tune, splits):
    tune({"attention.splits": splits, "attention.least_tokens": 3})
    query, k, v = problem(3, 2, 1000, dtype=torch.half)
    starts = torch.tensor([998, 3, -1])
    with gpuops.profile() as profile:
        result = cached_attention(query, k, v, starts)
    assert sum(k.name.startswith("attention_decode") for k in profile.kernels) == 2
    assert_attention(result, attention_reference(query, k, v, starts), "khr" in kernel)


def test_writing_and_attending_share_a_submission(place):
    query, k, v = problem(2, 9, 9)
    caches = [gpuops.resident(torch.full((3, 12, 2, 32), torch.nan).to(place.device)) for _ in "kv"]
    for piece in (slice(0, 7), slice(7, 8), slice(8, 9)):
        q, key, value = (place(t[:, piece]) for t in (query, k, v))
        with Counted() as counted:
            result = cached_attention(q, *caches, piece.start, key=key, value=value)
        assert counted["submissions"] == 1
        assert_attention(result, attention_reference(query[:, piece], k, v, piece.start))
    assert same_bits(caches[0][:2, :9], k) and same_bits(caches[1][:2, :9], v)
    assert caches[0]._version == 3 and host(caches[1][2]).isnan().all()


@pytest.mark.parametrize("by_tensor", [False, True])
def test_a_ring_over_several_laps(place, kernel, by_tensor):
    query, k, v = problem(2, 90, 90, dtype=torch.half)
    caches = [place(torch.full((2, 29, 2, 32), torch.nan).half()) for _ in "kv"]
    start = 0
    for length in [20, 1, 17, 20, 1, 11, 20]:
        piece = slice(start, start + length)
        q, key, value = (place(t[:, piece]) for t in (query, k, v))
        position = place(torch.tensor(start)) if by_tensor else start
        result = cached_attention(q, *caches, position, key=key, value=value, window=10, ring=True)
        expected = attention_reference(query[:, piece], k, v, start, window=10)
        assert_attention(result, expected, "khr" in kernel)
        start += length


def test_a_ring_past_32_bits():
    query, k, v = problem(1, 2, 8)
    result = cached_attention(query, k, v, 2**40 + 1, window=6, ring=True, first_pos=2**40 - 3)
    expected = attention_reference(query, k.roll(3, 1), v.roll(3, 1), 4, window=6)
    assert_attention(result, expected)


LAYOUTS = {
    "heads first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "positions last": lambda t: t.transpose(1, 3).contiguous().transpose(1, 3),
    "odd offset": lambda t: torch.cat([t[..., :1], t], -1)[..., 1:],
    "shared prefix": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(place, kernel, layout):
    query, k, v = (layout(place(t)) for t in problem(2, 3, 50, dtype=torch.half))
    expected = attention_reference(host(query), host(k), host(v), 40)
    assert_attention(cached_attention(query, k, v, 40), expected, "khr" in kernel)


def test_a_cache_narrower_than_the_query():
    query, k, v = problem(2, 40, 50)
    k, v = k.bfloat16(), v.bfloat16()
    assert_attention(cached_attention(query, k, v, 4), attention_reference(query, k, v, 4))


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [((64, 48), torch.half), ((80, 32), torch.bfloat16), ((20, 7), torch.float32)],
)
def test_int8_caches_are_read_as_stored(place, kernel, dims, dtype):
    query, k, v = problem(2, 36, 36, dims=dims, dtype=dtype)
    caches = [place(torch.zeros(2, 40, 2, dim, dtype=torch.int8)) for dim in dims]
    scales = {name: place(torch.full((2, 40, 2), torch.nan)) for name in ("k_scales", "v_scales")}
    pieces = []
    for piece in (slice(0, 35), slice(35, 36)):
        q, key, value = (place(t[:, piece]) for t in (query, k, v))
        with gpuops.profile() as profile:
            result = cached_attention(q, *caches, piece.start, key=key, value=value, **scales)
        pieces.append(host(result))
    result = torch.cat(pieces, 1)
    stored = [host(c) * host(s)[..., None] for c, s in zip(caches, scales.values(), strict=True)]
    matrices = "khr" in kernel and dtype != torch.float32
    if any(k.name.startswith("attention_tiles_khr") for k in profile.kernels):
        stored = [t.to(dtype) for t in stored]
    assert_attention(result, attention_reference(query, *stored, 0), matrices)
    exact = attention_reference(query, k, v, 0)[0]
    assert (result - exact).norm() < 0.02 * exact.norm()


def test_an_int8_cache_far_outside_float16(kernel):
    query, k, v = problem(1, 1, 100, dtype=torch.bfloat16)
    query, k, v = query * 2.0**40, k * 2.0**-40, v * torch.logspace(7, 12, 100)[:, None, None]
    codes = [torch.zeros(k.shape, dtype=torch.int8) for _ in "kv"]
    scales = [torch.zeros(k.shape[:3]) for _ in "kv"]
    gpuops.kv_cache_update(codes, [k, v], 0, scales=scales)
    result = cached_attention(query, *codes, 99, k_scales=scales[0], v_scales=scales[1])
    exact, _ = attention_reference(query, k, v, 99)
    assert (result - exact).norm() < 0.02 * exact.norm()


def test_work_split_into_submissions(place, kernel, tune):
    query, k, v = problem(3, 40, 60, dtype=torch.half)
    tune({"submission_bytes": 18_000, "attention.gather_bytes": 1, "max_groups_per_axis": 3})
    starts = torch.tensor([20, -1, 3])
    with Counted() as counted:
        result = cached_attention(place(query), place(k), place(v), place(starts), window=30)
    assert counted["submissions"] > 2
    expected = attention_reference(query, k, v, starts, window=30)
    assert_attention(result, expected, "khr" in kernel)


def test_only_the_filled_part_of_a_plain_cache_is_staged(device):
    query, k, v = (t.to(device) for t in problem(2, 1, 20_000))
    with Counted() as counted:
        cached_attention(query, k, v, torch.tensor([9, 30], device=device))
    assert counted["bytes_staged"] < k.nbytes / 100


def test_empty_queries(place):
    for batch, length, heads in [(0, 1, 2), (2, 0, 2), (2, 1, 0)]:
        cache = place(torch.ones(2, 4, 2, 8))
        result = cached_attention(place(torch.ones(batch, length, heads, 8)), cache, cache, 0)
        assert result.shape == (batch, length, heads, 8)


def test_reading_leaves_the_version_alone():
    with torch.inference_mode():
        frozen = torch.ones(1, 4, 1, 8)
    cache = torch.ones(1, 4, 1, 8)
    assert (cached_attention(torch.ones(1, 1, 1, 8), frozen, cache, 3) == 1).all()
    assert cache._version == 0


def in_pages(tensors, size, ends):
    """In shuffled blocks, between blocks of NaN. Pages past a sequence's end name no block."""
    batch, pages = len(ends), tensors[0].shape[1] // size
    table = torch.randperm(2 * batch * pages)[: batch * pages].view(batch, pages)
    caches = [t.new_full((2 * batch * pages, size, *t.shape[2:]), torch.nan) for t in tensors]
    for cache, tensor in zip(caches, tensors, strict=True):
        cache[table] = with_nan_outside(tensor, ends * 0, ends).unflatten(1, (pages, size))
    return caches, table.masked_fill(torch.arange(pages) * size >= ends[:, None], -1)


@pytest.mark.kernel
@pytest.mark.parametrize(("length", "size"), [(1, 16), (1, 7), (3, 1), (40, 48)])
def test_pages_are_read_through_the_table(place, kernel, length, size):
    query, k, v = problem(4, length, 336, (8, 2), (64, 32), torch.half)
    starts = torch.tensor([336 - length, 0, -1, 130])
    caches, table = in_pages([k, v], size, starts + length)
    options = {"window": 200, "sinks": torch.randn(8), "first_pos": torch.tensor([0, 0, 0, 21])}
    placed = {n: place(t) if torch.is_tensor(t) else t for n, t in options.items()}
    table = place(table.int() if size == 16 else table.t().contiguous().t())
    result = cached_attention(*map(place, (query, *caches, starts)), block_table=table, **placed)
    assert_attention(result, attention_reference(query, k, v, starts, **options), "khr" in kernel)


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize("layout", ["heads first", "odd offset"])
def test_pages_are_written_through_the_table(place, ring, layout):
    query, k, v = problem(3, 60, 60)
    table = torch.randperm(40)[: 3 * (5 if ring else 12)].view(3, -1)
    caches = [LAYOUTS[layout](place(torch.zeros(40, 5, 2, 32))) for _ in "kv"]
    options = {"block_table": place(table), "window": 8, "ring": ring}
    for piece in (slice(0, 17), slice(17, 18), slice(18, 34), slice(34, 51), slice(51, 60)):
        q, key, value = (place(t[:, piece]) for t in (query, k, v))
        starts = torch.tensor([piece.start, -1, piece.start])
        result = cached_attention(q, *caches, place(starts), key=key, value=value, **options)
        assert_attention(result, attention_reference(query[:, piece], k, v, starts, window=8))
    expected = torch.zeros(40, 5, 2, 32)
    kept = v[::2, -25:].roll(60 % 25, 1) if ring else v[::2]
    expected[table[::2]] = kept.unflatten(1, (-1, 5))
    assert same_bits(caches[1], expected)


def test_int8_pages_give_what_an_int8_cache_does(place, tune):
    tune({"submission_bytes": 18_000})
    query, k, v = map(place, problem(3, 36, 36))
    results = []
    for outer, table in ((3, 40), None), ((15, 8), place(torch.randperm(15).view(3, 5))):
        codes = [place(torch.zeros(*outer, 2, 32, dtype=torch.int8)) for _ in "kv"]
        options = {name: place(torch.zeros(*outer, 2)) for name in ("k_scales", "v_scales")}
        start = place(torch.tensor(0))
        results += [
            cached_attention(query, *codes, start, key=k, value=v, block_table=table, **options)
        ]
    assert same_bits(*results)


@pytest.mark.parametrize("block", [-1, 4, 2**32 + 1])
def test_a_bad_block_raises_and_is_not_written(place, kernel, block):
    query, k, v = map(place, problem(1, 4, 4, dtype=torch.half))
    caches = [place(torch.zeros(4, 8, 2, 32).half()) for _ in "kv"]
    start, table = place(torch.tensor([8])), place(torch.tensor([[2, block, 1]]))
    for fresh in {}, {"key": k, "value": v}:
        with pytest.raises(IndexError, match=r"cached_attention.*block_table.*4 blocks"):
            cached_attention(query, *caches, start, block_table=table, **fresh)
            gpuops.synchronize()
    assert not host(caches[0]).any()


@pytest.mark.parametrize(("blocks", "size", "pages"), [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_pages_without_room_serve_only_skipped_sequences(place, blocks, size, pages):
    query, k, v = map(place, problem(2, 1, 1))
    caches = [place(torch.zeros(blocks, size, 2, 32)) for _ in "kv"]
    options = {"block_table": place(torch.zeros(2, pages).int()), "key": k, "value": v}
    assert not host(cached_attention(query, *caches, place(torch.tensor(-1)), **options)).any()
    with pytest.raises(IndexError, match=r"cached_attention.*0 positions"):
        cached_attention(query, *caches, place(torch.tensor(0)), **options)
        gpuops.synchronize()
    gpuops.synchronize()  # one bad call raises once


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


BAD_CASES = {
    "type": ({"query": ones(2, 2, 4, 8, dtype=torch.double)}, "query to be float32.*got float64"),
    "head size": ({"query": ones(2, 2, 4, 6)}, r"query to have shape \[2, 2, 4, 8\]"),
    "heads": ({"query": ones(2, 2, 3, 8)}, "multiple of the cache's 2 heads, got 3"),
    "large head": ({"v_cache": ones(2, 6, 2, 513)}, "head size from 1 to 512, got 513"),
    "sinks": ({"sinks": ones(3)}, "sinks to have shape"),
    "key alone": ({"value": None}, "both key and value or neither"),
    "key type": ({"key": ones(2, 2, 2, 8).half()}, "key to be float32, got float16"),
    "key length": ({"key": ones(2, 1, 2, 8)}, r"key to have shape \[2, 2, 2, 8\]"),
    "no scales": ({"v_cache": ones(2, 6, 2, 8, dtype=torch.int8)}, "or int8 with v_scales"),
    "stray scales": ({"k_scales": ones(2, 6, 2)}, "k_cache to be int8 with k_scales"),
    "full": ({"input_pos": 5}, "room for 2 token.*6 positions, got 5"),
    "negative": ({"input_pos": -1}, "got -1"),
    "full by tensor": ({"input_pos": torch.tensor([0, 5])}, "got 5"),
    "position shape": ({"input_pos": ones(2, 2).long()}, r"input_pos to have shape \[\] or"),
    "first": ({"first_pos": -3}, "first_pos of 0 or more, got -3"),
    "table by int": (
        {"block_table": ones(2, 1).int()},
        "input_pos to be a tensor with block_table",
    ),
    "table type": ({"block_table": ones(2, 1)}, "block_table to be int64 or int32"),
    "table shape": ({"block_table": ones(3, 1).int()}, r"block_table to have shape \[2, 1\]"),
    "window": ({"window": 0}, "window of at least 1, got 0"),
    "ring": ({"ring": True}, "a window with ring=True"),
    "small ring": ({"ring": True, "window": 6}, r"at least window \+ seq - 1"),
    "soft cap": ({"softcap": 0.0}, "softcap"),
    "scale": ({"scale": float("inf")}, "finite scale"),
    "gradient": ({"query": ones(2, 2, 4, 8).requires_grad_()}, "query requires grad"),
}


@pytest.mark.parametrize(("changes", "message"), BAD_CASES.values(), ids=BAD_CASES)
def test_bad_input_is_refused_before_the_write(changes, message):
    k_cache, fresh = torch.zeros(2, 6, 2, 8), ones(2, 2, 2, 8)
    arguments = {"query": ones(2, 2, 4, 8), "k_cache": k_cache, "v_cache": k_cache.clone()}
    arguments |= {"input_pos": 0, "key": fresh, "value": fresh} | changes
    with pytest.raises((RuntimeError, IndexError), match=f"cached_attention.*{message}"):
        cached_attention(**arguments)
    assert not k_cache.any()
