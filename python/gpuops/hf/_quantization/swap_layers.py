"""Puts quantized layers into a model or takes them out, and keeps its ties and config true."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from gpuops.hf._config import unshare_config
from gpuops.hf._quantization.config import FOREIGN, listing
from gpuops.hf._quantization.embedding import packed_embeddings, restore_embedding
from gpuops.hf._quantization.experts import (
    dequantized_experts,
    install_experts,
    packed_experts,
    quantized_experts,
    restore_experts,
)
from gpuops.hf._quantization.layer_choice import FromFloat
from gpuops.nn._formats.planes import PLANE_FORMATS
from gpuops.nn._quantized.layer import QuantizedLinear
from gpuops.nn._quantized.matrix import PackedMatrix
from gpuops.nn._residency import readable


def quantized_layers(model: Module) -> dict[str, QuantizedLinear]:
    """By each of their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, QuantizedLinear)}


def packed_matrices(model: Module) -> dict[str, PackedMatrix]:
    """The quantized layers, and what experts and embeddings hold."""
    return {name: each for name, each in model.named_modules() if isinstance(each, PackedMatrix)}


def has_foreign_formats(model: Module) -> bool:
    return any(each._format_name in PLANE_FORMATS for each in packed_matrices(model).values())


def quantize_layers(
    model: Any, chosen: Mapping[str, FromFloat], experts: Mapping[str, int]
) -> None:
    """Makes all the new layers before it changes the model. `experts` have their group sizes."""
    stacks = {
        key: quantized_experts(
            model.get_submodule(key.rpartition(".")[0]), model.get_parameter(key), size
        )
        for key, size in experts.items()
    }
    layers = {name: model.get_submodule(name) for name in chosen}
    # Keyed by the module, so that one with several names stays one.
    makers = {layers[name]: from_float for name, from_float in chosen.items()}
    made = {
        layer: make(as_linear(layer, layer.weight, layer.bias)) for layer, make in makers.items()
    }
    if not made and not stacks:
        return
    for key, stack in stacks.items():
        install_experts(model, key, [stack])
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for layer, replacement in made.items():
        own = dict(layer.named_parameters(recurse=False))
        holders.subtract(own.values())
        note_origin(replacement, layer, [field for field in own if holders[own[field]]])
    install_layers(model, {name: made[layer] for name, layer in layers.items()})
    record_in_config(model)


def as_linear(layer: Module, weight: Tensor, bias: Parameter | None) -> torch.nn.Linear:
    """A plain Linear like `layer`, over these tensors. A Conv1D stores its weight transposed."""
    matrix = weight.detach().t() if isinstance(layer, Conv1D) else weight.detach()
    linear = torch.nn.Linear(1, 1, bias=False, device="meta")
    linear.out_features, linear.in_features = matrix.shape
    linear.weight = Parameter(matrix)
    linear.register_parameter("bias", bias)
    return linear.train(layer.training)


def note_origin(layer: QuantizedLinear, float_layer: Module, tied: list[str]) -> None:
    """`tied` names the tensors that the float layer shared, and so did not add to the count."""
    vars(layer).update(_tied_in_float=tuple(tied), _was_conv1d=isinstance(float_layer, Conv1D))


def untie(model: Any, layers: Collection[str]) -> None:
    """`tie_weights` would put a float weight in place of their codes."""
    for prefix, part in model.named_modules():
        if isinstance(part, PreTrainedModel):
            own_ties = part.get_expanded_tied_weights_keys()
            part._tied_weights_keys = ties_outside(layers, prefix, own_ties)
            part.all_tied_weights_keys = ties_outside(layers, prefix, part.all_tied_weights_keys)


def install_layers(model: Any, layers: Mapping[str, QuantizedLinear]) -> None:
    untie(model, layers)
    for name, layer in layers.items():
        vars(layer)["_is_hf_initialized"] = True  # or init_weights would try to fill the codes
        model.set_submodule(name, layer)


