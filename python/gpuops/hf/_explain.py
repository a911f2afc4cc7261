"""Says what gpuops does for a model, and why it does no more."""

from collections import Counter
from typing import Any

import torch

from gpuops.hf import _fused_layers as layers
from gpuops.hf._architectures import architecture_of
from gpuops.hf._fused_layers.recognition import recognized
from gpuops.hf._fused_loss.obstacles import (
    head_name,
    is_patched,
    obstacle_in_head,
    obstacle_to_patching,
)
from gpuops.hf._generation.make_cache import obstacle_to_caching
from gpuops.hf._generation.replay_obstacles import obstacle_in_model
from gpuops.hf._optimize import generating, obstacle_to_generating, transformers_model
from gpuops.hf._quantization.layer_choice import linear_layers, listed
from gpuops.hf._quantization.obstacles import obstacle_to_quantizing
from gpuops.hf._subclass import changes_of
from gpuops.nn._quantized.layer import QuantizedLinear
from gpuops.nn._quantized.matrix import PackedMatrix

LAYERS: dict[str, set[Any]] = {
    "Fused norms": {layers.plain_norm, layers.offset_norm, layers.gated_norm},
    "Fused activations": {layers.gated_mlp, layers.joint_mlp, layers.whole_gelu},
    "Fused rotations": {layers.rotating_attention, layers.attention_rotating_by_half_tables},
}
# Only a model that has one of these gets its row.
RARER_LAYERS: dict[str, set[Any]] = {
    "Fused sinks": {layers.attention_with_sinks},
    "Fused delta rule": {layers.delta_rule_mixer},
    "Fused adapters": {layers.adapted_linear},
    "Indexed experts": {layers.indexed_experts},
}
NO_MODULE = "no: no module computes what the fused layer does"
NOT_CALLED = "no: optimize has not been called"
NOT_ON_DEVICE = "no: the model is not on the vulkan device"


def explain(model: torch.nn.Module) -> str:
    """A short table of each part of `optimize`: whether it is in use, and if not, why.

    It also gives the bytes that the weights take in each format, and the layers that `quantize`
    could not take.

    Args:
        model: Any transformers model, or a PEFT model of one.
    """
    inner = transformers_model("explain", model)
    rows = {"Fused loss": loss_state(model, inner)}
    rows |= {title: layer_state(inner, kinds) for title, kinds in LAYERS.items()}
    rarer = {title: layer_state(inner, kinds) for title, kinds in RARER_LAYERS.items()}
    rows |= {title: state for title, state in rarer.items() if state != NO_MODULE}
    rows |= {"Replayed decoding": replay_state(inner), "Weights": weight_bytes(inner)}
    if unquantized := layers_left_float(inner):
        rows["Not quantized"] = listed(unquantized)
    return "\n".join(f"{title:19}{state}" for title, state in rows.items())


def loss_state(model: Any, inner: Any) -> str:
    if obstacle := obstacle_to_patching(model):
        return f"no: {obstacle}"
    if not is_patched(inner):
        return NOT_CALLED
    if (name := head_name(inner)) is None:
        return "partly: the logits are held, since the head is not one that the forward can defer"
    reason = obstacle_in_head(inner.get_submodule(name))
    return f"partly: the logits are held, since {name} {reason}" if reason else "yes"


def layer_state(model: Any, kinds: set[Any]) -> str:
    if count := sum(bool(kinds & changes_of(module)) for module in model.modules()):
        return f"yes, in {count} modules" if model.device.type == "vulkan" else NOT_ON_DEVICE
    if any(kinds.intersection(recognized(module)) for module in model.modules()):
        return NOT_CALLED
    return NO_MODULE


def replay_state(model: Any) -> str:
    if obstacle := obstacle_to_generating(model):
        return f"no: {obstacle}"
    if generating not in changes_of(model):
        return NOT_CALLED
    if obstacle := obstacle_to_caching(model):
        return f"no: {obstacle}"
    if obstacle := obstacle_in_model(model):
        return f"no: {obstacle}"
    if model.device.type != "vulkan":
        return NOT_ON_DEVICE
    return "yes" if architecture_of(model) else "if its step suits a graph: generate warns if not"


def weight_bytes(model: Any) -> str:
    sizes: Counter[str] = Counter()
    for parameter in model.parameters():
        sizes[str(parameter.dtype).removeprefix("torch.")] += parameter.nbytes
    for layer in model.modules():
        if isinstance(layer, PackedMatrix):
            sizes[layer._format_name] += sum(field.nbytes for field in layer._packed())
    return ", ".join(f"{size:,} bytes in {name}" for name, size in sizes.most_common())


def layers_left_float(model: Any) -> dict[str, str]:
    layers = linear_layers(model)
    floats = [name for name, layer in layers.items() if not isinstance(layer, QuantizedLinear)]
    if len(floats) == len(layers):
        return {}
    return {name: why for name in floats if (why := obstacle_to_quantizing(model, name))}
