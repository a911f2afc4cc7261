"""Cases of linear_log_probs and linear_distillation_loss."""

import torch
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison

ROWS = 8


def logits_as_a_head(classes: int, dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    """With the identity for an input, the head is the logits, and its gradient is theirs."""
    head = (2 * torch.randn(classes, ROWS)).to(device, dtype).requires_grad_()
    return torch.eye(ROWS, dtype=dtype, device=device), head


def exact_logits(head: Tensor) -> Tensor:
    return gpuops.to_host(head.detach()).t().double().requires_grad_()


def log_probs(device: str, dtype: torch.dtype, classes: int, capped: bool = False) -> Reference:
    x, head = logits_as_a_head(classes, dtype, device)
    target = torch.randint(classes, (ROWS,))
    softcap, scale = (5.0, 0.5) if capped else (None, 1.0)
    scores = gpuops.linear_log_probs(x, head, target.to(device), softcap=softcap, logit_scale=scale)
    (gradient,) = torch.autograd.grad((scores.log_probs + scores.entropy).sum(), head)

    def reference() -> list[Comparison]:
        leaf = exact_logits(head)
        logits = leaf * scale if softcap is None else softcap * torch.tanh(leaf * scale / softcap)
        log_p = logits.log_softmax(1)
        exact = {
            "log_probs": log_p[range(ROWS), target],
            "entropy": -(log_p.exp() * log_p).sum(1),
            "prediction": leaf.argmax(1),
            "mean_logits": logits.mean(1),
            "log_sum_sq_probs": (2 * log_p).logsumexp(1),
        }
        (expected,) = torch.autograd.grad((exact["log_probs"] + exact["entropy"]).sum(), leaf)
        noise = 2e-5 * (log_p.exp() + expected.abs()).detach()
        return [
            *(Comparison(name, getattr(scores, name), exact[name], 2e-5) for name in exact),
            Comparison("the gradient", gradient.t(), expected, noise),
        ]

    return reference


def divergences(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Each row's, from the two models' logits."""
    log_q, log_p = student.log_softmax(-1), teacher.log_softmax(-1)

    def divergence(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    if beta in (0, 1):
        return divergence(log_q, log_p) if beta else divergence(log_p, log_q)
    log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
    return beta * divergence(log_p, log_m) + (1 - beta) * divergence(log_q, log_m)


def distillation(device: str, dtype: torch.dtype, classes: int, beta: float) -> Reference:
    (x, head), (_, teacher) = (logits_as_a_head(classes, dtype, device) for _ in range(2))
    losses = gpuops.linear_distillation_loss(x, head, x, teacher, beta=beta, reduction="none")
    (gradient,) = torch.autograd.grad(losses.sum(), head)

    def reference() -> list[Comparison]:
        leaf, other = exact_logits(head), exact_logits(teacher)
        exact = divergences(leaf, other, beta)
        (expected,) = torch.autograd.grad(exact.sum(), leaf)
        noise = 2e-5 * (leaf.softmax(1) + other.softmax(1)).detach()
        return [
            Comparison("the loss", losses, exact, 2e-5),
            Comparison("the gradient", gradient.t(), expected, noise),
        ]

    return reference


BFLOAT16 = torch.bfloat16
CASES = [
    *cases("linear_log_probs", log_probs, dtype=FLOATS, classes=9001),
    *cases("linear_log_probs", log_probs, dtype=BFLOAT16, classes=9001, capped=True),
    *cases("linear_distillation_loss", distillation, dtype=FLOATS, classes=9001, beta=0.3),
    *cases("linear_distillation_loss", distillation, dtype=BFLOAT16, classes=9001, beta=[0.0, 1.0]),
]