def ties_outside(layers: Collection[str], prefix: str, ties: dict[str, str]) -> dict[str, str]:
    def is_replaced(key: str) -> bool:
        return f"{prefix}.{key}".lstrip(".").rpartition(".")[0] in layers

    return {
        target: source
        for target, source in ties.items()
        if not is_replaced(target) and not is_replaced(source)
    }


def record_in_config(model: Any) -> None:
    """Lists the quantized layers in a copy of the config, which other models may share."""
    unshare_config(model)
    layers = {
        without_base_prefix(model, name).replace(".base_layer", ""): layer  # PEFT's
        for name, layer in quantized_layers(model).items()
    }
    experts = {
        without_base_prefix(model, key): each.parts[0]._setting()
        for key, each in packed_experts(model).items()
    }
    if has_foreign_formats(model):
        model.config.quantization_config = {"quant_method": FOREIGN}
    elif layers or experts:
        model.config.quantization_config = listing(layers, experts)
    else:
        vars(model.config).pop("quantization_config", None)


def without_base_prefix(model: Any, name: str) -> str:
    """So that a checkpoint loads into the same backbone under another head, or under none."""
    return name.removeprefix(f"{model.base_model_prefix}.")


def dequantize_layers(model: Any, dtype: torch.dtype) -> None:
    """Makes all the new layers before it changes the model."""
    layers, embeddings = quantized_layers(model), packed_embeddings(model)
    if not packed_matrices(model) and not embeddings:
        return
    stacks = [(each, dequantized_experts(each, dtype)) for each in packed_experts(model).values()]
    with torch.inference_mode(False):
        # One each: their ties are gone, and save_pretrained refuses shared tensors without those.
        tables = {each: Parameter(each.table.dequantize(dtype)) for each in embeddings}
    names = {layer: name for name, layer in layers.items()}
    made = {layer: dequantized(model, name, dtype) for layer, name in names.items()}
    for name, layer in layers.items():
        model.set_submodule(name, made[layer])
    for packed, weights in stacks:
        restore_experts(packed, weights)
    for embedding in embeddings:
        restore_embedding(embedding, tables[embedding])
    del layers, names, made, stacks, tables
    restore_conv1d(model)
    record_in_config(model)


def dequantized(model: Any, name: str, dtype: torch.dtype) -> torch.nn.Linear:
    """A float copy of the layer `name`. Under an adapter, its weight is frozen."""
    layer, adapted = model.get_submodule(name), name.endswith(".base_layer")
    with torch.inference_mode(False):
        bias = layer.bias
        if bias is not None:
            bias = Parameter(readable(bias.detach()).to(dtype, copy=True), bias.requires_grad)
        linear = as_linear(layer, layer.dequantize(dtype), bias)
    linear.weight.requires_grad_(not adapted)
    # A layer that an earlier release pickled does not say, but its parent's constructor does.
    parent = model.get_submodule(name.removesuffix(".base_layer").rpartition(".")[0])
    was_conv1d = vars(layer).get("_was_conv1d", "Conv1D" in type(parent).__init__.__code__.co_names)
    vars(linear).update(_is_hf_initialized=True, _was_conv1d=was_conv1d)
    return linear


def restore_conv1d(model: Module) -> None:
    """Checkpoints hold these weights transposed. An adapter goes on seeing the Linear it saw."""
    for name in [name for name, each in model.named_modules() if type(each) is torch.nn.Linear]:
        linear: Any = model.get_submodule(name)
        if name.endswith(".base_layer") or not vars(linear).pop("_was_conv1d", False):
            continue
        with torch.device("meta"):
            conv = Conv1D(linear.out_features, linear.in_features)
        with torch.inference_mode(False):
            conv.weight = Parameter(linear.weight.t().contiguous(), linear.weight.requires_grad)
        conv.bias = linear.bias
        vars(conv)["_is_hf_initialized"] = True
        model.set_submodule(name, conv.train(linear.training))
