"""Times work on a torch device."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import gpuops

MARK = "result "  # starts a worker's line, since libraries print too


def without_variant(title: str) -> str:
    """A case's title ends with its variant in brackets, if it has one."""
    return title.split(" (")[0]


@dataclass
class Result:
    seconds: float
    checked: list[float]  # must equal the peer's to within `tolerance`, in norm
    tolerance: float
    peak_bytes: int | None = None
    kernels: dict[str, tuple[int, float]] = field(default_factory=dict)  # dispatches and µs
    traffic_bytes: int | None = None


class Timer:
    def __init__(self, device: str) -> None:
        self.device = device
        self.module: Any = torch.get_device_module(device)

    def seconds(self, work: Callable[[], object], until_done: bool = True) -> float:
        self.module.synchronize()
        start = time.perf_counter()
        work()
        if until_done:
            self.module.synchronize()
        return time.perf_counter() - start

    def warm_up(self, work: Callable[[], object]) -> None:
        """A GPU idles while its kernels compile, and then needs a while to regain its clock."""
        self.seconds(work)
        spent = self.seconds(work)
        while spent < 0.4:
            spent += self.seconds(work)

    def median_seconds(self, work: Callable[[], object], repeats: int) -> float:
        """Once on the CPU, where a step takes seconds."""
        repeats = 1 if self.device == "cpu" else repeats
        return statistics.median(self.seconds(work) for _ in range(repeats))

    def kernels(self, work: Callable[[], object]) -> dict[str, tuple[int, float]]:
        if self.device != "vulkan":
            return {}
        with gpuops.profile() as profile:
            work()
        totals: dict[str, tuple[int, float]] = {}
        for kernel in profile.kernels:
            count, microseconds = totals.get(kernel.name, (0, 0.0))
            totals[kernel.name] = (count + 1, microseconds + kernel.gpu_us)
        return totals
