"""Forwards in which a function of the model's file is a fused op: a rotation, attention with sinks,
or the gated delta rule. As in layers.py, the old function keeps all that the op does not take.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gpuops
from gpuops._native import ops
from gpuops.hf._fused_layers.layers import on_device
from gpuops.hf._stock_code import is_as_shipped
from gpuops.hf._subclass import home_of, rebound, stock_base
from gpuops.nn._kv_cache.checks import MAX_HEAD_SIZE

ROTATE = "apply_rotary_pos_emb"
EAGER = "eager_attention_forward"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def function_in(kind: Any, name: str) -> Any:
    """What the forward of a class calls by that name, if it does."""
    forward = inspect.unwrap(stock_base(kind).forward)
    return forward.__globals__.get(name) if name in forward.__code__.co_names else None


def calling(base: Any, fused: Any, *names: str) -> dict[str, Any]:
    """`fused` takes the old function, and then its arguments. `base` may have replaced others."""
    stock = stock_base(base)
    functions = {name: partial(fused, function_in(stock, name)) for name in names}
    functions |= getattr(base, "_gpuops_functions", {})
    quick = rebound(stock.forward, **functions)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (quick if is_as_shipped(stock) else stock.forward)(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return {"forward": forward, "_gpuops_functions": functions}


def can_rotate(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> bool:
    return (
        k is not None
        and on_device(q)
        and cos.dim() < q.dim() == k.dim() <= 4
        and cos.dtype == sin.dtype != torch.float64
        and not (cos.requires_grad or sin.requires_grad)
    )


def rotate(copies: int, as_before: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or not kwargs.keys() <= {"unsqueeze_dim"} or not can_rotate(*args):
        return as_before(*args, **kwargs)
    tables = args[2:] if copies == 1 else (table.tile(copies) for table in args[2:])
    return gpuops.rope(*args[:2], *tables, **kwargs)


def rotating_attention(base: Any) -> dict[str, Any]:
    return calling(base, partial(rotate, 1), ROTATE)


def attention_rotating_by_half_tables(base: Any) -> dict[str, Any]:
    return calling(base, partial(rotate, 2), ROTATE)


def may_want_weights(module: Any, options: dict[str, Any]) -> bool:
    """transformers' own hooks stay after the call that asked for them."""
    hooks = *module._forward_hooks.values(), *torch.nn.modules.module._global_forward_hooks.values()
    return options.get("output_attentions", module.config.output_attentions) or not all(
        home_of(hook).startswith("transformers.") for hook in hooks
    )


def attend_with_sinks(
    as_before: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
) -> Any:
    if on_device(q) and torch.is_autocast_enabled("vulkan"):  # as the old function's products do
        q, k, v = (each.to(torch.get_autocast_dtype("vulkan")) for each in (q, k, v))
    is_usual_mask = mask is None or (
        mask.dtype in (q.dtype, torch.float32) and not mask.requires_grad
    )
    if (
        on_device(q)
        and q.dtype == k.dtype == v.dtype
        and max(q.size(3), v.size(3)) <= MAX_HEAD_SIZE
        and is_usual_mask
        and options.get("scaling") is not None
        and not options.get("dropout")
        and not may_want_weights(module, options)
    ):
        tensors = [q, k, v, module.sinks]
        return ops._attention_with_sinks.default(tensors, mask, False, options["scaling"])[0], None
    return as_before(module, q, k, v, mask, **options)


def attention_with_sinks(base: Any) -> dict[str, Any]:
    return calling(base, attend_with_sinks, EAGER)


def apply_delta_rule(as_before: Any, *tensors: Tensor, **options: Any) -> Any:
    is_packed = options.get("cu_seqlens") is not None or options.get("seq_idx") is not None
    if len(tensors) != 3 or not on_device(tensors[0]) or is_packed:
        return as_before(*tensors, **options)
    q, k, v = tensors
    if not q.dtype == k.dtype == v.dtype or max(q.size(3), v.size(3)) > MAX_HEAD_SIZE:
        return as_before(*tensors, **options)
    state = options.get("initial_state")
    output, state = gpuops.gated_delta_rule(
        q,
        k,
        v,
        options["g"],
        options["beta"],
        initial_state=state if state is None else state.float(),
        normalize_qk=options.get("use_qk_l2norm_in_kernel", False),
    )
    return output, state if options.get("output_final_state") else None


def delta_rule_mixer(base: Any) -> dict[str, Any]:
    return calling(base, apply_delta_rule, *DELTA_RULES)
