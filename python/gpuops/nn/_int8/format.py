"""The stored form of `Int8Linear`, which docs/quantized-models.md describes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpuops.nn._int8.rotation import BLOCK_SIZES
from gpuops.nn._residency import readable

VERSION = 1
TILE_ROWS, TILE_COLUMNS = 64, 32
# PackedInt8's tensors, in order. Its `data` is stored as "weight", so that a float layer refuses
# the checkpoint for its shape instead of keeping random weights.
PACKED_FIELDS = ("weight", "partial_sums", "scale", "offset")
# These mean nothing apart.
WEIGHT_FIELDS = ("format", *PACKED_FIELDS)
STORED_FIELDS = (*WEIGHT_FIELDS, "bias")


def packed_layout(rows: int, columns: int) -> dict[str, tuple[torch.dtype, list[int]]]:
    row_tiles, column_tiles = -(-rows // TILE_ROWS), -(-columns // TILE_COLUMNS)
    return {
        "weight": (torch.int8, [row_tiles, column_tiles, TILE_ROWS, TILE_COLUMNS]),
        "partial_sums": (torch.int32, [column_tiles, row_tiles * TILE_ROWS]),
        "scale": (torch.float32, [rows]),
        "offset": (torch.float32, [rows]),
    }


def format_tensor(columns: int, rotation: int, device: torch.device) -> Tensor:
    """A tensor, because safetensors drops a state dict's other values and its metadata."""
    return torch.tensor([VERSION, columns, rotation], dtype=torch.int32, device=device)


def rotation_of(format_: Tensor) -> int:
    return int(readable(format_)[2])


def check_stored(stored: Mapping[str, Any], rows: int, columns: int) -> None:
    """Raises ValueError unless `stored` fits a `[rows, columns]` layer.

    The bias may come alone or not at all, but the other fields mean nothing apart.
    """
    for name, value in stored.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"expected {name} to be a tensor, got {type(value).__name__}")
    bias = stored.get("bias")
    if bias is not None and (not bias.is_floating_point() or list(bias.shape) != [rows]):
        raise ValueError(f"expected bias to be floating {[rows]}, got {described(bias)}")
    if not stored.keys() - {"bias"}:
        return
    if "weight" in stored and stored["weight"].is_floating_point() and "format" not in stored:
        raise ValueError(
            f"expected an int8 weight, got {described(stored['weight'])}; "
            "load it into a float layer, and quantize that"
        )
    # First, since another version may have other fields.
    if "format" in stored:
        check_format(stored["format"], columns)
    if missing := [name for name in WEIGHT_FIELDS if name not in stored]:
        raise ValueError(f"expected all the fields of the weight, got no {', '.join(missing)}")
    for name, (dtype, shape) in packed_layout(rows, columns).items():
        if stored[name].dtype != dtype or list(stored[name].shape) != shape:
            raise ValueError(
                f"expected {name} to be {dtype} {shape}, got {described(stored[name])}"
            )
    if damage := damage_in([stored[name] for name in PACKED_FIELDS], columns):
        raise ValueError(damage)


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


def check_format(format_: Tensor, columns: int) -> None:
    if format_.is_meta:
        return
    values = readable(format_).flatten().tolist()
    if values and values[0] != VERSION:
        raise ValueError(
            f"expected format version {VERSION}, got {values[0]}; a newer gpuops may read it"
        )
    if format_.dtype != torch.int32 or format_.shape != (3,):
        raise ValueError(f"expected format to be torch.int32 [3], got {described(format_)}")
    _, stored_columns, rotation = values
    if stored_columns != columns:
        raise ValueError(f"expected a weight with {columns} input features, got {stored_columns}")
    if rotation != 0 and (rotation not in BLOCK_SIZES or columns % rotation != 0):
        raise ValueError(
            f"expected a rotation of 0, or one of {BLOCK_SIZES} that divides {columns}, "
            f"got {rotation}"
        )


def described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
