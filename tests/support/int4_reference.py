"""The 4-bit packed form as the docs describe it, in float64."""

import torch
import torch.nn.functional as F
from placement import host

import gpuops

CODES = torch.arange(-8, 8).double()
LEVELS = CODES * (CODES.abs() + 12)


def documented_weight(data, scale, columns):
    nibbles = host(data).view(torch.uint8).long()
    nibbles = torch.stack([nibbles % 16, nibbles // 16], -1).flatten(2)
    return (LEVELS[(nibbles + 8) % 16] * host(scale).double()[..., None]).flatten(1)[:, :columns]


def in_groups(matrix, size):
    return F.pad(matrix.double(), (0, -matrix.size(1) % size)).unflatten(1, (-1, size))


def check_packed(packed, weight):
    """Each code is the nearest one, and each group is at least as near as with the plain scale."""
    size = 2 * packed.data.size(2)
    values = in_groups(host(weight), size)
    assert packed.columns == weight.size(1) and packed.scale.shape == values.shape[:2]
    stored = in_groups(documented_weight(*packed[:2], values.size(1) * size), size)

    def least_errors(scale):
        return (values[..., None] - scale[..., None, None] * LEVELS).abs().amin(-1)

    peak = values.gather(2, values.abs().argmax(2, keepdim=True))[..., 0]
    errors = (stored - values).abs()
    assert (
        errors <= least_errors(host(packed.scale).double()) + 1e-5 * peak.abs()[..., None]
    ).all()
    # Rounding the scale to bfloat16 moves each weight by at most 1 part in 256.
    allowed = least_errors(peak / LEVELS[0]).norm(dim=2) + values.norm(dim=2) / 250
    assert (errors.norm(dim=2) <= allowed).all()


def assert_product(result, left, right, bias=None):
    """The weight may be rounded to the result's type, as F.linear would hold it."""
    left, info = host(left).double(), torch.finfo(result.dtype)
    bias = 0 if bias is None else host(bias).double()
    expected, size = left @ right + bias, left.abs() @ right.abs() + abs(bias)
    assert result.shape == expected.shape
    allowed = info.eps / 2 * (expected.abs() + size) + 2e-6 * size + info.tiny
    assert ((host(result) - expected).abs() <= allowed).all()


def fixture_layer():
    """The layer that the files of fixtures/ hold, made from codes rather than by quantizing."""
    layer = gpuops.nn.Int4Linear(40, 5, group_size=16)
    codes = (torch.arange(5 * 3 * 8) ** 2 % 256 - 128).to(torch.int8).view(5, 3, 8)
    codes[:, 2, 4:] = 0
    scale = (torch.arange(15) - 7.5).view(5, 3).bfloat16() / 1024
    layer.load_state_dict(
        {"weight": codes, "scale": scale, "format": layer.format, "bias": torch.arange(5.0)}
    )
    return layer
