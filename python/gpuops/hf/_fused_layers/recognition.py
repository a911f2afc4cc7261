"""Finds the modules that a fused layer can stand in for.

A module is changed only if its forward is transformers' own, and gives what the fused op would on
a small sample.
"""

import copy
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from gpuops.hf._fused_layers.layers import (
    epsilon_of,
    gated_mlp,
    joint_mlp,
    offset_norm,
    plain_norm,
    rotating_attention,
    rotation_in,
    whole_gelu,
)
from gpuops.hf._stock_code import is_as_shipped
from gpuops.hf._subclass import Members, change, home_of, stock_class
from gpuops.ops.layers import plain_rope

GATED_PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")
ROTATE_PARAMETERS = ["q", "k", "cos", "sin", "unsqueeze_dim"]


def fuse_layers(model: nn.Module) -> None:
    for module in model.modules():
        if (members := recognized(module)) is not None:
            change(module, members)


def recognized(module: nn.Module) -> Members | None:
    stock: Any = type(module)
    is_plain = stock_class(module) is stock and "forward" not in vars(module)
    if not is_plain or not home_of(inspect.unwrap(stock.forward)).startswith("transformers."):
        return None
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        members = next(filter(None, (recognize(module) for recognize in RECOGNIZERS)), None)
    return members if members is not None and is_as_shipped(stock) else None


def result_of(function: Any, *arguments: Any) -> Any:
    """None if the function does not take such arguments."""
    try:
        with torch.random.fork_rng(devices=[]):
            return function(*arguments)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
        return None


def twin_of(module: Any, **own: Any) -> Any:
    """In training, where any dropout shows."""
    twin = copy.copy(module)
    vars(twin).update(own, training=True)
    return twin


def widely_spread() -> Tensor:
    """Large enough for any clamp to show."""
    return sample(2, 3, 8) * torch.tensor([[1e-2], [1.0], [1e5]]).float()


def sample(*shape: int) -> Tensor:
    """Varied values, which leave the random generator alone."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float32) * 2.4).sin().view(
        shape
    ) * 3


def agrees(result: Any, expected: Tensor) -> bool:
    is_alike = isinstance(result, Tensor) and result.shape == expected.shape
    return is_alike and torch.allclose(result, expected, rtol=1e-5, atol=1e-6)


def takes_one_argument(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def recognize_norm(module: Any) -> Members | None:
    eps = epsilon_of(module)
    is_candidate = list(module._parameters) == ["weight"] and not module._modules
    if not (is_candidate and isinstance(eps, float) and takes_one_argument(module)):
        return None
    if module._buffers or module.weight is None or module.weight.dim() != 1:
        return None
    weight = sample(len(module.weight)).flip(0)
    twin = twin_of(module, _parameters={"weight": weight})
    # The middle row is small enough for eps to count.
    x = (sample(2, 3, len(weight)) + 1) * torch.tensor([[1.0], [eps**0.5 or 1e-3], [1e4]]).float()
    result, normalized = result_of(twin.forward, x), F.rms_norm(x, weight.shape, eps=eps)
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
    return is_bare and module._modules.keys() == parts.keys() and takes_one_argument(module)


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


def recognize_attention(module: Any) -> Members | None:
    rotate = rotation_in(type(module))
    if rotate is None:
        return None
    # Where the `kernels` package is installed, it has made the function into a module.
    is_module = isinstance(rotate, nn.Module)
    home = type(rotate).__module__ if is_module else home_of(inspect.unwrap(rotate))
    parameters = list(inspect.signature(rotate.forward if is_module else rotate).parameters)
    if not home.startswith("transformers.") or parameters != ROTATE_PARAMETERS:
        return None
    heads = sample(2, 2, 3, 5, 8)

    def rotates_alike(width: int, *dim: int) -> bool:
        """It may refuse tables that are narrower than the heads."""
        q, k = heads.transpose(2, 3) if dim else heads
        cos, sin = sample(2, 2, 5, width).flip(-1)
        results = result_of(rotate, q, k, cos, sin, *dim)
        if results is None:
            return width < 8
        return all(map(agrees, results, plain_rope(q, k, cos, sin, *dim)))

    is_usual = rotates_alike(8) and rotates_alike(4) and rotates_alike(8, 2)
    return rotating_attention if is_usual else None


RECOGNIZERS = (
    recognize_norm,
    recognize_gated_mlp,
    recognize_joint_mlp,
    recognize_gelu,
    recognize_attention,
)
