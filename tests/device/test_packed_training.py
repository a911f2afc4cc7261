"""LoRA over a model that `hf.load` has left packed."""

import gguf
import peft
import pytest
import torch
import transformers
from foreign_checkpoints import LAYOUTS, write_pair
from gguf_models import packed_and_expanded, small_model
from hf_models import FLOAT32
from loading import IDS, load, logits_of
from torch.testing import assert_close

from benchmarks.device.gguf_files import write_gguf
from gpuops import hf

pytestmark = pytest.mark.filterwarnings("error:(load|optimize|patch_loss):UserWarning")
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def adapted(model, targets=ATTENTION, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=targets, task_type="CAUSAL_LM", **options
    )
    model = peft.get_peft_model(model, config)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data.copy_(0.05 * torch.randn(parameter.shape))
    return model


def results_of(model):
    model.train().gradient_checkpointing_enable()
    output = model(IDS.to("vulkan"), labels=IDS.to("vulkan"), use_cache=False)
    output.loss.backward()
    assert output.logits is None
    return [output.loss, *(each.grad for each in model.parameters() if each.requires_grad)]


def files_of(folder, model_type, layout):
    if layout in LAYOUTS:
        return write_pair(folder, small_model(model_type), *LAYOUTS[layout])
    return packed_and_expanded(folder, small_model(model_type), layout.split())


@pytest.mark.parametrize(
    ("model_type", "layout", "targets"),
    [
        ("llama", "Q4_K", "all-linear"),
        ("qwen3_5_text", "Q4_K", "all-linear"),
        ("qwen3_moe", "Q4_K Q6_K", ATTENTION),
        ("qwen3_moe", "Q4_K", "all-linear"),
        ("gpt_oss", "mxfp4", ATTENTION),
        ("qwen2", "gptq, reordered", "all-linear"),
        ("qwen3_moe", "gptq, reordered", ATTENTION),
    ],
)
def test_training_saving_and_merging(tmp_path, model_type, layout, targets):
    packed, expanded = files_of(tmp_path, model_type, layout)
    model = adapted(load(packed), targets)
    reference = adapted(
        load(expanded),
        [name for name, each in model.get_base_model().named_modules() if hasattr(each, "lora_A")],
    )
    assert_close(results_of(model), results_of(reference), **FLOAT32)
    logits = logits_of(model.eval())

    model.save_pretrained(tmp_path / "adapter")
    assert logits_of(peft.PeftModel.from_pretrained(load(packed), tmp_path / "adapter")).equal(
        logits
    )
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert "quantization_config" not in vars(stock.config)
    assert_close(logits_of(stock), logits, **FLOAT32)


def test_the_trainer_needs_adapters(tmp_path):
    model = load(files_of(tmp_path, "llama", "Q4_K")[0])
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=1, bf16=True, learning_rate=0.01
    )
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.Trainer(model, arguments)
    model = adapted(peft.prepare_model_for_kbit_training(model))
    before, rows = results_of(model)[0], [{"input_ids": row, "labels": row} for row in IDS]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert results_of(model)[0] < before


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "qwen3_moe", "gpt2"])
def test_a_gguf_adapter_adds_to_the_files_own_tensors(tmp_path, model_type):
    packed, expanded = files_of(tmp_path, model_type, "Q4_K")
    model = adapted(load(packed), "all-linear", use_rslora=True)
    hf.save_gguf_adapter(model, tmp_path / "adapter.gguf")
    merged = write_gguf(tmp_path / "merged.gguf", model.merge_and_unload().cpu())
    before, adapter, after = (
        {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(path).tensors}
        for path in (expanded, tmp_path / "adapter.gguf", merged)
    )
    for name in (each.removesuffix(".lora_a") for each in adapter if each.endswith("_a")):
        before[name] += adapter[f"{name}.lora_b"] @ adapter[f"{name}.lora_a"]
    assert len(adapter) >= 16
    assert_close({name: after[name] for name in before}, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["q_proj", "embed_tokens"]}, "lora_embedding_A"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
        ({"lora_bias": True}, "lora_B.bias"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*lora_bias")
def test_what_a_gguf_adapter_cannot_hold_is_refused(tmp_path, options, message):
    model, path = load(files_of(tmp_path, "qwen3", "Q4_K")[0]), tmp_path / "adapter.gguf"
    path.write_text("earlier")
    with pytest.raises(TypeError, match="expected a PEFT model"):
        hf.save_gguf_adapter(model, path)
    with pytest.raises(ValueError, match=f"and not .*{message}"):
        hf.save_gguf_adapter(adapted(model, **options), path)
    assert path.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 3


def test_a_model_with_a_merged_adapter_is_no_longer_the_files(tmp_path):
    merged = adapted(load(files_of(tmp_path, "qwen3", "Q4_K")[1])).merge_and_unload()
    with pytest.raises(TypeError, match="with nothing merged"):
        hf.save_gguf_adapter(adapted(merged), tmp_path / "adapter.gguf")


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("qwen3_moe", {"targets": ["q_proj", "down_proj"]}, "down_proj is packed"),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj"]}, "gate_up_proj is packed"),
        ("llama", {"modules_to_save": ["embed_tokens"]}, "cannot be trained"),
        ("llama", {"trainable_token_indices": [1]}, "this embedding is packed"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_training_a_packed_weight_is_refused(tmp_path, model_type, options, message):
    model = load(files_of(tmp_path, model_type, "Q4_K")[0])
    with pytest.raises((ValueError, RuntimeError), match=message):
        adapted(model, **options)
