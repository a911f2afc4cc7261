"""Notices what the user's code does to a model between two steps of one `generate` call."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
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
RESTORED = (dict, OrderedDict, list, set)


class Containers:
    """Of what the dicts, lists and modules hold that some roots reach."""

    def __init__(self, *roots: Any) -> None:
        self.containers: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        for root in roots:
            self.visit(root)
        self.views = [x.values() if isinstance(x, dict) else x for x in self.containers.values()]
        self.objects = self.present_objects()

    def visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif id(value) in self.containers:
            return
        elif isinstance(value, Module | PreTrainedConfig):
            self.containers[id(value)] = vars(value)
            for name in vars(value).keys() - UNUSED:
                self.visit(vars(value)[name])
        elif isinstance(value, dict | list | set | tuple):
            self.containers[id(value)] = value
            for item in value.values() if isinstance(value, dict) else value:
                self.visit(item)

    def present_objects(self) -> list[Any]:
        return list(chain(*self.views))

    def is_current(self) -> bool:
        objects = self.present_objects()
        return len(objects) == len(self.objects) and all(map(is_, objects, self.objects))

    @contextmanager
    def restored_on_error(self) -> Iterator[None]:
        copies = [(x, x.copy()) for x in self.containers.values() if type(x) in RESTORED]
        try:
            yield
        except BaseException:
            for container, before in () if self.is_current() else copies:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
            raise


class Snapshot(Containers):
    """Of every attribute, container, tensor and function that the model's forward can reach."""

    def __init__(self, model: Module) -> None:
        kinds = set(map(type, modules_in(model)))
        bases = {base for kind in kinds for base in classes_run_by(kind)}
        self.bindings = [binding for base in bases for binding in present_bindings(base)]
        self.bindings += bindings_of(sdpa_attention, "sdpa_attention_forward")
        self.members = [vars(kind).values() for kind in kinds]
        registry = torch.nn.modules.module
        roots = [model, registry._global_forward_hooks, registry._global_forward_pre_hooks]
        for table in ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS:
            roots += table._global_mapping, table._local_mapping
        super().__init__(*roots)
        self.versioned = [each for each in self.tensors if not each.is_inference()]
        self.values = self.present_values()

    def present_objects(self) -> list[Any]:
        functions = (getattr(owner, name) for owner, name, _ in self.bindings)
        return list(chain(functions, *self.members, *self.views))

    def present_values(self) -> list[Any]:
        traits: Any = Tensor.data_ptr, Tensor.stride, attrgetter("shape", "dtype")
        return [
            *(list(map(ask, self.tensors)) for ask in traits),
            list(map(attrgetter("_version"), self.versioned)),
            torch.is_autocast_enabled("vulkan") and torch.get_autocast_dtype("vulkan"),
            torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack(),
        ]

    def is_current(self) -> bool:
        return super().is_current() and self.present_values() == self.values
