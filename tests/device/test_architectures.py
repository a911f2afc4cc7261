"""hf.optimize on each further row of the table of architectures, against the stock CPU model."""

import copy

import pytest
import torch
from architectures import NAMES, VISION, model_and_reference, with_an_image
from hf_models import FLOAT32, gradients, make_batch, prompt
from torch.testing import assert_close

import gpuops
from gpuops.hf import optimize

pytestmark = pytest.mark.filterwarnings("error:optimize:UserWarning")


def on_device(inputs):
    return {name: tensor.to("vulkan") for name, tensor in inputs.items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_training_step(name):
    (model, reference), batch = model_and_reference(name), make_batch()
    with gpuops.profile() as profile:
        loss = optimize(model).to("vulkan").train()(**on_device(batch)).loss
    expected = reference.train()(**batch).loss
    loss.backward()
    expected.backward()
    assert_close(loss.cpu(), expected.float())
    assert_close(gradients(model.cpu()), gradients(reference), **FLOAT32)
    is_gated = name not in ("gpt_neox", "opt")
    assert ("gated_activation" in {kernel.name for kernel in profile.kernels}) == is_gated


def assert_generates_alike(model, inputs):
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    output = optimize(copy.deepcopy(model)).to("vulkan").generate(**on_device(inputs), **options)
    expected = model.generate(**inputs, **options)
    results = [(each.sequences, each.logits) for each in (output, expected)]
    assert_close(*results, check_device=False, **FLOAT32)


@pytest.mark.parametrize("name", NAMES)
def test_generating_is_replayed(name):
    routing = {"output_router_logits": False} if name in ("mixtral", "qwen3_moe") else {}
    assert_generates_alike(model_and_reference(name, **routing)[0], prompt())


@pytest.mark.parametrize("name", VISION)
def test_generating_from_an_image(name, fallback):
    assert_generates_alike(model_and_reference(name)[0], with_an_image(name, prompt()))


def test_phi3_goes_on_past_its_original_length():
    model = model_and_reference("phi3", original_max_position_embeddings=9)[0]
    assert_generates_alike(model, prompt(padding=(0, 0)))


def test_olmo2s_float32_rotation_in_a_bfloat16_model():
    model, reference = model_and_reference("olmo2")
    ids = make_batch()["input_ids"]
    logits = optimize(model).to("vulkan", torch.bfloat16)(ids.to("vulkan")).logits
    expected = reference(ids).logits
    assert logits.dtype == torch.bfloat16
    assert (logits.cpu() - expected).norm() < 0.05 * expected.norm()
