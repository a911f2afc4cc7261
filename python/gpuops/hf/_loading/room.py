"""Refuses a model that cannot fit the device, before any of it is there."""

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
