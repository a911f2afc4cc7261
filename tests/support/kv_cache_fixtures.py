"""What fixtures/kv_cache_* hold. Run it to write a missing file."""

import torch
import torchscript
from paths import FIXTURES

from gpuops.nn import KVCache

HELD = 11
KINDS = {
    "v1_float": {"max_seq": 16, "dtype": torch.float32},
    "v1_int8": {"max_seq": 16, "dtype": torch.int8},
    "v1_ring": {"max_seq": 4, "window": 4, "dtype": torch.float16},
    "v1_texture": {"max_seq": 16, "dtype": torch.float16, "storage": "texture"},
    "v2_centered": {"max_seq": 16, "dtype": torch.float32, "center_keys": True},
    "v2_texture": {
        "max_seq": 16,
        "dtype": torch.float32,
        "center_keys": True,
        "storage": "texture",
    },
}
FORMS = {
    "state.pt": lambda cache, path: torch.save(cache.state_dict(), path),
    "module.pt": torch.save,
    "script.jit": lambda cache, path: torchscript.save(torchscript.script(cache), path),
}


def empty_cache(kind):
    return KVCache(2, heads=1, dim=8, **KINDS[kind])


def tokens():
    """Queries, keys and values that depend on no generator, and that int8 holds exactly."""
    q, k, v = ((torch.arange(3 * 2 * 16 * 8) ** 2 % 251 - 125) / 64).view(3, 2, 16, 1, 8)
    k[..., 0] = v[..., 0] = 127 / 64
    return q, k, v


if __name__ == "__main__":
    for kind in KINDS:
        cache = empty_cache(kind)
        cache.update(*(tensor[:, :HELD] for tensor in tokens()[1:]))
        for form, save in FORMS.items():
            if not (path := FIXTURES / f"kv_cache_{kind}_{form}").exists():
                save(cache, path)
