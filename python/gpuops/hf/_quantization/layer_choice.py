"""Decides which of a model's layers are quantized, and how."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from gpuops.hf._fused_layers.experts import has_interface
from gpuops.hf._quantization.config import QuantizationConfig
from gpuops.hf._quantization.experts import experts_in, float_experts
from gpuops.hf._quantization.obstacles import obstacle_to_quantizing
from gpuops.hf._quantization.task_heads import task_heads
from gpuops.nn import Int4Linear, Int8Linear
from gpuops.nn._int8.rotation import block_size_for
from gpuops.nn._quantized.layer import QuantizedLinear

FromFloat = Callable[[torch.nn.Linear], QuantizedLinear]

# By model type, the layers where benchmarks.perplexity finds that rotating is not worth its time.
NEEDS_NO_ROTATION = {"gpt2": "attn", "llama": "self_attn"}
# Weights that users expect to stay float, or can choose with `skip`.
KNOWN_LAYERS = (torch.nn.Linear, Conv1D, torch.nn.Embedding, torch.nn.modules.conv._ConvNd)
# The share of a model in other matrices, such as unusual experts, that is worth a warning.
NOTABLE_SHARE = 0.05


def choose_layers(model: Any, config: QuantizationConfig) -> dict[str, FromFloat]:
    """By each of their names. One that cannot be quantized stays float. It reads no weight."""
    skip, rotate = config.skip, config.rotate
    layers = linear_layers(model)
    if skip is None:
        skipped = task_heads(model) & set(layers.values())
    else:
        skipped = matching(model, layers | experts_in(model), "skip", skip)
    skipped |= kept_in_float32(model, layers)
    chosen = {
        name: layer
        for name, layer in layers.items()
        if layer not in skipped and not isinstance(layer, QuantizedLinear)
    }
    # A head in 4 bits more than doubles GPT-2's perplexity.
    in_8_bits = task_heads(model) if config.bits == 4 else set(chosen.values())
    if rotate is None:
        rotated = rotated_by_default(model, chosen) & in_8_bits
    else:
        rotated = matching(model, layers, "rotate", rotate)
    obstacles = {name: why for name in chosen if (why := obstacle_to_quantizing(model, name))}
    staying = {layers[name] for name in obstacles}
    chosen = {name: layer for name, layer in chosen.items() if layer not in staying}
    if obstacles and not chosen:
        raise TypeError(
            f"quantize: cannot quantize {listed(obstacles)}. "
            f"That leaves no layer of this {type(model).__name__} to quantize"
        )
    for name, layer in chosen.items():
        if layer in rotated and not block_size_for(in_features(layer)):
            raise ValueError(
                f"quantize: rotate expects layers whose in_features is a multiple of 4, "
                f"got {name} with {in_features(layer)}"
            )
    experts = {model.get_submodule(key.rpartition(".")[0]) for key in choose_experts(model, config)}
    warn_of_float_matrices(model, set(chosen.values()), experts)
    return {
        name: partial(Int8Linear.from_float, rotate=layer in rotated)
        if layer in in_8_bits
        else partial(Int4Linear.from_float, group_size=config.group_size)
        for name, layer in chosen.items()
    }


def choose_experts(model: Any, config: QuantizationConfig) -> dict[str, int]:
    """The group size of each 3-D parameter that is to be packed, or 0 for int8."""
    modules = experts_in(model)
    skipped = {each for wanted in config.skip or () for each in named_by(model, modules, wanted)}
    size = config.group_size if config.bits == 4 else 0
    return {key: size for key, module in float_experts(model).items() if module not in skipped}


def kept_in_float32(model: Any, layers: dict[str, Module]) -> set[Module]:
    """The layers whose results would overflow in a float16 model, such as T5's `wo`."""
    names = model._keep_in_fp32_modules if model.dtype == torch.float16 else None
    return {layer for wanted in names or () for layer in named_by(model, layers, wanted)}


def linear_layers(model: Module) -> dict[str, Module]:
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Linear | Conv1D)
    }


def named_by(model: Any, layers: dict[str, Module], wanted: str) -> set[Module]:
    head = model.get_output_embeddings() if wanted == "lm_head" else None
    return {
        layer for name, layer in layers.items() if f".{wanted}." in f".{name}." or layer is head
    }


def matching(
    model: Any, layers: dict[str, Module], argument: str, names: Iterable[str]
) -> set[Module]:
    found: set[Module] = set()
    for wanted in names:
        if not isinstance(wanted, str):
            raise TypeError(
                f"quantize: expected {argument} to hold names, got a {type(wanted).__name__}"
            )
        matches = named_by(model, layers, wanted)
        if not matches:
            endings = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise ValueError(
                f"quantize: expected {argument} to name linear layers of this "
                f"{type(model).__name__}, such as {', '.join(endings)}; got {wanted!r}"
            )
        found |= matches
    return found


def listed(obstacles: dict[str, str]) -> str:
    """Each reason once, since the blocks of a model repeat them."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in obstacles.items():
        names_by_reason.setdefault(reason, []).append(name)
    return "; nor ".join(
        f"{first}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in names_by_reason.items()
    )


def warn_of_float_matrices(model: Any, chosen: set[Module], experts: set[Module]) -> None:
    out_of_reach = {
        parameter: f"{name}.{field}".lstrip(".")
        for name, module in model.named_modules()
        for field, parameter in module.named_parameters(recurse=False)
        if not isinstance(module, KNOWN_LAYERS)
        and not has_interface(module)
        and parameter.dim() > 1
        and len(parameter) > 1
    }
    total = model.num_parameters()
    if sum(parameter.numel() for parameter in out_of_reach) <= NOTABLE_SHARE * total:
        return
    staying = {
        parameter
        for module in model.modules()
        for field, parameter in module.named_parameters(recurse=False)
        if module not in experts and (module not in chosen or field != "weight")
    }
    share = sum(parameter.numel() for parameter in staying) / total
    warnings.warn(
        f"quantize: {share:.0%} of this {type(model).__name__}'s parameters stay float. Only "
        "Linear and Conv1D layers and experts with transformers' usual interface are quantized, "
        f"not other bare parameters, such as {out_of_reach[max(out_of_reach, key=torch.numel)]}",
        stacklevel=4,
    )


def rotated_by_default(model: Any, layers: dict[str, Module]) -> set[Module]:
    exempt = NEEDS_NO_ROTATION.get(model.config.model_type)
    return {
        layer
        for name, layer in layers.items()
        if block_size_for(in_features(layer)) and exempt not in name.split(".")
    }


def in_features(layer: Any) -> int:
    return layer.weight.shape[0 if isinstance(layer, Conv1D) else -1]
