"""Has the Trainer, accelerate and `pipeline` choose the `vulkan` device."""

import importlib
import os

import torch

from gpuops._after_import import after_import
from gpuops._patches import add
from gpuops.hf._fused_loss import trl


def use_vulkan() -> None:
    """Makes the `vulkan` device the default of the Trainer, TRL, accelerate and `pipeline`.

    It imports `gpuops.device`. Call it before making `TrainingArguments`. `use_cpu=True` and a
    pipeline's `device` argument still choose another device. Under `torchrun` it selects this
    rank's GPU.
    """
    importlib.import_module("gpuops.device._placement").take_this_ranks_gpu()
    torch.empty(0, device="vulkan")  # raises the cause if there is no device
    os.environ["ACCELERATE_TORCH_DEVICE"] = "vulkan"
    add("transformers.training_args:is_torch_bf16_gpu_available", lambda: True)
    after_import(trl.MODULE, trl.warn_unless_adapted)
