"""Makes "vulkan" torch's one private device."""

import warnings

import torch

from gpuops import _C
from gpuops.device import vulkan
from gpuops.device._adapters import adapt_libraries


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
    torch.utils.backend_registration.rename_privateuse1_backend("vulkan")
    _C.register_device()
    torch._register_device_module("vulkan", vulkan)
    # Autograd makes its devices' threads at the first backward, which may have been before this
    # import. Ops return at once, so the caller's own thread serves as well.
    torch._C._set_multithreading_enabled(False)
    # That path would send nn.Transformer's layers to the CPU, or need nested tensors on the device.
    torch.backends.mha.set_fastpath_enabled(False)
    adapt_libraries()
    if torch.distributed.is_available():
        from gpuops.device._distributed import register_collectives

        register_collectives()
