"""The stored form of `Int8Linear`, which docs/quantized-models.md describes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpuops.nn._residency import readable
from gpuops.nn._rotation import BLOCK_SIZES

VERSION = 1
TILE_ROWS, TILE_COLUMNS = 64, 32
# PackedInt8's tensors, in order. Its `data` is stored as "weight", so that a float layer refuses
# the checkpoint for its shape instead of keeping random weights.
PACKED_FIELDS = ("weight", "partial_sums", "scale", "offset")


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
    return int(format_[2])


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
    if missing := [name for name in ("format", *PACKED_FIELDS) if name not in stored]:
        raise ValueError(f"expected all the fields of the weight, got no {', '.join(missing)}")
    for name, (dtype, shape) in packed_layout(rows, columns).items():
        if stored[name].dtype != dtype or list(stored[name].shape) != shape:
            raise ValueError(
                f"expected {name} to be {dtype} {shape}, got {described(stored[name])}"
            )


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
