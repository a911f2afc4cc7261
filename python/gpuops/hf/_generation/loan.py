"""Moves the tokens of transformers' own cache into a resident one for a while, and back."""

import copy
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from gpuops.hf._generation.cache import ResidentCache, ResidentLayer, capacity_for, store_for
from gpuops.hf._generation.make_cache import CachedModel
from gpuops.hf._generation.states import ResidentLayerWithState, cloned, has_state, state_of
from gpuops.nn import KVCache
from gpuops.nn._kv_cache.checks import MAX_HEAD_SIZE
from gpuops.nn._kv_cache.format import FLOATS

# A new cache has room for at most so many new tokens, and grows if more come.
FIRST_ROOM = 2048
# They hold keys and values, a state, both or nothing. Older releases lack the last.
KNOWN_LAYERS = {
    getattr(cache_utils, name, None)
    for name in (
        *("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer"),
        *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
        "DummyLayer",
    )
}


def can_lend(cache: Any, model: CachedModel) -> bool:
    """Whether a resident cache would keep the same tokens."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    layers: list[Any] = cache.layers
    if any(getattr(each, "record_past", False) for each in layers):
        return False
    if model.is_listed:
        windows = [getattr(each, "sliding_window", None) for each in layers]
        kinds = [DynamicLayer if each is None else DynamicSlidingWindowLayer for each in windows]
        is_known = list(map(type, layers)) == kinds and windows == model.windows
        return is_known and len({each.get_seq_length() for each in layers}) == 1
    attending = list(filter(has_keys, layers))
    return (
        not vars(cache).keys() - vars(DynamicCache()).keys() - {"_is_user_defined"}
        and all(type(each) in KNOWN_LAYERS for each in layers)
        and len({each.get_seq_length() for each in attending}) == 1
        and all(map(has_usual_keys, attending))
    )


def has_keys(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and layer.get_seq_length() > 0


def has_usual_keys(layer: Any) -> bool:
    return (
        layer.keys.dtype == layer.values.dtype in FLOATS
        and layer.keys.shape[:-1] == layer.values.shape[:-1]
        and layer.keys.dim() == 4
        and min(layer.keys.size(3), layer.values.size(3)) > 0
        and max(layer.keys.size(3), layer.values.size(3)) <= MAX_HEAD_SIZE
    )


def layer_like(layer: Any, batch: int, capacity: int, clones_state: bool) -> Any:
    """One without keys stays of transformers' own kind."""
    like = copy.copy(layer)
    if has_keys(layer):
        keys, window = layer.keys, getattr(layer, "sliding_window", None)
        options = {"dtype": keys.dtype, "device": keys.device, "v_dim": layer.values.size(3)}
        store = store_for(batch, capacity, keys.size(1), keys.size(3), window, **options)
        like = (ResidentLayerWithState if has_state(layer) else ResidentLayer)(store, window)
    vars(like).update(cloned(state_of(layer)) if clones_state else state_of(layer))
    return like


def is_the_users(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


class Loan:
    """A cache that the user holds keeps its tokens meanwhile, in case the call ends in an error."""

    def __init__(
        self, lender: Any, model: CachedModel, batch: int, length: int, max_length: int
    ) -> None:
        self.lender = lender
        capacity = capacity_for(max(length, min(max_length, length + FIRST_ROOM)))
        layers = []
        # One by one, so that the tokens are never held twice.
        for index, layer in enumerate(lender.layers):
            layers.append(
                model.new_layer(index, batch, capacity)
                if model.is_listed
                else layer_like(layer, batch, capacity, is_the_users(lender))
            )
            if has_keys(layer):
                fill(layers[-1].store, layer)
                if not is_the_users(lender):
                    layer.keys = layer.values = None
        self.cache = ResidentCache(layers)
        self.cache.grows = True

    def repay(self) -> DynamicCache:
        self.cache.residents.clear()
        for layer in self.lender.layers:
            source = self.cache.layers.pop(0)
            vars(layer).update(state_of(source))
            if isinstance(source, ResidentLayer):
                overwrite(layer, source)
        return self.lender


def fill(store: KVCache, layer: Any) -> None:
    keys, values = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
    length = layer.get_seq_length()
    if keys.size(1) == length and keys.device == store.k_cache.device:
        store.update(keys, values)
    else:  # slower, but it takes a sliding layer's last tokens, and those on another device
        format_ = torch.tensor([1, length], device="cpu")
        store._restore({"format": format_, "keys": keys, "values": values})


def overwrite(layer: Any, source: ResidentLayer) -> None:
    if source.get_seq_length() == 0:
        return
    stored = source.store._stored()
    first = 0 if source.sliding_window is None else 1 - source.sliding_window
    keys, values = (stored[name][:, first:].transpose(1, 2) for name in ("keys", "values"))
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys.contiguous(), values.contiguous()
    if source.sliding_window is not None:
        layer.cumulative_length = source.get_seq_length()
