"""A model's decoding step, captured once and replayed for every position."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops.hf._cache import Padding, ResidentCache, capacity_for
from gpuops.hf._model_state import ModelState

FED = ("input_ids", "position_ids")


class Recording:
    """A graph, and the tensors that it reads and writes. It must not keep its cache alive."""

    def __init__(self, key: Any, inputs: dict[str, Any], mask_size: int) -> None:
        self.key = key
        self.failure: str | None = None
        self.graph = torch.get_device_module("vulkan").Graph()
        with torch.inference_mode(False):
            self.fed = {name: torch.empty_like(inputs[name]) for name in FED}
            tokens = self.fed["input_ids"]
            self.position = tokens.new_empty((), dtype=torch.int64)
            self.first_pos = tokens.new_empty(len(tokens), dtype=torch.int64)
            self.key_mask = tokens.new_empty(len(tokens), mask_size, dtype=torch.bool)

    def capture(self, model: Any, cache: ResidentCache, inputs: dict[str, Any]) -> None:
        key_mask = self.key_mask if self.key_mask.numel() else None
        cache.captured_padding = Padding(self.first_pos, key_mask, self.position)
        try:
            with torch.get_device_module("vulkan").graph(self.graph):
                output = model(**inputs | self.fed | {"attention_mask": None})
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # the step itself then raises again, unless it can run
            self.failure = str(error)
        else:
            self.output_type, self.logits = type(output), output.logits
        finally:
            cache.captured_padding = None

    def set_padding(self, padding: Padding) -> None:
        if padding.first_pos is None:
            self.first_pos.zero_()
        else:
            self.first_pos.copy_(padding.first_pos)
        if (mask := padding.key_mask) is not None:
            self.key_mask.copy_(F.pad(mask, (0, self.key_mask.size(1) - mask.size(1)), value=True))

    def replay(self, inputs: dict[str, Any], position: int) -> None:
        for name, tensor in self.fed.items():
            tensor.copy_(inputs[name])
        self.position.fill_(position)
        self.graph.replay()


# By model and then by cache.
RECORDINGS: WeakKeyDictionary[Any, WeakKeyDictionary[Any, Recording]] = WeakKeyDictionary()


class Decoder:
    """Stands in for the model in the steps of one `generate` call, which follow its prompt.

    The logits that it returns hold until the next step.
    """

    def __init__(self, model: Any, cache: ResidentCache, cache_name: str, may_change: bool) -> None:
        self.may_change = may_change  # whether the user's own code runs between steps
        self.model = model
        self.cache = cache
        self.cache_name = cache_name
        self.state: ModelState | None = None
        self.recording: Recording | None = None

    def __call__(self, **inputs: Any) -> Any:
        cache, batch = self.cache, inputs["input_ids"].size(0)
        if inputs.get(self.cache_name) is not cache:  # Phi-3 drops it past its original length
            return self.model(**inputs)
        position = cache.get_seq_length()
        capacity = cache.max_seq
        cache.begin_step(batch, position + 1)
        if cache.max_seq != capacity:
            self.state = None
        if self.state is None or self.may_change:
            state = ModelState([self.model, *cache.layers])
            if self.state is None or state.fingerprint != self.state.fingerprint:
                self.recording, self.state = self.recording_for(state, inputs), state
        if self.recording is None:
            return self.model(**inputs)
        self.recording.replay(inputs, position)
        cache.count_replayed_token()
        return self.recording.output_type(logits=self.recording.logits, **{self.cache_name: cache})

    def recording_for(self, state: ModelState, inputs: dict[str, Any]) -> Recording | None:
        special = {*FED, "attention_mask", self.cache_name}
        options = {name: value for name, value in inputs.items() if name not in special}
        if obstacle := self.obstacle_in(inputs, options):
            return not_replayed(obstacle)
        mask = self.cache.padding.key_mask
        mask_size = 0 if mask is None else capacity_for(max(mask.size(1), self.cache.max_seq))
        layout = [(inputs[name].shape, inputs[name].dtype) for name in FED]
        key = state.fingerprint, options, layout, mask_size

        recordings = RECORDINGS.setdefault(self.model, WeakKeyDictionary())
        recording = recordings.get(self.cache)
        if recording is None or recording.key != key:
            recordings.pop(self.cache, None)
            if obstacle := state.obstacle():
                return not_replayed(obstacle)
            recording = Recording(key, inputs, mask_size)
            recording.capture(self.model, self.cache, inputs)
            recordings[self.cache] = recording
        if recording.failure is not None:
            return not_replayed(f"capturing a step failed: {recording.failure}")
        recording.set_padding(self.cache.padding)
        return recording

    def obstacle_in(self, inputs: dict[str, Any], options: dict[str, Any]) -> str | None:
        if not all(isinstance(inputs.get(name), Tensor) for name in FED):
            return "the step has no position_ids"
        if options.get("output_hidden_states") or self.model.config.output_hidden_states:
            return "output_hidden_states is set"
        others = [name for name, value in options.items() if not isinstance(value, int | None)]
        return f"the step takes {others[0]}" if others else None


def not_replayed(cause: str) -> Any:
    warnings.warn(f"optimize: decoding is not replayed, and so is slower: {cause}", stacklevel=2)
    return None
