"""Every differentiable op under compiled autograd and torch.func."""

import pytest
import torch
from torch._dynamo import compiled_autograd

import gpuops

TARGET = torch.tensor([1, 5, -100, 0])
LOSSES = {
    "safe": lambda x, w: gpuops.fused_cross_entropy(x @ w.t(), TARGET, label_smoothing=0.1),
    "single pass": lambda x, w: gpuops.fused_cross_entropy_(x @ w.t(), TARGET, softcap=9.0),
    "float16": lambda x, w: gpuops.fused_cross_entropy_((x @ w.t()).half(), TARGET, grad_scale=4.0),
    "stats": lambda x, w: gpuops.fused_cross_entropy(x @ w.t(), TARGET, return_stats=True)[0],
    "soft": lambda x, w: gpuops.fused_cross_entropy(x @ w.t(), torch.ones(4, 6)),
    "columns": lambda x, w: gpuops.fused_cross_entropy_(w @ x.t(), TARGET, class_dim=0),
    "linear": lambda x, w: gpuops.linear_cross_entropy(x, w, TARGET),
    "rows": lambda x, w: gpuops.linear_cross_entropy(x, w, TARGET, reduction="none").sum(),
    "int8": lambda x, w: gpuops.int8_linear(x, gpuops.quantize_pack_int8(w.detach())).sum(),
    "int4": lambda x, w: gpuops.int4_linear(x, gpuops.quantize_pack_int4(w)).sum(),
    "log probs": lambda x, w: gpuops.linear_log_probs(x, w, TARGET).log_probs.sum(),
    "distillation": lambda x, w: gpuops.linear_distillation_loss(x, w, x, -w),
    "resident": lambda x, w: (gpuops.to_host(gpuops.resident(x)) @ w.t()).sum(),
}
every_loss = pytest.mark.parametrize("loss_of", LOSSES.values(), ids=LOSSES)


def compiling_backward():
    torch.compiler.reset()
    return compiled_autograd._enable(torch.compile(backend="aot_eager"))


@every_loss
def test_compiled_autograd_gives_the_eager_gradient(loss_of):
    x, w = torch.randn(4, 8, requires_grad=True), torch.randn(6, 8)
    (expected,) = torch.autograd.grad(loss_of(x, w), x)
    with compiling_backward():
        for upstream in (2.0, 4.0, 0.5):
            (gradient,) = torch.autograd.grad(loss_of(x, w) * upstream, x)
            torch.testing.assert_close(gradient, expected * upstream)


@pytest.mark.parametrize("name", ["safe", "linear", "rows"])
def test_compiled_autograd_goes_through_a_retained_graph_twice(name):
    x, w = torch.randn(4, 8, requires_grad=True), torch.randn(6, 8)
    (expected,) = torch.autograd.grad(LOSSES[name](x, w) * 3, x)
    loss = LOSSES[name](x, w) * 3
    with compiling_backward():
        for retained in (True, True, False):
            (gradient,) = torch.autograd.grad(loss, x, retain_graph=retained)
            torch.testing.assert_close(gradient, expected)


def test_compiled_autograd_refuses_a_second_backward_of_the_single_pass():
    loss = LOSSES["single pass"](torch.randn(4, 8, requires_grad=True), torch.randn(6, 8)) * 3
    with compiling_backward():
        loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward(retain_graph=True)


@every_loss
def test_torch_func_is_refused_with_a_cure(loss_of):
    with pytest.raises(RuntimeError, match=r"by torch\.func.*use torch\.autograd\.grad"):
        torch.func.grad(loss_of)(torch.randn(4, 8), torch.randn(6, 8))
