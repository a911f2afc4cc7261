"""Makes "vulkan" torch's one private device."""

import importlib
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
    for name, backend in {"CUDA": torch.cuda, "XPU": torch.xpu, "MPS": torch.backends.mps}.items():
        if backend.is_available():
            silence = " Set CUDA_VISIBLE_DEVICES to nothing to silence this notice."
            warnings.warn(
                f"gpuops.device makes vulkan torch's accelerator, so backward on {name} tensors "
                f"fails in this process.{silence if name == 'CUDA' else ''}",
                stacklevel=4,
            )
    torch.utils.backend_registration.rename_privateuse1_backend("vulkan")
    _C.register_device()
    torch._register_device_module("vulkan", vulkan)
    # That path would send nn.Transformer's layers to the CPU, or need nested tensors on the device.
    torch.backends.mha.set_fastpath_enabled(False)
    torch._C._set_multithreading_enabled(False)  # backward from C++, as in _adapters.py
    importlib.import_module("gpuops.device._adapters")
    importlib.import_module("gpuops.device._lightning")
    importlib.import_module("gpuops.device._row_blocks")
    importlib.import_module("gpuops.device._tools")
    if torch.distributed.is_available():
        from gpuops.device._distributed import register_collectives

        register_collectives()
