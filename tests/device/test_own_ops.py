"""gpuops' ops and F.cross_entropy on the device. `--placements vulkan` runs their other tests."""

import pytest
import torch
import torch.nn.functional as F
import torchscript
from placement import Counted

import gpuops


def loss_inputs(dtype=torch.float32):
    logits = torch.randn(9, 37).to(dtype).requires_grad_()
    target = torch.randint(37, (9,)).index_fill(0, torch.tensor([2]), -100)
    return logits, target, logits.detach().to("vulkan").requires_grad_(), target.to("vulkan")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_torchs_cross_entropy_is_the_fused_loss_with_torchs_dtype(dtype):
    logits, target, moved, moved_target = loss_inputs(dtype)
    with gpuops.profile() as profile:
        loss = F.cross_entropy(moved, moved_target, label_smoothing=0.1)
        loss.backward()
    names = {kernel.name for kernel in profile.kernels}
    assert {"cross_entropy", "cross_entropy_backward"} <= names and "softmax" not in names
    expected = F.cross_entropy(logits.double(), target, label_smoothing=0.1)
    expected.backward()
    torch.testing.assert_close((loss.cpu(), moved.grad.cpu()), (expected.to(dtype), logits.grad))
    assert torch.equal(moved.cpu(), logits)
    with torch.autocast("vulkan"), torch.inference_mode():
        assert F.cross_entropy(moved, moved_target).dtype == torch.float32


FORMS = {
    "images": lambda: (torch.randn(2, 5, 3, 4), torch.randint(5, (2, 3, 4))),
    "transposed": lambda: (torch.randn(2, 5, 5).transpose(1, 2), torch.randint(5, (2, 5))),
    "probabilities": lambda: (torch.randn(3, 5), torch.rand(3, 5).softmax(1)),
    "image probabilities": lambda: (torch.randn(2, 5, 7), torch.rand(2, 5, 7)),
    "one row": lambda: (torch.randn(5), torch.tensor(3)),
    "uint8": lambda: (torch.randn(3, 5), torch.tensor([4, 0, 2], dtype=torch.uint8)),
}


def loss_and_gradients(tensors, device, second, **options):
    tensors = [t.to(device, copy=True).requires_grad_(t.is_floating_point()) for t in tensors]
    leaves = [each for each in tensors if each.requires_grad]
    loss = F.cross_entropy(*tensors, torch.linspace(0.5, 2, 5).to(device), **options)
    gradients = torch.autograd.grad(loss.square().sum(), leaves, create_graph=second)
    if second:
        gradients = torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves)
    return [each.cpu() for each in (loss, *gradients)]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_torchs_cross_entropy_is_fused(form, reduction):
    tensors, options = FORMS[form](), {"reduction": reduction, "label_smoothing": 0.1}
    with gpuops.profile() as profile:
        actual = loss_and_gradients(tensors, "vulkan", False, **options)
    names = " ".join(kernel.name for kernel in profile.kernels)
    assert "cross_entropy" in names and "normalize_" not in names
    # The CPU's weighted mean with smoothing fails on uint8 targets.
    widened = [each if each.is_floating_point() else each.long() for each in tensors]
    torch.testing.assert_close(actual, loss_and_gradients(widened, "cpu", False, **options))


@pytest.mark.parametrize("form", ["images", "image probabilities", "one row"])
def test_every_form_has_a_second_derivative(form):
    tensors = FORMS[form]()
    actual, expected = (loss_and_gradients(tensors, device, True) for device in ("vulkan", "cpu"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("leaf", [False, True])
def test_torchs_cross_entropy_has_a_second_derivative(leaf):
    def penalty_gradient(logits, target):
        loss = F.cross_entropy(logits if leaf else logits.sin(), target)
        (gradient,) = torch.autograd.grad(loss.square(), logits, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), logits)[0].cpu()

    inputs = loss_inputs()
    torch.testing.assert_close(penalty_gradient(*inputs[2:]), penalty_gradient(*inputs[:2]))


def test_torch_func_differentiates_torchs_cross_entropy():
    logits, target, moved, moved_target = loss_inputs()
    gradient = torch.func.grad(F.cross_entropy)
    torch.testing.assert_close(gradient(moved, moved_target).cpu(), gradient(logits, target))


def test_the_ops_and_modules_neither_wait_nor_copy(tune):
    x = torch.randn(2, 8, 64, device="vulkan", requires_grad=True)
    head = torch.nn.Linear(64, 50).to("vulkan")
    quantized = gpuops.nn.Int8Linear.from_float(head)
    cache = gpuops.nn.KVCache(2, 64, 4, 16, dtype=torch.float32, device="vulkan")
    target = torch.randint(50, (2, 8), device="vulkan")
    heads = x.detach().view(2, 8, 4, 16)

    def work():
        gpuops.fused_cross_entropy_(quantized(x), target).backward()
        (gpuops.linear_cross_entropy(x, head.weight, target) / 3).backward()
        gpuops.dequantize_int8(gpuops.quantize_pack_int8(x.detach()[0]))
        cache.attend(heads, heads, heads)

    work()
    torch.vulkan.synchronize()
    tune({"stream.commands": 10_000})
    with Counted() as counted:
        work()
    assert counted["dispatches"] > 0 and counted["submissions"] == counted["bytes_staged"] == 0


def test_scripted_modules_give_the_cpus_results():
    layer = gpuops.nn.Int8Linear.from_float(torch.nn.Linear(64, 50))
    model = torchscript.script(layer), torchscript.script(gpuops.nn.CrossEntropyLoss())
    x, target = torch.randn(5, 64), torch.randint(50, (5,))
    expected = model[1](model[0](x), target)
    actual = model[1](model[0].to("vulkan")(x.to("vulkan")), target.to("vulkan"))
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("changed", ["target", "weight"])
def test_create_graph_refuses_what_has_changed_since_the_loss(changed):
    logits = torch.randn(3, 5, device="vulkan", requires_grad=True)
    given = {"target": torch.arange(3, device="vulkan"), "weight": torch.ones(5, device="vulkan")}
    loss = torch.nn.functional.cross_entropy(logits, **given)
    given[changed][0] = 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, logits, create_graph=True)
