"""The fused layers that `optimize` puts in a model. Pickles name them, and find them here."""

from gpuops.hf._fused_layers.experts import indexed_experts
from gpuops.hf._fused_layers.functions import (
    attention_rotating_by_half_tables,
    attention_with_sinks,
    delta_rule_mixer,
    rotating_attention,
)
from gpuops.hf._fused_layers.joined import adapted_linear, joined_attention
from gpuops.hf._fused_layers.layers import (
    gated_mlp,
    gated_norm,
    joint_mlp,
    offset_norm,
    plain_norm,
    whole_gelu,
)
from gpuops.hf._fused_layers.routers import float32_router, softmax_router

__all__ = [
    "adapted_linear",
    "attention_rotating_by_half_tables",
    "attention_with_sinks",
    "delta_rule_mixer",
    "float32_router",
    "gated_mlp",
    "gated_norm",
    "indexed_experts",
    "joined_attention",
    "joint_mlp",
    "offset_norm",
    "plain_norm",
    "rotating_attention",
    "softmax_router",
    "whole_gelu",
]
