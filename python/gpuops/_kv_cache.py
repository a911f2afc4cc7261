"""Writing keys and values into a cache."""

from collections.abc import Sequence

from torch import Tensor

from gpuops._native import ops


def kv_cache_update(
    cache: Tensor | Sequence[Tensor],
    value: Tensor | Sequence[Tensor],
    input_pos: int | Tensor,
    *,
    ring: bool = False,
) -> None:
    """Copies `value` `[batch, seq, heads, dim]` into `cache` `[max_batch, max_seq, heads, dim]`.

    Lists of caches and values are written in one submission.

    Args:
        input_pos: Where the first token goes. As a tensor: `[]` or `[batch]` for start positions,
            or `[batch, seq]` for one position a token, in which -1 skips that sequence or token.
        ring: Wrap positions modulo `max_seq` instead of raising `IndexError`.
    """
    overloads = ops.kv_cache_update
    by_tensor = isinstance(input_pos, Tensor)
    if isinstance(cache, Tensor) != isinstance(value, Tensor):
        raise TypeError(
            "kv_cache_update: expected cache and value to be both tensors or both lists, "
            f"got {type(cache).__name__} and {type(value).__name__}"
        )
    if isinstance(cache, Tensor):
        op = overloads.tensor if by_tensor else overloads.default
    elif len(cache) > 0:
        op = overloads.list_tensor if by_tensor else overloads.list
    else:
        raise RuntimeError("kv_cache_update: expected at least one cache, got an empty list")
    op(cache, value, input_pos, ring=ring)
