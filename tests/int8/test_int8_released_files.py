"""Files that gpuops 0.1.0 wrote. test_int8_stored_form.py has its rotated layer and state dict."""

import pytest
import safetensors.torch
import torch
import torchscript
import transformers
from int8_layers import COLUMNS, assert_resident, assert_right_output, fixture_layer
from int8_reference import check_packed
from paths import FIXTURES
from torch.testing import assert_close

import gpuops
import gpuops.hf


@pytest.mark.parametrize(
    ("file", "load", "rotation"),
    [
        ("int8_linear_v1_unrotated.pt", torch.load, 0),
        ("int8_linear_v1_unrotated.jit", torchscript.load, 0),
        ("int8_linear_v1.jit", torchscript.load, 16),
    ],
)
def test_a_released_layer_loads(device, file, load, rotation):
    layer, linear = load(FIXTURES / file, map_location=device), fixture_layer().to(device)
    assert_resident(layer)
    assert layer.rotation == rotation
    for rows in (3, 700):
        x = torch.randn(rows, COLUMNS, device=device)
        assert_right_output(layer(x), layer.state_dict(), x)
        assert (layer(x) - linear(x)).norm() < 0.02 * linear(x).norm()


def test_a_released_packed_value_loads():
    packed = torch.load(FIXTURES / "packed_int8.pt", weights_only=True)
    assert type(packed) is gpuops.PackedInt8
    check_packed(packed, fixture_layer().weight.detach())


def test_a_released_model_loads(device):
    """A Llama with a tied head, after `quantize(model, skip=())`."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        FIXTURES / "int8_llama_v1", output_loading_info=True
    )
    assert not any(report.values())
    assert (model.lm_head.rotation, model.model.layers[0].self_attn.q_proj.rotation) == (16, 0)
    saved = safetensors.torch.load_file(FIXTURES / "int8_llama_v1_outputs.safetensors", device)
    logits = model.to(device)(saved["input_ids"]).logits
    # Another device may round an activation to the next code.
    assert_close(logits, saved["logits"], rtol=0, atol=0.02)
    assert (logits - saved["float_logits"]).norm() < 0.05 * saved["float_logits"].norm()
