"""Has the Trainer, accelerate and `pipeline` choose the `vulkan` device."""

import importlib

import torch


def use_vulkan() -> None:
    """Makes the `vulkan` device the default of the Trainer, TRL, accelerate and `pipeline`.

    It imports `gpuops.device`. Call it before making `TrainingArguments`. `use_cpu=True` and a
    pipeline's `device` argument still choose another device. Under `torchrun` it selects this
    rank's GPU.
    """
    placement = importlib.import_module("gpuops.device._placement")
    placement.take_this_ranks_gpu()
    torch.empty(0, device="vulkan")  # raises the cause if there is no device
    placement.make_the_default()
