"""Quantizing to either width, while loading too, and going back to floats."""

import copy
import json
import weakref

import peft
import pytest
import safetensors.torch
import torch
import torchscript
import transformers
from hf_models import make_batch, tiny_model
from int8_layers import assert_same_state, snapshot
from module_copies import reloaded
from paths import FIXTURES
from placement import same_bits
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from benchmarks.device.llama_cpp import write_model
from gpuops.hf import QuantizationConfig, dequantize, explain, quantize
from gpuops.nn import Int4Linear, Int8Linear

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
either_width = pytest.mark.parametrize("bits", [4, 8])
KINDS = {4: Int4Linear, 8: Int8Linear}
IDS = torch.arange(3, 24).view(3, 7)


def with_biases(family="llama", **settings):
    model = tiny_model(family, **settings).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def kinds_of(model):
    return {name: type(module) for name, module in model.named_modules()}


def assert_same_function(result, expected, bits):
    """An int8 layer also rounds its input."""
    assert (result - expected).norm() <= (1e-5 if bits == 4 else 0.03) * expected.norm()


def saved_and_loaded(model, folder):
    model.save_pretrained(folder)
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return loaded


@either_width
@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("gpt2", {"skip": ()}), ("llama", {"skip": ()}), ("gpt_neox", {"skip": "mlp"})],
)
def test_quantizing_while_loading_equals_quantizing_after(tmp_path, bits, family, options):
    model = with_biases(family)
    model.save_pretrained(tmp_path / "float", max_shard_size="5KB")
    count, config = model.num_parameters(), QuantizationConfig(bits=bits, **options)
    loaded, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=config, output_loading_info=True
    )
    quantize(model, bits=bits, **options)
    assert not any(report.values()) and KINDS[bits] in kinds_of(loaded).values()
    for each in (loaded, saved_and_loaded(loaded, tmp_path / "quantized")):
        assert kinds_of(each) == kinds_of(model) and each.num_parameters() == count
        assert each.config.quantization_config == model.config.quantization_config
        assert_same_state(each.state_dict(), model.state_dict())
        assert same_bits(each(IDS).logits, model(IDS).logits)


def test_loading_holds_one_float_weight_at_a_time(tmp_path, monkeypatch):
    def from_float(linear, **options):
        assert all(storage() is None for storage in earlier)
        earlier.append(weakref.ref(linear.weight.untyped_storage()))
        return stock(linear, **options)

    earlier, stock = [], Int4Linear.from_float
    monkeypatch.setattr(Int4Linear, "from_float", from_float)
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path)
    config = QuantizationConfig(bits=4, group_size=16)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype="bfloat16", quantization_config=config
    )
    assert len(earlier) == 14 and model(IDS).logits.dtype == torch.bfloat16


def test_a_checkpoint_of_another_shape_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="conversion"):
        AutoModelForCausalLM.from_pretrained(
            tmp_path, intermediate_size=32, quantization_config=QuantizationConfig(bits=4)
        )


def test_widths_and_groups_can_be_mixed(tmp_path):
    model = quantize(with_biases("gpt2"), bits=4, group_size=16, skip=["attn", "lm_head"])
    quantize(quantize(model, bits=4), skip=())
    loaded = saved_and_loaded(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == {
        "quant_method": "gpuops_int4",
        "layers": ["lm_head"],
        "int4_layers": {
            "h.0.attn.c_attn": 32,
            "h.0.attn.c_proj": 32,
            "h.0.mlp.c_fc": 16,
            "h.0.mlp.c_proj": 16,
        },
    }
    assert same_bits(loaded(IDS).logits, model(IDS).logits)
    with pytest.warns(UserWarning, match="from the model will be used"):
        again = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=QuantizationConfig()
        )
    assert kinds_of(again) == kinds_of(model)


