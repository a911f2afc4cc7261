"""Tells a model's task heads, which are small and often still to be trained, from its body."""

import re
from collections.abc import Iterator
from typing import Any

from torch.nn import Module, ModuleList
from transformers import PreTrainedModel


def task_heads(model: Any) -> set[Module]:
    """The modules outside the base model, the output embeddings, and the modules of poolers."""
    heads: set[Module] = set()
    for name, part in model.named_modules():
        if isinstance(part, PreTrainedModel):
            heads.update(own_heads(part))
        # A pooler is a head that transformers keeps inside the base model.
        if name.endswith("pooler") or re.search("Pool(er|ingHead)$", type(part).__name__):
            heads.update(part.modules())
    if (output_embeddings := model.get_output_embeddings()) is not None:
        heads.add(output_embeddings)
    return heads


def own_heads(model: PreTrainedModel) -> Iterator[Module]:
    """Leaves out the models inside `model`, such as a vision tower, which answer for themselves."""
    if model.base_model is not model:
        return outside(model, {model.base_model})
    # With no base model, as in T5 and CLIP, the body is the inner models and the stacks of blocks.
    inner = [part for part in model.modules() if part is not model]
    if any(isinstance(part, PreTrainedModel) for part in inner) or is_named_for_a_task(model):
        return outside(model, {part for part in inner if isinstance(part, ModuleList)})
    return iter(())


def is_named_for_a_task(model: Module) -> bool:
    return any(re.search("For[A-Z]", kind.__name__) for kind in type(model).__mro__)


def outside(module: Module, body: set[Module]) -> Iterator[Module]:
    for child in module.children():
        if child not in body and not isinstance(child, PreTrainedModel):
            yield child
            yield from outside(child, body)
