"""A model's decoding step, captured once and replayed for every position, and likewise a prompt."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops.hf._attention import padding_of
from gpuops.hf._cache import Padding, ResidentCache, capacity_for
from gpuops.hf._model_state import ModelState

FED = ("input_ids", "position_ids")
# In all its sequences. A longer prompt hides Python's time, and its graph would keep more memory.
LONGEST_REPLAYED_PROMPT = 1024


class Key(NamedTuple):
    """All that a recording depends on."""

    mask_size: int
    may_be_padded: bool
    layout: list[Any]
    options: dict[str, Any]
    fingerprint: Any


class Recording:
    """A graph, and the tensors that it reads and writes. It must not keep its cache alive."""

    def __init__(self, key: Key, inputs: dict[str, Any]) -> None:
        self.key = key
        self.failure: str | None = None
        self.graph = torch.get_device_module("vulkan").Graph()
        with torch.inference_mode(False):
            self.fed = {name: torch.empty_like(inputs[name]) for name in FED}
            tokens = self.fed["input_ids"]
            self.position = tokens.new_empty((), dtype=torch.int64)
            self.first_pos = tokens.new_empty(len(tokens), dtype=torch.int64)
            self.key_mask = tokens.new_empty(len(tokens), key.mask_size, dtype=torch.bool)

    def capture(
        self, model: Any, cache: ResidentCache, inputs: dict[str, Any], position: Tensor | int
    ) -> None:
        first_pos = self.first_pos if self.key.may_be_padded else None
        key_mask = self.key_mask if self.key_mask.numel() else None
        cache.captured_padding = Padding(first_pos, key_mask, position)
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

    def replay(self, inputs: dict[str, Any]) -> None:
        for name, tensor in self.fed.items():
            tensor.copy_(inputs[name])
        self.graph.replay()


@dataclass
class Recordings:
    step: Recording | None = None
    prompt: Recording | None = None
    last_prompt_shape: torch.Size | None = None


# By model and then by cache.
RECORDINGS: WeakKeyDictionary[Any, WeakKeyDictionary[Any, Recordings]] = WeakKeyDictionary()


class Decoder:
    """Stands in for the model in one `generate` call. Its logits hold until the next step."""

    def __init__(self, model: Any, cache: ResidentCache, cache_name: str, may_change: bool) -> None:
        self.may_change = may_change  # whether the user's own code runs between steps
        self.model = model
        self.cache = cache
        self.cache_name = cache_name
        self.kept = RECORDINGS.setdefault(model, WeakKeyDictionary()).setdefault(
            cache, Recordings()
        )
        self.state: ModelState | None = None
        self.recording: Recording | None = None

    def __call__(self, **inputs: Any) -> Any:
        """A step after the prompt."""
        cache, batch = self.cache, inputs["input_ids"].size(0)
        if inputs.get(self.cache_name) is not cache:  # Phi-3 drops it past its original length
            return self.model(**inputs)
        position = cache.get_seq_length()
        capacity = cache.max_seq
        cache.begin_step(batch, position + 1)
        if cache.max_seq != capacity:
            self.state = None
        if self.state is None or self.may_change:
            state = self.present_state()
            if self.state is None or state.fingerprint != self.state.fingerprint:
                self.recording, self.state = self.step_recording(state, inputs), state
        if self.recording is None:
            return self.model(**inputs)
        self.recording.position.fill_(position)
        return self.replayed(self.recording, inputs)

    def read_prompt(self, **inputs: Any) -> Any:
        """Replays a prompt that has the shape of the one before it."""
        if not self.may_replay_prompt(inputs):
            return self.model(**inputs)
        cache, kept, shape = self.cache, self.kept, inputs["input_ids"].shape
        is_repeat, kept.last_prompt_shape = shape == kept.last_prompt_shape, shape
        if not is_repeat:
            kept.prompt = None
            return self.model(**inputs)
        cache.padding = padding_of(inputs.get("attention_mask"), *shape)
        cache.begin_step(*shape)
        state = self.present_state()
        key = self.key_for(state, inputs)
        if kept.prompt is None or kept.prompt.key != key:
            kept.prompt = None
            if cache.padding.key_mask is not None or state.obstacle():
                return self.model(**inputs)
            recording = Recording(key, inputs)
            recording.capture(self.model, cache, inputs, 0)
            if self.present_state().fingerprint != state.fingerprint:
                recording.failure = "it changes the model, which a replay would not"
            kept.prompt = recording
        if kept.prompt.failure is not None:
            return self.model(**inputs)
        kept.prompt.set_padding(cache.padding)
        return self.replayed(kept.prompt, inputs)

    def may_replay_prompt(self, inputs: dict[str, Any]) -> bool:
        """Only into an empty cache that `generate` made, which is never int8, and has no ring."""
        cache = self.cache
        return (
            inputs.get(self.cache_name) is cache
            and cache.grows
            and cache.get_seq_length() == 0
            and all(layer.store.window is None for layer in cache.layers)
            and self.obstacle_in(inputs) is None
            and inputs.get("logits_to_keep") == 1
            and inputs["input_ids"].numel() <= LONGEST_REPLAYED_PROMPT
        )

    def replayed(self, recording: Recording, inputs: dict[str, Any]) -> Any:
        recording.replay(inputs)
        self.cache.count_replayed(*inputs["input_ids"].shape)
        return recording.output_type(logits=recording.logits, **{self.cache_name: self.cache})

    def present_state(self) -> ModelState:
        return ModelState([self.model, *self.cache.layers])

    def options_in(self, inputs: dict[str, Any]) -> dict[str, Any]:
        special = {*FED, "attention_mask", self.cache_name}
        return {name: value for name, value in inputs.items() if name not in special}

    def key_for(self, state: ModelState, inputs: dict[str, Any]) -> Key:
        mask = self.cache.padding.key_mask
        return Key(
            0 if mask is None else capacity_for(max(mask.size(1), self.cache.max_seq)),
            # One step serves both, but a prompt has a quicker kernel without padding.
            self.cache.get_seq_length() > 0 or self.cache.padding.first_pos is not None,
            [(inputs[name].shape, inputs[name].dtype) for name in FED],
            self.options_in(inputs),
            state.fingerprint,
        )

    def step_recording(self, state: ModelState, inputs: dict[str, Any]) -> Recording | None:
        if obstacle := self.obstacle_in(inputs):
            return not_replayed(obstacle)
        kept, key = self.kept, self.key_for(state, inputs)
        if kept.step is None or kept.step.key != key:
            kept.step = None
            if obstacle := state.obstacle():
                return not_replayed(obstacle)
            recording = Recording(key, inputs)
            recording.capture(self.model, self.cache, inputs, recording.position)
            kept.step = recording
        if kept.step.failure is not None:
            return not_replayed(f"capturing a step failed: {kept.step.failure}")
        kept.step.set_padding(self.cache.padding)
        return kept.step

    def obstacle_in(self, inputs: dict[str, Any]) -> str | None:
        options = self.options_in(inputs)
        if not all(isinstance(inputs.get(name), Tensor) for name in FED):
            return "the step has no position_ids"
        if options.get("output_hidden_states") or self.model.config.output_hidden_states:
            return "output_hidden_states is set"
        others = [name for name, value in options.items() if not isinstance(value, int | None)]
        return f"the step takes {others[0]}" if others else None


def not_replayed(cause: str) -> Any:
    warnings.warn(f"optimize: decoding is not replayed, and so is slower: {cause}", stacklevel=2)
    return None
