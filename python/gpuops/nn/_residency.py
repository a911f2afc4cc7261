"""Moves a module's tensors into resident memory and out of it."""

from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter

TensorOrParameter = TypeVar("TensorOrParameter", bound=Tensor)


# Python names the overload, since choosing one is slow. TorchScript can only call the packet.
def is_resident(tensor: Tensor) -> bool:
    if torch.jit.is_scripting():
        return torch.ops.gpuops.is_resident(tensor)
    else:
        return torch.ops.gpuops.is_resident.default(tensor)


def resident(tensor: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return torch.ops.gpuops.resident(tensor)
    else:
        return torch.ops.gpuops.resident.default(tensor)


def to_host(tensor: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return torch.ops.gpuops.to_host(tensor)
    else:
        return torch.ops.gpuops.to_host.default(tensor)


def readable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy in host memory if the CPU might have to read it from video memory."""
    if tensor.is_cpu and is_resident(tensor):
        return to_host(tensor)
    return tensor


def kept(tensor: Tensor) -> Tensor:
    """`tensor` as a module keeps it: resident, contiguous and usable outside inference mode."""
    if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript must not see the body
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return kept(tensor)
    if tensor.is_contiguous() and not tensor.is_inference() and is_resident(tensor):
        return tensor
    return resident(tensor.detach().contiguous())


def resident_copy(tensor: TensorOrParameter) -> TensorOrParameter:
    """A resident copy with no history. That of a parameter is a parameter."""
    with torch.inference_mode(False):
        copy = resident(tensor.detach())
        if isinstance(tensor, Parameter):
            copy = Parameter(copy, tensor.requires_grad)
    return cast(TensorOrParameter, copy)


def resident_zeros(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made without a plain tensor of that size."""
    if device.type == "vulkan":
        return torch.zeros(shape, dtype=dtype, device=device)
    return resident(torch.zeros([1], dtype=dtype, device=device).expand(shape))
