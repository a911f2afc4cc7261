"""Forwards for a model's norms and activations that call the fused ops.

They leave all but `vulkan` tensors to the old ones, and every tensor while the old ones, or the
functions that they call, are patched.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

import gpuops
from gpuops.hf._fused_layers.projections import can_gate, parts_of, project
from gpuops.hf._fused_layers.recompute import recomputed, unless_changed
from gpuops.hf._stock_code import is_as_shipped, is_watched
from gpuops.hf._subclass import stock_class
from gpuops.nn import Int4Linear, Int8Linear
from gpuops.nn._int8.rotation import block_size_of, rotated_input

ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}


def on_device(x: Tensor) -> bool:
    return x.device.type == "vulkan" and x.dtype != torch.float64


def epsilon_of(norm: Any) -> Any:
    attributes = vars(norm)
    return attributes.get("variance_epsilon", attributes.get("eps"))


def norm_members(weight_offset: float, stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        weight = self.weight
        # With other dtypes, the architectures differ in that of the result.
        if (
            on_device(x)
            and is_as_shipped(stock)
            and "_norm" not in vars(self)
            and weight.dtype != torch.float64
            and x.shape[-1:] == weight.shape
            and x.dtype in (weight.dtype, torch.float32)
        ):
            return gpuops.rms_norm(x, weight, epsilon_of(self), weight_offset=weight_offset)
        return stock.forward(self, x)

    return {"forward": forward}


def plain_norm(stock: Any) -> dict[str, Any]:
    return norm_members(0.0, stock)


def offset_norm(stock: Any) -> dict[str, Any]:
    return norm_members(1.0, stock)


def gated_norm(stock: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        x, weight = hidden_states, self.weight
        if (
            on_device(x)
            and on_device(weight)
            and is_as_shipped(stock)
            and vars(self).get("activation", "silu") == "silu"
            and gate is not None
            and (gate.dtype, gate.shape, weight.shape) == (x.dtype, x.shape, x.shape[-1:])
        ):
            return gpuops.gated_activation(gate, gpuops.rms_norm(x, weight, epsilon_of(self)))
        return stock.forward(self, x, gate)

    return {"forward": forward}


def gated_mlp(stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor) -> Tensor:
        if not (on_device(x) and is_as_shipped(stock) and is_fusable(self.act_fn)):
            return stock.forward(self, x)
        parts = parts_of([self.gate_proj, self.up_proj], x)
        if parts and can_gate(parts, x):
            return self.down_proj(*project(parts, x, ACTIVATIONS[stock_class(self.act_fn)]))
        gate, up = project(parts, x) if parts else project_twice(self.gate_proj, self.up_proj, x)
        return gate_and_project(gate, up, self.act_fn, self.down_proj)

    return {"forward": forward}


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


def project_twice(first: Any, second: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Two int8 layers share the rotation of their input, and can then run side by side."""
    if type(first) is type(second) is Int8Linear and x.dtype != torch.float16:
        hadamard = None if is_watched(first) or is_watched(second) else first._current_hadamard()
        if hadamard is not None and len(hadamard) == block_size_of(second._current_hadamard()):
            rotated = rotated_input(x, hadamard)
            return first._product(rotated), second._product(rotated)
    return first(x), second(x)


def whole_gelu(stock: Any) -> dict[str, Any]:
    def forward(self: Any, input: Tensor) -> Tensor:
        if on_device(input) and is_as_shipped(stock):
            return F.gelu(input, approximate="tanh")
        return stock.forward(self, input)

    return {"forward": forward}


# Now, since no sample shows what these compute before they are bypassed.
for bypassed in *ACTIVATIONS, Int4Linear, Int8Linear, nn.Linear:
    is_as_shipped(bypassed)
