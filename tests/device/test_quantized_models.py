"""Quantized models on the device: loading, training, merging and generating."""

import copy

import peft
import pytest
import torch
from hf_models import FLOAT32, decoder, gradients, make_batch, prompt
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from gpuops import hf

pytestmark = pytest.mark.filterwarnings("error:optimize:UserWarning")


def on_device(inputs):
    return {name: tensor.to("vulkan") for name, tensor in inputs.items()}


@pytest.mark.parametrize(("bits", "device_map"), [(4, "vulkan"), (4, "auto"), (8, "vulkan")])
def test_loading_never_holds_the_float_model(tmp_path, tune, bits, device_map):
    tune({"matmul.splits": 1})  # on a GPU, their scratch would outweigh so small a model
    model = decoder(hidden_size=256, intermediate_size=256, head_dim=128)[0]
    model.save_pretrained(tmp_path)
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_allocated()
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=hf.QuantizationConfig(bits=bits), device_map=device_map
    )
    assert torch.vulkan.max_memory_allocated() - before < 0.7 * 4 * model.num_parameters()
    assert {each.device.type for each in loaded.state_dict().values()} == {"vulkan"}
    ids = make_batch()["input_ids"].to("vulkan")
    assert torch.equal(loaded(ids).logits, hf.quantize(model.to("vulkan"), bits=bits)(ids).logits)


def test_a_4_bit_model_trains_generates_and_merges_as_its_float_twin_does():
    def adapted(model):
        torch.manual_seed(1)
        lora = peft.LoraConfig(
            target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, lora)

    base = hf.quantize(decoder()[0], bits=4)
    twin, model = (
        adapted(hf.dequantize(copy.deepcopy(base))),
        hf.optimize(adapted(base)).to("vulkan"),
    )
    batch, inputs = make_batch(), prompt()
    model(**on_device(batch)).loss.backward()
    twin(**batch).loss.backward()
    assert_close(gradients(model.cpu()), gradients(twin), **FLOAT32)
    expected = twin.generate(**inputs, max_new_tokens=6)
    for make in (lambda: model.to("vulkan"), model.merge_and_unload):
        assert torch.equal(make().generate(**on_device(inputs), max_new_tokens=6).cpu(), expected)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_device_map_that_spills_is_named_as_the_cause(tmp_path, is_quantized):
    model = decoder()[0]
    (hf.quantize(model) if is_quantized else model).save_pretrained(tmp_path)
    options = {} if is_quantized else {"quantization_config": hf.QuantizationConfig()}
    parts = "lm_head", "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"
    places = dict.fromkeys(parts, "vulkan") | {"model.layers.1": "cpu"}
    with pytest.raises(RuntimeError, match=r"layers\.1.*offloaded.*pass a device_map"):
        type(model).from_pretrained(tmp_path, device_map=places, **options)
