"""Finds the layers that an `Int8Linear` cannot stand in for."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from gpuops.nn._int8.replaceable import obstacle_to_replacing


def obstacle_to_quantizing(model: torch.nn.Module, name: str) -> str | None:
    """Why the model would go wrong if the layer `name` were replaced, or None."""
    layer: Any = model.get_submodule(name)
    plain = Conv1D if isinstance(layer, Conv1D) else torch.nn.Linear
    if obstacle := obstacle_to_replacing(layer, plain):
        return obstacle
    weight = layer.weight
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
