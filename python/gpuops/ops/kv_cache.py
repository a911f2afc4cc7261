"""Writing keys and values into a cache."""

from torch import Tensor

from gpuops._native import ops

_FOR_TENSORS = ops.kv_cache_update.default, ops.kv_cache_update.tensor
_FOR_LISTS = ops.kv_cache_update.list, ops.kv_cache_update.list_tensor


def kv_cache_update(
    cache: Tensor | list[Tensor] | tuple[Tensor, ...],
    value: Tensor | list[Tensor] | tuple[Tensor, ...],
    input_pos: int | Tensor,
    *,
    ring: bool = False,
    scales: Tensor | list[Tensor] | tuple[Tensor, ...] | None = None,
) -> None:
    """Copies `value` `[batch, seq, heads, dim]` into `cache` `[max_batch, max_seq, heads, dim]`.

    Lists of caches and values are written in one submission.

    Args:
        input_pos: Where the first token goes. As a tensor: `[]` or `[batch]` for start positions,
            or `[batch, seq]` for one position a token, in which -1 skips that sequence or token.
        ring: Wrap positions modulo `max_seq` instead of raising `IndexError`.
        scales: float32 `[max_batch, max_seq, heads]`, for an int8 cache. Each head of a floating
            `value` is then stored as codes, with its `absmax / 127` here.
    """
    listed = isinstance(cache, (list, tuple))
    if listed != isinstance(value, (list, tuple)):
        raise TypeError(
            "kv_cache_update: expected cache and value to be both tensors or both lists, "
            f"got {type(cache).__name__} and {type(value).__name__}"
        )
    if listed and not cache:
        raise RuntimeError("kv_cache_update: expected at least one cache, got an empty list")
    if scales is not None and listed != isinstance(scales, (list, tuple)):
        raise TypeError(
            "kv_cache_update: expected cache and scales to be both tensors or both lists, "
            f"got {type(cache).__name__} and {type(scales).__name__}"
        )
    # A decoding step is mostly overhead, and asking for Tensor or passing a keyword is slow.
    by_int, by_tensor = _FOR_LISTS if listed else _FOR_TENSORS
    op = by_int if isinstance(input_pos, int) or not isinstance(input_pos, Tensor) else by_tensor
    if ring or scales is not None:
        op(cache, value, input_pos, ring=ring, scales=scales)
    else:
        op(cache, value, input_pos)
