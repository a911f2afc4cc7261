"""`hf.load` on safetensors: float ones, gpuops' own, and those that other libraries have packed."""

import json
import os

import pytest
import safetensors.torch
import torch
import transformers
from foreign_checkpoints import GPTQ, LAYOUTS, change_config, compressed_settings, write_pair
from gguf_models import small_model
from hf_models import FLOAT32
from loading import IDS, assert_refused, load, logits_of
from torch.testing import assert_close

from gpuops import hf

pytestmark = pytest.mark.filterwarnings("error:(load|optimize|quantize):UserWarning")
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
DENSE = [("qwen2", name) for name in LAYOUTS if name != "mxfp4"]
MIXTURES = [
    ("gpt_oss", "mxfp4"),
    *(("qwen3_moe", name) for name in ("gptq", "gptq, reordered", "awq", "compressed", "fp8")),
]


@pytest.mark.parametrize(("model_type", "layout"), DENSE + MIXTURES)
def test_a_packed_checkpoint_has_exactly_its_formats_values(
    tmp_path, model_type, layout, monkeypatch
):
    monkeypatch.setattr("gpuops.hf._loading.weights.CHUNK_WEIGHTS", 100 * 256)
    packed, expanded = write_pair(tmp_path, small_model(model_type), *LAYOUTS[layout])
    model, reference = load(packed), from_pretrained(expanded)
    size = sum(each.nbytes for each in model.state_dict().values())
    assert size < 1.1 * (packed / "model.safetensors").stat().st_size
    for ids in IDS, IDS[:1, :1]:
        assert_close(logits_of(model, ids), logits_of(reference, ids), **FLOAT32)
    assert_close(hf.dequantize(model).cpu().state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.fixture
def pair(tmp_path):
    model = small_model("llama")
    model.generation_config.eos_token_id = [5, 6]
    return write_pair(tmp_path, model, *LAYOUTS["gptq"])


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path)


def test_the_rest_is_as_from_pretrained_has_it(pair):
    rewrite(pair[0], lambda t: t.update({"model.layers.0.mlp.up_proj.bias": torch.zeros(256)}))
    model = hf.load(pair[0], dtype="bfloat16", attn_implementation="eager", use_cache=False)
    assert model.name_or_path == str(pair[0]) and model.generation_config.eos_token_id == [5, 6]
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.dtype == torch.bfloat16
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    backbone = load(pair[0], auto_class=transformers.AutoModel)
    assert "affine4" in hf.explain(backbone) and not hasattr(backbone, "lm_head")


def test_shards_are_read(pair):
    tensors, places = safetensors.torch.load_file(pair[0] / "model.safetensors"), {}
    for index in range(2):
        shard = dict(list(tensors.items())[index::2])
        safetensors.torch.save_file(shard, pair[0] / f"{index}.safetensors")
        places |= dict.fromkeys(shard, f"{index}.safetensors")
    (pair[0] / "model.safetensors").unlink()
    (pair[0] / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_close(logits_of(load(pair[0])), logits_of(from_pretrained(pair[1])), **FLOAT32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GPTQ | {"bits": 8}, "whose bits is 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "whose checkpoint_format is 'marlin'"),
        (GPTQ | {"group_size": 128}, r"qzeros to be torch.int32 \[2, 32\]"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "whose version is 'gemv'"),
        ({"quant_method": "hqq"}, "quantized by hqq"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False}, "whose load_in_4bit is False"),
        (LAYOUTS["nf4"][0] | {"bnb_4bit_quant_type": "fp4"}, "is 'fp4'"),
        (compressed_settings() | {"format": "nvfp4-pack-quantized"}, "is 'nvfp4-pack-quantized'"),
        (LAYOUTS["fp8"][0], "lacks 14 of the model's weights"),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_name(pair, settings, message):
    change_config(pair[0], quantization_config=settings)
    assert_refused(pair[0], message)


def test_a_damaged_checkpoint_is_refused(pair):
    change_config(pair[0], intermediate_size=128)
    assert_refused(pair[0], "does not fit its config")
    change_config(pair[0], intermediate_size=256, vocab_size=300)
    assert_refused(pair[0], r"embed_tokens.weight to be \[300, 256\]")
    rewrite(pair[0], lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.scales"))
    assert_refused(pair[0], "lacks model.layers.1.mlp.up_proj.scales")
    os.truncate(pair[0] / "model.safetensors", 5000)
    assert_refused(pair[0], "cut short")


def test_a_missing_expert_is_refused(tmp_path):
    packed, _ = write_pair(tmp_path, small_model("qwen3_moe"), *LAYOUTS["awq"])
    rewrite(packed, lambda t: [t.pop(name) for name in list(t) if "0.mlp.experts.2.up" in name])
    assert_refused(packed, "expected model.layers.0.mlp.experts.gate_up_proj to be")


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_bits_quantize_a_float_checkpoint_which_then_loads_again(tmp_path, model_type, bits):
    model = small_model(model_type)
    model.save_pretrained(tmp_path / "float")
    loaded = hf.load(tmp_path / "float", bits=bits)
    expected = hf.optimize(
        model.to("vulkan") if bits is None else hf.quantize(model.to("vulkan"), bits=bits)
    )
    assert hf.explain(loaded) == hf.explain(expected) and logits_of(loaded).equal(
        logits_of(expected)
    )
    loaded.save_pretrained(tmp_path / "saved")
    assert logits_of(hf.load(tmp_path / "saved")).equal(logits_of(expected))
    if bits:
        assert_refused(tmp_path / "saved", "leave out bits", bits=4)


def test_a_float_checkpoint_fits_if_its_bits_do(pair, monkeypatch):
    monkeypatch.setattr(torch.vulkan, "mem_get_info", lambda _: (10**6, 10**6))
    monkeypatch.setattr(torch.vulkan, "memory_reserved", torch.vulkan.memory_allocated)
    assert_refused(pair[1], "1,000,000 free", torch.OutOfMemoryError)
    assert "int4" in hf.explain(hf.load(pair[1], bits=4))
