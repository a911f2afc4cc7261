"""Runs experts on a few tokens, as two products that read only the chosen experts' weights."""

from typing import Any

import torch
from torch import Tensor

import gpuops
from gpuops._native import ops
from gpuops.hf._fused_layers.packed_experts import INPUT_ORDERS
from gpuops.hf._fused_layers.sorted_experts import activation_of, gated
from gpuops.nn._quantized.foreign import may_quantize_input

# Of the columns of a float weight, and of any whose products are summed in the kernel.
MULTIPLE = 32


def can_choose_from(module: Any, matrices: Tensor) -> bool:
    is_dense = not module.is_transposed and matrices.is_contiguous()
    return is_dense and matrices.size(2) % MULTIPLE == 0 and matrices.storage_offset() % 8 == 0


def chosen_forward(
    module: Any, matrices: dict[str, Any], x: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    choices = choices.long()
    parts = products(module, matrices[first], x, choices)
    if len(parts) == 2 and not module.has_bias and (activation := activation_of(module, parts[0])):
        rows = gpuops.gated_activation(parts[0], parts[1], activation)
    else:
        rows = parts[0] if len(parts) == 1 else matrices[first].joined(parts, 1)
        if module.has_bias:
            rows = rows + of_choices(getattr(module, f"{first}_bias"), choices).to(rows.dtype)
        rows = gated(module, rows) if module.has_gate else module.act_fn(rows)

    if rows.size(1) % MULTIPLE == 0 and not module.has_bias:
        return products(module, matrices["down_proj"], rows, choices, weights)[0].to(x.dtype)
    [rows] = products(module, matrices["down_proj"], rows, choices.reshape(-1, 1))
    if module.has_bias:
        rows = rows + of_choices(module.down_proj_bias, choices).to(rows.dtype)
    return (rows.unflatten(0, choices.shape) * weights.unsqueeze(-1)).sum(1).to(x.dtype)


def of_choices(rows: Tensor, choices: Tensor) -> Tensor:
    """A choice past the last expert, as expert parallelism makes them, has a weight of 0."""
    return rows[choices.reshape(-1).clamp(0, len(rows) - 1)]


def products(
    module: Any, matrices: Any, x: Tensor, choices: Tensor, shares: Tensor | None = None
) -> list[Tensor]:
    """One for each part of `matrices`."""
    multiply = ops._chosen_linear.default
    if isinstance(matrices, Tensor):
        weight = [matrices.flatten(0, 1)]
        return [multiply(x.to(matrices.dtype), weight, "", len(matrices), choices, shares)]
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    results = []
    for part in matrices.parts:
        part._check_tensors()
        rows, own = x, choices
        if (orders := part._buffers.get(INPUT_ORDERS)) is not None:
            if shares is None:
                rows, own = x.repeat_interleave(choices.size(1), 0), choices.reshape(-1, 1)
            rows = rows.gather(1, of_choices(orders, choices))
        form = part._packed(), part._format_name, matrices.count
        results.append(multiply(rows, *form, own, shares, may_quantize_input(module, x)))
    return results
