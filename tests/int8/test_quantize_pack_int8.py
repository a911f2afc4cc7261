import math

import pytest
import torch
from int8_reference import check_computed_scales, check_packed, packed_on_host, padded_codes
from placement import FLOATS, host, same_bits

import gpuops
from gpuops import dequantize_int8, quantize_pack_int8

pytestmark = pytest.mark.kernel
all_floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)
either_symmetry = pytest.mark.parametrize("symmetric", [False, True])

SHAPES = {
    "one whole batch": (70, 2048),
    "whole tiles": (128, 64),
    "one padded row": (1, 40),
    "rows at every alignment": (67, 37),
    "less than a vector": (3, 1),
    "longer than the registers hold": (3, 70_001),
    "leading dimensions": (2, 3, 96),
    "no leading dimension": (50,),
}


def rows_of_all_signs(shape, dtype):
    """Rows that are mixed, all positive and all negative, since ranges are found on the bits."""
    x = torch.randn(shape)
    flat = x.view(-1, shape[-1])
    flat[1::3] = flat[1::3].abs() + 1
    flat[2::3] = -flat[2::3].abs() * 100 - 5
    return x.to(dtype)


def given(place, values, scale, offset=None, dtype=torch.float32):
    x = torch.tensor([values], dtype=dtype)
    arguments = [place(torch.tensor(v)) for v in (scale, offset) if v is not None]
    return check_packed(quantize_pack_int8(place(x), *arguments), x)[0].tolist()


@all_floats
@either_symmetry
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_computed_scales(place, dtype, symmetric, shape):
    x = rows_of_all_signs(shape, dtype)
    packed = quantize_pack_int8(place(x), symmetric=symmetric)
    check_packed(packed, x)
    check_computed_scales(packed, x, symmetric)
    assert all(field.device.type == place.device for field in packed[:4])
    assert all(gpuops.is_resident(field) == place.resident for field in packed[:4])


@all_floats
@pytest.mark.parametrize(("scales", "offsets"), [(70, 70), (70, None), (1, 70), (1, 1)])
def test_given_scales(place, dtype, scales, offsets):
    x, scale = torch.randn(70, 100).to(dtype), (torch.rand(scales) / 30 + 1e-3).to(dtype)
    offset = None if offsets is None else torch.randn(offsets)
    packed = quantize_pack_int8(place(x), place(scale), None if offset is None else place(offset))
    check_packed(packed, x)
    assert torch.equal(host(packed.scale), scale.float().expand(70))
    assert torch.equal(host(packed.offset), torch.zeros(70) + (0 if offset is None else offset))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("m", "k"), [(1, 4), (3, 12), (16, 8), (7, 24), (128, 32), (5, 64), (256, 256)]
)
def test_tiles(place, dtype, m, k):
    x = rows_of_all_signs((131, 300), dtype)
    packed = quantize_pack_int8(place(x), coop_m=m, coop_k=k)
    codes = check_packed(packed, x, m, k)
    expected = codes.double() * host(packed.scale)[:, None] + host(packed.offset)[:, None]
    torch.testing.assert_close(
        host(dequantize_int8(packed)), expected.float(), rtol=2e-7, atol=2e-5
    )


LAYOUTS = {
    "transposed": lambda t: t.view(72, 60).t(),
    "odd start": lambda t: t[1 : 1 + 60 * 64].view(60, 64),
    "two levels of stride": lambda t: t.view(6, 10, 72)[:, :7, :64],
    "expanded": lambda t: t[:40].expand(9, 40),
}


