"""Finds the layers that a quantized layer cannot stand in for."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from gpuops.nn._quantized.layer import FLOATS
from gpuops.nn._quantized.replaceable import obstacle_to_replacing


def obstacle_to_quantizing(model: torch.nn.Module, name: str) -> str | None:
    """Why the model would go wrong if the layer `name` were replaced, or None."""
    layer: Any = model.get_submodule(name)
    plain = Conv1D if isinstance(layer, Conv1D) else torch.nn.Linear
    if obstacle := obstacle_to_replacing(layer, plain):
        return obstacle
    weight = layer.weight
    if weight.dtype not in FLOATS:
        return f"its weight is {weight.dtype}, not float32, float16 or bfloat16"

    *parents, attribute = name.split(".")
    for depth in range(len(parents) + 1):
        ancestor = model.get_submodule(".".join(parents[:depth]))
        kind: type = type(ancestor)
        if attribute in weights_read_by(kind) and not reads_harmlessly(ancestor):
            return f"{kind.__name__} reads {attribute}.weight itself"
    return None


def reads_harmlessly(module: Any) -> bool:
    kind = type(module)
    if not kind.__module__.startswith("transformers.models."):
        return False
    if kind.__name__ in ("BloomAttention", "BloomMLP"):
        return not (module.pretraining_tp > 1 and module.slow_but_exact)
    # These cast their input to the weight's dtype, unless that is int8.
    return kind.__name__.endswith(("T5DenseActDense", "T5DenseGatedActDense"))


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
