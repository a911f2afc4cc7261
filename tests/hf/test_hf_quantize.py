import copy
import json
import pickle
import re
from importlib.util import find_spec

import pytest
import safetensors.torch
import torch
import transformers
from hf_models import FAMILIES, exact_copy, gradients, make_batch, tiny_model
from placement import same_bits
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import auto

import gpuops
from gpuops.hf import explain, patch_loss, quantize
from gpuops.nn import Int8Linear

pytestmark = pytest.mark.filterwarnings("ignore:patch_loss. lm_head is a gpuops.nn.Int8Linear")


def int8_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, Int8Linear)}


def linear_names(model):
    kinds = (torch.nn.Linear, Conv1D)
    return {name for name, each in model.named_modules() if isinstance(each, kinds)}


def assert_near(result, expected):
    """Int8 steps are 0.4% of a row's range, and a result passes through up to five layers."""
    assert (result.double() - expected).norm() < 0.05 * expected.norm()


def assert_same_model(model, expected, inputs):
    assert int8_layers(model).keys() == int8_layers(expected).keys()
    assert all(gpuops.is_resident(layer.weight) for layer in int8_layers(model).values())
    assert same_bits(model(**inputs)[0], expected(**inputs)[0])


def tiny_encoder(kind):
    config = transformers.AutoConfig.for_model(
        "bert",
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
        vocab_size=67,
    )
    return kind.from_config(config).eval()


def tokens(device="cpu"):
    return {"input_ids": make_batch(device)["input_ids"]}