@pytest.mark.parametrize(("name", "head"), [("int4", Int4Linear), ("mixed", Int8Linear)])
def test_a_stored_4_bit_model_loads(name, head):
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / f"{name}_llama_v1")
    stored = safetensors.torch.load_file(FIXTURES / f"{name}_llama_v1_outputs.safetensors")
    assert isinstance(model.lm_head, head)
    assert_close(model(stored["input_ids"]).logits, stored["logits"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits to be 4 or 8, got 3"),
        ({"bits": 4, "group_size": 40}, "multiple of 16"),
        ({"group_size": 64}, "group_size needs bits=4"),
        ({"bits": 4, "rotate": "mlp"}, "rotate needs bits=8"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        quantize(tiny_model(), **options)


@either_width
@pytest.mark.parametrize("undo", [dequantize, lambda model: model.dequantize()])
@pytest.mark.parametrize(("family", "skip"), [("gpt2", ()), ("llama", None), ("gpt2", None)])
def test_dequantizing_gives_a_stock_model(tmp_path, bits, undo, family, skip):
    model = with_biases(family)
    kinds = kinds_of(model)
    model = saved_and_loaded(quantize(model, bits=bits, skip=skip), tmp_path / "quantized")
    expected, hidden = model(IDS).logits, model.base_model(IDS)[0]
    assert undo(model) is model and kinds_of(model) == kinds
    assert not hasattr(model.config, "quantization_config")
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_same_function(model.base_model(IDS)[0], hidden, bits)
    assert_same_function(model(IDS).logits, expected, 8 if skip == () else bits)
    assert_close(saved_and_loaded(model, tmp_path / "float")(IDS).logits, model(IDS).logits)


def adapted(model, kind="LoraConfig", **options):
    options = options or {"init_lora_weights": False, "target_modules": "all-linear"}
    return peft.get_peft_model(model, getattr(peft, kind)(**options)).eval()


@either_width
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        ("gpt2", {}),
        ("llama", {"target_modules": ["up_proj"], "init_lora_weights": False}),
        ("llama", {"kind": "IA3Config", "init_ia3_weights": False}),
    ],
)
def test_merging_keeps_the_adapters_effect(tmp_path, bits, safe_merge, family, adapter):
    base = with_biases(family)
    stock_kinds = kinds_of(base)
    unadapted = quantize(base, bits=bits)(IDS).logits
    model = adapted(base, **adapter)
    targets, expected = model.targeted_module_names, model(IDS).logits
    assert (expected - unadapted).norm() > 0.05 * expected.norm()
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert all(kinds_of(merged)[name] is stock_kinds[name] for name in targets)
    assert (KINDS[bits] in kinds_of(merged).values()) == (family == "llama")
    assert_same_function(merged(IDS).logits, expected, bits)
    assert_close(saved_and_loaded(merged, tmp_path)(IDS).logits, merged(IDS).logits)


@either_width
def test_unmerging_brings_the_quantized_layers_back(bits):
    model = adapted(quantize(with_biases("gpt2"), bits=bits))
    before, expected = snapshot(model), model(IDS).logits
    model.merge_adapter()
    assert KINDS[bits] not in kinds_of(model).values()
    assert_same_function(model(IDS).logits, expected, bits)
    model.unmerge_adapter()
    assert_same_state(model.state_dict(), before)


def test_a_merge_that_fails_changes_nothing():
    model = adapted(quantize(with_biases(), bits=4))
    next(each for each in model.parameters() if each.requires_grad).data.fill_(torch.nan)
    before = snapshot(model)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_and_unload(safe_merge=True)
    assert_same_state(model.state_dict(), before)


def test_a_model_is_dequantized_under_its_adapters(tmp_path):
    model = adapted(quantize(with_biases("gpt2"), bits=4))
    expected, trained = model(IDS).logits, model.get_nb_trainable_parameters()[0]
    assert dequantize(model).get_nb_trainable_parameters()[0] == trained
    assert_same_function(model(IDS).logits, expected, 4)
    assert_same_function(
        saved_and_loaded(model.merge_and_unload(), tmp_path)(IDS).logits, expected, 4
    )


@either_width
@pytest.mark.parametrize("family", ["falcon", "bloom", "t5"])
def test_these_families_need_no_skip(tmp_path, bits, family):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 67}
    own = {"t5": {"d_ff": 48, "d_kv": 16, "decoder_start_token_id": 0}, "falcon": {"bias": True}}
    config = transformers.AutoConfig.for_model(family, **shape, **own.get(family, {}))
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    model, batch = auto.from_config(config).eval(), make_batch()
    model.save_pretrained(tmp_path)
    linears = {name for name, kind in kinds_of(model).items() if issubclass(kind, torch.nn.Linear)}
    loaded = auto.from_pretrained(tmp_path, quantization_config=QuantizationConfig(bits=bits))
    assert_same_state(loaded.state_dict(), quantize(model, bits=bits).state_dict())
    assert {name for name in linears if kinds_of(model)[name] is not KINDS[bits]} == {"lm_head"}
    expected = dequantize(copy.deepcopy(model))(**batch).logits
    assert_same_function(model(**batch).logits, expected, bits)


