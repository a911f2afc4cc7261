"""Makes "vulkan" torch's one private device."""

import warnings

import torch

from gpuops import _C
from gpuops.device import vulkan


def register() -> None:
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        raise ImportError(
            f"torch has room for one added device, and {owner!r} has taken it. "
            "Import either that extension or gpuops.device."
        )
    if torch.cuda.is_available():
        warnings.warn(
            "gpuops.device makes vulkan torch's accelerator, so backward on CUDA tensors fails in "
            "this process. Set CUDA_VISIBLE_DEVICES to nothing to silence this notice.",
            stacklevel=4,
        )
    torch.utils.rename_privateuse1_backend("vulkan")
    _C.register_device()
    torch._register_device_module("vulkan", vulkan)
    print_from_the_host()


def print_from_the_host() -> None:
    """torch chooses a number format with float64 ops, which would each warn of a fallback."""
    format_values = torch._tensor_str._tensor_str

    def format_a_copy(tensor: torch.Tensor, indent: int) -> str:
        return format_values(tensor.cpu() if tensor.device.type == "vulkan" else tensor, indent)

    torch._tensor_str._tensor_str = format_a_copy  # type: ignore[assignment]
