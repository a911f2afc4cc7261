"""`quantize` on the experts of a mixture."""

import copy
import pickle

import every_model
import pytest
import safetensors.torch
import torch
from hf_models import FLOAT32
from paths import FIXTURES
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gpuops.hf import dequantize, explain, quantize

pytestmark = pytest.mark.filterwarnings("error:quantize")
IDS = torch.arange(3, 24).view(3, 7)
either_width = pytest.mark.parametrize("bits", [4, 8])


def experts_of(model):
    return model.model.layers[0].mlp.experts


@either_width
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_packed_experts_compute_what_their_rounded_weights_do(model_type, bits, tokens, device):
    stock = every_model.tiny_model(model_type).to(device)
    model = quantize(copy.deepcopy(stock), bits=bits)
    rounded = experts_of(dequantize(copy.deepcopy(model)))
    assert not any(name.endswith("_proj") for name, _ in experts_of(model).named_parameters())
    assert model.num_parameters() == stock.num_parameters()
    for name, exact in experts_of(stock).named_parameters():
        assert (rounded.get_parameter(name) - exact).norm() <= 1.6 / 2**bits * exact.norm()
    x, shares = (torch.rand(tokens, size, device=device, requires_grad=True) for size in (32, 2))
    index = torch.rand(tokens, 4, device=device).argsort()[:, :2]
    found, expected = (
        [result := each(x, index, shares), *torch.autograd.grad(result.square().sum(), [x, shares])]
        for each in (experts_of(model), rounded)
    )
    assert_close(found, expected, **FLOAT32)


@either_width
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_they_are_saved_and_pickled(tmp_path, model_type, bits):
    model = quantize(every_model.tiny_model(model_type), bits=bits)
    model.save_pretrained(tmp_path)
    for other in AutoModelForCausalLM.from_pretrained(tmp_path), pickle.loads(pickle.dumps(model)):
        assert explain(other) == explain(model) and other(IDS).logits.equal(model(IDS).logits)


@pytest.mark.parametrize("kind", ["float", "packed"])
def test_a_stored_mixture_loads(kind):
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / f"{kind}_experts_v1")
    stored = safetensors.torch.load_file(FIXTURES / f"{kind}_experts_v1_outputs.safetensors")
    assert hasattr(experts_of(model), "down_proj") == (kind == "float")
    assert_close(model(stored["input_ids"]).logits, stored["logits"], rtol=1e-4, atol=1e-5)


def test_skipped_experts_stay_float_until_a_second_call():
    model = quantize(every_model.tiny_model("mixtral"), skip=["experts", "lm_head"])
    assert (
        experts_of(model).down_proj.dim() == 3 and "experts" not in model.config.quantization_config
    )
    assert len(quantize(model, bits=4).config.quantization_config["experts"]) == 8
