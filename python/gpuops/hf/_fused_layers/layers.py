"""Gives a model's norms, rotations and activations forwards that call the fused ops.

A module is changed only if its forward is transformers' own, and gives what the fused op would on
a small sample. The new forwards leave all but `vulkan` tensors to the old ones, and every tensor
while the old ones, or the functions that they call, are patched.
"""

import copy
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

import gpuops
from gpuops.hf._fused_layers.recompute import recomputed, unless_changed
from gpuops.hf._stock_code import is_as_shipped
from gpuops.hf._subclass import Members, change, has_hooks, home_of, rebound, stock_class
from gpuops.nn import Int8Linear
from gpuops.nn._int8.rotation import rotated_input

ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ROTATE = "apply_rotary_pos_emb"
ROTATE_PARAMETERS = ["q", "k", "cos", "sin", "unsqueeze_dim"]


def fuse_layers(model: nn.Module) -> None:
    for module in model.modules():
        stock: Any = type(module)
        is_plain = stock_class(module) is stock and "forward" not in vars(module)
        if not is_plain or not home_of(inspect.unwrap(stock.forward)).startswith("transformers."):
            continue
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            members = next(filter(None, (recognize(module) for recognize in RECOGNIZERS)), None)
        if members is not None and is_as_shipped(stock):
            change(module, members)


def on_device(x: Tensor) -> bool:
    return x.device.type == "vulkan" and x.dtype != torch.float64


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


def epsilon_of(norm: Any) -> Any:
    attributes = vars(norm)
    return attributes.get("variance_epsilon", attributes.get("eps"))


def recognize_norm(module: Any) -> Members | None:
    eps = epsilon_of(module)
    is_candidate = list(module._parameters) == ["weight"] and not module._modules
    if not (is_candidate and isinstance(eps, float) and takes_one_argument(module)):
        return None
    if module._buffers or module.weight is None or module.weight.dim() != 1:
        return None
    twin, weight = copy.copy(module), sample(len(module.weight)).flip(0)
    twin._parameters = {"weight": weight}
    # The middle row is small enough for eps to count.
    x = (sample(3, len(weight)) + 1) * torch.tensor([[1.0], [eps**0.5 or 1e-3], [1e4]]).float()
    result, normalized = twin.forward(x), F.rms_norm(x, weight.shape, eps=eps)
    offsets = (0.0, plain_norm), (1.0, offset_norm)
    return next(
        (m for offset, m in offsets if agrees(result, normalized * (weight + offset))), None
    )


