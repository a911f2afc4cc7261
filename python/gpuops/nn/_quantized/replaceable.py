"""Whether a float layer does anything that a quantized copy of its weight and bias would not."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

# These subclasses of Linear spell out the same product in a forward of their own.
PLAIN_SUBCLASSES = {"transformers.models.falcon.modeling_falcon.FalconLinear"}


def obstacle_to_replacing(layer: Any, plain: type[torch.nn.Module] = torch.nn.Linear) -> str | None:
    """Why a quantized layer cannot stand in for `layer`, an instance of `plain`, or None."""
    kind = type(layer)
    if f"{kind.__module__}.{kind.__name__}" in PLAIN_SUBCLASSES:
        plain = kind
    if kind.forward is not plain.forward or kind.__call__ is not plain.__call__:
        return f"it is a {kind.__name__}, which has a forward of its own"
    if "forward" in vars(layer):
        return "its forward is wrapped, as a device_map over several devices does"
    if (
        layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
    ):
        return "it has hooks, which would be lost"
    if torch.nn.utils.parametrize.is_parametrized(layer):
        return "it has parametrizations, which would be lost (remove_parametrizations applies them)"
    for name in ("weight", "bias"):
        tensor = getattr(layer, name)
        if tensor is not None and type(tensor) not in (torch.nn.Parameter, Tensor, FakeTensor):
            return f"its {name} is a {type(tensor).__name__}"
    return None
