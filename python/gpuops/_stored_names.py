"""The paths by which pickles name gpuops' classes and functions. They must never change.

Public functions that are not listed are stored by the module that defines them, so moving one needs
a row here.
"""

import importlib
import sys

import torch

# By a stored module: where its names are now, and those of them that new pickles store under it.
STORED: dict[str, tuple[str, list[str]]] = {
    "gpuops": ("gpuops", ["PackedInt4", "PackedInt8", "TokenScores"]),
    "gpuops.nn": (
        "gpuops.nn",
        [
            "CrossEntropyLoss",
            "Int4Linear",
            "Int8Linear",
            "KVCache",
            "_TextureCache",
            "_PackedLinear",
            "_PackedMatrix",
        ],
    ),
    "gpuops._cross_entropy": ("gpuops", ["CrossEntropyStats"]),
    "gpuops._int8": ("gpuops", []),
    "gpuops._kv_cache": ("gpuops", []),
    "gpuops._linear_cross_entropy": ("gpuops", []),
    "gpuops._memory": ("gpuops", []),
}
STORED_BY_HF: dict[str, tuple[str, list[str]]] = {
    "gpuops.hf": ("gpuops.hf", ["QuantizationConfig"]),
    "gpuops.hf._cache": (
        "gpuops.hf._generation.cache",
        ["Padding", "ResidentCache", "ResidentLayer"],
    ),
    "gpuops.hf._layers": (
        "gpuops.hf._fused_layers",
        [
            *("gated_mlp", "joint_mlp", "offset_norm", "plain_norm", "gated_norm", "whole_gelu"),
            *("rotating_attention", "attention_rotating_by_half_tables", "attention_with_sinks"),
            *("delta_rule_mixer", "indexed_experts", "adapted_linear", "joined_attention"),
            *("softmax_router", "float32_router"),
        ],
    ),
    "gpuops.hf._loss": (
        "gpuops.hf._fused_loss.patch",
        ["blank_patched_model", "fused_loss", "patch_loss"],
    ),
    "gpuops.hf._loss_bypass": ("gpuops.hf._fused_loss.bypass", ["warn_unless_marked"]),
    "gpuops.hf._embedding": ("gpuops.hf._quantization.embedding", ["packed_embedding"]),
    "gpuops.hf._make_cache": ("gpuops.hf", ["make_cache"]),
    "gpuops.hf._optimize": ("gpuops.hf._optimize", ["blank_optimized_model", "generating"]),
    "gpuops.hf._quantize": ("gpuops.hf", ["dequantize", "quantize"]),
    "gpuops.hf._subclass": ("gpuops.hf._subclass", ["blank_module"]),
}
# `torch.load` takes these with `weights_only`.
LOADED_AS_WEIGHTS = {
    *("PackedInt4", "PackedInt8", "TokenScores"),
    *("Int4Linear", "Int8Linear", "KVCache", "_TextureCache"),
}


def keep(table: dict[str, tuple[str, list[str]]]) -> None:
    for stored, (home, names) in table.items():
        module = sys.modules[stored] = importlib.import_module(home)
        for name in names:
            value = getattr(module, name)
            value.__module__, value.__qualname__ = stored, name
            if name in LOADED_AS_WEIGHTS:
                torch.serialization.add_safe_globals([value])
