"""Every op on drawn shapes, layouts, types, options and special values, against float64."""

import ctypes
import math

import pytest
import torch
from attention_reference import assert_attention, attention_reference
from hypothesis import given
from hypothesis import strategies as st
from int8_reference import assert_linear, check_computed_scales, check_packed, codes_of
from kv_cache_reference import random_bits, write_token_by_token
from linear_reference import assert_gradients, head, linear_reference
from loss_reference import EVERYTHING, assert_gradient, assert_loss, problem, reference
from placement import FLOATS, host, same_bits
from strategies import (
    float_types,
    fuzzed,
    index_types,
    laid_out,
    seed_torch,
    sizes,
    specializing,
    sprinkle,
)

import gpuops
from gpuops import _C

pytestmark = pytest.mark.filterwarnings("ignore:.*torch's own copy")

NOT_FINITE = [math.nan, math.inf, -math.inf]
few_floats = specializing([torch.float32, torch.bfloat16], float_types)
leading_shapes = st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple)
reductions = st.sampled_from(["mean", "sum", "none"])
loss_options = specializing(
    [{}, EVERYTHING],
    st.fixed_dictionaries({}, optional={name: st.just(x) for name, x in EVERYTHING.items()}),
)


@pytest.fixture(autouse=True)
def guarded_results(tune):
    """No caller can lay out a result, so the runtime guards the blocks that kernels write."""
    tune({"guard_blocks": 1})


@pytest.mark.parametrize("offset", [-1, 10, 500])
def test_the_guards_notice_a_stray_write(offset):
    result = gpuops.resident(torch.zeros(10, dtype=torch.uint8))
    ctypes.memset(result.data_ptr() + offset, 0, 1)
    del result
    assert _C.take_validation_messages() == ["something wrote outside a block of 10 bytes"]


@fuzzed
@given(st.data())
def test_cross_entropy(place, data):
    draw = data.draw
    seed_torch(draw)
    rows, classes = draw(leading_shapes), draw(sizes(3000, 1))
    options = draw(loss_options) | {"reduction": draw(reductions)}
    capped = "softcap" in options
    dtype = draw(specializing([torch.bfloat16 if capped else torch.float32], float_types))
    values, target = problem((*rows, classes), dtype)
    # Under a soft cap, a masked class that makes the loss infinite has no defined gradient.
    sprinkle(draw, values, [math.nan, 0.0, -60.0, 1e-40] + [-math.inf] * (not capped))
    weighted = draw(specializing([capped], st.booleans()))
    weight = torch.rand(classes) + 0.5 if weighted else None
    expected = reference(values, target, weight, **options)

    logits = laid_out(draw, place, values)
    target = laid_out(draw, place, target.to(draw(index_types))).tensor
    weight = laid_out(draw, place, weight).tensor if weighted else None
    leaf = logits.tensor.detach().requires_grad_()

    loss = gpuops.fused_cross_entropy(leaf, target, weight, **options)
    assert_loss(loss, expected)
    assert_gradient(torch.autograd.grad(loss.sum(), leaf)[0], expected)
    assert same_bits(logits.tensor, values)
    assert_loss(gpuops.fused_cross_entropy_(logits.tensor, target, weight, **options), expected)
    assert_gradient(logits.tensor, expected)
    logits.assert_guards()


@fuzzed
@given(st.data())
def test_linear_cross_entropy(place, data):
    draw = data.draw
    seed_torch(draw)
    dtype = draw(specializing([torch.float32], float_types))
    given = head(draw(leading_shapes), draw(sizes(40, 1)), draw(sizes(300, 1)), dtype)
    options = draw(loss_options) | {"reduction": draw(reductions)}
    expected, exact, terms = linear_reference(given, **options)
    given.input[given.target == -100] = draw(st.sampled_from([0.0, *NOT_FINITE]))

    laid = [laid_out(draw, place, tensor) for tensor in given.tensors]
    x, w, b = leaves = [each.tensor.detach().requires_grad_() for each in laid]
    target = laid_out(draw, place, given.target.to(draw(index_types))).tensor
    chunk_rows = draw(st.none() | st.integers(7, 40))
    loss = gpuops.linear_cross_entropy(
        x, w, target, linear_bias=b, chunk_rows=chunk_rows, **options
    )
    assert_loss(loss, expected)
    assert_gradients(torch.autograd.grad(loss.sum(), leaves), exact, terms, dtype)
    for each in laid:
        each.assert_guards()


