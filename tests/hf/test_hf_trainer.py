import contextlib
import copy

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from hf_models import (
    FLOAT32,
    make_batch,
    tiny_model,
)
from torch.testing import assert_close

import gpuops
from gpuops.hf import dequantize, patch_loss, quantize

pytestmark = pytest.mark.filterwarnings("error:patch_loss")
WITHHELD = "patch_loss: the model got no labels.*have no effect"


@pytest.fixture
def make_trainer(tmp_path, device):
    batches = [make_batch() for _ in range(4)]
    rows = [
        {name: values[row] for name, values in batch.items()} | {"unused": "column"}
        for batch in batches
        for row in range(3)
    ]

    def make(model, compute_metrics=None, compute_loss_func=None, **settings):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=device == "cpu",
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        return transformers.Trainer(
            model,
            arguments,
            train_dataset=rows,
            eval_dataset=rows,
            compute_metrics=compute_metrics,
            compute_loss_func=compute_loss_func,
        )

    yield make
    AcceleratorState._reset_state(reset_partial_state=True)  # it remembers the device and dtype


@pytest.mark.parametrize(("family", "smoothing"), [("gpt2", 0), ("llama", 0), ("llama", 0.1)])
def test_trainer(make_trainer, monkeypatch, family, smoothing):
    def metrics(result):
        return {"spread": result.predictions.std().item()}

    def run(model):
        trainer = make_trainer(model, metrics, label_smoothing_factor=smoothing)
        loss, evaluation = trainer.train().training_loss, trainer.evaluate()
        return loss, evaluation["eval_loss"], evaluation["eval_spread"], model.state_dict()

    def counted(*args, **kwargs):
        calls.append(kwargs["normalizer"])
        return linear_cross_entropy(*args, **kwargs)

    calls, linear_cross_entropy = [], gpuops.linear_cross_entropy
    monkeypatch.setattr(gpuops, "linear_cross_entropy", counted)
    model = tiny_model(family)
    with pytest.warns(match=WITHHELD) if smoothing else contextlib.nullcontext():
        patched = run(patch_loss(copy.deepcopy(model)))
    assert_close(patched, run(model), **FLOAT32)
    # With its own label smoothing, the Trainer keeps the labels from the model.
    assert len(calls) == (0 if smoothing else 6)


def test_a_trainers_own_loss_function_gets_a_warning(make_trainer):
    def loss(outputs, labels, num_items_in_batch):
        return outputs.logits.mean()

    with pytest.warns(match=WITHHELD):
        make_trainer(patch_loss(tiny_model()), compute_loss_func=loss).train()


def test_the_patch_outlives_mixed_precision_training(make_trainer, device):
    model = tiny_model()
    expected = make_trainer(copy.deepcopy(model), bf16=True).train().training_loss
    loss = make_trainer(patch_loss(model), bf16=True).train().training_loss
    assert loss == pytest.approx(expected, rel=torch.finfo(torch.bfloat16).eps)
    unwrapped = Accelerator(cpu=device == "cpu").unwrap_model(model, keep_fp32_wrapper=False)
    assert unwrapped(**make_batch(device)).logits is None


def test_evaluation_without_metrics_makes_no_logits(make_trainer):
    model, seen = tiny_model(), []
    expected = make_trainer(copy.deepcopy(model)).evaluate()["eval_loss"]
    patch_loss(model).register_forward_hook(lambda *call: seen.append(call[-1].logits))
    trainer = make_trainer(model)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert seen == [None] * 2
    assert trainer.predict(trainer.eval_dataset).predictions.shape[:2] == (12, 7)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_model_trains_only_with_adapters(make_trainer, bits):
    model = quantize(tiny_model(), bits=bits)
    with pytest.raises(ValueError, match="cannot perform fine-tuning on purely quantized models"):
        make_trainer(model)
    make_trainer(dequantize(copy.deepcopy(model)))
    peft.prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing and not hasattr(model, "is_loaded_in_8bit")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    make_trainer(model).train()
    assert all(each.any() for name, each in model.named_parameters() if "lora_B" in name)
