"""Devices, statistics and profiles."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuops import _C


@dataclass(frozen=True)
class DeviceInfo:
    """A Vulkan device.

    Attributes:
        kind: "discrete", "integrated", "virtual" or "software".
        features: The optional features in use; `GPUOPS_DISABLE` takes these names.
        missing: The required features that it lacks.
    """

    index: int
    name: str
    kind: str
    driver: str
    api_version: str
    memory_bytes: int
    subgroup_size: int
    features: tuple[str, ...]
    missing: tuple[str, ...]

    @property
    def usable(self) -> bool:
        return not self.missing


class KernelTime(NamedTuple):
    """One dispatch: `groups` workgroups of `threads` threads."""

    name: str
    gpu_us: float
    threads: int
    groups: int


@dataclass
class Profile:
    """What `profile()` saw; `kernels` is filled when the block ends."""

    kernels: list[KernelTime] = field(default_factory=list)

    @property
    def gpu_us(self) -> float:
        return sum(kernel.gpu_us for kernel in self.kernels)


def devices() -> list[DeviceInfo]:
    """Every device that Vulkan lists, usable or not."""
    return [DeviceInfo(**fields) for fields in _C.devices()]


def current_device() -> DeviceInfo:
    """The device that runs ops on CPU tensors."""
    return devices()[_C.current_device()]


def set_device(index: int) -> None:
    """Selects the device for CPU tensors. Raises while resident CPU tensors are alive."""
    _C.set_device(index)


def synchronize() -> None:
    """Waits for all kernels, and raises `IndexError` if one met a bad index in a CUDA tensor."""
    _C.synchronize()


def stats() -> dict[str, int]:
    """Running totals and memory use, over all devices."""
    return _C.stats()


def reset_peak_stats() -> None:
    """Lowers the peaks in `stats()` to the present use."""
    _C.reset_peak_stats()


@contextmanager
def profile() -> Iterator[Profile]:
    """Records the GPU time of every dispatch in the block, from any thread."""
    result = Profile()
    _C.wait_idle()
    mark = _C.start_profile()
    try:
        yield result
    finally:
        try:
            _C.wait_idle()
        finally:
            result.kernels = [KernelTime(*kernel) for kernel in _C.stop_profile(mark)]
