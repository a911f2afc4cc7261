"""Finds room for weights, and refuses a model that cannot fit before any of it is on the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch


def check_room(blank: Any, packed_bytes: dict[str, int], device: torch.device) -> None:
    """The parameters of `blank` that are not named stay as they are."""
    floats = {*blank.parameters()} - {*map(blank.get_parameter, packed_bytes)}
    check_bytes(sum(packed_bytes.values()) + sum(each.nbytes for each in floats), device)


def check_bytes(needed: int, device: torch.device) -> None:
    vulkan: Any = torch.get_device_module(device)
    cached = vulkan.memory_reserved(device) - vulkan.memory_allocated(device)
    if needed > (free := vulkan.mem_get_info(device)[0] + cached):
        raise torch.OutOfMemoryError(
            f"load: the weights need {needed:,} bytes, and {device} has {free:,} free. Free some "
            "memory, or use a smaller model or one with fewer bits"
        )


def fits_one_allocation(size: int, device: torch.device) -> bool:
    from gpuops.device import _row_blocks  # importing it registers the device

    return _row_blocks.fits_one_allocation(size, device)


def empty_weight(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A matrix that is larger than one allocation lies in blocks, and takes runs of rows."""
    from gpuops.device._row_blocks import RowBlocks

    if len(shape) == 2 and not fits_one_allocation(math.prod(shape) * dtype.itemsize, device):
        return RowBlocks.empty(torch.Size(shape), dtype, device)
    return torch.empty(shape, dtype=dtype, device=device)
