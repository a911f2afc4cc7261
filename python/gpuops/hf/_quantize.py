"""Replaces a model's linear layers with `Int8Linear`."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from gpuops.hf._int8_checkpoints import METHOD, install_layers, record_in_config
from gpuops.hf._int8_model_methods import note_ties
from gpuops.hf._int8_obstacles import obstacle_to_quantizing
from gpuops.hf._task_heads import task_heads
from gpuops.nn import Int8Linear
from gpuops.nn._int8.rotation import block_size_for

Model = TypeVar("Model", bound=Module)

# By model type, the layers where benchmarks.perplexity finds that rotating is not worth its time.
NEEDS_NO_ROTATION = {"gpt2": "attn", "llama": "self_attn"}
# Weights that users expect to stay float, or can choose with `skip`.
KNOWN_LAYERS = (torch.nn.Linear, Conv1D, torch.nn.Embedding, torch.nn.modules.conv._ConvNd)
# The share of a model in other matrices, such as fused experts, that is worth a warning.
NOTABLE_SHARE = 0.05


def quantize(
    model: Model, *, skip: Iterable[str] | None = None, rotate: Iterable[str] | None = None
) -> Model:
    """Makes the model's `Linear` and `Conv1D` layers `Int8Linear`, and returns the same model.

    If it raises, the model is unchanged. A name in `skip` or `rotate` is a run of whole parts of a
    layer's dotted name, such as "down_proj" or "layers.0"; "lm_head" is the output embeddings,
    whatever the model calls them.

    Args:
        model: A transformers model, not yet wrapped or given adapters.
        skip: The layers to leave as they are. By default the task heads: all that lies outside the
            base model, and poolers.
        rotate: The layers that rotate their input against outliers, as in `Int8Linear.from_float`.
            By default all whose width allows it, except attention's in GPT-2 and Llama.
    """
    check_model(model)
    layers = linear_layers(model)
    if skip is None:
        skipped = task_heads(model) & set(layers.values())
    else:
        skip = (skip,) if isinstance(skip, str) else tuple(skip)
        skipped = matching(model, layers, "skip", skip)
    chosen = {
        name: layer
        for name, layer in layers.items()
        if layer not in skipped and not isinstance(layer, Int8Linear)
    }
    if rotate is None:
        rotated = rotated_by_default(model, chosen)
    else:
        rotated = matching(model, layers, "rotate", rotate)
    obstacles = {name: why for name in chosen if (why := obstacle_to_quantizing(model, name))}
    if obstacles:
        staying = skipped | {layers[name] for name in obstacles}
        cure = names_covering(model, layers, staying, start=tuple(skip or ()))
        raise TypeError(
            f"quantize: cannot quantize {listed(obstacles)}. "
            f"Pass skip={cure!r} to leave such layers of this {type(model).__name__} as they are"
        )
    for name, layer in chosen.items():
        if layer in rotated and not block_size_for(in_features(layer)):
            raise ValueError(
                f"quantize: rotate expects layers whose in_features is a multiple of 4, "
                f"got {name} with {in_features(layer)}"
            )
    warn_of_float_matrices(model, set(chosen.values()))

    # Keyed by the module, so that one with several names stays one.
    replacements = {
        layer: Int8Linear.from_float(as_linear(layer), rotate=layer in rotated)
        for layer in dict.fromkeys(chosen.values())
    }
    if replacements:
        note_shared_parameters(model, replacements)
        install_layers(model, {name: replacements[layer] for name, layer in chosen.items()})
        record_in_config(model)
    return model


def check_model(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"quantize: expected model to be a transformers PreTrainedModel, got "
            f"{type(model).__name__}; quantize before wrapping a model or adding adapters, "
            "or call Int8Linear.from_float on the layers of another kind of model"
        )
    if adapted := [name for name, module in model.named_modules() if hasattr(module, "base_layer")]:
        raise TypeError(
            f"quantize: {adapted[0]} of this {type(model).__name__} has an adapter; "
            "merge the adapters first, or add them after quantizing"
        )
    settings = getattr(model.config, "quantization_config", None)
    if settings is not None and (method := dict(settings).get("quant_method")) != METHOD:
        raise TypeError(f"quantize: this {type(model).__name__} is already quantized by {method}")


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
    for wanted in [names] if isinstance(names, str) else names:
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


def names_covering(
    model: Any, layers: dict[str, Module], wanted: set[Module], start: tuple[str, ...]
) -> tuple[str, ...]:
    """`start`, and for each other wanted layer the shortest ending that names only wanted ones."""
    names, covered = list(start), matching(model, layers, "skip", start)
    for name, layer in layers.items():
        if layer in wanted and layer not in covered:
            parts = name.split(".")
            endings = (".".join(parts[first:]) for first in reversed(range(len(parts))))
            names.append(next((e for e in endings if named_by(model, layers, e) <= wanted), name))
            covered |= named_by(model, layers, names[-1])
    return tuple(names)


def listed(obstacles: dict[str, str]) -> str:
    """Each reason once, since the blocks of a model repeat them."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in obstacles.items():
        names_by_reason.setdefault(reason, []).append(name)
    return "; nor ".join(
        f"{first}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in names_by_reason.items()
    )


def warn_of_float_matrices(model: Any, chosen: set[Module]) -> None:
    out_of_reach = {
        parameter: f"{name}.{field}".lstrip(".")
        for name, module in model.named_modules()
        for field, parameter in module.named_parameters(recurse=False)
        if not isinstance(module, KNOWN_LAYERS) and parameter.dim() > 1 and len(parameter) > 1
    }
    total = model.num_parameters()
    if sum(parameter.numel() for parameter in out_of_reach) <= NOTABLE_SHARE * total:
        return
    staying = {
        parameter
        for module in model.modules()
        for field, parameter in module.named_parameters(recurse=False)
        if module not in chosen or field != "weight"
    }
    share = sum(parameter.numel() for parameter in staying) / total
    warnings.warn(
        f"quantize: {share:.0%} of this {type(model).__name__}'s parameters stay float. Only "
        "Linear and Conv1D layers become int8, not experts or other matrices that are stored as "
        f"bare parameters, such as {out_of_reach[max(out_of_reach, key=torch.numel)]}",
        stacklevel=3,
    )


def note_shared_parameters(model: Module, replacements: dict[Module, Int8Linear]) -> None:
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for layer, replacement in replacements.items():
        own = dict(layer.named_parameters(recurse=False))
        holders.subtract(own.values())
        note_ties(replacement, [field for field, parameter in own.items() if holders[parameter]])


def rotated_by_default(model: Any, layers: dict[str, Module]) -> set[Module]:
    exempt = NEEDS_NO_ROTATION.get(model.config.model_type)
    return {
        layer
        for name, layer in layers.items()
        if block_size_for(in_features(layer)) and exempt not in name.split(".")
    }


def in_features(layer: Any) -> int:
    return layer.weight.shape[0 if isinstance(layer, Conv1D) else -1]


def as_linear(layer: Any) -> torch.nn.Linear:
    """A Conv1D is a Linear that stores its weight transposed."""
    if not isinstance(layer, Conv1D):
        return layer
    columns, rows = layer.weight.shape
    linear = torch.nn.Linear(columns, rows, device="meta")
    linear.weight = torch.nn.Parameter(layer.weight.detach().t(), requires_grad=False)
    linear.bias = layer.bias
    return linear.train(layer.training)
