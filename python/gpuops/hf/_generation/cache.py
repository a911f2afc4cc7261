"""A transformers cache over `KVCache`, which leaves its writes to the attention function."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from gpuops.nn import KVCache
from gpuops.nn._kv_cache.append import check_room
from gpuops.nn._kv_cache.cache import RING_SLACK
from gpuops.nn._kv_cache.format import keys_of, values_of
from gpuops.nn._residency import readable
from gpuops.ops.kv_cache import kv_cache_update


class WrongCallerError(RuntimeError):
    def __str__(self) -> str:
        return (
            "make_cache: this cache is written by gpuops' attention alone. Pass it to a model that "
            "make_cache was called on, with no set_attn_implementation since, and with a 2-D "
            "attention_mask or none: a custom 4-D mask is not supported. To fill it yourself, call "
            "cache.layers[i].store.update(k, v)"
        )


class Padding(NamedTuple):
    """All that `cached_attention` needs of a mask."""

    first_pos: Tensor | None = None
    key_mask: Tensor | None = None  # only if there are holes
    position: Tensor | int | None = None  # only in a step that is being captured


def capacity_for(length: int) -> int:
    """Up to a quarter more, so that lengths that are near each other get the same."""
    step = max(256, 2 ** length.bit_length() // 8)
    return -(-length // step) * step


def store_for(
    max_batch: int, max_seq: int, heads: int, dim: int, window: int | None, **options: Any
) -> KVCache:
    """A ring, if the window is ever full."""
    if window is None or window > max_seq:
        return KVCache(max_batch, max_seq, heads, dim, **options)
    slots = min(max_seq, window + RING_SLACK)
    return KVCache(max_batch, slots, heads, dim, window=window, **options)


class KeyCount(int):
    """The one thing that transformers passes from a cache to a mask function, with its origin."""

    cache: "ResidentCache"


class Unwritten:
    """Stands in for the keys and values, so that writing and attending are one submission.

    It is not a tensor because any other attention would take the new tokens for the whole cache.
    """

    __slots__ = ("is_written", "key", "layer", "value")

    def __init__(self, layer: "ResidentLayer", key: Tensor, value: Tensor) -> None:
        self.layer = layer
        self.key = key
        self.value = value
        self.is_written = False  # a later layer may attend over the same

    def to(self, device: Any) -> "Unwritten":
        if device != self.key.device:
            raise WrongCallerError
        return self

    def written(self, position: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        """The first slots of the cache, which may reach past its length."""
        if self.layer.store.window is not None:
            raise WrongCallerError
        caches = [each[: len(self.key), :slots] for each in self.layer.store._storage()]
        tokens = [each.transpose(1, 2) for each in (self.key, self.value)]
        for cache, token in zip(caches, tokens, strict=True):
            kv_cache_update(cache, token.to(cache.dtype), position)
        return caches[0].transpose(1, 2), caches[1].transpose(1, 2)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else WrongCallerError

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise WrongCallerError


class ResidentLayer(CacheLayerMixin):
    """`store` holds the tokens. `keys` and `values` are copies, for reading."""

    is_croppable = True
    is_initialized = True

    def __init__(self, store: KVCache, sliding_window: int | None) -> None:
        self.store = store
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return keys_of(self.store.state_dict()).transpose(1, 2)

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return values_of(self.store.state_dict()).transpose(1, 2)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The memory is allocated already."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise WrongCallerError

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        # Earlier releases of transformers 5 pass the queries' positions.
        tokens = len(query_length) if isinstance(query_length, Tensor) else query_length
        return self.store.length + tokens, 0

    def get_seq_length(self) -> int:
        return self.store.length

    def get_max_length(self) -> int:
        return self.store.k_cache.size(1) if self.store.window is None else -1

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self.store.reset()

    def resize(self, max_batch: int, max_seq: int) -> None:
        keys = self.store.k_cache
        if self.store.window is not None:
            if max_batch == len(keys):
                return
            max_seq = keys.size(1)
        heads, dim = keys.shape[2:]
        options = {"dtype": keys.dtype, "device": keys.device, "v_dim": self.store.v_cache.size(3)}
        store = store_for(max_batch, max_seq, heads, dim, self.sliding_window, **options)
        store.load_state_dict(self.store.state_dict())
        self.store = store

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.store.reorder(beam_idx)


class ResidentCache(Cache):
    """What `make_cache` returns. The last layer is written last, so its length is the cache's.

    One that `generate` borrows also has transformers' own layers, for those that do not attend.
    """

    layers: list[Any]
    grows = False  # as the one that `generate` makes for itself does
    captured_padding: Padding | None = None
    # See trial.py.
    is_on_trial = False
    shown_keys: int | None = None

    def __init__(self, layers: list[Any]) -> None:
        super().__init__(layers=list(layers))
        self._note_sizes()
        self._next_layer = -1

    @cached_property
    def residents(self) -> list[ResidentLayer]:
        return [layer for layer in self.layers if isinstance(layer, ResidentLayer)]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """Copies, in the form that `DynamicCache` gives and takes."""
        for layer in self.residents:
            window = layer.sliding_window
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def _note_sizes(self) -> None:
        self.max_batch = self.residents[0].store.k_cache.size(0)
        # That of the layers that are not rings, or -1 if all are.
        self.max_seq = max(layer.get_max_length() for layer in self.residents)

    def make_room(self, batch: int, length: int) -> None:
        is_short = 0 <= self.max_seq < length
        if self.grows and (is_short or batch > self.max_batch):
            self._undo_unfinished_step()
            max_seq = capacity_for(max(length, self.max_seq * 3 // 2)) if is_short else self.max_seq
            for layer in self.residents:
                layer.resize(max(batch, self.max_batch), max_seq)
            self._note_sizes()

    def count_replayed(self, batch: int, tokens: int) -> None:
        for layer in self.residents:
            layer.store._count_tokens(batch, tokens)

    def begin_step(self, batch: int, key_count: int) -> None:
        """Raises before any layer is written if one of them would."""
        self.make_room(batch, key_count)
        if batch > self.max_batch:
            raise ValueError(
                f"make_cache: expected a batch of at most max_batch, {self.max_batch}, got "
                f"{batch}; each beam and each returned sequence counts"
            )
        last = self.residents[-1].store
        length = last.length
        check_room(last.batch, length, self.max_seq, batch, key_count - length)
        self._undo_unfinished_step()
        self._next_layer = 0

    def _undo_unfinished_step(self) -> None:
        length = self.residents[-1].store.length
        if self.residents[0].store.length > length:
            self._keep(length)

    def _keep(self, length: int) -> None:
        for layer in self.residents:
            layer.store._check_crop(length)
        for layer in self.residents:
            layer.store.crop(length)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if self._next_layer < 0 or self.residents[self._next_layer :][:1] != [layer]:
            raise WrongCallerError
        self._next_layer += 1
        unwritten = Unwritten(self.layers[layer_idx], key_states, value_states)
        if self.shown_keys is None:
            return unwritten, unwritten
        return unwritten.written(self.get_seq_length(), self.shown_keys)

    def has_written_all(self) -> bool:
        return self._next_layer == len(self.residents)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        count = KeyCount(self.residents[-1].get_mask_sizes(query_length)[0])
        count.cache = self
        return count, 0

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if self.is_on_trial and self.captured_padding is not None:
            return self.captured_padding.position
        return self.residents[-1].store.length

    @property
    def batch_size(self) -> int:
        return self.residents[-1].store.batch

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers: `-n` removes n tokens, 0 does nothing, and `n` keeps at most n."""
        count, length = int(tokens_to_remove), self.get_seq_length()
        self._keep(min(count, length) if count > 0 else max(length + count, 0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._undo_unfinished_step()
        index = readable(beam_idx).cpu()  # one wait for a GPU's index, not one a layer
        self.make_room(len(index), 0)
        for layer in self.residents:
            layer.reorder_cache(index)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.batch_size:
            self.reorder_cache(torch.arange(self.batch_size).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.batch_size:
            self.reorder_cache(torch.arange(self.batch_size)[torch.as_tensor(indices).cpu()])
