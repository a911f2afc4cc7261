"""Capturing ops once, and replaying them with none of their cost in Python."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gpuops import _C


class Graph:
    """The ops of one `with torch.vulkan.graph(...)` block, as a `torch.cuda.CUDAGraph` has them."""

    def __init__(self) -> None:
        self._captured: _C.Graph | None = None

    def replay(self) -> None:
        """Runs the ops again, on the memory that they were captured with. It does not wait."""
        if self._captured is None:
            raise RuntimeError(
                "Graph.replay: nothing has been captured; run the ops in a "
                "`with torch.vulkan.graph(graph):` block first, and see that it raises no error"
            )
        self._captured.replay()

    def reset(self) -> None:
        """Forgets the ops, and frees the memory that only they use."""
        self._captured = None


@contextmanager
def graph(graph: Graph) -> Iterator[None]:
    """Captures this thread's ops on the current device, in place of running them."""
    if graph._captured is not None:
        raise RuntimeError("graph: this Graph holds a capture already; reset it, or use a new one")
    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(optimizers_checked())
        # A cast from autocast's cache would not be repeated after its weight has changed.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        captured = _C.Graph(torch.accelerator.current_device_index())
        stack.callback(captured.end_capture)
        yield
    graph._captured = captured


def is_current_stream_capturing() -> bool:
    return _C.is_capturing()


def counts_on_the_host(optimizer: Optimizer) -> bool:
    """torch's optimizers mostly say so in their settings. The others show it in their state."""
    states = optimizer.state.values()
    counts = (state["step"] for state in states if isinstance(state, dict) and "step" in state)
    return any(not torch.is_tensor(count) or count.is_cpu for count in counts) or any(
        not (group.get("capturable", True) or group.get("fused"))
        for group in optimizer.param_groups
    )


@contextmanager
def optimizers_checked() -> Iterator[None]:
    """Refuses the steps whose replay would be wrong."""
    thread = threading.get_ident()
    states_before = 0

    def before(optimizer: Optimizer, *_: Any) -> None:
        nonlocal states_before
        if threading.get_ident() != thread:
            return
        states_before = len(optimizer.state)
        if counts_on_the_host(optimizer):
            raise RuntimeError(
                f"graph: this {type(optimizer).__name__} counts its steps on the host, which a "
                "replay would not do; make it with fused=True or capturable=True, or call its "
                "step after each replay"
            )

    def after(optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() == thread and len(optimizer.state) > states_before:
            # None of it has been written, since a capture runs nothing.
            for parameter in list(optimizer.state)[states_before:]:
                del optimizer.state[parameter]
            raise RuntimeError(
                f"graph: this {type(optimizer).__name__} made its state during the capture, so "
                "each replay would start it afresh; take one step before capturing"
            )

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
