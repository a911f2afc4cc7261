"""Finds the layers that an `Int8Linear` cannot stand in for."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D


def obstacle_to_quantizing(model: torch.nn.Module, name: str) -> str | None:
    """Why the model would go wrong if the layer `name` were replaced, or None."""
    layer: Any = model.get_submodule(name)
    if type(layer).forward not in (torch.nn.Linear.forward, Conv1D.forward):
        return f"it is a {type(layer).__name__}, which has a forward of its own"
    if "forward" in vars(layer):
        return "its forward is wrapped, as a device_map over several devices does"
    if (
        layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
    ):
        return "it has hooks, which would be lost"
    weight = layer.weight
    if type(weight) not in (torch.nn.Parameter, Tensor):
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"its weight is {weight.dtype}, not float32, float16 or bfloat16"

    *parents, attribute = name.split(".")
    for depth in range(len(parents) + 1):
        ancestor: type = type(model.get_submodule(".".join(parents[:depth])))
        if attribute in weights_read_by(ancestor):
            return f"{ancestor.__name__} reads {attribute}.weight itself"
    return None


@functools.cache
def weights_read_by(module_class: type) -> frozenset[str]:
    """Each `name` in a `name.weight` of the class's forward, or of a method that this mentions.

    It reads bytecode because a class need not have source. Asking for the device alone is harmless.
    """
    names = set()
    for code in code_reached_from_forward(module_class):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for owner, step, following in zip(steps, steps[1:], steps[2:], strict=False):
            reads_weight = step.opname == "LOAD_ATTR" and step.argval == "weight"
            if reads_weight and owner.opname == "LOAD_ATTR" and following.argval != "device":
                names.add(owner.argval)
    return frozenset(names)


def code_reached_from_forward(module_class: type) -> Iterator[CodeType]:
    pending = list(code_of_methods(module_class, "forward"))
    mentioned = {"forward"}
    while pending:
        code = pending.pop()
        yield code
        pending += (inner for inner in code.co_consts if isinstance(inner, CodeType))
        for name in set(code.co_names) - mentioned:
            mentioned.add(name)
            pending += code_of_methods(module_class, name)


def code_of_methods(module_class: type, name: str) -> Iterator[CodeType]:
    """From every base, since a method may call the one it overrides."""
    for base in module_class.__mro__:
        member = vars(base).get(name)
        function = member.fget if isinstance(member, property) else member
        if callable(function) and inspect.isfunction(function := inspect.unwrap(function)):
            yield function.__code__
