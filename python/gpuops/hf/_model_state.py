"""Tells whether modules would still do what they did when their ops were captured.

A replay reads the tensors where they lie, so it follows their values. It does not follow anything
that Python decided: which tensors, modules and hooks there are, and the modules' attributes.
"""

import inspect
from collections.abc import Callable
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

from gpuops import _C
from gpuops.hf._subclass import home_of
from gpuops.nn._quantized.layer import QuantizedLinear

HOLDERS = (Module, PreTrainedConfig, CacheLayerMixin)
TENSOR_TRAITS: list[Callable[[Tensor], Any]] = [
    Tensor.data_ptr,
    Tensor.stride,
    attrgetter("shape"),
    attrgetter("dtype"),
]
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


def format_version(layer: QuantizedLinear) -> int:
    """Python reads this one tensor's values, to learn how the weight is packed."""
    tensor: Any = layer._buffers["format"]
    return 0 if tensor.is_inference() else tensor._version


class ModelState:
    """`fingerprint` holds no tensor or module, so it may stay after the model has dropped them."""

    def __init__(self, roots: list[Any]) -> None:
        description, self.holders, tensors = _C.flatten_attributes(roots, HOLDERS, Tensor, IGNORED)
        self.globals = global_state()
        self.fingerprint = (
            self.globals,
            description,
            [getattr(kind, "forward", None) for kind in dict.fromkeys(map(type, self.holders))],
            [list(map(ask, tensors)) for ask in TENSOR_TRAITS],
            [format_version(each) for each in self.holders if isinstance(each, QuantizedLinear)],
        )

    def obstacle(self) -> str | None:
        """Why the modules' Python must run in every step, if it must."""
        if self.globals[0]:
            return "there is a forward hook for all modules"
        for module in (each for each in self.holders if isinstance(each, Module)):
            name = type(module).__name__
            is_known = home_of(type(module).forward).startswith(LIBRARIES)
            if not is_known or ("forward" in vars(module) and not only_wraps(module.forward)):
                return f"a {name} has a forward that gpuops does not know"
            # transformers' and our own do nothing in a plain decoding step.
            for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                if not home_of(hook).startswith(("transformers.", "gpuops.")):
                    return f"a {name} has a forward hook"
        return None