def draw_positions(draw, batch, length, capacity, ring):
    """An int, or a tensor of any of the three shapes, in which no two tokens share a slot."""
    starts = st.integers(0, 3 * capacity if ring else capacity - length)
    form = draw(st.sampled_from(["int", "scalar", "starts", "tokens"][: 3 + (length <= capacity)]))
    if form == "int":
        return draw(starts)
    if form == "tokens":
        slots = torch.rand(batch, capacity).argsort(1)[:, :length].clone()
        return sprinkle(draw, slots.contiguous() + ring * capacity, [-1])
    chosen = torch.tensor([draw(starts | st.just(-1)) for _ in range(batch + 1)])
    return chosen[0] if form == "scalar" else chosen[1:]


@fuzzed
@given(st.data())
def test_kv_cache_update(place, data):
    draw = data.draw
    seed_torch(draw)
    batch, capacity, ring = draw(st.integers(0, 3)), draw(st.integers(1, 9)), draw(st.booleans())
    length = draw(st.integers(0, 2 * capacity if ring else capacity))
    token = draw(st.integers(1, 3)), draw(sizes(40, 1))
    shape = (batch + draw(st.integers(0, 1)), capacity, *token)
    if draw(st.booleans(), label="with scales"):
        value = sprinkle(draw, torch.randn(batch, length, *token), [0.0, *NOT_FINITE])
        value = value.to(draw(specializing([torch.float32], float_types)))
        packed = gpuops.quantize_pack_int8(value, symmetric=True)
        stored = [
            check_packed(packed, value).reshape(value.shape),
            packed.scale.view(value.shape[:3]),
        ]
        expected = [random_bits(shape, torch.int8), torch.rand(shape[:3])]
    else:
        dtype = draw(st.sampled_from([*FLOATS, torch.int8, torch.int64]))
        value = random_bits((batch, length, *token), dtype)
        stored, expected = [value], [random_bits(shape, dtype)]
    positions = draw_positions(draw, batch, length, capacity, ring)

    written = [laid_out(draw, place, tensor) for tensor in expected]
    input_pos = positions
    if isinstance(positions, torch.Tensor):
        input_pos = laid_out(draw, place, positions.to(draw(index_types))).tensor
    scales = written[1].tensor if len(written) == 2 else None
    value = laid_out(draw, place, value).tensor
    gpuops.kv_cache_update(written[0].tensor, value, input_pos, ring=ring, scales=scales)
    for actual, whole, part in zip(written, expected, stored, strict=True):
        write_token_by_token(whole, part, positions, ring)
        assert same_bits(actual.tensor, whole)
        actual.assert_guards()


@fuzzed
@given(st.data())
def test_cached_attention(place, data):
    draw = data.draw
    seed_torch(draw)
    any_kernel = st.tuples(float_types, st.integers(1, 5), sizes(256, 1), sizes(256, 1))
    dtype, group, dim, v_dim = draw(
        specializing([(torch.float32, 2, 16, 16), (torch.bfloat16, 1, 5, 12)], any_kernel)
    )
    batch, heads = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    length = draw(specializing([1, 3, 4], sizes(40, 1)))
    total = length + draw(sizes(70))
    query = torch.randn(batch, length, heads * group, dim).to(dtype)
    k, v = (torch.randn(batch, total, heads, size).to(dtype) for size in (dim, v_dim))
    starts = torch.tensor([draw(st.integers(-1, total - length)) for _ in range(batch)])
    firsts = torch.tensor([draw(st.just(0) | st.integers(0, total)) for _ in range(batch)])
    options = {
        "window": draw(st.none() | st.integers(1, total)),
        "scale": draw(st.sampled_from([None, 0.3])),
        "softcap": draw(specializing([None], st.sampled_from([None, 2.0]))),
    }
    expected = attention_reference(query, k, v, starts, first_pos=firsts, **options)

    # The slots that the earlier tokens do not fill may hold anything.
    ring = options["window"] is not None and draw(st.booleans(), label="ring")
    capacity = options["window"] + length - 1 if ring else total
    junk, caches, fresh = draw(st.sampled_from(NOT_FINITE)), [], []
    for whole in (k, v):
        cache = whole.new_full((batch, capacity, *whole.shape[2:]), junk)
        for b, start in enumerate(starts.tolist()):
            for position in range(firsts[b], start):
                cache[b, position % capacity] = whole[b, position]
        caches.append(laid_out(draw, place, cache))
        tokens = [whole[b, start : start + length] for b, start in enumerate(starts.clamp_min(0))]
        fresh.append(laid_out(draw, place, torch.stack(tokens)).tensor)
    query, starts, firsts = (laid_out(draw, place, t).tensor for t in (query, starts, firsts))
    options |= {"key": fresh[0], "value": fresh[1], "ring": ring, "first_pos": firsts}
    result = gpuops.cached_attention(query, *(c.tensor for c in caches), starts, **options)
    by_matrices = gpuops.current_device().kind != "software" and length >= 32
    assert_attention(result, expected, by_matrices and dtype != torch.float32)
    for cache in caches:
        cache.assert_guards()


