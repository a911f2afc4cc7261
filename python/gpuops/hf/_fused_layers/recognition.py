"""Finds the modules that a fused layer can stand in for.

A module is changed only if its forward is transformers' own, and gives what the fused op would on
a small sample.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from gpuops.hf._fused_layers.experts import recognize_experts
from gpuops.hf._fused_layers.function_recognition import (
    recognize_delta_rule,
    recognize_rotation,
    recognize_sinks,
)
from gpuops.hf._fused_layers.functions import attention_rotating_by_half_tables, rotating_attention
from gpuops.hf._fused_layers.joined import fuse_adapters, has_three_projections, joined_attention
from gpuops.hf._fused_layers.layers import (
    epsilon_of,
    gated_mlp,
    gated_norm,
    joint_mlp,
    offset_norm,
    plain_norm,
    whole_gelu,
)
from gpuops.hf._fused_layers.routers import recognize_router
from gpuops.hf._fused_layers.samples import agrees, result_of, sample, sampling, twin_of
from gpuops.hf._stock_code import is_as_shipped
from gpuops.hf._subclass import Members, change, home_of, stock_class

ROTATING = (rotating_attention, attention_rotating_by_half_tables)
GATED_PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")


def fuse_layers(model: nn.Module) -> None:
    for module in model.modules():
        for members in recognized(module):
            change(module, members)
        fuse_adapters(module)


def recognized(module: nn.Module) -> list[Members]:
    stock: Any = type(module)
    is_plain = stock_class(module) is stock and "forward" not in vars(module)
    if not is_plain or not home_of(inspect.unwrap(stock.forward)).startswith("transformers."):
        return []
    with sampling():
        found = [members for recognize in RECOGNIZERS if (members := recognize(module))]
    # Only self-attention rotates, and so has one input.
    if {*ROTATING} & {*found} and has_three_projections(module):
        found.append(joined_attention)
    return found if found and is_as_shipped(stock) else []


def widely_spread() -> Tensor:
    """Large enough for any clamp to show."""
    return sample(2, 3, 8) * torch.tensor([[1e-2], [1.0], [1e5]]).float()


def count_arguments(module: nn.Module) -> int:
    return len(inspect.signature(module.forward).parameters)


def norm_sample(module: Any, arguments: int) -> tuple[Any, Tensor, Tensor] | None:
    """A twin with a varied weight, an input, and that normalized."""
    eps = epsilon_of(module)
    is_candidate = list(module._parameters) == ["weight"] and not module._modules
    if not (is_candidate and isinstance(eps, float) and count_arguments(module) == arguments):
        return None
    if module._buffers or module.weight is None or module.weight.dim() != 1:
        return None
    width = len(module.weight)
    # The middle row is small enough for eps to count.
    x = (sample(2, 3, width) + 1) * torch.tensor([[1.0], [eps**0.5 or 1e-3], [1e4]]).float()
    twin = twin_of(module, _parameters={"weight": sample(width).flip(0)})
    return twin, x, F.rms_norm(x, [width], eps=eps)


def recognize_gated_norm(module: Any) -> Members | None:
    if (found := norm_sample(module, 2)) is None:
        return None
    twin, x, normalized = found
    expected = normalized * twin.weight * F.silu(gate := x.flip(1))
    is_right = agrees(result_of(twin.forward, x, gate), expected)
    narrow = result_of(twin.forward, x.bfloat16(), gate.bfloat16())
    has_names = list(inspect.signature(module.forward).parameters) == ["hidden_states", "gate"]
    return (
        gated_norm
        if is_right and has_names and getattr(narrow, "dtype", None) == torch.bfloat16
        else None
    )


def recognize_norm(module: Any) -> Members | None:
    if (found := norm_sample(module, 1)) is None:
        return None
    twin, x, normalized = found
    weight, result = twin.weight, result_of(twin.forward, x)
    # Some, as T5's, give the weight's dtype instead of the input's.
    twin._parameters = {"weight": weight.bfloat16()}
    if any(
        getattr(result_of(twin.forward, y), "dtype", None) != y.dtype for y in (x, x.bfloat16())
    ):
        return None
    offsets = (0.0, plain_norm), (1.0, offset_norm)
    return next(
        (m for offset, m in offsets if agrees(result, normalized * (weight + offset))), None
    )


def consists_of(module: nn.Module, parts: dict[str, Any]) -> bool:
    """A tensor of its own might leave the sample alone now, and change later."""
    is_bare = not module._parameters and not module._buffers
    return is_bare and module._modules.keys() == parts.keys() and count_arguments(module) == 1


def curve(x: Tensor) -> Tensor:
    """Stands in for an activation."""
    return x + x.sin()


def recognize_gated_mlp(module: Any) -> Members | None:
    parts = dict(zip(GATED_PARTS, (torch.neg, torch.fliplr, torch.flipud, curve), strict=True))
    if not consists_of(module, parts):
        return None
    twin, x = twin_of(module, _modules=parts), widely_spread()
    expected = (curve(-x) * x.fliplr()).flipud()
    return gated_mlp if agrees(result_of(twin.forward, x), expected) else None


def recognize_joint_mlp(module: Any) -> Members | None:
    """Phi-3's and GLM's, whose gate and up projections are one layer."""
    parts = {"gate_up_proj": torch.neg, "activation_fn": curve, "down_proj": torch.flipud}
    if not consists_of(module, parts):
        return None
    twin, x = twin_of(module, _modules=parts), widely_spread()
    gate, up = x.neg().chunk(2, -1)
    return joint_mlp if agrees(result_of(twin.forward, x), (curve(gate) * up).flipud()) else None


def recognize_gelu(module: Any) -> Members | None:
    """GPT-2's is written as eight ops."""
    if type(module) is not activations.NewGELUActivation:
        return None
    x = sample(16)
    return whole_gelu if agrees(module.forward(x), F.gelu(x, approximate="tanh")) else None


RECOGNIZERS = (
    recognize_norm,
    recognize_gated_mlp,
    recognize_joint_mlp,
    recognize_gelu,
    recognize_gated_norm,
    recognize_experts,
    recognize_router,
    recognize_rotation,
    recognize_sinks,
    recognize_delta_rule,
)
