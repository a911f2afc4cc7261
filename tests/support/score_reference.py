"""linear_log_probs and linear_distillation_loss in float64."""

import torch
import torch.nn.functional as F
from linear_reference import chained
from placement import host
from torch.testing import assert_close

from gpuops._selfcheck.heads import divergences


def scores_reference(problem, upstreams=(1, 1), softcap=None, logit_scale=1.0):
    """The scores by name, the three gradients, and the size of their terms."""
    x, w, b = (t.detach().double() for t in problem.tensors)
    logits = F.linear(x, w, b).requires_grad_()
    scaled = logits * logit_scale
    z = scaled if softcap is None else softcap * torch.tanh(scaled / softcap)
    log_p, valid = z.log_softmax(-1), problem.target != -100
    finite = log_p.clamp(min=-1e30)
    scores = {
        "log_probs": log_p.gather(-1, problem.target.clamp(min=0)[..., None])[..., 0],
        "entropy": -(log_p.exp() * finite).sum(-1),
        "mean_logits": z.mean(-1),
        "log_sum_sq_probs": (2 * log_p).logsumexp(-1),
    }
    scores = {name: value.where(valid, 0) for name, value in scores.items()}
    total = scores["log_probs"] * upstreams[0] + scores["entropy"] * upstreams[1]
    (d_logits,) = torch.autograd.grad(total.sum(), logits)
    scores["prediction"] = scaled.argmax(-1).where(valid, -1)
    # The gradient's terms may cancel.
    size = d_logits.abs() + (log_p.exp() * valid[..., None]).detach() * abs(logit_scale)
    return scores, chained(d_logits, x, w), chained(size, x.abs(), w.abs())


def assert_scores(scores, expected):
    for name, exact in expected.items():
        wanted = exact.detach() if name == "prediction" else exact.detach().float()
        assert_close(host(getattr(scores, name)), wanted, rtol=2e-6, atol=5e-6)


def distillation_reference(
    x, w, teacher_x, teacher_w, beta=0.0, temperature=1.0, mask=None, reduction="mean", upstream=1
):
    """The loss, the two gradients, and the size of their terms."""
    x, w = x.detach().double(), w.detach().double()
    logits = F.linear(x, w).requires_grad_()
    teacher = F.linear(teacher_x.double(), teacher_w.double())
    log_q, log_p = ((each / temperature).log_softmax(-1) for each in (logits, teacher))
    rows = divergences(log_q, log_p, beta)
    mask = torch.ones_like(rows) if mask is None else mask.double()
    share = mask / (mask.sum() if reduction == "mean" else 1)
    loss = rows * share if reduction == "none" else (rows * share).sum()
    (d_logits,) = torch.autograd.grad((loss * upstream).sum(), logits)
    both = (log_q.exp() + log_p.exp()).detach() * (share * upstream).abs()[..., None] / temperature
    size = d_logits.abs() + both
    return loss.detach().float(), chained(d_logits, x, w)[:2], chained(size, x.abs(), w.abs())[:2]
