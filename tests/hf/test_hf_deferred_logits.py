"""Whatever a forward does to deferred logits, the loss is that of the real ones."""

import random

import pytest
import torch
import torch.nn.functional as F
from hf_models import make_batch, tiny_model
from torch.testing import assert_close

from gpuops.hf import patch_loss
from gpuops.hf._fused_loss.deferred import DeferredLogits
from gpuops.hf._fused_loss.forward import WithFusedLoss


def zero_a_class(logits):
    logits = logits * 1.0
    logits[..., 3] = 0
    return logits


NOTED = [
    lambda x: x.float(),
    lambda x: x.contiguous(),
    lambda x: x * 1.7,
    lambda x: 2 * x,
    lambda x: x / 3.0,
    torch.tanh,
    F.tanh,
]
OTHERS = [
    lambda x: x * -2.0,
    lambda x: x * torch.linspace(1, 2, x.shape[-1]),
    lambda x: torch.ones(x.shape[-1]) - x,
    lambda x: x + x,
    lambda x: x.clamp(max=0.1),
    lambda x: torch.cat([x[..., 5:], x[..., :5]], dim=-1),
    zero_a_class,
]


def loss_and_gradients(steps, options, deferred):
    torch.manual_seed(0)
    model, labels = patch_loss(tiny_model(), **options), make_batch()["labels"]
    hidden = torch.randn(*labels.shape, 16, requires_grad=True)
    stand_in = WithFusedLoss(model, "lm_head" if deferred else None)
    logits = stand_in.lm_head(hidden)
    for step in steps:
        logits = step(logits)
    loss = stand_in.loss_function(logits, labels, logits.shape[-1])
    is_fused = isinstance(logits, DeferredLogits) and logits.computed is None
    return (loss, *torch.autograd.grad(loss, [hidden, model.lm_head.weight])), is_fused


@pytest.mark.parametrize("seed", range(40))
def test_drawn_steps(seed):
    draw = random.Random(seed)
    steps = draw.choices(NOTED + OTHERS * (seed % 2), k=draw.randint(1, 5))
    options = draw.choice([{}, {"logit_scale": 0.6}, {"softcap": 2.0, "label_smoothing": 0.1}])
    found, expected = (loss_and_gradients(steps, options, each)[0] for each in (True, False))
    assert_close(found, expected, rtol=1e-4, atol=1e-6)


def test_a_cast_a_scale_and_a_cap_hold_no_logits():
    steps = [lambda x: x.float() / 3.0, torch.tanh, lambda x: (x * 3.0).contiguous()]
    assert loss_and_gradients(steps, {}, True)[1]
