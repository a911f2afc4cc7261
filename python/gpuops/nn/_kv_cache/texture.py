"""What `KVCache(storage="texture")` makes: a cache whose keys and values are 3-D storage images."""

import copy
from typing import Any, cast

import torch
from torch import Tensor

from gpuops.nn._kv_cache.append import advance, check_room, check_tokens, converted, joined
from gpuops.nn._kv_cache.cache import KVCache
from gpuops.nn._kv_cache.center import centered, refuse_softcap
from gpuops.nn._kv_cache.format import restore, stored_form
from gpuops.nn._kv_cache.gather import gather
from gpuops.nn._kv_cache.tracing import check_readable, makes_graph

Textures = torch.classes.gpuops._Textures
# The images, the cursor, the key offsets, the window and training.
ScriptState = tuple[Textures, Tensor, Tensor | None, int | None, bool]  # type: ignore[valid-type]


class TextureCache(KVCache):
    """Appending and attending use the images alone. The other members copy what they need."""

    _storage_kind = "texture"

    # TorchScript reads the annotations of this class alone.
    k_scales: Tensor | None
    v_scales: Tensor | None
    key_offsets: Tensor | None
    window: int | None

    @property
    def k_cache(self) -> Tensor:  # type: ignore[override]
        return self.textures.whole(0)

    @property
    def v_cache(self) -> Tensor:  # type: ignore[override]
        return self.textures.whole(1)

    def _new_storage(
        self, k_shape: list[int], v_shape: list[int], dtype: torch.dtype, device: torch.device
    ) -> dict[str, Tensor | None]:
        if dtype == torch.int8:
            raise TypeError(
                "KVCache: expected dtype to be float32, float16 or bfloat16 with "
                "storage='texture', got int8; use storage='buffer' for an int8 cache"
            )
        zeros = [
            torch.zeros(shape[3], dtype=dtype, device=device).expand(shape)
            for shape in (k_shape, v_shape)
        ]
        self.textures = Textures(*zeros)
        return {"k_scales": None, "v_scales": None}

    def _storage(self) -> list[Tensor]:
        """Only their shapes, dtype and device mean anything."""
        return self.textures.shapes()

    def _copies(self, batch: int, length: int) -> list[Tensor]:
        """Of the slots that `length` tokens may have filled."""
        slots = max(1, min(length, self._storage()[0].size(1)))
        return [self.textures.read(0, batch, slots), self.textures.read(1, batch, slots)]

    def _gather(self, sources: list[int], batch: int, length: int) -> None:
        copies = self._copies(max(batch, len(sources)), length)
        gather(copies, sources)
        self.textures.write(copies[0], copies[1], 0, False)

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
        if not torch.jit.is_scripting():
            # Disabling imports Dynamo, which takes seconds.
            run = outside_graphs if torch.compiler.is_dynamo_compiling() else unless_traced
            return run(self, q, k, v, scale, softcap, first_pos, key_mask)
        else:
            return self._append_texels(q, k, v, scale, softcap, first_pos, key_mask)

    def _append_texels(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor,
        scale: float | None,
        softcap: float | None,
        first_pos: Tensor | None,
        key_mask: Tensor | None,
    ) -> Tensor:
        window, offsets, keys = self.window, self.key_offsets, self._storage()[0]
        batch, _, length = self._counters()
        check_tokens(q, k, v)
        slots, tokens = keys.size(1), k.size(1)
        check_room(batch, length, slots if window is None else -1, k.size(0), tokens)
        if offsets is not None:
            refuse_softcap(softcap)
            k = centered(offsets, self.cursor, k, first_pos)
        k, v = converted(k, keys.dtype), converted(v, keys.dtype)
        if q is None:
            self.textures.write(k, v, length, window is not None)
            advance(self.cursor, slots, k.size(0), tokens)
            return torch.empty(0, device=k.device)

        # A ring must keep the window of a piece's first token.
        piece = slots if window is None else slots - window + 1
        results: list[Tensor] = []
        for start in range(0, max(tokens, 1), piece):
            end = min(start + piece, tokens)
            results.append(
                self.textures.attend(
                    q[:, start:end],
                    k[:, start:end],
                    v[:, start:end],
                    length + start,
                    scale,
                    window,
                    softcap,
                    first_pos,
                    key_mask,
                )
            )
            advance(self.cursor, slots, k.size(0), end - start)
        return results[0] if len(results) == 1 else joined(results, tokens)

    def _stored(self) -> dict[str, Tensor]:
        check_readable(self.cursor)
        return stored_form(self._copies(self.batch, self.length), self.cursor, self.key_offsets)

    def _restore(self, stored: dict[str, Any]) -> None:
        copies, cursor = [self.k_cache, self.v_cache], self.cursor.clone()
        restore(copies, cursor, self.key_offsets, self.window or 0, stored)
        self.textures.write(*copies, 0, False)
        self.cursor.copy_(cursor)

    def __deepcopy__(self, memo: dict[int, Any]) -> KVCache:
        """Copies on the GPU."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.textures)] = Textures(self.k_cache, self.v_cache)
        with torch.inference_mode(False):
            state = copy.deepcopy(torch.nn.Module.__getstate__(self), memo)
            torch.nn.Module.__setstate__(duplicate, state)
        return duplicate

    @torch.jit.export
    def __getstate__(self) -> ScriptState:
        if not torch.jit.is_scripting():
            return cast(ScriptState, self._pickled_state() | {"textures": None})
        else:
            return self.textures, self.cursor, self.key_offsets, self.window, self.training

    @torch.jit.export
    def __setstate__(self, state: ScriptState) -> None:
        if not torch.jit.is_scripting():
            self._restore_pickled(cast(dict[str, Any], state))
        else:
            self.textures, cursor, self.key_offsets, self.window, self.training = state
            self.cursor = cursor.cpu()
            self.k_scales = None
            self.v_scales = None


def unless_traced(cache: TextureCache, *arguments: Any) -> Tensor:
    """A tracer would not see the images change."""
    if makes_graph():
        raise RuntimeError(
            "KVCache: a graph cannot hold a texture; use storage='buffer', or torch.jit.script"
        )
    return cache._append_texels(*arguments)


# torch.compile runs this one eagerly.
outside_graphs = torch._disable_dynamo(unless_traced)  # type: ignore[attr-defined]
