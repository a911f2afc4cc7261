"""Modules over the ops. They can be scripted, compiled and exported."""

from gpuops.nn._int4 import Int4Linear
from gpuops.nn._int8.linear import Int8Linear
from gpuops.nn._kv_cache.cache import KVCache
from gpuops.nn._kv_cache.texture import TextureCache as _TextureCache  # noqa: F401
from gpuops.nn._loss import CrossEntropyLoss
from gpuops.nn._quantized import peft_guard  # noqa: F401
from gpuops.nn._quantized.foreign import PackedLinear as _PackedLinear  # noqa: F401
from gpuops.nn._quantized.matrix import PackedMatrix as _PackedMatrix  # noqa: F401

__all__ = ["CrossEntropyLoss", "Int4Linear", "Int8Linear", "KVCache"]
