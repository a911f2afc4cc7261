"""Moves the tokens of transformers' own cache into a resident one for a while, and back."""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from gpuops.hf._generation.cache import ResidentCache, ResidentLayer, capacity_for, store_for
from gpuops.hf._generation.make_cache import CachedModel
from gpuops.nn import KVCache
from gpuops.nn._kv_cache.cache import MAX_HEAD_SIZE
from gpuops.nn._kv_cache.format import FLOATS

# A new cache has room for at most so many new tokens, and grows if more come.
FIRST_ROOM = 2048


def can_lend(cache: Any, model: CachedModel) -> bool:
    """Whether a resident cache would keep the same tokens."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    layers: list[Any] = cache.layers
    windows = [getattr(each, "sliding_window", None) for each in layers]
    kinds = [DynamicLayer if each is None else DynamicSlidingWindowLayer for each in windows]
    return (
        list(map(type, layers)) == kinds
        and not any(getattr(each, "record_past", False) for each in layers)
        and len({each.get_seq_length() for each in layers}) == 1
        and (windows == model.windows if model.is_listed else shows_its_shapes(cache, model))
    )


def shows_its_shapes(cache: Any, model: CachedModel) -> bool:
    """Whether it holds tokens that a resident cache can take, and nothing else."""
    if vars(cache).keys() - vars(DynamicCache()).keys() - {"_is_user_defined"}:
        return False
    return len(cache.layers) == len(model.attentions) and all(
        layer.get_seq_length() > 0
        and layer.keys.dtype == layer.values.dtype in FLOATS
        and layer.keys.shape[:-1] == layer.values.shape[:-1]
        and layer.keys.dim() == 4
        and max(layer.keys.size(3), layer.values.size(3)) <= MAX_HEAD_SIZE
        for layer in cache.layers
    )


def layer_like(layer: Any, batch: int, capacity: int) -> ResidentLayer:
    keys, window = layer.keys, getattr(layer, "sliding_window", None)
    options = {"dtype": keys.dtype, "device": keys.device, "v_dim": layer.values.size(3)}
    store = store_for(batch, capacity, keys.size(1), keys.size(3), window, **options)
    return ResidentLayer(store, window)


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
                else layer_like(layer, batch, capacity)
            )
            if layer.get_seq_length():
                fill(layers[-1].store, layer)
                if not is_the_users(lender):
                    layer.keys = layer.values = None
        self.cache = ResidentCache(layers)
        self.cache.grows = True

    def repay(self) -> DynamicCache:
        for layer in self.lender.layers:
            overwrite(layer, self.cache.layers.pop(0))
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
