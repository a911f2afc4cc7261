"""Subtracts one vector from all of a head's keys, in code that TorchScript can compile.

That lowers all of a query's scores by one amount, which the softmax ignores. Without it, a large
bias in a few channels sets the int8 step of every channel.
"""

import torch
from torch import Tensor

from gpuops.nn._residency import readable


def centered(offsets: Tensor, cursor: Tensor, key: Tensor, first_pos: Tensor | None) -> Tensor:
    """`key` less `offsets`, `[max_batch, heads, dim]`, which an empty cache first takes from it."""
    check_key(offsets, key)
    key = readable(key)
    used = offsets[: key.size(0)].unsqueeze(1)
    counters: list[int] = cursor.tolist()
    if counters[2] == 0:
        used.copy_(mean_key(key.detach().float(), first_pos))
    return (key - used).contiguous()


def refuse_softcap(softcap: float | None) -> None:
    if softcap is not None:
        raise ValueError(
            "KVCache: center_keys shifts the scores, which changes what a softcap does to them; "
            "make this cache with center_keys=False"
        )


def check_key(offsets: Tensor, key: Tensor) -> None:
    """The op would check these, but the subtraction comes first, and broadcasts and casts."""
    if key.dim() != 4 or key.size(0) > offsets.size(0) or key.shape[2:] != offsets.shape[1:]:
        raise ValueError(
            f"KVCache: expected key to be [batch, seq, heads, dim] with a batch of at most "
            f"{offsets.size(0)} and heads of {list(offsets.shape[1:])}, got {list(key.shape)}"
        )
    if key.dtype not in [torch.float32, torch.float16, torch.bfloat16]:
        raise TypeError(
            f"KVCache: expected key to be float32, float16 or bfloat16, got {key.dtype}"
        )
    if key.device != offsets.device:
        raise ValueError(f"KVCache: expected key to be on {offsets.device}, got {key.device}")


def mean_key(key: Tensor, first_pos: Tensor | None) -> Tensor:
    """Leaves out what is not finite, and the padding of a sequence that has any real token."""
    counted = key.isfinite()
    # The op refuses a first_pos of any other shape.
    if first_pos is not None and first_pos.numel() in [1, key.size(0)]:
        first = readable(first_pos).to(key.device).reshape(-1, 1, 1, 1)
        positions = torch.arange(key.size(1), device=key.device).view(-1, 1, 1)
        counted = counted & ((positions >= first) | (first >= key.size(1)))
    return torch.where(counted, key / counted.sum(1, keepdim=True), 0.0).sum(1, keepdim=True)


# Opaque to tracers, which would otherwise fix whether the cache is empty.
traced_centered = torch.library.custom_op(
    "gpuops::_kv_cache_center", centered, mutates_args=("offsets",)
)


@traced_centered.register_fake
def result_like(offsets: Tensor, cursor: Tensor, key: Tensor, first_pos: Tensor | None) -> Tensor:
    return key.new_empty(key.shape, dtype=torch.float32)
