"""quantize_pack_int4, dequantize_int4 and int4_linear."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from int4_reference import LEVELS, assert_product, check_packed, documented_weight
from module_copies import reloaded
from placement import FLOATS, host, same_bits

import gpuops


def packed_on(place, rows, columns, group_size=32):
    return gpuops.quantize_pack_int4(place(torch.randn(rows, columns)), group_size=group_size)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "group_size"), [((70, 96), 32), ((5, 45), 16), ((3, 1030), 1024), ((1, 1), 48)]
)
def test_round_trip(place, dtype, shape, group_size):
    weight = (torch.randn(shape) * torch.rand(shape[0], 1).mul(4).exp()).to(dtype)
    packed = gpuops.quantize_pack_int4(place(weight), group_size=group_size)
    check_packed(packed, weight)
    assert gpuops.is_resident(packed.data) == place.resident
    assert same_bits(gpuops.dequantize_int4(packed, dtype), documented_weight(*packed).to(dtype))


def test_it_takes_four_and_a_half_bits_and_beats_even_steps():
    weight = torch.randn(64, 1024)
    packed = gpuops.quantize_pack_int4(weight)
    assert 8 * (packed.data.nbytes + packed.scale.nbytes) == 4.5 * weight.numel()
    groups = weight.view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    even = (groups / step).round().clamp(-8, 7) * step
    assert (gpuops.dequantize_int4(packed) - weight).norm() < 0.88 * (even - groups).norm()


@pytest.mark.kernel
@pytest.mark.parametrize("exponent", [-100, -20, 60, 120])
def test_a_power_of_two_changes_only_the_scales(place, exponent):
    weight = torch.randn(9, 64)
    plain, scaled = (gpuops.quantize_pack_int4(place(weight * 2.0**e)) for e in (0, exponent))
    assert same_bits(scaled.data, plain.data)
    assert torch.equal(host(scaled.scale).double(), host(plain.scale).double() * 2.0**exponent)


@pytest.mark.kernel
def test_zeros_stay_zero_and_what_is_not_finite_spoils_its_group_alone(place):
    weight = torch.randn(4, 64)
    weight[0, :32], weight[1, ::3], weight[2, 5], weight[3, 40] = 0, 0, torch.nan, -torch.inf
    packed = gpuops.quantize_pack_int4(place(weight))
    result = host(gpuops.dequantize_int4(packed))
    assert not result[weight == 0].any()
    spoiled = ~weight.view(4, 2, 32).isfinite().all(2)
    assert torch.equal(result.isnan(), spoiled.repeat_interleave(32, 1))
    output = host(gpuops.int4_linear(place(torch.ones(64)), packed))
    assert output.isnan().tolist() == [False, False, True, True]


def test_weights_on_the_levels_come_back_exactly(place):
    weight = (LEVELS.repeat(3, 2) * torch.tensor([[1.0], [-0.375], [2.0**-20]])).float()
    assert torch.equal(
        host(gpuops.dequantize_int4(gpuops.quantize_pack_int4(place(weight)))), weight
    )


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "features", "columns", "group_size"),
    [((), 70, 2080, 32), ((2, 3), 33, 77, 16), ((16,), 5, 256, 128), ((3, 7), 70, 45, 32)],
)
def test_linear_and_its_gradients(place, dtype, rows, features, columns, group_size):
    weight = packed_on(place, features, columns, group_size)
    x = place(torch.randn(*rows, columns).to(dtype)).requires_grad_()
    bias = place(torch.randn(features).to(dtype)).requires_grad_()
    result = gpuops.int4_linear(x, weight, bias)
    assert result.dtype == dtype and gpuops.is_resident(result) == place.resident
    matrix, upstream = documented_weight(*weight), torch.randn(*rows, features).to(dtype)
    assert_product(result, x, matrix.t(), bias)
    of_x, of_bias = torch.autograd.grad(result, [x, bias], place(upstream))
    assert_product(of_x, upstream, matrix)
    torch.testing.assert_close(host(of_bias), upstream.view(-1, features).float().sum(0).to(dtype))


@pytest.mark.parametrize("rows", [2, 40])
def test_a_weight_goes_in_pieces_and_no_float_copy_is_kept(place, tune, rows):
    tune({"dequantized_bytes": 64 * 48 * 4, "staging_bytes": 4096})
    weight, bias = packed_on(place, 200, 48), place(torch.randn(200))
    x, saved = place(torch.randn(rows, 48)).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = gpuops.int4_linear(x, weight, bias)
    assert [tensor.data_ptr() for tensor in saved] == [field.data_ptr() for field in weight[:2]]
    matrix, upstream = documented_weight(*weight), torch.randn(rows, 200)
    assert_product(result, x, matrix.t(), bias)
    assert_product(torch.autograd.grad(result, x, place(upstream))[0], upstream, matrix)


@pytest.mark.parametrize(("rows", "features", "columns"), [(0, 3, 8), (2, 0, 8), (2, 3, 0)])
def test_empty_sizes(place, rows, features, columns):
    weight, bias = packed_on(place, features, columns), torch.randn(features)
    x = place(torch.randn(rows, columns)).requires_grad_()
    result = gpuops.int4_linear(x, weight, place(bias))
    assert same_bits(result, bias.expand(rows, -1))
    assert same_bits(torch.autograd.grad(result.sum(), x)[0], torch.zeros(rows, columns))
    assert gpuops.dequantize_int4(weight).shape == (features, columns)


@pytest.mark.parametrize("inference", [False, True])
def test_autocast_is_followed(place, inference):
    weight, x = packed_on(place, 9, 64), place(torch.randn(3, 64))
    with torch.inference_mode(inference), torch.autocast(place.device, torch.bfloat16):
        result = gpuops.int4_linear(x, weight)
    assert same_bits(result, gpuops.int4_linear(x.bfloat16(), weight))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.integers(1, 20), st.integers(1, 40), st.integers(1, 100), st.integers(0, 3), st.booleans()
)
def test_any_size_offset_and_stride(rows, features, columns, offset, transposed):
    def laid_out(*shape):
        if transposed:
            return torch.randn(shape[1], offset + shape[0]).t()[offset:]
        return torch.randn(shape[0], offset + shape[1])[:, offset:]

    weight, x = laid_out(features, columns), laid_out(rows, columns)
    packed = gpuops.quantize_pack_int4(weight, group_size=16)
    check_packed(packed, weight)
    shifted = torch.cat([packed.data.new_zeros(offset), packed.data.flatten()])[offset:]
    result = gpuops.int4_linear(x, packed._replace(data=shifted.view_as(packed.data)))
    assert_product(result, x, documented_weight(*packed).t())


def test_a_packed_weight_is_saved_and_loaded_by_default():
    packed = gpuops.quantize_pack_int4(torch.randn(3, 40, requires_grad=True))
    loaded = reloaded(packed)
    assert type(loaded) is gpuops.PackedInt4 and not packed.scale.requires_grad
    assert same_bits(gpuops.dequantize_int4(loaded), gpuops.dequantize_int4(packed))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x: gpuops.quantize_pack_int4(x[0]), r"weight to have shape \[N, K\]"),
        (lambda w, x: gpuops.quantize_pack_int4(x, group_size=24), "multiple of 16.*got 24"),
        (lambda w, x: gpuops.quantize_pack_int4(x, group_size=0), "multiple of 16.*got 0"),
        (lambda w, x: gpuops.dequantize_int4(w, torch.float64), "dtype to be float32"),
        (lambda w, x: gpuops.dequantize_int4(w._replace(columns=65)), r"data to have shape \[5, 3"),
        (lambda w, x: gpuops.dequantize_int4(w._replace(scale=w.scale[:2])), "scale to have shape"),
        (lambda w, x: gpuops.int4_linear(x[:, :39], w), "weight's 40 columns, got 39"),
        (lambda w, x: gpuops.int4_linear(x, w, x[0]), r"bias to have shape \[5\]"),
        (lambda w, x: gpuops.int4_linear(x, gpuops.quantize_pack_int8(x)), "got PackedInt8"),
        (
            lambda w, x: gpuops.int4_linear(x, w._replace(scale=w.scale.requires_grad_())),
            "scale requires grad",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((RuntimeError, TypeError), match=f"int4.*{message}"):
        call(gpuops.quantize_pack_int4(torch.randn(5, 40)), torch.randn(2, 40))
