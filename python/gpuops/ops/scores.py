"""What preference training and distillation need of a head's logits, without holding them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuops._native import ops
from gpuops.ops.loss import gathered
from gpuops.ops.packed_head import head_arguments


@dataclass(frozen=True)
class TokenScores:
    """Each has the target's shape. Ignored rows hold 0, and -1 in `prediction`.

    Attributes:
        log_probs: The log-probability of the target. Differentiable.
        entropy: That of the row's distribution, in nats. Differentiable.
        prediction: The lowest class with the largest logit.
        mean_logits: The mean of the scaled and capped logits.
        log_sum_sq_probs: The log of the sum of the squared probabilities.
    """

    log_probs: Tensor
    entropy: Tensor
    prediction: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor


# So that an exported module can return it, and DDP can find the tensors in it.
torch.export.register_dataclass(TokenScores, serialized_type_name="gpuops.TokenScores")


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_rows: int | None = None,
) -> TokenScores:
    """Scores each target under the logits `F.linear(input, linear_weight, linear_bias)`.

    Only `chunk_rows` rows of the logits exist at a time, and backward computes them again. The
    other arguments are those of `linear_cross_entropy`.
    """
    head = head_arguments(gathered(input, input.dtype), gathered(linear_weight, input.dtype))
    op = ops._packed_log_probs if "packed_head" in head else ops.linear_log_probs
    scores = op.default(
        **head,
        target=gathered(target, target.dtype),
        linear_bias=gathered(linear_bias, input.dtype),
        ignore_index=ignore_index,
        softcap=softcap,
        logit_scale=logit_scale,
        chunk_rows=chunk_rows,
    )
    return TokenScores(*scores)


def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    chunk_rows: int | None = None,
) -> Tensor:
    """The divergence of a student's predictions `q` from a teacher's `p`, as float32.

    Each is the softmax of `F.linear(input, weight) / temperature`. Only `chunk_rows` rows of either
    model's logits exist at a time. The teacher gets no gradient, and may have another width.

    Args:
        beta: 0 gives `KL(p || q)` and 1 gives `KL(q || p)`. Between them, the loss is
            `beta * KL(p || m) + (1 - beta) * KL(q || m)`, where `m = beta * p + (1 - beta) * q`.
        mask: Rows where it is false or 0 count for nothing, in the mean's divisor too.
        reduction: "mean", "sum" or "none".
    """
    return ops.linear_distillation_loss.default(
        gathered(input, input.dtype),
        gathered(linear_weight, input.dtype),
        gathered(teacher_input, teacher_input.dtype),
        gathered(teacher_weight, teacher_input.dtype),
        beta=beta,
        temperature=temperature,
        mask=mask,
        reduction=reduction,
        chunk_rows=chunk_rows,
    )
