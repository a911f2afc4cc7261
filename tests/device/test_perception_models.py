"""Stock vision, speech and diffusion models on the device, with no fallback, against the CPU."""

import pytest
import torch
from perception_models import ALL, WRITERS, qwen3_vl, resnet, unet
from same_as_cpu import channels_last
from torch.utils._pytree import tree_map_only

import gpuops.hf


def placed(make, device, layout=torch.Tensor.contiguous):
    torch.manual_seed(0)
    model, inputs = make()
    return model.to(device), tree_map_only(torch.Tensor, lambda t: layout(t).to(device), inputs)


def loss_of(output):
    return output.loss if "loss" in output else (output.sample.float() - 0.5).square().mean()


def train(make, device, layout=torch.Tensor.contiguous, autocast=False):
    """The losses, the first step's gradients, and then the buffers and a loss in evaluation."""
    model, inputs = placed(make, device, layout)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01)
    losses, gradients = [], None
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = loss_of(model(**inputs))
        loss.backward()
        gradients = gradients or [p.grad.cpu() for p in model.parameters() if p.grad is not None]
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.inference_mode():
        losses.append(loss_of(model.eval()(**inputs)).item())
    return losses, gradients, [buffer.cpu() for buffer in model.buffers()]


def assert_trains_alike(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    torch.testing.assert_close(found[1:], expected[1:], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("make", ALL)
def test_a_model_trains_as_on_the_cpu(make):
    assert_trains_alike(train(make, "vulkan"), train(make, "cpu"))


@pytest.mark.parametrize("make", [resnet, unet])
def test_a_model_trains_with_the_channels_last(make):
    assert_trains_alike(train(make, "vulkan", channels_last), train(make, "cpu"))


@pytest.mark.parametrize("make", [resnet, unet, qwen3_vl])
def test_a_model_trains_under_autocast(make):
    assert train(make, "vulkan", autocast=True)[0] == pytest.approx(train(make, "cpu")[0], rel=2e-2)


@pytest.mark.parametrize("make", WRITERS)
def test_a_model_writes_the_cpus_tokens(make, recwarn):
    def tokens(device, prepare=lambda model: model):
        model, inputs = placed(make, device)
        del inputs["labels"]
        return prepare(model.eval()).generate(**inputs, max_new_tokens=5).tolist()

    assert tokens("vulkan") == tokens("vulkan", gpuops.hf.optimize) == tokens("cpu")