@all_floats
@pytest.mark.parametrize("budget", [None, 3000], ids=["whole", "chunked"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_views(place, dtype, layout, budget, tune):
    tune({"submission_bytes": budget})
    base = torch.randn(60 * 72).to(dtype)
    packed = quantize_pack_int8(layout(place(base)), coop_m=8)
    check_packed(packed, layout(base), coop_m=8)
    check_computed_scales(packed, layout(base), symmetric=False)
    error = host(dequantize_int8(packed)) - layout(base).flatten(0, -2)
    assert (error.abs() <= 0.501 * host(packed.scale)[:, None]).all()


@pytest.mark.parametrize("shape", [(0, 8), (5, 0), (2, 0, 8)])
def test_empty(place, shape):
    x = torch.empty(shape)
    packed = quantize_pack_int8(place(x))
    check_packed(packed, x)
    assert not host(packed.scale).any()
    assert dequantize_int8(packed).shape == (x.shape[:-1].numel(), shape[-1])


@all_floats
def test_ties_go_to_even(place, dtype):
    assert given(place, [0.5, 1.5, 2.5, -0.5], 1.0, dtype=dtype) == [0, 2, 2, 0]
    assert given(place, [1.125, 1.375, -30.875, 32.875], 0.25, 1.0, dtype) == [0, 2, -128, 127]


@all_floats
def test_given_scale_saturates_and_zeroes(place, dtype):
    extremes = [3e9, math.inf, -math.inf, math.nan]
    assert given(place, extremes, 1.0, dtype=dtype) == [127, 127, -128, 0]
    assert given(place, extremes, -1.0, dtype=dtype) == [-128, -128, 127, 0]
    for scale in (0.0, math.nan, math.inf):
        assert given(place, [1.0, *extremes], scale, dtype=dtype) == [0] * 5


def test_given_scales_at_the_ends_of_float32(place):
    tiny = 2.0**-140
    assert given(place, [3 * tiny, -5 * tiny, 0.0, 1.0], tiny) == [3, -5, 0, 127]
    assert given(place, [1.0, 2.0, 0.5], tiny, 1.0) == [0, 127, -128]
    assert given(place, [3e38, -3e38, 1.0], 1.5e38) == [2, -2, 0]


@either_symmetry
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_magnitude(place, dtype, symmetric):
    powers = torch.arange(-149, 126, dtype=torch.float64).exp2()
    x = ((torch.rand(len(powers), 48, dtype=torch.float64) * 2 - 1) * powers[:, None]).to(dtype)
    packed = quantize_pack_int8(place(x), symmetric=symmetric)
    check_packed(packed, x)
    check_computed_scales(packed, x, symmetric)


def test_a_range_of_a_few_ulp_is_clamped(place):
    # The offset rounds to a neighbouring float, which is dozens of codes away.
    x = 1000 + torch.randint(4, (40, 64)) * 2.0**-14
    check_packed(quantize_pack_int8(place(x)), x)


@all_floats
def test_constant_rows_come_back_exactly(place, dtype):
    info = torch.finfo(dtype)
    x = torch.tensor([0, 3.7, -1e4, info.tiny / 4]).to(dtype)[:, None].repeat(1, 45)
    packed = quantize_pack_int8(place(x))
    assert not check_packed(packed, x).any() and not host(packed.scale).any()
    assert same_bits(dequantize_int8(packed, dtype), x)


@all_floats
@either_symmetry
def test_a_faulty_row_shows_downstream(place, dtype, symmetric):
    x = torch.randn(6, 200)
    x[range(1, 6), [0, 77, 199, 5, 6]] = torch.tensor(
        [math.nan, -math.nan, math.inf, -math.inf, 1e38]
    )
    x = x.to(dtype)
    packed = quantize_pack_int8(place(x), symmetric=symmetric)
    assert not check_packed(packed, x)[1:].any()
    assert host(packed.scale).isnan().tolist() == [False] + [True] * 5
    restored = host(dequantize_int8(packed))
    assert restored[0].isfinite().all() and restored[1:].isnan().all()


@all_floats
@pytest.mark.parametrize("columns", [64, 37])
def test_dequantize_rounds_once(place, dtype, columns):
    x = torch.randn(70, columns)
    # A power-of-two scale makes the product exact, so there is one right answer.
    packed = quantize_pack_int8(place(x), place(torch.tensor(2.0**-5)), place(torch.randn(70)))
    restored, packed = dequantize_int8(packed, dtype), packed_on_host(packed)
    expected = padded_codes(packed)[:70, :columns].double() / 32 + packed.offset[:, None]
    assert same_bits(restored, expected.float().to(dtype))
    assert gpuops.is_resident(restored) == place.resident


def test_results_carry_no_gradient(place):
    packed = quantize_pack_int8(place(torch.randn(4, 8, requires_grad=True)))
    assert not any(field.requires_grad for field in packed[:4])


def test_packed_values_load_with_weights_only(tmp_path):
    packed = quantize_pack_int8(torch.randn(5, 40))
    torch.save(packed, tmp_path / "packed.pt")
    loaded = torch.load(tmp_path / "packed.pt", weights_only=True)
    assert isinstance(loaded, gpuops.PackedInt8)
    assert same_bits(dequantize_int8(loaded), dequantize_int8(packed))
