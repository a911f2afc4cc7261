"""Fused cross-entropy, KV cache and int8 ops for PyTorch, as Vulkan kernels."""

from gpuops import _native  # noqa: F401  # first: it checks torch's version before anything loads

# isort: split
import _gpuops_autoload
from gpuops import _stored_names, nn
from gpuops._runtime import (
    DeviceInfo,
    KernelTime,
    Profile,
    current_device,
    devices,
    profile,
    reset_peak_stats,
    set_device,
    stats,
    synchronize,
)
from gpuops.ops.attention import cached_attention
from gpuops.ops.delta_rule import gated_delta_rule
from gpuops.ops.int4 import PackedInt4, dequantize_int4, int4_linear, quantize_pack_int4
from gpuops.ops.int8 import PackedInt8, dequantize_int8, int8_linear, quantize_pack_int8
from gpuops.ops.kv_cache import kv_cache_update
from gpuops.ops.layers import gated_activation, rms_norm, rope
from gpuops.ops.loss import (
    CrossEntropyStats,
    fused_cross_entropy,
    fused_cross_entropy_,
    linear_cross_entropy,
)
from gpuops.ops.memory import (
    empty_cache,
    is_resident,
    resident,
    resident_allocations,
    to_host,
)
from gpuops.ops.scores import TokenScores, linear_distillation_loss, linear_log_probs

_stored_names.keep(_stored_names.STORED)

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyStats",
    "DeviceInfo",
    "KernelTime",
    "PackedInt4",
    "PackedInt8",
    "Profile",
    "TokenScores",
    "cached_attention",
    "current_device",
    "dequantize_int4",
    "dequantize_int8",
    "devices",
    "empty_cache",
    "fused_cross_entropy",
    "fused_cross_entropy_",
    "gated_activation",
    "gated_delta_rule",
    "int4_linear",
    "int8_linear",
    "is_resident",
    "kv_cache_update",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_log_probs",
    "nn",
    "profile",
    "quantize_pack_int4",
    "quantize_pack_int8",
    "reset_peak_stats",
    "resident",
    "resident_allocations",
    "rms_norm",
    "rope",
    "set_device",
    "stats",
    "synchronize",
    "to_host",
]

if _gpuops_autoload.is_asked_for():
    from gpuops import _autoload  # noqa: F401