def norm_members(weight_offset: float, stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        weight = self.weight
        # With other dtypes, the architectures differ in that of the result.
        if (
            on_device(x)
            and is_as_shipped(stock)
            and "_norm" not in vars(self)
            and weight.dtype != torch.float64
            and x.dtype in (weight.dtype, torch.float32)
        ):
            return gpuops.rms_norm(x, weight, epsilon_of(self), weight_offset=weight_offset)
        return stock.forward(self, x)

    return {"forward": forward}


def plain_norm(stock: Any) -> dict[str, Any]:
    return norm_members(0.0, stock)


def offset_norm(stock: Any) -> dict[str, Any]:
    return norm_members(1.0, stock)


def recognize_gated_mlp(module: Any) -> Members | None:
    if module._modules.keys() != {*PROJECTIONS, "act_fn"} or not takes_one_argument(module):
        return None
    twin, x = copy.copy(module), sample(3, 8)
    parts = {"gate_proj": torch.exp, "up_proj": torch.cos, "down_proj": torch.atan}
    twin._modules = parts | {"act_fn": torch.sin}
    return gated_mlp if agrees(twin.forward(x), (x.exp().sin() * x.cos()).atan()) else None


def gated_mlp(stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        if not (on_device(x) and is_as_shipped(stock) and is_fusable(self.act_fn)):
            return stock.forward(self, x)
        gate, up = project_twice(self.gate_proj, self.up_proj, x)
        return gate_and_project(gate, up, self.act_fn, self.down_proj)

    return {"forward": forward}


def recognize_joint_mlp(module: Any) -> Members | None:
    """Phi-3's and GLM's, whose gate and up projections are one layer."""
    parts = {"gate_up_proj": torch.exp, "activation_fn": torch.sin, "down_proj": torch.atan}
    if module._modules.keys() != parts.keys() or not takes_one_argument(module):
        return None
    twin, x = copy.copy(module), sample(3, 8)
    twin._modules = parts
    gate, up = x.exp().chunk(2, -1)
    return joint_mlp if agrees(twin.forward(x), (gate.sin() * up).atan()) else None


def joint_mlp(stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        if not (on_device(x) and is_as_shipped(stock) and is_fusable(self.activation_fn)):
            return stock.forward(self, x)
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return gate_and_project(gate, up, self.activation_fn, self.down_proj)

    return {"forward": forward}


def is_fusable(act_fn: nn.Module) -> bool:
    return stock_class(act_fn) in ACTIVATIONS and not is_watched(act_fn)


def gate_and_project(gate: Tensor, up: Tensor, act_fn: nn.Module, down_proj: nn.Module) -> Tensor:
    if gate.dtype != up.dtype:
        return down_proj(act_fn(gate) * up)
    activation = ACTIVATIONS[stock_class(act_fn)]
    product = gpuops.gated_activation(gate, up, activation)
    if not product.requires_grad or torch.compiler.is_compiling():
        return down_proj(product)
    saved_gate, saved_up = unless_changed(gate), unless_changed(up)
    with recomputed(product, lambda: gpuops.gated_activation(saved_gate(), saved_up(), activation)):
        return down_proj(product)


def is_watched(module: nn.Module) -> bool:
    """Whether anything would notice that the module is not called."""
    return has_hooks(module) or "forward" in vars(module) or not is_as_shipped(stock_class(module))


def project_twice(first: Any, second: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Two int8 layers share the rotation of their input, and can then run side by side."""
    if type(first) is type(second) is Int8Linear and x.dtype != torch.float16:
        hadamard = None if is_watched(first) or is_watched(second) else first._current_hadamard()
        if hadamard is not None and hadamard is second._current_hadamard():
            rotated = rotated_input(x, hadamard)
            return first._product(rotated), second._product(rotated)
    return first(x), second(x)


def recognize_gelu(module: Any) -> Members | None:
    """GPT-2's is written as eight ops."""
    if type(module) is not activations.NewGELUActivation:
        return None
    x = sample(16)
    return whole_gelu if agrees(module.forward(x), F.gelu(x, approximate="tanh")) else None


def whole_gelu(stock: Any) -> dict[str, Any]:
    def forward(self: Any, input: Tensor) -> Tensor:
        if on_device(input) and is_as_shipped(stock):
            return F.gelu(input, approximate="tanh")
        return stock.forward(self, input)

    return {"forward": forward}


def rotation_in(attention: Any) -> Any:
    forward = inspect.unwrap(attention.forward)
    return forward.__globals__.get(ROTATE) if ROTATE in forward.__code__.co_names else None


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
    q, k = sample(2, 2, 3, 5, 8)
    cos, sin = sample(2, 2, 5, 8).flip(-1)
    expected = [
        x * cos[:, None] + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin[:, None] for x in (q, k)
    ]
    return rotating_attention if all(map(agrees, rotate(q, k, cos, sin), expected)) else None


def rotating_attention(stock: Any) -> dict[str, Any]:
    as_before = rotation_in(stock)

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        if on_device(q) and not (cos.requires_grad or sin.requires_grad):
            return gpuops.rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)
        return as_before(q, k, cos, sin, unsqueeze_dim)

    rotating = rebound(stock.forward, **{ROTATE: rotate})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (rotating if is_as_shipped(stock) else stock.forward)(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return {"forward": forward}


RECOGNIZERS = (
    recognize_norm,
    recognize_gated_mlp,
    recognize_joint_mlp,
    recognize_gelu,
    recognize_attention,
)
# Now, since no sample shows what these compute before they are bypassed.
for bypassed in *ACTIVATIONS, Int8Linear, nn.Linear:
    is_as_shipped(bypassed)
