"""`mode="reduce-overhead"`: replays a compiled forward or backward pass as a `Graph`.

Its caller sees no difference. A replay reads the inputs that have stayed in place where they are,
and copies of the others. It gives out its own memory for the results that have been dropped by the
next call, such as those kept for backward, and copies of the others.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpuops import _C
from gpuops.device._graph import Graph, capturing

Call = Callable[[list[Any]], Any]

MOST_SHAPES = 8  # each keeps its memory
MOST_CAPTURES = 8  # for one of them
CALLS_BEFORE_CAPTURE = 2  # they tune the products, and show what stays

view_again = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def count_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def span_of(tensor: Tensor) -> Tensor:
    """From its first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return view_again(tensor, (last + 1 if tensor.numel() else 0,), (1,), 0)


def on_storage(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


class Capture:
    def __init__(self, call: Call, given: list[Any], moving: set[int]) -> None:
        self.graph = Graph()
        self.copies = {i: torch.empty_like(span_of(given[i])) for i in moving}
        inputs = list(given)
        for i, copy in self.copies.items():
            inputs[i] = view_again(copy, tuple(given[i].shape), given[i].stride(), 0)
        with capturing(self.graph):
            results = list(call(list(inputs)))
        # A view of an input is made anew in each call, so that nothing here keeps a model alive.
        places = {t.untyped_storage(): i for i, t in enumerate(inputs) if isinstance(t, Tensor)}
        self.views: dict[int, tuple[Any, ...]] = {}
        self.storages: dict[int, torch.UntypedStorage] = {}
        for i, result in enumerate(results):
            if not isinstance(result, Tensor):
                continue
            if (place := places.get(result.untyped_storage())) is None:
                self.storages[i] = result.untyped_storage()
                continue
            if result.dtype != inputs[place].dtype:
                raise RuntimeError("a result is an input, viewed as another dtype")
            offset = result.storage_offset() - inputs[place].storage_offset()
            self.views[i], results[i] = (place, tuple(result.shape), result.stride(), offset), None
        self.results = results
        self.users = {i: count_users(storage) for i, storage in self.storages.items()}

    def still_used(self) -> set[int]:
        return {i for i, own in self.storages.items() if count_users(own) > self.users[i]}

    def replay(self, given: list[Any], lasting: set[int]) -> list[Any]:
        for i, copy in self.copies.items():
            copy.copy_(span_of(given[i]))
        self.graph.replay()
        clones = {
            own: own.clone() for own in {self.storages[i] for i in lasting & set(self.storages)}
        }
        results = list(self.results)
        for i, own in self.storages.items():
            kept = results[i]
            is_lent = own not in clones
            results[i] = kept.detach() if is_lent else on_storage(clones[own], kept)
        for i, (place, *geometry) in self.views.items():
            results[i] = view_again(given[place], *geometry)
        return results


@dataclass
class History:
    """Of the calls with one set of sizes."""

    calls: int = 0
    captures: int = 0
    capture: Capture | None = None
    places: dict[int, tuple[Any, int]] = field(default_factory=dict)  # of the last call's inputs
    moving: set[int] = field(default_factory=set)
    lasting: set[int] = field(default_factory=set)

    def observe(self, given: list[Any]) -> None:
        """Drops a capture that this call cannot use, or that copies an input which has settled."""
        moved = set()
        for i, each in enumerate(given):
            if isinstance(each, Tensor):
                place = weakref.ref(each.untyped_storage()), each.data_ptr()
                if self.places.get(i) != place:
                    self.places[i] = place
                    moved.add(i)
        self.calls += 1
        still_used = self.capture.still_used() if self.capture else set()
        self.lasting |= still_used
        # The last captures also copy what has only paused.
        is_last = self.captures >= MOST_CAPTURES // 2
        moving = self.moving | moved if is_last else moved
        if still_used or moving != self.moving:
            self.capture, self.moving = None, moving


class Replayed:
    """Stands in for a module's `call`, which empties its list of inputs."""

    def __init__(self, call: Call, mutated: list[int]) -> None:
        self.call, self.mutated = call, set(mutated)
        self.histories: dict[Any, History] = {}
        self.lock = threading.Lock()

    def __call__(self, given: list[Any]) -> Any:
        if _C.is_capturing() or not self.lock.acquire(blocking=False):
            return self.call(given)
        try:
            return self.replay_or_call(given)
        finally:
            self.lock.release()

    def replay_or_call(self, given: list[Any]) -> Any:
        sizes = tuple(each.shape if isinstance(each, Tensor) else each for each in given)
        key = sizes, torch.is_inference_mode_enabled()
        if key not in self.histories and len(self.histories) == MOST_SHAPES:
            return self.call(given)
        history = self.histories.setdefault(key, History())
        history.observe(given)
        is_worth_it = history.calls > CALLS_BEFORE_CAPTURE and history.captures < MOST_CAPTURES
        if history.capture is None and is_worth_it and not history.moving & self.mutated:
            history.captures += 1
            try:
                history.capture = Capture(self.call, given, history.moving)
            except RuntimeError:  # such as an op that falls back, or reads a value
                history.captures = MOST_CAPTURES
        if history.capture is None:
            return self.call(given)
        results = history.capture.replay(given, history.lasting)
        given.clear()
        return results
