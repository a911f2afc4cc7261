"""One attention layer's keys and values, in resident memory."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from gpuops.nn._kv_cache.append import (
    MaybeTextures,
    append,
    attend_at,
    converted,
    move,
    traced_append,
)
from gpuops.nn._kv_cache.center import centered, refuse_softcap, traced_centered
from gpuops.nn._kv_cache.checks import MAX_HEAD_SIZE, check_dtype, check_size
from gpuops.nn._kv_cache.format import FIELDS, as_vectors, restore, stored_form
from gpuops.nn._kv_cache.gather import checked_sources, gather
from gpuops.nn._kv_cache.tracing import call_eagerly, check_readable, makes_graph
from gpuops.nn._residency import kept, readable, resident_copy, resident_zeros

STORAGE = ("k_cache", "v_cache", "k_scales", "v_scales")
BUFFERS = (*STORAGE, "cursor", "key_offsets")
# A ring's slots beyond its window set how many tokens go at a time, and how many can be cropped.
RING_SLACK = 256
# The storage, the cursor, the key offsets, the window and training.
ScriptState = tuple[list[Tensor], Tensor, Tensor | None, int | None, bool]
# The subclasses that the constructor's `storage` chooses.
BY_STORAGE: dict[str, type["KVCache"]] = {}


class KVCache(torch.nn.Module):
    """A resident cache whose sequences grow together. Inference only.

    Args:
        max_seq: The positions that it holds. A ring has at least `window + min(window, 256)`.
        dtype: float32, float16 or bfloat16, or int8 to quantize each head vector.
        v_dim: The size of a value head, if it is not `dim`.
        window: Makes it a ring, which is never full: a token sees this many positions at most.
        center_keys: Stores each key less the mean of its sequence's first keys, so that a large
            bias costs no precision. It rules out a `softcap`.
        storage: "buffer", or "texture" for 3-D storage images, which cannot be int8.

    Attributes:
        k_cache, v_cache, k_scales, v_scales: As `cached_attention` takes them.
        key_offsets: With `center_keys`, those means: float32 `[max_batch, heads, dim]`.
    """

    _storage_kind = "buffer"

    k_cache: Tensor
    v_cache: Tensor
    k_scales: Tensor | None
    v_scales: Tensor | None
    cursor: Tensor
    key_offsets: Tensor | None
    window: int | None

    def __init__(
        self,
        max_batch: int,
        max_seq: int,
        heads: int,
        dim: int,
        *,
        dtype: torch.dtype,
        v_dim: int | None = None,
        window: int | None = None,
        center_keys: bool = False,
        device: torch.device | str | int | None = None,
        storage: str = "buffer",
    ) -> None:
        if type(self) is KVCache:
            self.__class__ = BY_STORAGE.get(storage, KVCache)
        super().__init__()
        if storage != self._storage_kind:
            raise ValueError(
                "KVCache: expected storage to be 'buffer' or, except in a subclass, 'texture', "
                f"got {storage!r}"
            )
        v_dim = dim if v_dim is None else v_dim
        for name, size in {"max_batch": max_batch, "max_seq": max_seq, "heads": heads}.items():
            check_size(name, size)
        check_size("dim", dim, MAX_HEAD_SIZE)
        check_size("v_dim", v_dim, MAX_HEAD_SIZE)
        if dtype != torch.int8:
            check_dtype(dtype)
        if window is not None:
            check_size("window", window, max_seq)
            max_seq = max(max_seq, window + min(window, RING_SLACK))
        self.window = window
        device = torch.empty(0, device=device).device
        self._allocate([max_batch, max_seq, heads], dim, v_dim, dtype, center_keys, device)

    def _allocate(
        self,
        shape: list[int],
        dim: int,
        v_dim: int,
        dtype: torch.dtype,
        center_keys: bool,
        device: torch.device,
    ) -> None:
        with torch.inference_mode(False):
            tensors = self._new_storage([*shape, dim], [*shape, v_dim], dtype, device)
            tensors["cursor"] = torch.zeros(3, dtype=torch.int64, device="cpu")
            tensors["key_offsets"] = (
                torch.zeros(shape[0], shape[2], dim, dtype=torch.float32, device=device)
                if center_keys
                else None
            )
        # register_buffer's checks would show in `generate`, which makes a cache in each call.
        self._buffers.update(tensors)
        self._non_persistent_buffers_set.update(tensors)

    def _new_storage(
        self, k_shape: list[int], v_shape: list[int], dtype: torch.dtype, device: torch.device
    ) -> dict[str, Tensor | None]:
        caches = [resident_zeros(shape, dtype, device) for shape in (k_shape, v_shape)]
        is_int8 = dtype == torch.int8
        scales = [
            resident_zeros(k_shape[:3], torch.float32, device) if is_int8 else None for _ in "kv"
        ]
        return dict(zip(STORAGE, [*caches, *scales], strict=True))

    @property
    def length(self) -> int:
        """The tokens appended to each sequence, with those that a ring has overwritten."""
        return self._counters()[2]

    @property
    def batch(self) -> int:
        """The sequences held: 0 while the cache is empty."""
        return self._counters()[0]

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        softcap: float | None = None,
        first_pos: Tensor | int | None = None,
        key_mask: Tensor | None = None,
    ) -> Tensor:
        return self.attend(q, k, v, scale, softcap, first_pos, key_mask)

    @torch.jit.export
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        softcap: float | None = None,
        first_pos: Tensor | int | None = None,
        key_mask: Tensor | None = None,
    ) -> Tensor:
        """Appends `k` and `v`, and returns the causal attention of `q`, as `cached_attention`."""
        first: Tensor | None = None
        if isinstance(first_pos, Tensor):
            first = first_pos
        elif first_pos is not None:
            first = torch.full([], first_pos, device=q.device)
        return self._append(q, k, v, scale, softcap, first, key_mask)

    @torch.jit.export
    def update(self, k: Tensor, v: Tensor) -> None:
        """Appends `k` and `v`, each `[batch, seq, heads, dim]`."""
        self._append(None, k, v, None, None, None, None)

    @torch.jit.export
    def reset(self) -> None:
        """Empties the cache, and keeps its memory."""
        self.cursor.zero_()

    @torch.jit.export
    def crop(self, length: int) -> None:
        """Keeps the first `length` tokens. A ring must still hold the window before that point."""
        self._check_crop(length)
        batch, oldest, _ = self._counters()
        move(self.cursor, batch, min(oldest, length), length)

    def _check_crop(self, length: int) -> None:
        _, oldest, current = self._counters()
        if not isinstance(length, int):
            raise TypeError(f"KVCache.crop: expected length to be an int, got {length}")
        if length < 0 or length > current:
            raise ValueError(f"KVCache.crop: expected a length from 0 to {current}, got {length}")
        window = self.window
        if window is not None and oldest > 0 and length > 0 and length - window + 1 < oldest:
            raise ValueError(
                f"KVCache.crop: expected a length of 0 or at least {oldest + window - 1}, got "
                f"{length}: the ring has overwritten the positions before {oldest}"
            )

    @torch.jit.export
    def reorder(self, index: Tensor) -> None:
        """Makes sequence `i` a copy of sequence `index[i]`. The batch becomes `len(index)`."""
        batch, oldest, length = self._counters()
        max_batch = self._storage()[0].size(0)
        sources = checked_sources(index, batch if length > 0 else max_batch, max_batch)
        if length > 0:
            self._gather(sources, batch, length)
            offsets = self.key_offsets
            if offsets is not None:
                offsets[: len(sources)] = torch.stack([offsets[source] for source in sources])
            move(self.cursor, len(sources), oldest, length)

    def _gather(self, sources: list[int], batch: int, length: int) -> None:
        gather([cache[:, :length] for cache in as_vectors(self._storage())], sources)

    def _append(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        softcap: float | None,
        first_pos: Tensor | None,
        key_mask: Tensor | None,
    ) -> Tensor:
        window = self.window
        size, settings = 0 if window is None else window, (scale, softcap, first_pos, key_mask)
        if not torch.jit.is_scripting():
            is_texture = self._storage_kind == "texture"
            if is_texture and torch.compiler.is_dynamo_compiling():
                return call_eagerly(self._append, q, k, v, *settings)
            is_traced = makes_graph(is_texture)
            cursor, offsets = cast(Tensor, self._buffers["cursor"]), self._buffers["key_offsets"]
            if offsets is not None:
                refuse_softcap(softcap)
                k = (traced_centered if is_traced else centered)(offsets, cursor, k, first_pos)
            if is_traced:
                return traced_append(self._storage(), cursor, size, q, k, v, *settings)
        else:
            cursor, offsets = self.cursor, self.key_offsets
            if offsets is not None:
                refuse_softcap(softcap)
                k = centered(offsets, cursor, k, first_pos)
        return append(self._storage(), cursor, size, q, k, v, *settings, self._textures())

    def _textures(self) -> MaybeTextures:
        return None

    def _attend_at(self, position: Any, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
        """`attend` for a graph: the position may be a tensor, and the caller counts the tokens."""
        if self.key_offsets is not None:
            k = centered(self.key_offsets, self.cursor, k, None)
        if self.k_scales is None:
            k, v = converted(k, self.k_cache.dtype), converted(v, self.k_cache.dtype)
        return attend_at(self._storage(), position, self.window or 0, q, k, v, *settings)

    def _count_tokens(self, batch: int, tokens: int) -> None:
        """`advance`, but through NumPy, which takes a fifth of torch's time."""
        buffers: Any = self._buffers
        cursor = buffers["cursor"].numpy()
        cursor[0] = batch
        cursor[2] += tokens
        if self.window is not None:
            cursor[1] = max(cursor[1], cursor[2] - buffers["k_cache"].size(1))

    def _storage(self) -> list[Tensor]:
        if not torch.jit.is_scripting():
            # Without Module.__getattr__, which is slow enough to show in decoding.
            buffers: Any = self._buffers
            names = STORAGE[:2] if buffers["k_scales"] is None else STORAGE
            return [buffers[name] for name in names]
        else:
            k_scales, v_scales = self.k_scales, self.v_scales
            if k_scales is not None and v_scales is not None:
                return [self.k_cache, self.v_cache, k_scales, v_scales]
            else:
                return [self.k_cache, self.v_cache]

    def _counters(self) -> list[int]:
        if not torch.jit.is_scripting():
            check_readable(self.cursor)
        counters: list[int] = self.cursor.tolist()
        return counters

    def extra_repr(self) -> str:
        keys, values = self._storage()[:2]
        sizes = ", ".join(str(size) for size in keys.shape)
        others = "" if self.key_offsets is None else ", center_keys=True"
        others += "" if self._storage_kind == "buffer" else f", storage={self._storage_kind}"
        return f"{sizes}, dtype={keys.dtype}, v_dim={values.size(3)}, window={self.window}{others}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KVCache":
        # fn would round the scales and read video memory, so it is only asked for its target.
        self._convert_to(fn(self._storage()[0].new_empty(0)))
        own = [id(self._buffers.get(name)) for name in BUFFERS]
        super()._apply(lambda tensor: tensor if id(tensor) in own else fn(tensor), recurse)
        return self

    def _convert_to(self, target: Tensor) -> None:
        quantized = self.k_scales is not None
        if not quantized:
            check_dtype(target.dtype)
        dtype = torch.int8 if quantized else target.dtype
        keys, values = self._storage()[:2]
        if (target.device, dtype) == (keys.device, keys.dtype):
            return
        *shape, dim = keys.shape
        stored = None if target.is_meta or keys.is_meta else self._stored()
        before = vars(self) | {"_buffers": dict(self._buffers)}
        try:
            center_keys = self.key_offsets is not None
            self._allocate(shape, dim, values.size(3), dtype, center_keys, target.device)
            if stored is not None:
                self._restore(stored)
        except BaseException:
            vars(self).update(before)
            raise

    def _stored(self) -> dict[str, Tensor]:
        check_readable(self.cursor)
        return stored_form(self._storage(), self.cursor, self.key_offsets)

    def _restore(self, stored: dict[str, Any]) -> None:
        restore(self._storage(), self.cursor, self.key_offsets, self.window or 0, stored)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Tracers ask with keep_vars for the module's own tensors, and these are copies.
        if not keep_vars:
            destination.update({prefix + name: value for name, value in self._stored().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        names = ("format", *FIELDS[: len(self._storage())])
        known = {prefix + name: name for name in (*names, "key_offsets")}
        stored = {name: state_dict[key] for key, name in known.items() if key in state_dict}
        others = {key: state_dict[key] for key in state_dict.keys() - known.keys()}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if not stored:
            missing_keys += [prefix + name for name in names]
            return
        keys = stored.get("keys")
        assigning = local_metadata.get("assign_to_params_buffers", False)
        if assigning and self._storage()[0].is_meta and isinstance(keys, Tensor):
            self.to_empty(device=keys.device)
        try:
            self._restore(stored)
        except ValueError as error:
            error_msgs.append(f"KVCache {prefix[:-1]}".rstrip() + f": {error}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        """Copies on the GPU."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        memo.update({id(tensor): resident_copy(tensor) for tensor in self._storage()})
        with torch.inference_mode(False):
            super(KVCache, duplicate).__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return duplicate

    # pickle and TorchScript both call these two, and the annotations are for TorchScript.
    @torch.jit.export
    def __getstate__(self) -> ScriptState:
        if not torch.jit.is_scripting():
            return cast(ScriptState, self._pickled_state())
        else:
            storage = [readable(tensor) for tensor in self._storage()]
            return storage, self.cursor, self.key_offsets, self.window, self.training

    @torch.jit.export
    def __setstate__(self, state: ScriptState) -> None:
        if not torch.jit.is_scripting():
            self._restore_pickled(cast(dict[str, Any], state))
        else:
            storage, cursor, self.key_offsets, self.window, self.training = state
            self.cursor = cursor.cpu()
            self.k_cache = kept(storage[0])
            self.v_cache = kept(storage[1])
            if len(storage) == 2:
                self.k_scales = None
                self.v_scales = None
            else:
                self.k_scales = kept(storage[2])
                self.v_scales = kept(storage[3])

    def _pickled_state(self) -> dict[str, Any]:
        others = {name: tensor for name, tensor in self._buffers.items() if name not in BUFFERS}
        contents = {"shape": list(self._storage()[0].shape[:3]), "stored": self._stored()}
        return super().__getstate__() | {"_buffers": others, "_contents": contents}

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        contents = state.pop("_contents")
        super().__setstate__(state)
        keys, values = contents["stored"]["keys"], contents["stored"]["values"]
        shape, center_keys = contents["shape"], "key_offsets" in contents["stored"]
        self._allocate(shape, keys.size(3), values.size(3), keys.dtype, center_keys, keys.device)
        try:
            self._restore(contents["stored"])
        except ValueError as error:
            raise ValueError(f"KVCache: {error}") from None
