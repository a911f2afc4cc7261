"""Checks, times and measures the memory of one contender."""

import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

import gpuops

HAS_CUDA = torch.cuda.is_available() and torch.version.cuda is not None
CACHE_SWEEP_BYTES = 256 * 2**20

Engine = Literal["vulkan", "cuda", "cpu"]


@dataclass
class Contender:
    """`run(prepare())` is one call, of which only `run` is timed. `check` raises if it is wrong."""

    name: str
    engine: Engine
    run: Callable[[Any], Any]
    check: Callable[[Any], None]
    prepare: Callable[[], Any] = lambda: None
    repeats: int = 15
    on_cuda: bool = False  # a Vulkan contender's tensors


@dataclass
class Measurement:
    name: str
    kernel_us: float | None
    call_us: float
    extra_bytes: int | None
    kernels: dict[str, float] = field(default_factory=dict)


@dataclass
class Case:
    """Contenders that are compared. They are built one at a time, so that memory is freed.

    A case that must do its own timing yields measurements instead.
    """

    title: str
    contenders: Callable[[], Iterator[Contender | Measurement]]
    cold_cache: bool = True
    device_bytes: int = 0  # about what it holds at once, if that is much

    def fits(self) -> bool:
        """Some drivers spill into system memory rather than fail, which would time the bus."""
        return self.device_bytes + CACHE_SWEEP_BYTES <= 0.75 * gpuops.current_device().memory_bytes


def on_software() -> bool:
    return gpuops.current_device().kind == "software"


def wait() -> None:
    if HAS_CUDA:
        torch.cuda.synchronize()
    gpuops.synchronize()


def assert_near(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = (actual.double().to(expected.device) - expected).norm() / expected.norm()
    assert error < tolerance, f"relative error {error:.2e}"


def repeated(block: Tensor, rows: int, place: Callable[[Tensor], Tensor]) -> Tensor:
    """`rows` rows that repeat a random block, which is quicker to draw and to check."""
    return place(block.expand(-(-rows // len(block)), *block.shape)).flatten(0, 1)[:rows]


def last_rows(block: Tensor, rows: int, count: int) -> Tensor:
    """The last `count` rows of `repeated(block, rows, ...)`."""
    return block[torch.arange(max(0, rows - count), rows) % len(block)]


@functools.cache
def cache_sweeper(engine: Engine) -> Callable[[], object]:
    """Reads enough memory to replace all that the GPU has cached.

    It uses the same API as what is timed next, which would else start with a context switch.
    """
    if engine == "cuda":
        return torch.zeros(CACHE_SWEEP_BYTES // 4, device="cuda").sum
    if on_software() or engine == "cpu":
        return lambda: None
    buffer = gpuops.resident(torch.zeros(1024, CACHE_SWEEP_BYTES // 4096))
    return functools.partial(gpuops.fused_cross_entropy, buffer, torch.zeros(1024).long())


def resident_set_bytes(line: str) -> int:
    with suppress(OSError):
        if match := re.search(rf"{line}:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return 0


def extra_bytes(contender: Contender) -> int:
    """The peak beyond what was allocated before the call, results included."""
    argument = contender.prepare()
    wait()
    gpuops.reset_peak_stats()
    if HAS_CUDA:
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM

    def peak() -> int:
        on_cuda = torch.cuda.max_memory_allocated() if HAS_CUDA else 0
        return gpuops.stats()["peak_bytes_allocated"] + on_cuda + resident_set_bytes("VmHWM")

    before = peak()
    contender.run(argument)
    wait()
    return peak() - before


def call_us(contender: Contender, argument: Any) -> float:
    start = time.perf_counter()
    result = contender.run(argument)  # noqa: F841  # freeing it is not part of the call
    if HAS_CUDA and (contender.engine == "cuda" or not torch.cuda.current_stream().query()):
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def kernel_times(contender: Contender, argument: Any) -> dict[str, float]:
    if contender.engine == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(4_000_000)  # lets the host queue every launch, so no gaps are timed
        start.record()
        contender.run(argument)
        end.record()
        end.synchronize()
        return {"all": start.elapsed_time(end) * 1e3}
    times: dict[str, float] = {}
    with gpuops.profile() as profile:
        contender.run(argument)
    for kernel in profile.kernels:
        times[kernel.name] = times.get(kernel.name, 0) + kernel.gpu_us
    return times


def measure(contender: Contender, cold_cache: bool = True) -> Measurement:
    def sample(timer: Callable[[Contender, Any], Any]) -> list[Any]:
        samples = []
        for _ in range(contender.repeats):
            argument = contender.prepare()
            if cold_cache:
                cache_sweeper("cuda" if contender.on_cuda else contender.engine)()
            wait()
            samples.append(timer(contender, argument))
        return samples

    contender.check(contender.run(contender.prepare()))
    calls = sample(call_us)
    runs = [] if contender.engine == "cpu" else sample(kernel_times)
    kernels = sorted(runs, key=lambda run: sum(run.values()))[len(runs) // 2] if runs else {}
    return Measurement(
        contender.name,
        sum(kernels.values()) if kernels else None,
        statistics.median(calls),
        extra_bytes(contender),
        kernels,
    )


def device_copies(traffic_bytes: int) -> Iterator[Contender]:
    """Copies that read and write `traffic_bytes` in all: the limit of a memory-bound kernel."""
    block = torch.randint(256, (1, 4096), dtype=torch.uint8)
    rows = traffic_bytes // 2 // 4096

    def check(copy: Tensor) -> None:
        assert torch.equal(gpuops.to_host(copy[-1:]), block)

    if HAS_CUDA:
        source = repeated(block.cuda(), rows, torch.clone)
        yield Contender("device copy (CUDA)", "cuda", lambda _: source.clone(), check)
    if "unified_memory" in gpuops.current_device().features:
        source = repeated(block, rows, torch.clone)
        target = torch.zeros_like(source)
        yield Contender("device copy (CPU)", "cpu", lambda _: target.copy_(source), check)
    else:
        source = repeated(block, rows, gpuops.resident)
        yield Contender("device copy (Vulkan)", "vulkan", lambda _: gpuops.resident(source), check)
