"""The stock Trainer, pipelines, PEFT and safetensors with the device."""

from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from compiled import count_generated, kernel_names
from hf_models import number_tokenizer
from placement import call_in_new_process
from tiny_models import VOCABULARY, batch, tiny

import gpuops.device  # for the function that runs in a new process
from gpuops import hf
from gpuops.device._adapters import warn_of_old_accelerate

ROWS = [{"input_ids": row, "labels": row} for row in batch("cpu", padded=False)["input_ids"]] * 4


def trainer_for(model, folder, **options):
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(str(folder), **settings | quiet | options)
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:2])


def losses_of(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_the_trainer_chooses_the_device_and_follows_the_cpus_losses(tmp_path, precision):
    hf.use_vulkan()
    on_device = trainer_for(tiny("llama"), tmp_path, **({precision: True} if precision else {}))
    losses = losses_of(on_device)
    assert on_device.model.device.type == "vulkan"
    on_cpu = trainer_for(tiny("llama"), tmp_path, use_cpu=True)
    assert losses == pytest.approx(losses_of(on_cpu), rel=1e-2 if precision else 1e-4)
    assert on_cpu.model.device.type == "cpu"


def test_the_trainer_compiles_a_stock_model(tmp_path, compiler):
    hf.use_vulkan()
    with kernel_names() as names:
        losses = losses_of(trainer_for(tiny("llama"), tmp_path, torch_compile=True))
    expected = losses_of(trainer_for(tiny("llama"), tmp_path, use_cpu=True))
    assert losses == pytest.approx(expected, rel=1e-4) and count_generated(names)


def test_a_resumed_run_with_dropout_ends_like_an_unbroken_one(tmp_path):
    hf.use_vulkan()
    unbroken = trainer_for(tiny("gpt2"), tmp_path, save_steps=2)
    unbroken.train()
    resumed = trainer_for(tiny("gpt2"), tmp_path)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )


def test_the_trainers_own_fsdp_is_refused(tmp_path):
    hf.use_vulkan()
    with pytest.raises(ValueError, match="runs DDP on the vulkan device, not fsdp"):
        trainer_for(tiny("llama"), tmp_path, fsdp=True)


@pytest.mark.parametrize(("device", "expected"), [(None, "vulkan"), (0, "vulkan"), ("cpu", "cpu")])
def test_a_pipeline_chooses_the_device(device, expected):
    hf.use_vulkan()
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    model = tiny("llama")
    tokens = model.generate(torch.tensor([[7]]), max_new_tokens=3)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    [result] = pipe("7", max_new_tokens=3, do_sample=False, return_tensors=True)
    assert model.device.type == expected and result["generated_token_ids"] == tokens[0].tolist()


def train_adapters_and_load_the_best(folder):
    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules="all-linear"))
    best = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "load_best_model_at_end": True,
    }
    trainer = trainer_for(model, folder, label_names=["labels"], **best)
    trainer.train()
    loaded = peft.PeftModel.from_pretrained(tiny("llama"), trainer.state.best_model_checkpoint)
    assert loaded.device.type == "cpu"
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), check_device=False)


def use_a_model_that_is_on_the_device(folder):
    expected = losses_of(trainer_for(tiny("llama"), folder))
    for _ in range(2):
        model = tiny("llama").to("vulkan")
        assert losses_of(trainer_for(model, folder)) == pytest.approx(expected, rel=1e-4)
        pipe = transformers.pipeline("text-generation", model, tokenizer=number_tokenizer())
        pipe("07", max_new_tokens=2, return_tensors=True)
        assert model.device.type == "vulkan"
    assert trainer_for(tiny("llama"), folder).model.device.type == "cpu"
    assert trainer_for(model, folder, use_cpu=True).model.device.type == "cpu"


def test_a_model_on_the_device_stays_there_after_the_import_alone(tmp_path):
    call_in_new_process(
        use_a_model_that_is_on_the_device,
        str(tmp_path),
        ACCELERATE_TORCH_DEVICE=None,
        CUDA_VISIBLE_DEVICES="",
    )


def test_torch_compile_changes_no_loss(tmp_path):
    hf.use_vulkan()
    expected = losses_of(trainer_for(tiny("llama"), tmp_path))
    compiled = trainer_for(hf.optimize(tiny("llama")), tmp_path, torch_compile=True)
    assert losses_of(compiled) == pytest.approx(expected, rel=1e-4)


def test_adapters_and_the_best_checkpoint_load_after_the_import_alone(tmp_path):
    call_in_new_process(
        train_adapters_and_load_the_best,
        str(tmp_path),
        ACCELERATE_TORCH_DEVICE=None,
        CUDA_VISIBLE_DEVICES="",
    )


@pytest.mark.parametrize("device_map", [None, "vulkan"])
def test_a_loaded_model_changes_mode_and_is_optimized(device_map, tmp_path):
    """Newer transformers loads with the `kernels` package's layers, where that is installed."""
    tiny("llama").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    hf.optimize(model.to("vulkan")).train().eval()
    with gpuops.profile() as profile:
        model(**batch("vulkan"))
    assert {kernel.name for kernel in profile.kernels} >= {"rms_norm", "rope", "gated_activation"}


def test_an_accelerate_that_does_not_know_the_device_gets_a_warning():
    with pytest.warns(UserWarning, match="Install accelerate 1.16"):
        warn_of_old_accelerate(SimpleNamespace(__version__="1.9.0"))


def test_safetensors_saves_from_the_device_and_loads_onto_it(tmp_path):
    path, tensors = tmp_path / "x.safetensors", {"x": torch.randn(4, 3, device="vulkan")}
    safetensors.torch.save_file(tensors, path)
    torch.testing.assert_close(safetensors.torch.load_file(path, device="vulkan"), tensors)
    with safetensors.safe_open(path, "pt", device="vulkan:0") as file:
        assert torch.equal(file.get_slice("x")[1:], tensors["x"][1:])
