"""torch.cuda.MemPools over Vulkan memory, which make resident CUDA tensors.

torch's allocator stays in charge of them, so streams, `record_stream` and its memory statistics
work as for any other tensor.
"""

import functools
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gpuops import _C
from gpuops._native import LIBRARY

_lock = threading.Lock()
# torch lets one thread at a time allocate to a pool, so each user takes one out of here.
_idle_pools: defaultdict[int, list[Any]] = defaultdict(list)
_this_thread = threading.local()


@functools.cache
def _allocator() -> Any:
    if torch.version.hip or not _C.cuda_built:
        raise RuntimeError(
            "gpuops cannot make resident GPU tensors with a ROCm build of torch, or when it was "
            "built without cuda.h. Pass CPU tensors: they reach the same GPU through Vulkan."
        )
    plugin = torch.cuda.memory.CUDAPluggableAllocator(
        str(LIBRARY), "gpuops_cuda_allocate", "gpuops_cuda_free"
    )
    allocator = plugin.allocator()
    _C.keep_forever(allocator)  # torch frees a pool's memory through it, even during exit
    return allocator


@functools.cache
def _has_pools() -> bool:
    if (backend := torch.cuda.get_allocator_backend()) == "native":
        return True
    warnings.warn(
        f"gpuops cannot make resident CUDA tensors with torch's {backend} allocator, so it makes "
        "plain ones, which its ops copy. For speed, use torch's native allocator.",
        stacklevel=2,
    )
    return False


@contextmanager
def allocating(device: int) -> Iterator[None]:
    active: set[int] = _this_thread.__dict__.setdefault("devices", set())
    if device in active or not _has_pools():
        yield
        return
    with _lock, torch.cuda.device(device):
        idle = _idle_pools[device]
        pool = idle.pop() if idle else torch.cuda.MemPool(_allocator())
    active.add(device)
    try:
        with torch.cuda.use_mem_pool(pool, device):
            yield
    finally:
        active.remove(device)
        with _lock:
            _idle_pools[device].append(pool)


def release_idle() -> None:
    """A pool keeps its free memory for as long as it lives."""
    if _allocator.cache_info().currsize == 0 or getattr(_this_thread, "devices", None):
        return
    with _lock:
        _idle_pools.clear()
    torch.cuda.empty_cache()


@torch.library.impl("gpuops::_resident_cuda_bytes", "CompositeExplicitAutograd")
def _resident_bytes(size: int, device: int) -> torch.Tensor:
    with allocating(device):
        return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))
