"""Gives a router's softmax, top-k and renormalization to one kernel, where it needs no gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops._native import ops
from gpuops.hf._fused_layers.layers import on_device
from gpuops.hf._fused_layers.samples import agrees, result_of, sample, twin_of
from gpuops.hf._stock_code import is_as_shipped
from gpuops.hf._subclass import Members

MOST_EXPERTS = 1024


def is_normalized(router: Any) -> bool:
    return bool(vars(router).get("norm_topk_prob", True))


def router_members(is_wide: bool, stock: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        x = hidden_states
        is_usual = on_device(x) and x.dim() == 2 and is_as_shipped(stock)
        if not is_usual or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return stock.forward(self, x)
        logits = F.linear(x, self.weight, getattr(self, "bias", None))
        return logits, *ops._route.default(logits, self.top_k, is_normalized(self), is_wide)

    return {"forward": forward}


def softmax_router(stock: Any) -> dict[str, Any]:
    return router_members(False, stock)


def float32_router(stock: Any) -> dict[str, Any]:
    """Mixtral's, whose weights stay in float32."""
    return router_members(True, stock)


def routes_by_softmax(twin: Any, x: Tensor) -> bool:
    found = result_of(twin.forward, x)
    logits = F.linear(x, twin.weight, getattr(twin, "bias", None))
    choices = logits.topk(twin.top_k).indices
    shares = logits.softmax(1).gather(1, choices)
    if is_normalized(twin):
        shares /= shares.sum(1, keepdim=True)
    if not isinstance(found, tuple) or [getattr(each, "dtype", None) for each in found] != [
        each.dtype for each in (logits, shares, choices)
    ]:
        return False
    return all(map(agrees, found, (logits, shares, choices)))


def recognize_router(module: Any) -> Members | None:
    own, count = module._parameters, vars(module).get("top_k")
    if own.keys() - {"bias"} != {"weight"} or module._buffers or module._modules:
        return None
    if not isinstance(count, int) or own["weight"].dim() != 2:
        return None
    if not 0 < count <= (experts := len(own["weight"])) <= MOST_EXPERTS:
        return None
    values = {"weight": torch.eye(experts).flip(0), "bias": sample(experts) / 7}
    parameters = {name: values[name] for name, each in own.items() if each is not None}
    twin = twin_of(module, _parameters=own | parameters, hidden_dim=experts)
    x = sample(8, experts) * torch.logspace(-1, 1, 8)[:, None]
    for flag in [False, True] if "norm_topk_prob" in vars(module) else [True]:
        if not routes_by_softmax(twin_of(twin, norm_topk_prob=flag), x):
            return None
    twin._parameters = own | {name: each.bfloat16() for name, each in parameters.items()}
    dtypes = [each.dtype for each in result_of(twin.forward, x.bfloat16()) or ()]
    kinds = {torch.bfloat16: softmax_router, torch.float32: float32_router}
    return kinds.get(dtypes[1]) if dtypes[:1] == [torch.bfloat16] else None
