"""The cross-entropy formula in float64, and comparisons at each dtype's own precision."""

from dataclasses import dataclass

import torch
from placement import host

import gpuops

FORMS = {"safe": gpuops.fused_cross_entropy, "single-pass": gpuops.fused_cross_entropy_}
FLOAT32_NOISE = 1e-5
EVERYTHING = {"label_smoothing": 0.2, "z_loss": 1e-3, "softcap": 5.0, "logit_scale": 1.7}


@dataclass
class Expected:
    loss: torch.Tensor
    gradient: torch.Tensor
    # The size of each gradient's terms before they cancel, which bounds float32's error.
    magnitude: torch.Tensor
    lse: torch.Tensor


def reference(
    logits,
    target,
    weight=None,
    *,
    upstream=1.0,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    logit_scale=1.0,
    normalizer=None,
):
    classes = logits.shape[-1]
    valid = target != ignore_index
    index = target.long().masked_fill(~valid, 0).unsqueeze(-1)
    leaf = logits.detach().double().masked_fill(~valid.unsqueeze(-1), 0).requires_grad_()
    w = torch.ones(classes, dtype=torch.float64) if weight is None else weight.double()
    x = leaf * logit_scale
    if softcap is not None:
        x = torch.where(x == -torch.inf, x, softcap * torch.tanh(x / softcap))
    log_p, lse, w_t = x.log_softmax(-1), x.logsumexp(-1), w[index.squeeze(-1)]

    rows = -(1 - label_smoothing) * w_t * log_p.gather(-1, index).squeeze(-1)
    if label_smoothing:
        rows = rows - label_smoothing / classes * (w * log_p).sum(-1)
    if z_loss:
        rows = rows + z_loss * w_t * lse**2
    rows = rows.masked_fill(~valid, 0)
    divisor = 1.0
    if reduction == "mean":
        divisor = w_t[valid].sum() if normalizer is None else float(normalizer)
    loss = rows if reduction == "none" else rows.sum() / divisor
    upstream = torch.as_tensor(upstream).double().expand_as(loss)
    (gradient,) = torch.autograd.grad(loss, leaf, upstream)

    spread = label_smoothing / classes * w
    terms = log_p.exp() * (w_t * (1 + 2 * z_loss * lse.abs()) + spread.sum()).unsqueeze(-1) + spread
    terms = terms.scatter_add(-1, index, w_t.unsqueeze(-1))
    magnitude = terms * (upstream * logit_scale / divisor).abs().unsqueeze(-1)
    keep = valid.unsqueeze(-1)
    return Expected(
        loss.detach(),
        gradient.masked_fill(~keep, 0),
        magnitude.detach().masked_fill(~keep, 0),
        lse.detach().masked_fill(~valid, 0),
    )


def assert_loss(loss, expected):
    assert loss.dtype == torch.float32
    torch.testing.assert_close(
        host(loss).double(), expected.loss, rtol=FLOAT32_NOISE, atol=1e-6, equal_nan=True
    )


def assert_gradient(gradient, expected, roundings=1):
    """Element by element: a norm would see little but the target column."""
    info = torch.finfo(gradient.dtype)
    actual = host(gradient).double()
    assert actual.shape == expected.gradient.shape
    assert torch.equal(actual.isnan(), expected.gradient.isnan())
    underflow = max(info.tiny * info.eps, 1e-37)
    allowed = roundings * (info.eps / 2 * expected.gradient.abs() + underflow)
    excess = (actual - expected.gradient).abs() - allowed - FLOAT32_NOISE * expected.magnitude
    wrong = (excess > 0).nonzero()
    assert len(wrong) == 0, (
        f"{len(wrong)} wrong; at {wrong[0].tolist()}: "
        f"{actual[tuple(wrong[0])]} != {expected.gradient[tuple(wrong[0])]}"
    )


def check(form, place, logits, target, weight=None, upstream=1.0, **options):
    """Runs one form forward and backward, and compares with the reference."""
    expected = reference(logits, target, weight, upstream=upstream, **options)
    leaf = logits.clone().requires_grad_()
    placed_weight = None if weight is None else place(weight)
    loss = FORMS[form](place(leaf), place(target), placed_weight, **options)
    assert loss.device.type == place.device
    assert_loss(loss, expected)
    loss.backward(torch.as_tensor(upstream, device=loss.device).expand_as(loss))
    rescaled = form == "single-pass" and not (torch.as_tensor(upstream) == 1).all()
    assert_gradient(leaf.grad, expected, roundings=2 if rescaled else 1)
    return host(loss), leaf.grad


def problem(shape, dtype=torch.float32, spread=3.0):
    """Random logits, and targets of which about a fifth are ignored, but never the last."""
    logits = (torch.randn(shape) * spread).to(dtype)
    target = torch.randint(shape[-1], shape[:-1])
    target.view(-1)[:-1][1::5] = -100
    return logits, target
