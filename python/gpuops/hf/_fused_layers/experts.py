"""Runs a mixture of experts on a few tokens with no copy of the chosen experts' weights."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.integrations import moe

from gpuops._native import ops
from gpuops.hf._fused_layers.chosen_experts import can_choose_from, chosen_forward
from gpuops.hf._fused_layers.layers import on_device
from gpuops.hf._fused_layers.packed_experts import PackedExperts
from gpuops.hf._fused_layers.sorted_experts import is_plain, sorted_forward
from gpuops.hf._stand_in import StandIn
from gpuops.hf._stock_code import is_as_shipped, is_foreign
from gpuops.hf._subclass import Members, stock_class

FUNCTIONS = moe.ALL_EXPERTS_FUNCTIONS
MATRICES = ("gate_up_proj", "up_proj", "down_proj")
# These compute the same, and transformers chooses among them for speed.
ALIKE = ("auto", "batched_mm", "grouped_mm")


class Chosen:
    """`weights[index]`, which is not made unless something other than a product looks at it."""

    def __init__(self, weights: Tensor, index: Tensor) -> None:
        self.weights, self.index = weights, index.long()

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.bmm and not kwargs:
            left, right = args
            if isinstance(left, Tensor) and left.size(1) == 1:
                return right.multiply(left.squeeze(1), right.weights).unsqueeze(1)
            if isinstance(right, Tensor) and right.size(2) == 1:
                return left.multiply(right.squeeze(2), left.weights.mT).unsqueeze(2)
        args, kwargs = tree_map_only(Chosen, lambda x: x.weights[x.index], (args, kwargs or {}))
        return func(*args, **kwargs)

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return ops._indexed_matmul.default(rows.to(matrices.dtype), matrices, self.index)


class Choosable:
    def __init__(self, weights: Tensor) -> None:
        self.weights = weights

    def __getitem__(self, index: Any) -> Any:
        return Chosen(self.weights, index)


def indexed_experts(stock: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if packed := {name: each for name in MATRICES if (each := PackedExperts.of(self, name))}:
            given = (
                inspect.signature(stock.forward).bind(self, *args, **kwargs).args[1:]
                if kwargs
                else args
            )
            if are_few(self, given[1]) and len(packed) == 2 and is_plain(self):
                return chosen_forward(self, packed, *given)
            return sorted_forward(self, packed, *given)
        is_usual = len(args) == 3 and not kwargs and self.config._experts_implementation in ALIKE
        if not is_usual or not on_device(args[0]) or is_foreign(FUNCTIONS["grouped_mm"]):
            return stock.forward(self, *args, **kwargs)
        weights = {name: getattr(self, name) for name in MATRICES if hasattr(self, name)}
        if not is_as_shipped(stock) or any(map(is_unusual, weights.values())):
            return stock.forward(self, *args, **kwargs)
        if not are_few(self, args[1]):
            return sorted_forward(self, weights, *args)
        if all(can_choose_from(self, each) for each in weights.values()) and is_plain(self):
            return chosen_forward(self, weights, *args)
        choosable = {name: Choosable(each) for name, each in weights.items()}
        return FUNCTIONS["batched_mm"](StandIn(self, **choosable), *args)

    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return {"forward": forward}


def are_few(module: Any, choices: Tensor) -> bool:
    """With more choices than experts, one of them would be read twice."""
    return not torch.is_grad_enabled() and 0 < choices.numel() <= module.num_experts


def is_unusual(weights: Tensor) -> bool:
    return type(weights) not in (Tensor, torch.nn.Parameter) or not on_device(weights)


def has_interface(module: Any) -> bool:
    """Whether its forward takes its work from transformers' `ExpertsInterface`."""
    forward = stock_class(module).forward
    if getattr(forward, "__globals__", None) is not vars(moe):
        return False
    return inspect.getclosurevars(forward).nonlocals.get("experts_interface") is FUNCTIONS


def recognize_experts(module: Any) -> Members | None:
    return indexed_experts if has_interface(module) else None
