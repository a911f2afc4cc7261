"""Replaces a model's linear layers with `Int8Linear`."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from gpuops.hf._int8_checkpoints import METHOD, install_layers, record_in_config
from gpuops.hf._int8_obstacles import obstacle_to_quantizing
from gpuops.nn import Int8Linear
from gpuops.nn._rotation import block_size_for

Model = TypeVar("Model", bound=Module)

DEFAULT_SKIP = ("lm_head",)
# By model type, the layers where benchmarks.perplexity finds that rotating is not worth its time.
NEEDS_NO_ROTATION = {"gpt2": "attn", "llama": "self_attn"}


def quantize(
    model: Model, *, skip: Iterable[str] = DEFAULT_SKIP, rotate: Iterable[str] | None = None
) -> Model:
    """Makes the model's `Linear` and `Conv1D` layers `Int8Linear`, and returns the same model.

    If it raises, the model is unchanged. A name in `skip` or `rotate` is a run of whole parts of a
    layer's dotted name, such as "down_proj" or "layers.0"; "lm_head" is the output embeddings,
    whatever the model calls them.

    Args:
        model: A transformers model, not yet wrapped or given adapters.
        skip: The layers to leave as they are.
        rotate: The layers that rotate their input against outliers, as in `Int8Linear.from_float`.
            By default all whose width allows it, except attention's in GPT-2 and Llama.
    """
    check_model(model)
    layers = linear_layers(model)
    # A model without a head has nothing that the default could skip.
    skipped = matching(model, layers, "skip", skip, must_match=skip is not DEFAULT_SKIP)
    chosen = {
        name: layer
        for name, layer in layers.items()
        if layer not in skipped and not isinstance(layer, Int8Linear)
    }
    if rotate is None:
        rotated = rotated_by_default(model, chosen)
    else:
        rotated = matching(model, layers, "rotate", rotate, must_match=True)
    for name, layer in chosen.items():
        if obstacle := obstacle_to_quantizing(model, name):
            raise TypeError(
                f"quantize: cannot quantize {name} of this {type(model).__name__}: {obstacle}; "
                f"add {name.rpartition('.')[2]!r} to skip to leave such layers as they are"
            )
        if layer in rotated and not block_size_for(in_features(layer)):
            raise ValueError(
                f"quantize: rotate expects layers whose in_features is a multiple of 4, "
                f"got {name} with {in_features(layer)}"
            )

    # Keyed by the module, so that one with several names stays one.
    replacements = {
        layer: Int8Linear.from_float(as_linear(layer), rotate=layer in rotated)
        for layer in dict.fromkeys(chosen.values())
    }
    if replacements:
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


def matching(
    model: Any, layers: dict[str, Module], argument: str, names: Iterable[str], must_match: bool
) -> set[Module]:
    found: set[Module] = set()
    for wanted in [names] if isinstance(names, str) else names:
        if not isinstance(wanted, str):
            raise TypeError(
                f"quantize: expected {argument} to hold names, got a {type(wanted).__name__}"
            )
        head = model.get_output_embeddings() if wanted == "lm_head" else None
        matches = {
            layer for name, layer in layers.items() if f".{wanted}." in f".{name}." or layer is head
        }
        if must_match and not matches:
            endings = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise ValueError(
                f"quantize: expected {argument} to name linear layers of this "
                f"{type(model).__name__}, such as {', '.join(endings)}; got {wanted!r}"
            )
        found |= matches
    return found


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
