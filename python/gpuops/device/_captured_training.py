"""Keeps the host's side of a training step in line with what a graph does."""

import gc
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves

from gpuops import _C


class CapturedSteps:
    """The optimizers that stepped in one capture, with the settings that it holds."""

    def __init__(self) -> None:
        self.settings: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = (
            weakref.WeakKeyDictionary()
        )

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Refuses the steps whose replay would be wrong."""
        thread = threading.get_ident()
        states_before = 0

        def before(optimizer: Optimizer, *_: Any) -> None:
            nonlocal states_before
            if threading.get_ident() != thread:
                return
            states_before = len(optimizer.state)
            self.settings[optimizer] = [
                {name: group[name] for name in group.keys() & optimizer.defaults}
                for group in optimizer.param_groups
            ]
            if counts_on_the_host(optimizer):
                raise RuntimeError(
                    f"graph: this {type(optimizer).__name__} counts its steps on the host, which a "
                    "replay would not do; make it with fused=True or capturable=True, or call its "
                    "step after each replay"
                )

        def after(optimizer: Optimizer, *_: Any) -> None:
            if threading.get_ident() == thread and len(optimizer.state) > states_before:
                for parameter in list(optimizer.state)[states_before:]:
                    del optimizer.state[parameter]
                raise RuntimeError(
                    f"graph: this {type(optimizer).__name__} made its state during the capture, so "
                    "each replay would start it afresh; take one step before capturing"
                )

        with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
            yield

    def check_settings(self) -> None:
        for optimizer, groups in self.settings.items():
            for held, group in zip(groups, optimizer.param_groups, strict=False):
                for name in (name for name in held if not is_same(held[name], group[name])):
                    raise RuntimeError(
                        f"Graph.replay: the {name} of this {type(optimizer).__name__} has been set "
                        "since the capture, but the graph holds the old one. Capture again, or "
                        "make it a tensor on the vulkan device and change that in place"
                    )


def is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return not any(map(torch.is_tensor, tree_leaves((first, second)))) and first == second


def counts_on_the_host(optimizer: Optimizer) -> bool:
    """torch's optimizers mostly say so in their settings. The others show it in their state."""
    states = optimizer.state.values()
    counts = (state["step"] for state in states if isinstance(state, dict) and "step" in state)
    return any(not torch.is_tensor(count) or count.is_cpu for count in counts) or any(
        not (group.get("capturable", True) or group.get("fused"))
        for group in optimizer.param_groups
    )


def forget_unfinished_steps(captured: _C.Graph) -> None:
    """After a capture has failed, the next step would add to its gradients, or scale them twice."""

    def is_its_own(value: Any) -> bool:
        return any(
            type(each) is Tensor and each.device.type == "vulkan" and captured.owns(each.data_ptr())
            for each in tree_leaves(value)
        )

    for each in gc.get_objects():
        kind = type(each)  # isinstance would wake lazy objects
        if kind is Tensor or issubclass(kind, torch.nn.Parameter):
            if each.is_leaf and is_its_own(each.grad):
                each.grad = None
        elif issubclass(kind, Optimizer):
            for name in "grad_scale", "found_inf":  # GradScaler sets them for one step
                if is_its_own(vars(each).get(name)):
                    delattr(each, name)
        elif issubclass(kind, torch.amp.GradScaler):
            states = vars(each).get("_per_optimizer_states", {})
            for key in [key for key in states if is_its_own(states[key])]:
                del states[key]
