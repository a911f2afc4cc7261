"""Chooses how a model on the device is batched, and fits the cache to the device's memory."""

import copy
import warnings
from typing import Any

import torch
import transformers
from torch.torch_version import TorchVersion
from transformers.generation.continuous_batching import cache, continuous_api

from gpuops import _C
from gpuops.device import vulkan

OLDEST_PAGED = "5.27"  # earlier caches have other layouts
# transformers' own defaults suit a far larger GPU than most.
BATCH_TOKENS, LEAST_BATCH_TOKENS, BATCH_REQUESTS = 2048, 256, 256


def obstacle_in(model: Any, config: Any) -> str | None:
    if TorchVersion(transformers.__version__) < OLDEST_PAGED:
        return f"it needs transformers {OLDEST_PAGED} or later"
    if config.default_compile_level or config.varlen_compile_config or config.decode_compile_config:
        return "it was asked to compile"
    from gpuops.hf._serving.steps import obstacle_to_paging

    return obstacle_to_paging(model.eval())


def with_defaults(config: Any, hints: Any) -> Any:
    config = copy.copy(config)
    requests = getattr(hints, "num_requests", 0)
    if config.max_batch_tokens is None:
        prompts = requests * hints.max_prompt_length if requests else BATCH_TOKENS
        config.max_batch_tokens = max(min(prompts, BATCH_TOKENS), LEAST_BATCH_TOKENS)
    if config.max_requests_per_batch is None:
        config.max_requests_per_batch = min(requests or BATCH_REQUESTS, BATCH_REQUESTS)
    return config


def fit_to_memory(config: Any, device: torch.device, is_paged: bool) -> None:
    """transformers takes its share of the host's memory, or of CUDA's."""
    vulkan.empty_cache()
    room = config.max_memory_percent * vulkan.mem_get_info(device)[0]
    if not is_paged:  # most of it may go to one mask
        room = min(room, _C.largest_allocation(device.index))
    user: Any = (
        continuous_api if hasattr(continuous_api, "get_device_and_memory_breakdown") else cache
    )
    _, total, *used = user.get_device_and_memory_breakdown()
    config.max_memory_percent = room / (total - max(used))


def start(
    stock: Any,
    manager: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    workload_hints: Any = None,
) -> None:
    """Takes the place of `ContinuousBatchingManager.__init__`, which is `stock`."""
    is_stock = type(manager) is continuous_api.ContinuousBatchingManager
    obstacle = obstacle_in(model, continuous_batching_config) if is_stock else "it is a subclass"
    if obstacle is None:
        from gpuops.hf._serving.manager import Manager

        manager.__class__, manager.hints = Manager, workload_hints
    else:
        warnings.warn(
            f"gpuops: continuous batching uses transformers' slower attention: {obstacle}",
            stacklevel=1,
        )
    config = with_defaults(continuous_batching_config, workload_hints)
    stock(manager, model, generation_config, config, workload_hints)
    fit_to_memory(manager.continuous_batching_config, model.device, obstacle is None)
