"""Keeps a change to one model's config from reaching the models that share it."""

import copy
from typing import Any


def unshare_config(model: Any) -> None:
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(config := vars(module).get("config")) in copies:
            module.config = copies[id(config)]
