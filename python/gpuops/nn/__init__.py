"""Modules over the ops. They can be scripted, compiled and exported."""

from gpuops.nn._cross_entropy_loss import CrossEntropyLoss
from gpuops.nn._int8_linear import Int8Linear
from gpuops.nn._kv_cache import KVCache

__all__ = ["CrossEntropyLoss", "Int8Linear", "KVCache"]
