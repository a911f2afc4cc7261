"""The recurrent and convolution states of a cache's layers, which transformers updates in place."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import LinearAttentionLayer

from gpuops.hf._generation.cache import ResidentLayer

STATE = list(vars(LinearAttentionLayer()))


class ResidentLayerWithState(ResidentLayer, LinearAttentionLayer):
    """Of a layer that both attends and has a state."""


def has_state(layer: Any) -> bool:
    return isinstance(layer, LinearAttentionLayer)


def state_of(layer: Any) -> dict[str, Any]:
    return {name: vars(layer)[name] for name in STATE} if has_state(layer) else {}


def cloned(state: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Tensor, Tensor.clone, state)
