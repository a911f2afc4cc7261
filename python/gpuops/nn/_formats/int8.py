"""The stored form of `Int8Linear`, which docs/int8.md describes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuops.nn._formats.format import Format, Layout
from gpuops.nn._int8.rotation import BLOCK_SIZES
from gpuops.nn._residency import readable

TILE_ROWS, TILE_COLUMNS = 64, 32


class Int8Format(Format):
    """The setting is the rotation."""

    layer, width, codes = "Int8Linear", "int8", "int8 tiles"
    packed_fields = ("weight", "partial_sums", "scale", "offset")

    def layout(self, rows: int, columns: int, setting: int) -> Layout:
        row_tiles, column_tiles = -(-rows // TILE_ROWS), -(-columns // TILE_COLUMNS)
        return {
            "weight": (torch.int8, [row_tiles, column_tiles, TILE_ROWS, TILE_COLUMNS]),
            "partial_sums": (torch.int32, [column_tiles, row_tiles * TILE_ROWS]),
            "scale": (torch.float32, [rows]),
            "offset": (torch.float32, [rows]),
        }

    def decoded(self, packed: Sequence[Tensor], columns: int) -> Tensor:
        tiles, _, scale, offset = packed
        codes = tiles.transpose(1, 2).flatten(2).flatten(0, 1)[: len(scale), :columns]
        return codes.double() * scale[:, None] + offset[:, None]

    def check_setting(self, stored: int, columns: int, own: int) -> None:
        if stored != 0 and (stored not in BLOCK_SIZES or columns % stored != 0):
            raise ValueError(
                f"expected a rotation of 0, or one of {BLOCK_SIZES} that divides {columns}, "
                f"got {stored}"
            )

    def damage(self, packed: list[Tensor], columns: int) -> str:
        return damage_in(packed, columns)


def damage_in(packed: list[Tensor], columns: int) -> str:
    """How packed fields of the right shapes contradict each other, or "". TorchScript runs it too.

    Some kernels sum the codes and others trust `partial_sums`, so a damaged weight could be right
    for a few rows of input and wrong for many.
    """
    for field in packed:
        if field.is_meta:
            return ""
    tiles, partial_sums, scale, offset = [readable(field.detach()) for field in packed]
    row_tiles, column_tiles, tile_rows, tile_columns = tiles.shape
    rows = scale.size(0)
    if tiles.numel() == 0:
        return ""
    cure = "; the weight is damaged, so restore it or quantize the float layer again"

    last_rows = rows - (row_tiles - 1) * tile_rows
    last_columns = columns - (column_tiles - 1) * tile_columns
    if bool(tiles[-1, :, last_rows:].any()) or bool(tiles[:, -1, :, last_columns:].any()):
        return "expected the padding of weight to be 0, got other codes" + cure

    # In pieces, since torch widens all that it sums.
    pieces = tiles.split(max(1, (1 << 20) // tiles[0].numel()))
    sums = torch.cat([piece.sum(3, dtype=torch.int32) for piece in pieces])
    if not torch.equal(sums.transpose(0, 1).flatten(1), partial_sums.to(sums.device)):
        return "expected partial_sums to be the sums of weight's codes, got other values" + cure

    # Quantizing gives a constant row a scale of 0, and a row that is not finite a scale of NaN.
    # Both have codes of 0. A row whose scale and offset are both 0 has been switched off.
    suspect = ~(scale.isfinite() & offset.isfinite()) | ((scale == 0) & (offset != 0))
    if bool(suspect.any()):
        has_codes = ((tiles.amax([1, 3]) != 0) | (tiles.amin([1, 3]) != 0)).flatten()[:rows]
        explained = ~has_codes & (scale.isnan() | ((scale == 0) & offset.isfinite()))
        damaged = (suspect & ~explained).nonzero()
        if damaged.numel() > 0:
            row = int(damaged[0])
            return (
                f"expected a scale and an offset that fit the codes of row {row}, "
                f"got {float(scale[row])} and {float(offset[row])}{cure}"
            )
    return ""
