"""Finds code of the user's own in a model, which must run in every step."""

import inspect
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.nn import Module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from gpuops.hf._stock_code import is_foreign, present_bindings
from gpuops.hf._subclass import home_of, modules_in


def obstacle_in_model(model: Module) -> str | None:
    """Why the model's Python cannot be left out, if it cannot."""
    registry = torch.nn.modules.module
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        return "there is a forward hook for all modules"
    modes = [each for each in _get_current_function_mode_stack() if type(each) is not DeviceContext]
    if modes or torch._C._len_torch_dispatch_stack():
        return "a torch function mode or dispatch mode is in force"
    methods: dict[type, set[str]] = {}
    for module in modules_in(model):
        kind, own = type(module), vars(module)
        if kind not in methods:
            bindings = [each for base in classes_run_by(kind) for each in present_bindings(base)]
            if foreign := [each.name for each in bindings if is_foreign(each.value)]:
                return f"a {kind.__name__} has a {foreign[0]} that gpuops does not know"
            methods[kind] = {each.name for each in bindings if isinstance(each.owner, type)}
        for name in own.keys() & methods[kind]:
            if not only_wraps(own[name]):
                return f"a {kind.__name__} has a {name} that gpuops does not know"
        # transformers' and our own do nothing in a plain decoding step.
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not home_of(hook).startswith(("transformers.", "gpuops.")):
                return f"a {kind.__name__} has a forward hook"
    return None


def classes_run_by(kind: type) -> list[type]:
    """A forward of gpuops' calls the one that it replaced."""
    return [base for base in kind.__mro__ if "forward" in vars(base) and base is not Module]


def only_wraps(method: Any) -> bool:
    """Whether an instance's method is the class's, in TRL's wrapper or accelerate's autocast."""
    function = getattr(method, "__func__", method)
    if home_of(function).startswith(("transformers.", "gpuops.")):
        return True
    if not home_of(function).startswith(("trl.", "accelerate.", "torch.amp.")):
        return False
    held = inspect.getclosurevars(function).nonlocals.values()
    # accelerate's is an object, which keeps the function that it calls.
    inner = [getattr(each, "model_forward", each) for each in held]
    return all(only_wraps(each) for each in inner if isinstance(each, FunctionType | MethodType))
