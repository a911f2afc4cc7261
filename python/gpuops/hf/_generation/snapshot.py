"""Notices what the user's code does to a model between two steps of one `generate` call."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig
from transformers.integrations import sdpa_attention
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from gpuops.hf._generation.replay_obstacles import classes_run_by
from gpuops.hf._stock_code import bindings_of, present_bindings
from gpuops.hf._subclass import modules_in

# The rest of a Module's own containers play no part in its forward.
USED = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
UNUSED = vars(Module()).keys() - USED


class Snapshot:
    """Of every attribute, container, tensor and function that the model's forward can reach."""

    def __init__(self, model: Module) -> None:
        registry = torch.nn.modules.module
        self.containers: dict[int, Iterable[Any]] = {}  # live views
        self.tensors: list[Tensor] = []
        for root in model, registry._global_forward_hooks, registry._global_forward_pre_hooks:
            self.visit(root)
        for table in ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS:
            self.visit(table._global_mapping)
            self.visit(table._local_mapping)
        kinds = set(map(type, modules_in(model)))
        bases = {base for kind in kinds for base in classes_run_by(kind)}
        self.bindings = [binding for base in bases for binding in present_bindings(base)]
        self.bindings += bindings_of(sdpa_attention, "sdpa_attention_forward")
        for kind in kinds:
            self.containers[id(kind)] = vars(kind).values()
        self.versioned = [each for each in self.tensors if not each.is_inference()]
        self.objects, self.values = self.present_objects(), self.present_values()

    def visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif id(value) in self.containers:
            return
        elif isinstance(value, Module | PreTrainedConfig):
            self.containers[id(value)] = vars(value).values()
            for name in vars(value).keys() - UNUSED:
                self.visit(vars(value)[name])
        elif isinstance(value, dict | list | set | tuple):
            items = self.containers[id(value)] = (
                value.values() if isinstance(value, dict) else value
            )
            for item in items:
                self.visit(item)

    def present_objects(self) -> list[Any]:
        functions = (getattr(owner, name) for owner, name, _ in self.bindings)
        return list(chain(functions, *self.containers.values()))

    def present_values(self) -> list[Any]:
        traits: Any = Tensor.data_ptr, Tensor.stride, attrgetter("shape", "dtype")
        return [
            *(list(map(ask, self.tensors)) for ask in traits),
            list(map(attrgetter("_version"), self.versioned)),
            torch.is_autocast_enabled("vulkan") and torch.get_autocast_dtype("vulkan"),
            torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack(),
        ]

    def is_current(self) -> bool:
        objects = self.present_objects()
        is_same = len(objects) == len(self.objects) and all(map(is_, objects, self.objects))
        return is_same and self.present_values() == self.values
