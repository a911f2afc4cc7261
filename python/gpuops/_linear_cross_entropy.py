"""The head's matrix product and the loss as one op."""

from typing import TYPE_CHECKING, Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from gpuops._cross_entropy import CrossEntropyStats, LossOptions, as_tensor, extras, unpack
from gpuops._native import ops

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class LinearLossOptions(LossOptions, total=False):
    linear_bias: Tensor | None
    weight: Tensor | None
    chunk_rows: int | None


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
    """
    options: dict[str, Any] = {
        "weight": weight,
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "softcap": softcap,
        "logit_scale": logit_scale,
        "normalizer": as_tensor(normalizer, input),
    }
    if private := extras(return_stats, process_group):
        results = ops._linear_cross_entropy_stats.default(
            input, linear_weight, linear_bias, chunk_rows, target, **options, **private
        )
        return unpack(results, return_stats)
    return ops.linear_cross_entropy.default(
        input, linear_weight, target, linear_bias=linear_bias, chunk_rows=chunk_rows, **options
    )
