"""The fused cross-entropy loss, alone and together with the head's matrix product."""

import functools
import warnings
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from gpuops._native import ops
from gpuops.ops.packed_head import head_arguments

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class CrossEntropyStats(NamedTuple):
    """Each row's log-sum-exp and lowest argmax; 0 and -1 on ignored rows."""

    lse: Tensor
    prediction: Tensor


class LossOptions(TypedDict, total=False):
    ignore_index: int
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None
    logit_scale: float
    normalizer: Tensor | float | None
    process_group: "ProcessGroup | None"


def group_arguments(process_group: "ProcessGroup") -> dict[str, Any]:
    return {
        "group": process_group.group_name,
        "rank": torch.distributed.get_rank(process_group),
        "ranks": torch.distributed.get_world_size(process_group),
    }


def chosen_class_dim(logits: Tensor, target: Tensor, class_dim: int | None) -> int | None:
    """Warns as the op would, but through Python's warnings, which the op's do not reach."""
    if class_dim is not None or torch.compiler.is_compiling():
        return class_dim
    if has_two_readings(logits, target):
        warn_of_two_readings()
    return -1


def has_two_readings(logits: Tensor, target: Tensor) -> bool:
    """Whether torch, whose classes are dimension 1, takes these too. TorchScript runs it."""
    if not (isinstance(logits, Tensor) and isinstance(target, Tensor)):
        return False
    if logits.is_nested or target.is_nested or logits.dim() <= 2:
        return False
    shape, rows = logits.shape, target.shape
    return rows == shape or (rows == shape[:-1] and rows == shape[:1] + shape[2:])


@functools.cache
def warn_of_two_readings() -> None:
    warnings.warn(
        "fused_cross_entropy: the classes are taken to be the last dimension of the logits, but "
        "torch would take dimension 1, and the shapes fit both; pass class_dim=-1 or class_dim=1",
        stacklevel=4,
    )


# The keywords of all three losses, in their order.
SHARED = "ignore_index", "reduction", "label_smoothing", "z_loss", "softcap", "logit_scale"


def call_loss(
    forms: tuple[Any, Any],
    own: dict[str, Any],
    shared: tuple[Any, ...],
    normalizer: Tensor | float | None,
    return_stats: bool,
    process_group: "ProcessGroup | None",
) -> Tensor | tuple[Tensor, CrossEntropyStats]:
    """Calls a loss's public op, or its private one, which has statistics and groups."""
    if normalizer is not None and not isinstance(normalizer, Tensor):
        like = own["logits" if "logits" in own else "input"]
        normalizer = torch.full((), normalizer, dtype=torch.float32, device=like.device)
    arguments = {**own, **dict(zip(SHARED, shared, strict=True)), "normalizer": normalizer}
    if process_group is not None:
        arguments |= group_arguments(process_group)
    elif not return_stats and "packed_head" not in own:
        return forms[0].default(**arguments)
    loss, lse, prediction = forms[1].default(stats=return_stats, **arguments)
    return (loss, CrossEntropyStats(lse, prediction)) if return_stats else loss


@overload
def fused_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    return_stats: Literal[False] = False,
    class_dim: int | None = None,
    **options: Unpack[LossOptions],
) -> Tensor: ...
@overload
def fused_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    return_stats: Literal[True],
    class_dim: int | None = None,
    **options: Unpack[LossOptions],
) -> tuple[Tensor, CrossEntropyStats]: ...
def fused_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    normalizer: Tensor | float | None = None,
    return_stats: bool = False,
    process_group: "ProcessGroup | None" = None,
    class_dim: int | None = None,
) -> Tensor | tuple[Tensor, CrossEntropyStats]:
    """The float32 cross-entropy of `logits` `[..., V]` and class numbers `target` `[...]`.

    A floating `target` with the shape of `logits` holds probabilities, and gets a gradient too.

    Always safe. Backward writes the gradient over the logits if nothing else can see them by
    then, and into a new tensor otherwise.

    Args:
        weight: A weight for each class.
        ignore_index: Rows with this target have loss 0 and gradient 0.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target's probability that is spread over all classes.
        z_loss: Adds `z_loss * lse**2` to each row.
        softcap: Replaces the scaled logits `x` with `softcap * tanh(x / softcap)`.
        logit_scale: Multiplies the logits first.
        normalizer: Divides the "mean" instead of the targets' total weight.
        return_stats: Also return each row's log-sum-exp and argmax.
        process_group: Each rank holds a consecutive slice of the classes and of `weight`, in
            rank order. Targets are global class numbers, the same on every rank.
        class_dim: The dimension of `logits` that holds the classes; 1 reads `[N, C, ...]` as torch
            does. None means the last, and warns once if torch's reading would fit too.
    """
    forms = ops.fused_cross_entropy, ops._fused_cross_entropy_stats
    shared = ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale
    class_dim = chosen_class_dim(logits, target, class_dim)
    own = {"logits": logits, "target": target, "weight": weight, "class_dim": class_dim}
    return call_loss(forms, own, shared, normalizer, return_stats, process_group)


@overload
def fused_cross_entropy_(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    return_stats: Literal[False] = False,
    grad_scale: float | None = None,
    class_dim: int | None = None,
    **options: Unpack[LossOptions],
) -> Tensor: ...
@overload
def fused_cross_entropy_(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    return_stats: Literal[True],
    grad_scale: float | None = None,
    class_dim: int | None = None,
    **options: Unpack[LossOptions],
) -> tuple[Tensor, CrossEntropyStats]: ...
def fused_cross_entropy_(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    normalizer: Tensor | float | None = None,
    return_stats: bool = False,
    process_group: "ProcessGroup | None" = None,
    grad_scale: float | None = None,
    class_dim: int | None = None,
) -> Tensor | tuple[Tensor, CrossEntropyStats]:
    """`fused_cross_entropy` in a single pass that consumes `logits`.

    One kernel computes the loss and leaves `grad_scale * dLoss/dLogits` in `logits`, which must
    not be used in the graph afterwards. Backward makes no pass over them when the gradient that
    reaches the loss equals `grad_scale`. None means 1. For float16 logits under autograd, the op
    replaces a scale under which small gradients would flush to zero, or large ones overflow.
    """
    forms = ops.fused_cross_entropy_, ops._fused_cross_entropy_stats_
    shared = ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale
    own = {"logits": logits, "target": target, "weight": weight, "grad_scale": grad_scale}
    own["class_dim"] = chosen_class_dim(logits, target, class_dim)
    return call_loss(forms, own, shared, normalizer, return_stats, process_group)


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
    `linear_weight` may be the `weight` of a quantized layer, which stays packed.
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
    forms = ops.linear_cross_entropy, ops._linear_cross_entropy_stats
    shared = ignore_index, reduction, label_smoothing, z_loss, softcap, logit_scale
    own = {**head_arguments(input, linear_weight), "linear_bias": linear_bias}
    rest = {"target": target, "weight": weight, "chunk_rows": chunk_rows}
    return call_loss(forms, {**own, **rest}, shared, normalizer, return_stats, process_group)
