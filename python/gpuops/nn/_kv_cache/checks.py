"""Checks of a `KVCache`'s settings."""

import torch

from gpuops.nn._kv_cache.format import FLOATS

MAX_HEAD_SIZE = 512


def check_size(name: str, size: int, most: int | None = None) -> None:
    if not isinstance(size, int):
        raise TypeError(f"KVCache: expected {name} to be an int, got {type(size).__name__}")
    if size < 1 or (most is not None and size > most):
        wanted = "of 1 or more" if most is None else f"from 1 to {most}"
        raise ValueError(f"KVCache: expected {name} {wanted}, got {size}")


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise TypeError(
            f"KVCache: expected dtype to be float32, float16, bfloat16 or int8, got {dtype!r}"
        )
