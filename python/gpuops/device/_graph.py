"""Capturing ops once, and replaying them with none of their cost in Python."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpuops import _C
from gpuops.device._captured_training import CapturedSteps, forget_unfinished_steps


class Graph:
    """The ops of one `with torch.vulkan.graph(...)` block, as a `torch.cuda.CUDAGraph` has them."""

    def __init__(self) -> None:
        self._captured: _C.Graph | None = None
        self._steps = CapturedSteps()

    def replay(self) -> None:
        """Runs the ops again, on the memory that they were captured with. It does not wait."""
        if self._captured is None:
            raise RuntimeError(
                "Graph.replay: nothing has been captured; run the ops in a "
                "`with torch.vulkan.graph(graph):` block first, and see that it raises no error"
            )
        self._steps.check_settings()
        self._captured.replay()

    def reset(self) -> None:
        """Forgets the ops, and frees the memory that only they use."""
        if self._captured is not None:
            self._rehearse()
        self._captured, self._steps = None, CapturedSteps()

    def _keep(self, captured: _C.Graph) -> None:
        self._captured = captured
        # What the block made may outlive a graph that never ran.
        self._rehearse = weakref.finalize(self, captured.rehearse)
        self._rehearse.atexit = False


@contextmanager
def capturing(graph: Graph, watches_host: bool = False) -> Iterator[_C.Graph]:
    """`graph`, without the checks that only training and the user's own code need."""
    if graph._captured is not None:
        raise RuntimeError("graph: this Graph holds a capture already; reset it, or use a new one")
    captured = _C.Graph(torch.accelerator.current_device_index(), watches_host)
    try:
        try:
            # A cast from autocast's cache would not be repeated after its weight has changed.
            torch.clear_autocast_cache()
            yield captured
        finally:
            captured.end_capture()
            torch.clear_autocast_cache()
    except BaseException:
        captured.rehearse()
        raise
    graph._keep(captured)


@contextmanager
def graph(graph: Graph) -> Iterator[None]:
    """Captures this thread's ops on the current device, in place of running them."""
    steps = CapturedSteps()
    with capturing(graph, watches_host=True) as captured:
        try:
            with steps.checked():
                yield
        except BaseException:
            forget_unfinished_steps(captured)
            raise
    graph._steps = steps


def is_current_stream_capturing() -> bool:
    return _C.is_capturing()
