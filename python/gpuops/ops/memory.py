"""Tensors whose memory the kernels address in place."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from gpuops import _C, _cuda_pool
from gpuops._native import ops


def resident(tensor: Tensor) -> Tensor:
    """A copy of `tensor` on the same torch device, in memory that the kernels address in place.

    Differentiable, like `clone`. On a discrete GPU a resident CPU tensor lies in video memory,
    which the CPU writes quickly but reads very slowly: read it through `to_host`.
    """
    return ops.resident.default(tensor)


def is_resident(tensor: Tensor) -> bool:
    """Whether `tensor` is resident, or a view of a tensor that is."""
    return ops.is_resident.default(tensor)


def to_host(tensor: Tensor) -> Tensor:
    """A copy of `tensor` in ordinary CPU memory, made at bus speed. Differentiable."""
    return tensor.cpu() if tensor.device.type in ("cuda", "vulkan") else ops.to_host.default(tensor)


def resident_allocations() -> AbstractContextManager[None]:
    """Inside, the CUDA tensors that this thread makes on the current device are resident.

    Does nothing where torch has no CUDA device.
    """
    if not torch.cuda.is_available():
        return nullcontext()
    return _cuda_pool.allocating(torch.cuda.current_device())


def empty_cache() -> None:
    """Returns cached staging, scratch and resident memory to the driver, and drops imports."""
    _cuda_pool.release_idle()
    _C.empty_cache()