def test_bloom_stays_float_where_it_slices_its_weights():
    config = transformers.BloomConfig(
        n_layer=1, vocab_size=9, pretraining_tp=2, slow_but_exact=True
    )
    model = quantize(transformers.BloomForCausalLM(config))
    assert type(model.transformer.h[0].self_attention.dense) is torch.nn.Linear
    assert "BloomAttention reads dense.weight" in explain(model)


def test_a_float16_t5_keeps_the_layer_that_would_overflow(tmp_path):
    config = transformers.T5Config(vocab_size=9, d_model=16, d_kv=8, d_ff=16, num_layers=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    model = transformers.T5EncoderModel.from_pretrained(
        tmp_path, dtype="float16", quantization_config=QuantizationConfig(bits=4)
    )
    mlp = model.encoder.block[0].layer[1].DenseReluDense
    assert isinstance(mlp.wi, Int4Linear) and mlp.wo.weight.dtype == torch.float32


@pytest.mark.parametrize("skip", [(), ("down_proj",)])
def test_a_head_gets_8_bits_beside_layers_of_4(tmp_path, skip):
    (model := tiny_model()).save_pretrained(tmp_path)
    config = QuantizationConfig(bits=4, skip=skip)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    for each in loaded, quantize(model, bits=4, skip=skip):
        assert type(each.lm_head) is Int8Linear and each.lm_head.rotation
        assert type(each.model.layers[0].mlp.up_proj) is Int4Linear


def change_stored(folder, key, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors[key] = change(tensors[key]).clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "key", ["model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"]
)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_float_tensor_of_another_shape_is_named(tmp_path, caplog, key, is_quantized):
    (quantize(tiny_model()) if is_quantized else tiny_model()).save_pretrained(tmp_path)
    change_stored(tmp_path, key, lambda tensor: tensor[:1])
    options = {} if is_quantized else {"quantization_config": QuantizationConfig()}
    transformers.logging.get_logger().addHandler(caplog.handler)
    try:
        with pytest.raises(RuntimeError) as caught:
            AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    finally:
        transformers.logging.get_logger().removeHandler(caplog.handler)
    assert key in str(caught.value) + caplog.text  # newer transformers reports it itself


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_4_bit_scale_that_is_not_finite_is_named(tmp_path, value):
    quantize(tiny_model(), bits=4).save_pretrained(tmp_path)
    change_stored(tmp_path, "model.layers.0.mlp.up_proj.scale", lambda each: each.fill_(value))
    with pytest.raises(RuntimeError, match=r"(?s)mlp.up_proj.*expected scale to be finite"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_that_was_expanded_from_gguf_is_quantized(tmp_path):
    config = tiny_model(hidden_size=32, intermediate_size=32, head_dim=16).config
    write_model(tmp_path / "model.gguf", config, "Q8_0")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf")
    tokens = make_batch()["input_ids"]
    expected = model(tokens).logits
    quantize(model).save_pretrained(tmp_path / "int8")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "int8")
    assert type(loaded.model.layers[0].mlp.up_proj) is Int8Linear
    assert_close(loaded(tokens).logits, expected, rtol=0, atol=0.02 * expected.abs().max().item())


@either_width
def test_a_traced_part_of_a_model_is_saved_and_takes_other_weights(bits):
    first, second = (quantize(with_biases(), bits=bits).model.layers[0].mlp for _ in range(2))
    second.up_proj.load_state_dict(first.gate_proj.state_dict())
    x = torch.randn(3, first.hidden_size)
    traced = reloaded(torchscript.trace(first, x), torchscript.save, torchscript.load)
    for source in (first, second):
        traced.load_state_dict(source.state_dict())
        assert_same_function(traced(x), source(x), bits)
