"""The formats that hold other libraries' weights without loss. See shaders/formats/planes.glsl.

A weight enters as *codes*, a byte for each element, and *terms*, a record of bytes for each block.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops.nn._formats.format import Format, Layout

IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
FLOAT4 = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
NORMAL4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
]
FLOAT8 = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).tolist()


def fields_in(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Splits the bytes of the last dimension. Each `run` of them gives its lowest fields first."""
    runs = data.unflatten(-1, (-1, run))
    parts = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(parts, -1).flatten(-2)


def plane_of(fields: Tensor, bits: int) -> Tensor:
    """Undoes `fields_in(plane, bits, 4)`."""
    quads = fields.unflatten(-1, (-1, 8 // bits, 4)).unbind(-2)
    shifted = (quad << index * bits for index, quad in enumerate(quads))
    return functools.reduce(operator.or_, shifted).flatten(-2)


def numbers_in(terms: Tensor, dtype: torch.dtype) -> Tensor:
    return terms.flatten().clone().view(dtype).view(*terms.shape[:-1], -1).double()


# These give the float64 scales and offsets of a block's equal parts.


def by_exponent(terms: Tensor) -> tuple[Tensor, Tensor | int]:
    return 2 ** (terms.double() - 128), 0


def by_halves(terms: Tensor) -> tuple[Tensor, Tensor | int]:
    halves = numbers_in(terms, torch.float16)
    return halves[..., :1], halves[..., 1:].sum(-1, keepdim=True)


def by_factors(terms: Tensor) -> tuple[Tensor, Tensor | int]:
    return numbers_in(terms[..., :2], torch.float16) * terms[..., 2:].view(torch.int8), 0


def by_pairs(bits: int, terms: Tensor) -> tuple[Tensor, Tensor | int]:
    halves, pairs = numbers_in(terms[..., :4], torch.float16), fields_in(terms[..., 4:], bits)
    return halves[..., :1] * pairs[..., ::2], -halves[..., 1:] * pairs[..., 1::2]


def by_float(terms: Tensor) -> tuple[Tensor, Tensor | int]:
    return numbers_in(terms, torch.float32), 0


def by_float_and_zero(terms: Tensor) -> tuple[Tensor, Tensor | int]:
    scale = numbers_in(F.pad(terms[..., 1:], (1, 0)), torch.float32)
    return scale, -scale * terms[..., :1]


class PlaneFormat(Format):
    """The setting is the block's columns, plus a number that tells these formats apart.

    A format whose `block` is None takes any multiple of 32.
    """

    layer, codes = "PackedLinear", "packed codes"

    def __init__(
        self,
        number: int,
        name: str,
        bits: tuple[int, int],
        levels: Sequence[float],
        record: tuple[int | None, int],
        terms_of: Callable[[Tensor], tuple[Tensor, Tensor | int]],
    ) -> None:
        super().__init__()
        self.number, self.levels, self.terms_of = number, levels, terms_of
        self.width = f"imported {name}"
        (self.low_bits, self.high_bits), (self.block, self.record_bytes) = bits, record

    def layout(self, rows: int, columns: int, setting: int) -> Layout:
        block, bits = setting - self.number, self.low_bits + self.high_bits
        unit = 16 if self.block else block * bits // 8
        return {
            "weight": (torch.int8, [rows, -(-columns * bits // 8 // unit), unit]),
            "scale": (torch.uint8, [rows, columns // block, self.record_bytes]),
        }

    def setting_of_codes(self, codes: Tensor) -> int:
        return self.number + (self.block or codes.size(-1) * 8 // self.low_bits)

    def packed(self, codes: Tensor, terms: Tensor) -> list[Tensor]:
        planes = [plane_of(codes & (1 << self.low_bits) - 1, self.low_bits)]
        if self.high_bits:
            planes.append(plane_of(codes >> self.low_bits, self.high_bits))
        data = torch.cat(planes, 1)
        data = F.pad(data, (0, -data.size(1) % 16)).view(torch.int8)
        return [data.unflatten(1, (-1, 16) if self.block else (terms.size(1), -1)), terms]

    def decoded(self, packed: Sequence[Tensor], columns: int) -> Tensor:
        data, low = packed[0].flatten(1).view(torch.uint8), columns * self.low_bits // 8
        codes = fields_in(data[:, :low], self.low_bits, 4)
        if self.high_bits:
            high = data[:, low : low + columns * self.high_bits // 8]
            codes |= fields_in(high, self.high_bits, 4) << self.low_bits
        scale, offset = self.terms_of(packed[1])
        levels = torch.tensor(self.levels, dtype=torch.float64)[codes.long()]
        parts = levels.view(*scale.shape, -1) * scale[..., None]
        return (parts + torch.as_tensor(offset)[..., None]).flatten(1)


# The order is part of the stored form.
TABLE: list[tuple[Any, ...]] = [
    ("q4_0", (4, 0), range(-8, 8), (32, 2), by_halves),
    ("q4_1", (4, 0), range(16), (32, 4), by_halves),
    ("q5_0", (4, 1), range(-16, 16), (32, 2), by_halves),
    ("q5_1", (4, 1), range(32), (32, 4), by_halves),
    ("q8_0", (8, 0), range(-128, 128), (32, 2), by_halves),
    ("q2_k", (2, 0), range(4), (256, 20), functools.partial(by_pairs, 4)),
    ("q3_k", (2, 1), range(-4, 4), (256, 18), by_factors),
    ("q4_k", (4, 0), range(16), (256, 20), functools.partial(by_pairs, 8)),
    ("q5_k", (4, 1), range(32), (256, 20), functools.partial(by_pairs, 8)),
    ("q6_k", (4, 2), range(-32, 32), (256, 18), by_factors),
    ("iq4_nl", (4, 0), IQ4, (32, 2), by_halves),
    ("iq4_xs", (4, 0), IQ4, (256, 10), by_factors),
    ("mxfp4", (4, 0), FLOAT4, (32, 1), by_exponent),
    ("affine4", (4, 0), range(16), (None, 4), by_float_and_zero),
    ("centered4", (4, 0), range(-8, 8), (None, 4), by_float),
    ("nf4", (4, 0), NORMAL4, (None, 4), by_float),
    ("fp8", (8, 0), FLOAT8, (None, 4), by_float),
]
PLANE_FORMATS = {row[0]: PlaneFormat(number, *row) for number, row in enumerate(TABLE)}
