"""What `KVCache(storage="texture")` makes: a cache whose keys and values are 3-D storage images."""

import copy
from typing import Any, cast

import torch
from torch import Tensor

from gpuops.nn._kv_cache.append import Textures
from gpuops.nn._kv_cache.cache import BY_STORAGE, KVCache
from gpuops.nn._kv_cache.format import restore, stored_form
from gpuops.nn._kv_cache.gather import gather
from gpuops.nn._kv_cache.tracing import check_readable

# The images, the cursor, the key offsets, the window and training.
ScriptState = tuple[Textures, Tensor, Tensor | None, int | None, bool]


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

    def _textures(self) -> Textures:
        return self.textures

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


BY_STORAGE["texture"] = TextureCache
