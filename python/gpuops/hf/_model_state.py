"""Tells whether modules would still do what they did when their ops were captured.

A replay reads the tensors where they lie, so it follows their values. It does not follow anything
that Python decided: which tensors, modules and hooks there are, and the modules' attributes.
"""

import inspect
import operator
from collections.abc import Collection, Iterable
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

from gpuops.hf._subclass import home_of

HOLDERS = (Module, PreTrainedConfig, CacheLayerMixin)
CONTAINERS = (dict, list, tuple, set)
PLAIN = {bool, int, float, str, type(None)}
# The rest of a Module's own attributes play no part in its forward.
IGNORED = vars(Module()).keys() - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}
# Their modules compute the same in every step. Others may count their calls or look at values.
LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.", "gpuops.")


def only_wraps(forward: Any) -> bool:
    """Whether an instance's forward is the class's, in TRL's wrapper or accelerate's autocast."""
    function = getattr(forward, "__func__", forward)
    if home_of(function).startswith(("transformers.", "gpuops.")):
        return True
    if not home_of(function).startswith(("trl.", "accelerate.", "torch.amp.")):
        return False
    held = inspect.getclosurevars(function).nonlocals.values()
    # accelerate's is an object, which keeps the function that it calls.
    inner = [getattr(each, "model_forward", each) for each in held]
    return all(only_wraps(each) for each in inner if isinstance(each, FunctionType | MethodType))


def global_state() -> tuple[Any, ...]:
    module = torch.nn.modules.module
    hooks = len(module._global_forward_hooks) + len(module._global_forward_pre_hooks)
    return hooks, torch.is_autocast_enabled("vulkan"), torch.get_autocast_dtype("vulkan")


class ModelState:
    """Keeps what it saw alive. `fingerprint` holds no tensor or module, so it may stay."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.modules: list[Module] = []
        self.tensors: list[Tensor] = []
        # These two are live, so they show later changes.
        self.views: list[Collection[Any]] = []
        self.empties: list[Collection[Any]] = []
        self.globals = global_state()
        self.seen: dict[int, int] = {}
        self.fingerprint = [self.globals, *map(self.describe, roots)]
        self.values = list(chain.from_iterable(self.views))
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.classes = list(map(type, self.modules))

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in PLAIN:
            return value
        if isinstance(value, CONTAINERS):
            if not value:
                self.empties.append(value)
                return ()
            items = value.values() if isinstance(value, dict) else value
            self.views.append(items)
            keys = tuple(value) if isinstance(value, dict) else None
            return keys, [item if type(item) in PLAIN else self.describe(item) for item in items]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return value.data_ptr(), value.dtype, value.shape, value.stride()
        if isinstance(value, MethodType):
            return value.__func__
        if not isinstance(value, HOLDERS):
            return id(value), value
        if id(value) in self.seen:
            return self.seen[id(value)]
        self.seen[id(value)] = len(self.seen)
        if isinstance(value, Module):
            self.modules.append(value)
        attributes = vars(value)
        self.views.append(attributes.values())
        own = {
            key: item if type(item) in PLAIN else self.describe(item)
            for key, item in attributes.items()
            if key not in IGNORED
        }
        return kind, getattr(kind, "forward", None), own

    def has_changed(self) -> bool:
        """About ten times quicker than a new state."""
        values = list(chain.from_iterable(self.views))
        return (
            any(self.empties)
            or len(values) != len(self.values)
            or not all(map(operator.is_, values, self.values))
            or list(map(Tensor.data_ptr, self.tensors)) != self.addresses
            or list(map(type, self.modules)) != self.classes
            or global_state() != self.globals
        )

    def obstacle(self) -> str | None:
        """Why the modules' Python must run in every step, if it must."""
        if self.globals[0]:
            return "there is a forward hook for all modules"
        for module in self.modules:
            name = type(module).__name__
            is_known = home_of(type(module).forward).startswith(LIBRARIES)
            if not is_known or ("forward" in vars(module) and not only_wraps(module.forward)):
                return f"a {name} has a forward that gpuops does not know"
            # transformers' and our own do nothing in a plain decoding step.
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                if not home_of(hook).startswith(("transformers.", "gpuops.")):
                    return f"a {name} has a forward hook"
        return None
