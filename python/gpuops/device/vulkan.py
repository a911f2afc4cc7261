"""`torch.vulkan`: the device's counterpart of `torch.cuda`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

import gpuops
from gpuops import _C
from gpuops._native import ops
from gpuops.device._graph import Graph as Graph
from gpuops.device._graph import graph as graph
from gpuops.device._graph import is_current_stream_capturing as is_current_stream_capturing
from gpuops.device._memory_summary import summary as _summary

Device = torch.device | str | int | None

# Checkpointing restores a device's random state only if this is true.
_initialized = True
_is_in_bad_fork = _C.in_forked_child


@dataclass(frozen=True)
class DeviceProperties(gpuops.DeviceInfo):
    """A `gpuops.DeviceInfo`, with torch's name for the size of its memory."""

    total_memory: int


def _index(device: Device) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "vulkan":
            raise ValueError(f"expected a vulkan device, got {device}")
        device = device.index
    if device is None:
        return current_device()
    if not 0 <= device < device_count():
        raise ValueError(f"vulkan:{device} does not exist; torch.vulkan has {device_count()}")
    return device


def device_count() -> int:
    """How many GPUs of the best kind there are, or 1 if `GPUOPS_DEVICE` names one."""
    return len(_C.torch_devices())


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    """Whether a tensor has been made on the device."""
    return torch._C._accelerator_isAllocatorInitialized()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Always true: bfloat16 needs no extension."""
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: Device) -> None:
    """Selects what "vulkan" means in this thread."""
    torch.accelerator.set_device_index(_index(device))


class device(torch.accelerator.device_index):
    """Selects a device within a `with` block. None and negative numbers change nothing."""

    def __init__(self, device: Device) -> None:
        unchanged = device is None or (isinstance(device, int) and device < 0)
        super().__init__(None if unchanged else _index(device))


def get_device_properties(device: Device = None) -> DeviceProperties:
    info = gpuops.devices()[_C.torch_devices()[_index(device)]]
    return DeviceProperties(**asdict(info), total_memory=info.memory_bytes)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def synchronize(device: Device = None) -> None:
    """Waits for the device's ops, and raises any error that they met."""
    current_stream(device).synchronize()


def fallbacks() -> dict[str, int]:
    """The ATen ops that have run on the CPU so far, and how often."""
    return _C.fallbacks()


class Stream(torch.Stream):
    """Every stream of a device is its one queue."""

    def __new__(cls, device: Device = None, priority: int = 0) -> "Stream":
        return super().__new__(cls, torch.device("vulkan", _index(device)), priority=priority)


def Event(
    enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
) -> torch.Event:
    """A point in the stream, to wait for or to time. torch cannot time a subclass of its own."""
    if interprocess:
        raise ValueError("vulkan events cannot be shared between processes")
    return torch.Event("vulkan", enable_timing=enable_timing, blocking=blocking)


def current_stream(device: Device = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> AbstractContextManager[Any]:
    """Selects the stream's device within a `with` block."""
    return nullcontext() if stream is None else device(stream.device)


def _generator(device: Device) -> torch.Generator:
    return ops._default_generator.default(_index(device))


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    """Seeds the current device's generator with a random number."""
    _generator(None).seed()


def initial_seed() -> int:
    return _generator(None).initial_seed()


def get_rng_state(device: Device = None) -> Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: list[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(_index(device))


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(_index(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(_index(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(_index(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(_index(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_index(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """A table of `memory_stats`. Unless abbreviated, it tells small allocations from large."""
    index = _index(device)
    properties = get_device_properties(index)
    return _summary(
        f"vulkan:{index} ({properties.name})",
        memory_stats(index),
        properties.total_memory,
        get_per_process_memory_fraction(index),
        abbreviated,
    )


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Limits `memory_reserved` to this share of the total. Tensors that exist already stay."""
    if not isinstance(fraction, int | float):
        raise TypeError(
            f"set_per_process_memory_fraction: expected a float, got {type(fraction).__name__}"
        )
    if not 0 <= fraction <= 1:
        raise ValueError(
            "set_per_process_memory_fraction: expected a share of the device's memory from 0 to 1, "
            f"got {fraction}"
        )
    _C.set_memory_fraction(_index(device), fraction)


def get_per_process_memory_fraction(device: Device = None) -> float:
    return _C.memory_fraction(_index(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The bytes that this process may still reserve, and the device's total."""
    return torch.accelerator.get_memory_info(_index(device))


def empty_cache() -> None:
    """Waits for the device, and gives its unused memory back to the driver."""
    torch.accelerator.empty_cache()
