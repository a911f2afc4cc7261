"""What a PackedInt8 must hold, worked out in float64."""

import torch
from placement import host

import gpuops


def packed_on_host(packed):
    return gpuops.PackedInt8(*(host(field) for field in packed[:4]), packed.columns)


def padded_codes(packed):
    row_tiles, column_tiles, m, k = packed.data.shape
    return packed.data.transpose(1, 2).reshape(row_tiles * m, column_tiles * k)


def check_packed(packed, x, coop_m=64, coop_k=32):
    """Checks layout, padding, sums and codes against the scales returned. Returns the codes."""
    packed = packed_on_host(packed)
    rows, columns = x.shape[:-1].numel(), x.shape[-1]
    row_tiles, column_tiles = -(-rows // coop_m), -(-columns // coop_k)
    assert packed.columns == columns
    assert packed.data.shape == (row_tiles, column_tiles, coop_m, coop_k)
    assert packed.data.dtype == torch.int8 and packed.data.is_contiguous()
    assert packed.scale.shape == packed.offset.shape == (rows,)

    padded = padded_codes(packed)
    assert not padded[rows:].any() and not padded[:, columns:].any()
    sums = padded.view(row_tiles * coop_m, column_tiles, coop_k).sum(-1, dtype=torch.int32)
    torch.testing.assert_close(packed.partial_sums, sums.t())

    scale, offset = packed.scale.double()[:, None], packed.offset.double()[:, None]
    difference = (x.reshape(rows, columns).double() - offset).float().double()
    quotient = (difference / scale).masked_fill(scale == 0, 0).nan_to_num(0).clamp(-128, 127)
    codes = padded[:rows, :columns]
    # Only a quotient within 4 float32 ULP of a tie may round the other way.
    from_tie = ((quotient - quotient.floor()) - 0.5).abs()
    near_tie = from_tie <= 4 * torch.ldexp(torch.ones_like(quotient), quotient.frexp()[1] - 24)
    exact_tie = (from_tie == 0) & (scale.frexp()[0].abs() == 0.5)
    assert ((codes - quotient.round()).abs() <= (near_tie & ~exact_tie)).all()
    return codes


def check_computed_scales(packed, x, symmetric):
    x = x.reshape(-1, x.shape[-1]).double()
    low, high = x.aminmax(dim=1)
    scale = x.abs().amax(1) / 127 if symmetric else (high - low) / 255
    scale = scale.masked_fill(scale < 2.0**-126, 0)
    offset = torch.zeros_like(low) if symmetric else low + 128 * scale
    torch.testing.assert_close(host(packed.scale).double(), scale, rtol=2e-7, atol=0)
    error = (host(packed.offset).double() - offset).abs()
    assert (error <= 2e-7 * (low.abs() + 128 * scale) + 2.0**-149).all()


def codes_of(packed):
    return padded_codes(packed)[: len(packed.scale), : packed.columns].double()


def assert_linear(result, x, weight, bias=None):
    """`x` and `weight` are packed. The error is bounded by the magnitudes of the five terms."""
    x, weight = packed_on_host(x), packed_on_host(weight)
    left, right = codes_of(x), codes_of(weight)
    x_scale, x_offset = x.scale.double()[:, None], x.offset.double()[:, None]
    scale, offset = weight.scale.double(), weight.offset.double()
    terms = [
        x_scale * scale * (left @ right.t()),
        x_scale * offset * left.sum(1, keepdim=True),
        x_offset * scale * right.sum(1),
        x_offset * offset * x.columns,
        torch.zeros(()) if bias is None else host(bias).double(),
    ]
    exact, info = sum(terms), torch.finfo(result.dtype)
    allowed = 4e-7 * sum(term.abs() for term in terms) + info.eps / 2 * (exact.abs() + info.tiny)
    assert ((host(result).reshape(exact.shape) - exact).abs() <= allowed).all()