@pytest.mark.parametrize("skip", [("lm_head",), ()], ids=["float head", "int8 head"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_follow_the_float_model(device, family, skip):
    model, inputs = tiny_model(family).to(device).eval(), tokens(device)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    reference = exact_copy(model)
    assert quantize(model, skip=skip) is model
    assert int8_layers(model).keys() == linear_names(reference) - set(skip)
    assert not any(module.training for module in model.modules())
    assert_near(model(**inputs).logits, reference(**inputs).logits)


def test_generate_in_bfloat16(device):
    model = quantize(tiny_model().to(device), skip=()).to(torch.bfloat16).eval()
    prompt = tokens(device)["input_ids"][:1]
    output = model.generate(
        prompt, min_new_tokens=2, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    whole = model(output.sequences[:, :-1]).logits[0, -2:]
    assert whole.dtype == torch.bfloat16 and model.lm_head.scale.dtype == torch.float32
    assert_near(torch.cat(output.logits), whole.double())


def test_only_that_instance_changes():
    model = tiny_model(tie_word_embeddings=True)
    sibling = type(model)(model.config)
    quantize(model, skip=())
    assert model.model.config is model.config is model.model.layers[0].mlp.config
    assert not hasattr(sibling.config, "quantization_config") and not int8_layers(sibling)
    later = type(model)(sibling.config)
    assert later.lm_head.weight is later.model.embed_tokens.weight


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_tied_head(family):
    model, inputs = tiny_model(family, tie_word_embeddings=True).eval(), tokens()
    embeddings = model.get_input_embeddings().weight
    before = embeddings.detach().clone()
    assert quantize(model).lm_head.weight is embeddings
    expected = quantize(model, skip=())(**inputs).logits
    model.tie_weights()
    assert model.lm_head.weight.dtype == torch.int8
    assert same_bits(model.get_input_embeddings().weight, before)
    assert same_bits(model(**inputs).logits, expected)


def test_a_layer_with_two_names_stays_one():
    model = tiny_model()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = mlp.gate_proj
    quantize(model)
    assert mlp.up_proj is mlp.gate_proj and isinstance(mlp.up_proj, Int8Linear)


def test_skip_and_rotate_match_whole_parts_of_names():
    def rotated(model):
        layers = int8_layers(model)
        return {name.rpartition(".")[2] for name in layers if layers[name].rotation}

    model = quantize(tiny_model(), skip=["layers.0.self_attn", "up_proj"], rotate="down_proj")
    mlp = "model.layers.0.mlp"
    assert int8_layers(model).keys() == {f"{mlp}.gate_proj", f"{mlp}.down_proj", "lm_head"}
    assert rotated(model) == {"down_proj"}
    assert rotated(quantize(tiny_model())) == {"gate_proj", "up_proj", "down_proj"}
    assert len(rotated(quantize(tiny_model("qwen2")))) == 7
    assert rotated(quantize(tiny_model(intermediate_size=25))) == {"gate_proj", "up_proj"}


def test_lm_head_stands_for_the_output_embeddings():
    masked = quantize(tiny_encoder(transformers.AutoModelForMaskedLM), skip=("lm_head",))
    assert linear_names(masked) - int8_layers(masked).keys() == {"cls.predictions.decoder"}


class ReadsItsWeight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(16, 16)

    def forward(self, x):
        return self.project(x)

    def project(self, x):
        return x @ self.inner.weight.t()


class DoublingLinear(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_mlp(module):
    return lambda model: setattr(model.model.layers[0], "mlp", module())


@pytest.mark.parametrize(
    ("prepare", "options", "message"),
    [
        (None, {"skip": ["proj"]}, "skip to name linear layers .* q_proj, .* got 'proj'"),
        (None, {"skip": ["embed_tokens"]}, "got 'embed_tokens'"),
        (None, {"skip": [0]}, "skip to hold names, got a int"),
        (None, {"rotate": ["nothing"]}, "rotate to name linear layers"),
        (with_mlp(lambda: torch.nn.Linear(7, 16)), {"rotate": ["mlp"]}, "mlp with 7"),
        (lambda model: model.double(), {}, "q_proj and 6 more: .*float64.* leaves no layer"),
        (
            lambda model: setattr(model.config, "quantization_config", {"quant_method": "gptq"}),
            {},
            "already quantized by gptq",
        ),
    ],
)
def test_a_refusal_changes_nothing(prepare, options, message):
    model = tiny_model()
    if prepare:
        prepare(model)
    modules, config = list(model.modules()), model.config.to_dict()
    with pytest.raises((TypeError, ValueError), match=f"quantize: .*{message}"):
        quantize(model, **options)
    assert list(model.modules()) == modules and model.config.to_dict() == config


@pytest.mark.parametrize(
    ("prepare", "name", "reason"),
    [
        (with_mlp(ReadsItsWeight), "model.layers.0.mlp.inner", "reads inner.weight itself"),
        (
            with_mlp(lambda: torch.nn.MultiheadAttention(16, 2)),
            "model.layers.0.mlp.out_proj",
            "reads out_proj.weight",
        ),
        (with_mlp(lambda: DoublingLinear(16, 16)), "model.layers.0.mlp", "which has a forward"),
        (lambda model: model.lm_head.register_forward_hook(print), "lm_head", "hooks"),
        (lambda model: model.lm_head.double(), "lm_head", "float64"),
    ],
)
def test_a_layer_that_cannot_be_quantized_stays_float_and_explain_says_so(prepare, name, reason):
    model = tiny_model()
    prepare(model)
    layer = model.get_submodule(name)
    assert quantize(model, skip=()).get_submodule(name) is layer
    assert type(model.model.layers[0].self_attn.q_proj) is Int8Linear
    assert re.search(f"Not quantized +{name}: .*{reason}", explain(model))


def test_a_model_with_such_a_layer_works():
    model, inputs = tiny_model(), tokens()
    with_mlp(ReadsItsWeight)(model)
    reference = exact_copy(model)
    quantize(model)
    assert_near(model(**inputs).logits, reference(**inputs).logits)
    with pytest.raises(TypeError, match="PreTrainedModel, got Sequential"):
        quantize(torch.nn.Sequential(model))


@pytest.mark.parametrize("skip", [("lm_head",), ()], ids=["float head", "int8 head"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_with_patch_loss(device, patch_first, skip):
    model, inputs = tiny_model(tie_word_embeddings=False).to(device), make_batch(device)
    reference = exact_copy(model)
    if patch_first:
        quantize(patch_loss(model), skip=skip)
    else:
        patch_loss(quantize(model, skip=skip))
    output, expected = model(**inputs), reference(**inputs).loss
    assert output.logits is None
    assert_close(output.loss.double(), expected.double(), rtol=5e-3, atol=0)
    output.loss.backward()
    expected.backward()
    name = "model.embed_tokens.weight"
    assert_near(gradients(model)[name], gradients(reference)[name])
    assert_same_model(copy.deepcopy(model), model, inputs)
    assert_same_model(pickle.loads(pickle.dumps(model)), model, inputs)


@pytest.mark.parametrize(
    ("family", "skip", "dtype", "shard"),
    [
        ("gpt2", ("lm_head",), torch.float32, "1GB"),
        ("gpt2", (), torch.bfloat16, "1GB"),
        ("llama", (), torch.float32, "5KB"),
    ],
)
def test_save_and_load(tmp_path, device, family, skip, dtype, shard):
    model = tiny_model(family, tie_word_embeddings=True).to(device, dtype).eval()
    quantize(patch_loss(model), skip=skip)
    loaded = model
    for folder in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(folder, max_shard_size=shard)
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(report.values())
        assert_same_model(loaded.to(device), model, tokens(device))
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == bool(skip)
    assert b"gpuops.hf" not in pickle.dumps(loaded.half())
    backbone = transformers.AutoModel.from_pretrained(folder).to(device)
    assert_same_model(backbone, model.base_model, tokens(device))


def test_save_and_load_a_head_with_a_tied_bias(tmp_path):
    model = tiny_encoder(transformers.AutoModelForMaskedLM)
    torch.nn.init.normal_(model.cls.predictions.bias)
    quantize(model, skip=()).save_pretrained(tmp_path)
    assert_same_model(type(model).from_pretrained(tmp_path), model, tokens())


def test_loading_without_gpuops_fails_instead_of_giving_random_weights(tmp_path, monkeypatch):
    quantize(tiny_model()).save_pretrained(tmp_path)
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "gpuops_int8")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("scale", None, "has no scale for model.layers.0.mlp.up_proj"),
        ("scale", torch.zeros(3), r"(?s)up_proj.*expected scale to be torch.float32 \[24\]"),
        ("partial_sums", torch.zeros(1, 64).int(), "(?s)up_proj.*expected partial_sums to be the"),
        ("scale", torch.full([24], torch.inf), "(?s)up_proj.*codes of row 0, got inf"),
        ("format", torch.tensor([2, 16, 0]).int(), "(?s)up_proj.*format version 1, got 2"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, field, value, message):
    quantize(tiny_model()).save_pretrained(tmp_path)
    state = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    state[f"model.layers.0.mlp.up_proj.{field}"] = value
    state = {name: tensor for name, tensor in state.items() if tensor is not None}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(RuntimeError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_config_lists_the_layers(tmp_path):
    quantize(tiny_model("gpt2"), skip=["attn"]).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"] == {
        "quant_method": "gpuops_int8",
        "layers": ["h.0.mlp.c_fc", "h.0.mlp.c_proj", "lm_head"],
    }


needs_peft = pytest.mark.skipif(find_spec("peft") is None, reason="PEFT is not installed")


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


@needs_peft
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_peft_lora_trains_saves_and_loads(tmp_path, device, family):
    base, inputs = tiny_model(family).to(device), make_batch(device)
    reference = with_lora(copy.deepcopy(base), init_lora_weights=False).double()
    quantize(base).save_pretrained(tmp_path / "base")
    model = patch_loss(with_lora(base, init_lora_weights=False))
    reference(**inputs).loss.backward()
    model(**inputs).loss.backward()
    assert gradients(model).keys() == gradients(reference).keys()
    assert_near(
        *(torch.cat([g.flatten() for g in gradients(m).values()]) for m in (model, reference))
    )

    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.02)
    for _ in range(10):
        optimizer.step()
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
    assert loss < 0.9 * reference(**inputs).loss

    model.save_pretrained(tmp_path / "adapter")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").to(device)
    loaded = type(model).from_pretrained(loaded, tmp_path / "adapter")
    assert_same_model(loaded, model.eval(), tokens(device))


@needs_peft
def test_adapters_must_be_merged_before_quantizing():
    adapted = with_lora(tiny_model())
    with pytest.raises(TypeError, match="q_proj of this LlamaForCausalLM has an adapter"):
        quantize(adapted.get_base_model())
    assert len(int8_layers(quantize(adapted.merge_and_unload()))) == 7
