"""Takes GGUF's blocks apart into the codes and terms of the formats of the same names."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuops.nn._formats.planes import fields_in

Parts = tuple[Tensor, Tensor]


def nibbles(term_bytes: int) -> Callable[[Tensor], Parts]:
    return lambda blocks: (fields_in(blocks[..., term_bytes:], 4, 16), blocks[..., :term_bytes])


def five_bits(blocks: Tensor) -> Parts:
    terms, high, low = blocks.tensor_split([-20, -16], -1)
    return fields_in(low, 4, 16) | fields_in(high, 1) << 4, terms


def q8_0(blocks: Tensor) -> Parts:
    return blocks[..., 2:] ^ 128, blocks[..., :2]


def q2_k(blocks: Tensor) -> Parts:
    pairs, low, halves = blocks.split([16, 64, 4], -1)
    return fields_in(low, 2, 32), torch.cat([halves, pairs], -1)


def signed_factors(half: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.cat([half, (low | high << 4) - 32], -1)


def q3_k(blocks: Tensor) -> Parts:
    high, low, low_factors, high_factors, half = blocks.split([32, 64, 8, 4, 2], -1)
    terms = signed_factors(half, fields_in(low_factors, 4, 8), fields_in(high_factors, 2, 4))
    return fields_in(low, 2, 32) | fields_in(high, 1, 32) << 2, terms


def six_bit_pairs(blocks: Tensor) -> Tensor:
    """The first four scales and offsets have a byte each, whose top bits go to the last four."""
    halves, scales, offsets, rest = blocks[..., :16].chunk(4, -1)
    both = [
        torch.cat([own & 63, low | own >> 6 << 4], -1)
        for own, low in [(scales, rest & 15), (offsets, rest >> 4)]
    ]
    return torch.cat([halves, torch.stack(both, -1).flatten(-2)], -1)


def q4_k(blocks: Tensor) -> Parts:
    return fields_in(blocks[..., -128:], 4, 32), six_bit_pairs(blocks)


def q5_k(blocks: Tensor) -> Parts:
    low, terms = q4_k(blocks)
    return low | fields_in(blocks[..., 16:48], 1, 32) << 4, terms


def q6_k(blocks: Tensor) -> Parts:
    low, high, factors, half = blocks.split([128, 64, 16, 2], -1)
    return fields_in(low, 4, 64) | fields_in(high, 2, 32) << 4, torch.cat([half, factors], -1)


def iq4_xs(blocks: Tensor) -> Parts:
    half, high_factors, low_factors, low = blocks.split([2, 2, 4, 128], -1)
    terms = signed_factors(half, fields_in(low_factors, 4), fields_in(high_factors, 2))
    return fields_in(low, 4, 16), terms


# Each takes [rows, blocks, bytes].
UNPACKERS: dict[str, Callable[[Tensor], Parts]] = {
    "q4_0": nibbles(2),
    "q4_1": nibbles(4),
    "iq4_nl": nibbles(2),
    "mxfp4": nibbles(1),
    **dict.fromkeys(["q5_0", "q5_1"], five_bits),
    **{each.__name__: each for each in (q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_xs)},
}


def unpacked(format_name: str, blocks: Tensor) -> Parts:
    codes, terms = UNPACKERS[format_name](blocks)
    return codes.flatten(1), terms
