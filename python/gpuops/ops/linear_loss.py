"""The head's matrix product and the loss as one op."""

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from gpuops._native import ops
from gpuops.ops.loss import CrossEntropyStats, LossOptions, call_loss

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class LinearLossOptions(LossOptions, total=False):
    linear_bias: Tensor | None
    weight: Tensor | None
    chunk_rows: int | None


def is_distributed(tensor: Tensor) -> bool:
    """Without importing DTensor, which takes a second."""
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any, dtype: torch.dtype) -> Tensor:
    """The mean suits ranks with batches of their own, as in FSDP2, and ranks that share one."""
    if not is_distributed(tensor):
        return tensor
    from torch.distributed.tensor import Partial

    return tensor.to(dtype).full_tensor(grad_placements=[Partial("avg")] * len(tensor.placements))


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = False,
    **options: Unpack[LinearLossOptions],
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **options: Unpack[LinearLossOptions],
) -> tuple[Tensor, CrossEntropyStats]: ...
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    normalizer: Tensor | float | None = None,
    return_stats: bool = False,
    process_group: "ProcessGroup | None" = None,
    chunk_rows: int | None = None,
) -> Tensor | tuple[Tensor, CrossEntropyStats]:
    """`fused_cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, with its options.

    Only `chunk_rows` rows of the logits exist at a time. With a `process_group`, each rank holds
    its classes' rows of `linear_weight`, and gets the whole gradient of `input`.
    A DTensor, such as a head that FSDP2 has sharded, is gathered; its gradient is the ranks' mean.
    """
    if is_distributed(linear_weight):
        if process_group is not None:
            raise ValueError(
                "linear_cross_entropy: expected this rank's own rows with a process_group, got a "
                "DTensor for linear_weight; pass linear_weight.to_local(), or no process_group"
            )
        input, target = gathered(input, input.dtype), gathered(target, target.dtype)
        # FSDP2 keeps its shards in float32 under mixed precision.
        linear_weight = gathered(linear_weight, input.dtype)
        linear_bias = None if linear_bias is None else gathered(linear_bias, input.dtype)
    return call_loss(ops.linear_cross_entropy, ops._linear_cross_entropy_stats, input, **locals())
