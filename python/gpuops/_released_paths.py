"""Keeps the module paths that released pickles name."""

import sys

from gpuops.ops import attention, int8, kv_cache, loss, memory

sys.modules.update(
    {
        "gpuops._cross_entropy": loss,
        "gpuops._int8": int8,
        "gpuops._kv_cache": kv_cache,
        "gpuops._linear_cross_entropy": loss,
        "gpuops._memory": memory,
    }
)
# `torch.serialization.safe_globals` allows a class by this path alone.
loss.CrossEntropyStats.__module__ = "gpuops._cross_entropy"
vars(kv_cache)["cached_attention"] = attention.cached_attention
