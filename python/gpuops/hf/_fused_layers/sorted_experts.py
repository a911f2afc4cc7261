"""Runs experts on many tokens, in fewer ops than transformers' `grouped_mm` function.

A prompt's time is mostly the host's, and each op left out also spares a pass over the tokens.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

import gpuops
from gpuops.hf._fused_layers.layers import ACTIVATIONS, is_fusable, on_device
from gpuops.hf._fused_layers.packed_experts import grouped_forward, grouped_linear
from gpuops.hf._fused_layers.samples import agrees, result_of, sample, sampling
from gpuops.hf._stand_in import StandIn
from gpuops.hf._subclass import has_hooks, stock_class

# By class, whether transformers computes no more than `forward_in_few_ops` does.
IS_PLAIN: dict[type, bool] = {}


def is_plain(module: Any) -> bool:
    # Hooks must see no call that the model does not make.
    if torch.compiler.is_compiling() or any(map(has_hooks, module.children())):
        return False
    if type(module) not in IS_PLAIN:
        IS_PLAIN[type(module)] = agrees_on_a_sample(module)
    return IS_PLAIN[type(module)]


def sorted_forward(module: Any, matrices: dict[str, Any], *inputs: Tensor) -> Tensor:
    forward = forward_in_few_ops if is_plain(module) else grouped_forward
    return forward(StandIn(module, **matrices), *inputs)


def forward_in_few_ops(experts: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """A choice past the last expert, as expert parallelism makes them, gets a product of 0."""
    count, (tokens, each) = experts.num_experts, choices.shape
    chosen, order = choices.reshape(-1).sort(stable=True)
    numbers = torch.arange(count, dtype=chosen.dtype, device=x.device)
    ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)
    owners = chosen.clamp(max=count - 1) if experts.has_bias else None

    def project(name: str, rows: Tensor) -> Tensor:
        bias = None if owners is None else getattr(experts, f"{name}_bias").index_select(0, owners)
        return grouped_linear(rows, getattr(experts, name), ends, bias, experts.is_transposed)

    rows = x.index_select(0, order // each)
    if experts.has_gate:
        rows = gated(experts._original, project("gate_up_proj", rows))
    else:
        rows = experts.act_fn(project("up_proj", rows))
    rows = project("down_proj", rows)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, each, rows.size(1))
    return (rows * weights.unsqueeze(-1)).sum(1).to(x.dtype)


def activation_of(module: Any, rows: Tensor) -> str | None:
    """If `gated_activation` can stand for the module's gate."""
    is_usual = getattr(module._apply_gate, "__func__", None) is moe._default_apply_gate
    fits = is_usual and on_device(rows) and is_fusable(module.act_fn)
    return ACTIVATIONS[stock_class(module.act_fn)] if fits else None


def gated(module: Any, both: Tensor) -> Tensor:
    if activation := activation_of(module, both):
        gate, up = both.chunk(2, -1)
        return gpuops.gated_activation(gate, up, activation)
    return module._apply_gate(both)


def agrees_on_a_sample(module: Any) -> bool:
    with sampling():
        own = {"down_proj": sample(3, 8, 8) / 8, "down_proj_bias": sample(3, 8)}
        for name, width in ("gate_up_proj", 16), ("up_proj", 8):
            matrices = sample(3, width, 8) / 8
            own[name] = matrices.mT if module.is_transposed else matrices
            own[f"{name}_bias"] = sample(3, width)
        twin = StandIn(module, num_experts=3, **own)
        inputs = sample(4, 8), torch.tensor([[2, 0], [0, 1], [1, 2], [2, 0]]), sample(4, 2)
        expected = result_of(grouped_forward, twin, *inputs)
        found = result_of(forward_in_few_ops, twin, *inputs)
        return expected is not None and agrees(found, expected, atol=1e-4)
