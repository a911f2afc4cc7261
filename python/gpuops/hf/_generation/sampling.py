"""Draws tokens with one op in place of transformers' last logits processors and `multinomial`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpuops._native import ops
from gpuops.hf._stock_code import is_as_shipped

# In the order in which the op applies them, each with its setting and the value that does nothing.
STAGES: list[tuple[type, str, float]] = [
    (transformers.RepetitionPenaltyLogitsProcessor, "penalty", 1.0),
    (transformers.TemperatureLogitsWarper, "temperature", 1.0),
    (transformers.TopKLogitsWarper, "top_k", 2**31),
    (transformers.TopPLogitsWarper, "top_p", 1.0),
    (transformers.MinPLogitsWarper, "min_p", 0.0),
]
MOST_TOKENS = 393216
USUAL = {"filter_value": -math.inf, "min_tokens_to_keep": 1, "prompt_ignore_length": None}


class Drawn:
    """Stands for the probabilities of `tokens` that are certain to be drawn."""

    def __init__(self, tokens: Tensor, vocabulary: int) -> None:
        self.tokens, self.vocabulary = tokens, vocabulary

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.softmax:
            return args[0]
        if func is torch.multinomial:
            return args[0].tokens.unsqueeze(1)
        args, kwargs = tree_map_only(
            Drawn, lambda x: F.one_hot(x.tokens, x.vocabulary).log(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def split(processors: list[Any], with_penalty: bool) -> tuple[list[Any], list[float]]:
    """Those that must run first, and the op's settings for the others."""
    earlier, settings = list(processors), []
    for kind, name, neutral in reversed(STAGES):
        last = earlier[-1] if earlier else None
        is_taken = (
            type(last) is kind
            and (with_penalty or name != "penalty")
            and is_as_shipped(kind, "__call__")
            and all(vars(last).get(key, value) == value for key, value in USUAL.items())
        )
        settings.append(getattr(earlier.pop(), name) if is_taken else neutral)
    return earlier, settings[::-1]


class Sampler:
    """Takes the place of the loop's logits processors.

    If `may_change`, the user's own code runs between the steps, and may change their settings.
    """

    def __init__(self, processors: Any, may_change: bool) -> None:
        self.processors, self.may_change = processors, may_change
        self.earlier, self.settings = split(processors, not may_change)
        self.seen: Tensor | None = None
        self.has_drawn = False
        self.replayed: Tensor | None = None  # the tokens of the coming call

    def can_be_replayed(self, logits: Tensor) -> bool:
        is_alone = self.has_drawn and not self.earlier and not self.may_change
        return is_alone and logits.dtype != torch.float64

    def draw(self, logits: Tensor) -> Tensor:
        return ops._sample.default(logits, self.seen, *self.settings)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        tokens, self.replayed = self.replayed, None
        if tokens is not None:
            return Drawn(tokens, scores.size(1))
        if scores.size(1) > MOST_TOKENS:
            return self.processors(input_ids, scores)
        if self.may_change:
            self.earlier, self.settings = split(self.processors, False)
        if self.earlier:
            scores = type(self.processors)(self.earlier)(input_ids, scores)
        if self.seen is None and self.settings[0] != 1:
            self.seen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, input_ids, True)
        self.has_drawn = True
        return Drawn(self.draw(scores), scores.size(1))
