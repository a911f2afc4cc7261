"""Adapts the tools whose own lists of GPUs lack the device."""

import inspect
from typing import Any

import torch

from gpuops._patches import wrap
from gpuops.device._placement import current_device, is_the_default, is_vulkan

# Those of its class and of its command line.
LM_EVAL_DEFAULTS = (None, "cuda", "cuda:0")


@wrap("lm_eval.models.huggingface:HFLM.__init__")
def remember_the_request(stock: Any, self: Any, *args: Any, **options: Any) -> None:
    self._requested_device = (
        inspect.signature(stock).bind(self, *args, **options).arguments.get("device")
    )
    stock(self, *args, **options)


@wrap("lm_eval.models.huggingface:HFLM._create_model")
def load_onto_the_device(stock: Any, self: Any, *args: Any, **options: Any) -> None:
    device = getattr(self, "_requested_device", "cpu")  # a subclass may have its own __init__
    if device in LM_EVAL_DEFAULTS and is_the_default():
        device = "vulkan"
    # With several ranks, it has taken accelerate's device.
    if is_vulkan(device) and not hasattr(self, "accelerator"):
        self._device = torch.empty(0, device=device).device
    stock(self, *args, **options)


@wrap("sentence_transformers.base.model:get_device_name")
def name_the_default(stock: Any) -> str:
    return str(current_device()) if is_the_default() else stock()


@wrap(
    "transformers.generation.continuous_batching.continuous_api:ContinuousBatchingManager.__init__"
)
def batch_on_the_device(stock: Any, self: Any, model: Any, *args: Any, **options: Any) -> None:
    if not is_vulkan(model.device):
        return stock(self, model, *args, **options)
    from gpuops.hf._serving.start import start

    start(stock, self, model, *args, **options)
