"""A small GPT-2 learns the same way with and without patch_loss."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from gpuops.hf import patch_loss

STEPS, BATCH, CONTEXT = 60, 4, 24
TEXT = b"""The ferry left the harbour before the fog had lifted, and for an hour the passengers saw
nothing but grey water on either side. Then the wind turned, the cloud thinned, and the island stood
quite close, with its white church, its row of sheds and the road that climbs to the farms. Someone
rang the bell, the gulls rose from the rail, and the children ran forward to watch the ropes."""


def loss_curve(device, dtype, patched):
    torch.manual_seed(0)
    text = torch.tensor(list(TEXT))
    config = GPT2Config(
        vocab_size=128, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    # From GPT-2's usual start so narrow a model is chaotic: one float32 ULP in the weights can move
    # the unpatched curve by 1e-3. Without dropout, every device follows the same curve.
    config.initializer_range = 0.1
    config.embd_pdrop = config.attn_pdrop = config.resid_pdrop = 0.0
    model = GPT2LMHeadModel(config).to(device)
    if patched:
        patch_loss(model, chunk_rows=40)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    losses = []
    for _ in range(STEPS):
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
        batch = text[starts + torch.arange(CONTEXT)].to(device)
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            output = model(batch, labels=batch)
        assert (output.logits is None) == patched
        scaler.scale(output.loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(output.loss.item())
    return torch.tensor(losses), scaler.get_scale()


# The 16-bit curves may part by one rounding of a number near 1.
@pytest.mark.parametrize(
    ("dtype", "largest_gap"),
    [(torch.float32, 1e-5), (torch.bfloat16, 2**-7), (torch.float16, 2**-10)],
    ids=["float32", "bfloat16", "float16"],
)
def test_the_loss_curves_stay_together(device, dtype, largest_gap):
    expected, expected_scale = loss_curve(device, dtype, patched=False)
    losses, scale = loss_curve(device, dtype, patched=True)
    assert losses[-10:].mean() < losses[0] - 1.5
    assert (losses - expected).abs().max() < largest_gap
    assert scale == expected_scale
