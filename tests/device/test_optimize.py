"""hf.optimize's fused layers, against the plain model on the CPU."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from hf_models import FAMILIES, FLOAT32, exact_copy, gradients, make_batch, tiny_model
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import gpuops
from gpuops.hf import optimize, patch_loss, quantize

FUSED = {"rms_norm", "rope", "gated_activation"}


def varied(family="llama", **settings):
    model = tiny_model(family, num_hidden_layers=2, **settings)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 4
    return model


def assert_trains_alike(model, reference, **tolerance):
    """Returns the names of the kernels."""
    inputs = make_batch()
    with gpuops.profile() as profile:
        loss = model(**{name: tensor.to("vulkan") for name, tensor in inputs.items()}).loss
        loss.backward()
    expected = reference(**inputs).loss
    expected.backward()
    assert_close(loss.item(), expected.item(), **tolerance or FLOAT32)
    found = gradients(model.cpu())
    assert found
    assert_close(found, gradients(reference), **tolerance or FLOAT32)
    return {kernel.name for kernel in profile.kernels}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_trains_as_before_with_the_fused_layers(family):
    model = varied(family)
    reference, keys = exact_copy(model), list(model.state_dict())
    state = torch.get_rng_state()
    assert optimize(model) is model and list(model.state_dict()) == keys
    assert torch.equal(state, torch.get_rng_state())
    kernels = assert_trains_alike(model.to("vulkan"), reference)
    assert "cross_entropy" in kernels and (family == "gpt2" or kernels >= FUSED)


def test_other_instances_and_cpu_tensors_keep_the_stock_layers():
    model, inputs = varied(), make_batch()
    sibling = copy.deepcopy(model)
    optimize(model)
    with gpuops.profile() as profile:
        assert torch.equal(model(inputs["input_ids"]).logits, sibling(inputs["input_ids"]).logits)
        sibling.to("vulkan")(inputs["input_ids"].to("vulkan"))
    assert not FUSED & {kernel.name for kernel in profile.kernels}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_before_or_after_quantize_and_lora(first, int8, checkpointing):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(quantize(model) if int8 else model, config)

    model = varied()
    reference = adapted(copy.deepcopy(model))
    model = (
        adapted(optimize(model)).to("vulkan") if first else optimize(adapted(model).to("vulkan"))
    )
    if checkpointing:
        model.gradient_checkpointing_enable()
    # A last bit can change an int8 code.
    tolerance = {"rtol": 0.05, "atol": 0.02} if int8 else {}
    assert assert_trains_alike(model.train(), reference, **tolerance) >= FUSED


def test_under_autocast_the_loss_is_the_plain_models():
    model, inputs = varied("qwen3").to("vulkan"), make_batch("vulkan")
    with torch.autocast("vulkan", torch.bfloat16):
        expected, loss = model(**inputs).loss, optimize(model)(**inputs).loss
    loss.backward()
    assert_close(loss, expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_optimized_too(duplicate):
    model = varied("gemma2")
    reference = exact_copy(model)
    twin = duplicate(optimize(optimize(patch_loss(model, label_smoothing=0.5))))
    assert type(twin) is type(model)
    assert assert_trains_alike(twin.to("vulkan"), reference) >= FUSED


def test_a_saved_model_loads_as_a_stock_one(tmp_path):
    optimize(varied()).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is transformers.LlamaForCausalLM


class ClampedNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, hidden_states):
        return super().forward(hidden_states).clamp(max=1)


def with_other_norms(model, _):
    for module in model.modules():
        if type(module) is modeling_llama.LlamaRMSNorm:
            module.__class__ = ClampedNorm


def with_another_mean(_, monkeypatch):
    def forward(self, hidden_states):
        return hidden_states / hidden_states.abs().mean(-1, keepdim=True) * self.weight

    # As a later release of transformers might have it.
    stock = type(forward)(forward.__code__, vars(modeling_llama))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", stock)


def with_another_rotation(_, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))


def with_relu(model, _):
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.ReLU()


def with_hooked_activations(model, _):
    for layer in model.model.layers:
        layer.mlp.act_fn.register_forward_hook(lambda *call: call[-1] * 2)


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (with_other_norms, "rms_norm"),
        (with_another_mean, "rms_norm"),
        (with_another_rotation, "rope"),
        (with_relu, "gated_activation"),
        (with_hooked_activations, "gated_activation"),
    ],
)
def test_a_layer_that_computes_something_else_is_left_alone(change, left, monkeypatch):
    model = varied()
    change(model, monkeypatch)
    reference = exact_copy(model)
    assert FUSED - assert_trains_alike(optimize(model).to("vulkan"), reference) == {left}


def test_the_gated_product_is_not_kept_for_backward():
    mlp = optimize(varied(intermediate_size=4096)).to("vulkan").model.layers[0].mlp
    x = torch.randn(64, 16, device="vulkan")
    before = torch.vulkan.memory_allocated()
    result = mlp(x)
    assert (torch.vulkan.memory_allocated() - before) // 2**20 == 2
    with torch.no_grad():
        mlp.down_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_compiled_model_gives_the_same_step():
    model = varied()
    reference = exact_copy(model)
    optimize(model).to("vulkan").compile(backend="aot_eager")
    assert "rms_norm" in assert_trains_alike(model, reference)