@fuzzed
@given(st.data())
def test_quantize_and_dequantize(place, data):
    draw = data.draw
    seed_torch(draw)
    columns = draw(specializing([1, 37, 40, 64], sizes(700, 1)))
    x = torch.randn(*draw(leading_shapes), columns) * draw(st.sampled_from([1.0, 1e-3, 1e3]))
    x = sprinkle(draw, x, [0.0, -0.0, 1e-40, *NOT_FINITE]).to(draw(few_floats))
    tile = {
        "coop_m": draw(sizes(256, 1)),
        "coop_k": draw(specializing([32, 12], st.integers(1, 64).map(lambda n: 4 * n))),
    }
    mode = draw(st.sampled_from(["range", "symmetric", "given"]))
    rows = x.reshape(-1, columns)
    given = [torch.rand(len(rows)) / 9, torch.randn(len(rows))] if mode == "given" else []
    arguments = [laid_out(draw, place, tensor).tensor for tensor in (x, *given)]
    fields = gpuops.quantize_pack_int8(*arguments, symmetric=mode == "symmetric", **tile)[:4]
    packed = gpuops.PackedInt8(*map(host, fields), columns)
    check_packed(packed, x, **tile)
    finite = rows.isfinite().all(1)
    if given:
        assert same_bits(packed.scale, given[0]) and same_bits(packed.offset, given[1])
    else:
        assert torch.equal(packed.scale.isnan(), ~finite)
        sound = packed._replace(scale=packed.scale[finite], offset=packed.offset[finite])
        check_computed_scales(sound, rows[finite], mode == "symmetric")

    dtype = draw(few_floats)
    scattered = gpuops.PackedInt8(*(laid_out(draw, place, t).tensor for t in packed[:4]), columns)
    restored = gpuops.dequantize_int8(scattered, dtype)
    product = codes_of(packed) * packed.scale[:, None]
    exact, info = product + packed.offset[:, None], torch.finfo(dtype)
    allowed = 2.0**-23 * (product.abs() + exact.abs()) + info.eps / 2 * exact.abs() + info.tiny
    assert torch.equal(host(restored).isnan(), exact.isnan())
    assert not ((host(restored) - exact).abs() > allowed).any()


@fuzzed
@given(st.data())
def test_int8_linear(place, data):
    draw = data.draw
    seed_torch(draw)
    rows = draw(specializing([1, 7, 17, 65], sizes(140, 1)))
    columns, features = draw(specializing([37, 40, 64], sizes(300, 1))), draw(sizes(140, 1))
    x = sprinkle(draw, torch.randn(rows, columns), [0.0, 300.0, 1e-40]).to(draw(few_floats))
    weight = gpuops.quantize_pack_int8(torch.randn(features, columns))
    bias = torch.randn(features) if draw(specializing([True], st.booleans())) else None
    packed_x = gpuops.quantize_pack_int8(x)

    def scattered(packed):
        return gpuops.PackedInt8(*(laid_out(draw, place, t).tensor for t in packed[:4]), columns)

    left = scattered(packed_x) if draw(st.booleans()) else laid_out(draw, place, x).tensor
    right = scattered(weight)
    added = None if bias is None else laid_out(draw, place, bias).tensor
    assert_linear(gpuops.int8_linear(left, right, added), packed_x, weight, bias)


@fuzzed
@given(st.data())
def test_resident_and_to_host(place, data):
    draw = data.draw
    seed_torch(draw)
    dtype = draw(st.sampled_from([*FLOATS, torch.uint8, torch.int64, torch.complex128]))
    values = random_bits(draw(st.lists(st.integers(0, 7), max_size=5)), dtype)
    source = laid_out(draw, place, values).tensor
    copy = gpuops.resident(source)
    assert gpuops.is_resident(copy) and same_bits(copy, values)
    assert same_bits(gpuops.to_host(source), values)
