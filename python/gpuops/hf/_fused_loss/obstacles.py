"""Tells whether a model's loss is one that can be fused."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from gpuops.hf._architectures import forward_owner
from gpuops.hf._stock_code import is_as_shipped
from gpuops.hf._subclass import has_hooks, home_of
from gpuops.nn._quantized.layer import QuantizedLinear

OWN_CALL = "in a forward of your own, call gpuops.linear_cross_entropy"


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_patched(model: Any) -> bool:
    return hasattr(model, "_gpuops_loss_options")


def obstacle_to_patching(wrapped: Any) -> str | None:
    model = without_peft(wrapped)
    if model is not wrapped and wrapped.active_peft_config.peft_type == "CPT":
        return (
            "PEFT's CPT computes a loss of its own from the logits, so leave this model unpatched"
        )
    if not is_patched(model) and (obstacle := obstacle_in_forward(model)):
        return obstacle
    return obstacle_in_loss_function(model)


def obstacle_in_forward(model: Any) -> str | None:
    """Judges a class by whose forward it runs, so that a subclass that keeps it is accepted."""
    name, owner = type(model).__name__, forward_owner(type(model))
    if not (isinstance(model, PreTrainedModel) and owner.__module__.startswith("transformers.")):
        return (
            f"cannot tell what the forward of {type(model).__module__}.{name} does to its logits; "
            "expected a transformers model, or a subclass that keeps its forward. Patch before "
            f"wrapping or compiling a model; {OWN_CALL}"
        )
    forward = inspect.unwrap(vars(owner)["forward"])
    if forward.__module__ != owner.__module__:
        return (
            f"{forward.__module__} has replaced the forward of {owner.__name__}; "
            "use either that library's loss or this one"
        )
    code = forward.__code__
    if (
        "loss_function" not in code.co_names
        or LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss) is not ForCausalLMLoss
        # `super()` refuses a stand-in for the model.
        or "__class__" in code.co_freevars
        or not code.co_flags & inspect.CO_VARKEYWORDS
    ):
        return f"{name} does not use transformers' loss for the next token; {OWN_CALL}"
    # device_map wraps forward on the instance, and keeps the method that it calls in _old_forward.
    stored = vars(model).get("_old_forward", vars(model).get("forward"))
    if stored is not None and getattr(stored, "__func__", None) is not type(model).forward:
        return (
            f"something has replaced the forward of this {name}; "
            "patch before training starts or Accelerator.prepare, and use no other loss patch"
        )
    return None


def obstacle_in_loss_function(model: Any) -> str | None:
    # Not through the loss_function property, which logs a warning for GPT-2.
    by_type = LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)
    if getattr(model, "_loss_function", by_type) is ForCausalLMLoss:
        return None
    return (
        f"this {type(model).__name__} has a custom loss_function, "
        "which the patch would bypass; remove it, or leave this model unpatched"
    )


def head_name(model: Any) -> str | None:
    """The path of the output embeddings, if nothing on it would notice a stand-in."""
    return path_to(model.get_output_embeddings(), model)


def path_to(head: Any, module: Any) -> str | None:
    for name, part in module._modules.items():
        if part is head:
            return name
    for name, part in module._modules.items():
        if takes_a_stand_in(part) and (rest := path_to(head, part)):
            return f"{name}.{rest}"
    return None


def takes_a_stand_in(module: Any) -> bool:
    if module is None or isinstance(module, PreTrainedModel) or "forward" in vars(module):
        return False
    forward = type(module).forward
    is_stock = home_of(forward).startswith("transformers.models.")
    return is_stock and "__class__" not in forward.__code__.co_freevars and not has_hooks(module)


def obstacle_in_head(head: Any) -> str | None:
    """How the head does more than F.linear. Asked on each call: adapters can come later."""
    is_packed = type(head).forward is QuantizedLinear.forward  # int8's also rounds its input
    if type(head).forward is not torch.nn.Linear.forward and not is_packed:
        return f"is a {type(head).__module__}.{type(head).__name__}"
    if "forward" in vars(head) or not is_as_shipped(torch.nn.Linear):
        return "has a wrapped forward"
    if not is_packed and type(head.weight) not in (torch.nn.Parameter, Tensor):
        return f"has a {type(head.weight).__name__} for a weight"
    return "has hooks" if has_hooks(head) else None
