"""The losses that include a head's product, with a head that stays packed."""

import pytest
import torch
import torch.nn.functional as F
from placement import host

import gpuops
from gpuops._selfcheck.planes import drawn_fields
from gpuops.nn._quantized.foreign import PackedLinear

HEADS = {
    "int4": lambda: gpuops.nn.Int4Linear.from_float(torch.nn.Linear(256, 300)),
    "int8": lambda: gpuops.nn.Int8Linear.from_float(torch.nn.Linear(256, 300), rotate=True),
    "q4_k": lambda: PackedLinear.of(
        "q4_k", drawn_fields("q4_k", 300, 256), 256, torch.randperm(256)
    ),
}
LOSSES = {
    "mean": lambda *given, **bias: gpuops.linear_cross_entropy(*given, chunk_rows=32, **bias),
    "rows": lambda *given, **bias: (
        gpuops.linear_cross_entropy(*given, reduction="none", **bias).sum() / 35
    ),
    "scores": lambda *given, **bias: -gpuops.linear_log_probs(*given, **bias).log_probs.sum() / 35,
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("loss", LOSSES)
def test_the_loss_and_the_gradient(name, loss, place):
    head, x, target = HEADS[name](), torch.randn(2, 20, 256), torch.randint(300, (2, 20))
    target[1, :5] = -100
    wide, bias = x.double().requires_grad_(), torch.randn(300)
    logits = F.linear(wide, head.dequantize().double(), bias.double())
    expected = F.cross_entropy(logits.flatten(0, 1), target.flatten())
    leaf = place(x).requires_grad_()
    with gpuops.profile() as profile:
        found = LOSSES[loss](
            leaf, head.to(leaf.device).weight, place(target), linear_bias=place(bias)
        )
        found.backward()
    assert leaf.is_cuda or "dequantize" not in {each.name for each in profile.kernels}
    torch.testing.assert_close(host(found.detach()), expected.detach().float())
    torch.testing.assert_close(host(leaf.grad), torch.autograd.grad(expected, wide)[0].float())


def test_autocast_and_compiling():
    head, x, target = (
        HEADS["int4"](),
        torch.randn(40, 256, requires_grad=True),
        torch.randint(300, (40,)),
    )

    head.bias.data = head.bias.bfloat16().float()  # the loss rounds it

    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            return gpuops.linear_cross_entropy(x, head._as_head(), target, linear_bias=head.bias)

    expected = F.cross_entropy(head(x.bfloat16()).float(), target)
    for found in loss(x), torch.compile(loss, backend="aot_eager", fullgraph=True)(x):
        torch.testing.assert_close(found, expected)


def test_an_input_of_another_width_is_refused():
    head = HEADS["q4_k"]()
    with pytest.raises(RuntimeError, match="linear_cross_entropy: expected linear_weight"):
        gpuops.linear_cross_entropy(torch.ones(2, 64), head.weight, torch.zeros(2).long())
