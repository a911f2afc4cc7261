"""The ops that take a linear head, and never hold all of its logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import BF16, F16, F32, FLOATS, Example, Op, Shape
from gpuops._selfcheck.comparison import EXP_NOISE, Comparison
from gpuops._selfcheck.loss import reshaped, some_ignored

TRAINED = ("input", "linear_weight", "linear_bias")


def head(shape: Shape, dtype: torch.dtype, features: int) -> dict[str, Tensor]:
    """Without `features` the input is the identity, so that the head is the logits."""
    rows, classes = shape
    if features:  # small multiples of 1/4, whose logits every type holds exactly
        sizes = [(rows, features), (classes, features), (classes,)]
        tensors = [torch.randint(-1, 2, size) / 2 for size in sizes]
    else:
        tensors = [torch.eye(rows), 2 * torch.randn(classes, rows)]
    return {name: tensor.to(dtype) for name, tensor in zip(TRAINED, tensors, strict=False)}


def of_head(
    inputs: dict[str, Tensor],
    op: Callable[..., Sequence[Tensor]],
    formula: Callable[[Tensor], tuple[Sequence[Tensor], Tensor]],
    noise: Callable[[Tensor], Tensor | float] = lambda exact: EXP_NOISE,
) -> Example:
    """The sum of the first two results is differentiated.

    `formula` takes the logits. It gives the results, and the size of the terms that may cancel in
    the logits' gradient.
    """
    names = [name for name in TRAINED if name in inputs]

    def call(**given: Tensor) -> list[Tensor]:
        leaves = {name: given[name].detach().requires_grad_() for name in names}
        results = op(**given | leaves, chunk_rows=128)
        total: Any = sum(each.sum() for each in results[:2])
        return [*results, *torch.autograd.grad(total, list(leaves.values()))]

    def compare(*results: Tensor) -> list[Comparison]:
        x, w, *bias = (inputs[name].double() for name in names)
        logits, info = F.linear(x, w, *bias).requires_grad_(), torch.finfo(inputs["input"].dtype)
        exact, terms = formula(logits)
        (g,) = torch.autograd.grad(torch.stack(list(exact[:2])).sum(), logits)
        error = EXP_NOISE * torch.maximum(terms, g.abs())
        rounded = error + info.eps * (g.abs() + info.tiny)  # as the op holds the logits' gradient
        expected = [(each, noise(each)) for each in exact] + [
            (g @ w, rounded @ w.abs()),
            (g.T @ x, (rounded if bias else error).T @ x.abs()),
            (g.sum(0), rounded.sum(0)),
        ]
        return [Comparison(f"result {i}", ours, *expected[i]) for i, ours in enumerate(results)]

    return Example(inputs, call, compare)


def cross_entropy(shape: Shape, dtype: torch.dtype = F32, features: int = 16) -> Example:
    target = some_ignored(shape[1], shape[:1])

    def formula(logits: Tensor) -> tuple[list[Tensor], Tensor]:
        return [F.cross_entropy(logits, target, reduction="sum")], torch.zeros(())

    def op(**given: Any) -> list[Tensor]:
        return [gpuops.linear_cross_entropy(**given, reduction="sum")]

    inputs = head(shape, dtype, features) | {"target": target}
    return of_head(inputs, op, formula, lambda exact: EXP_NOISE * exact)


def log_probs(
    shape: Shape, dtype: torch.dtype = F32, features: int = 16, capped: bool = False
) -> Example:
    target = some_ignored(shape[1], shape[:1])
    options: Any = {"softcap": 5.0 if capped else None, "logit_scale": 0.5 if capped else 1.0}

    def formula(logits: Tensor) -> tuple[list[Tensor], Tensor]:
        x, valid = reshaped(logits, **options), target >= 0
        log_p = x.log_softmax(1)
        chosen, entropy = (
            -F.nll_loss(log_p, target, reduction="none"),
            -(log_p.exp() * log_p).sum(1),
        )
        scores = [each * valid for each in (chosen, entropy, x.mean(1), (2 * log_p).logsumexp(1))]
        return [*scores[:2], logits.argmax(1).where(valid, -1), *scores[2:]], log_p.exp()

    def op(**given: Any) -> list[Tensor]:
        return list(vars(gpuops.linear_log_probs(**given, **options)).values())

    inputs = head(shape, dtype, features) | {"target": target}
    return of_head(inputs, op, formula, lambda e: EXP_NOISE * (0.5 + e.abs() / 5).clamp(max=1))


def divergences(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Each row's, from the two models' logits."""
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)

    def divergence(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    if beta in (0, 1):
        return divergence(log_q, log_p) if beta else divergence(log_p, log_q)
    log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
    return beta * divergence(log_p, log_m) + (1 - beta) * divergence(log_q, log_m)


def distillation(
    shape: Shape, dtype: torch.dtype = F32, features: int = 16, beta: float = 0.5
) -> Example:
    x, w, *_ = head(shape, dtype, features).values()

    def formula(logits: Tensor) -> tuple[list[Tensor], Tensor]:
        other = F.linear(x.double(), w.double())
        return [divergences(logits, other, beta)], logits.softmax(1) + other.softmax(1)

    def op(**given: Any) -> list[Tensor]:
        return [gpuops.linear_distillation_loss(**given, beta=beta, reduction="none")]

    student = {name: t for name, t in head(shape, dtype, features).items() if name != "linear_bias"}
    return of_head(student | {"teacher_input": x, "teacher_weight": w}, op, formula)


add = Op("linear_cross_entropy", cross_entropy).add
add(dtype=FLOATS, shape=(300, 203), features=72)
add(dtype=[F16, BF16], shape=(384, 32000), features=256, model_size=True)
add = Op("linear_log_probs", log_probs).add
add(dtype=FLOATS, shape=(8, 9001), features=0)
add(dtype=BF16, shape=(8, 9001), features=0, capped=True)
add = Op("linear_distillation_loss", distillation).add
add(dtype=FLOATS, shape=(8, 9001), features=0, beta=0.3)
add(dtype=BF16, shape=(8, 9001), features=0, beta=[0.0, 1.0])
