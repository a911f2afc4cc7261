"""Keeps a change to one model's config from reaching the models that share it."""

import copy
from typing import Any

from transformers import PreTrainedConfig


def unshare_config(model: Any) -> None:
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)
