"""TRL's trainers on the device, against TRL's own code on the CPU."""

import copy
import gc
import importlib
import types
import weakref

import every_model
import peft
import pytest
import tokenizers
import torch
import transformers
from hf_models import VOCABULARY, tiny_model

import gpuops
from gpuops import hf
from gpuops.hf._fused_loss import trl as adapter

trl = pytest.importorskip("trl", reason="scripts/test-transformers installs it")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("error:(use_vulkan|patch_loss|optimize):UserWarning")


@pytest.fixture(autouse=True)
def on_vulkan():
    hf.use_vulkan()


def make_tokenizer():
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "3")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="0", bos_token="1", eos_token="2"
    )


def text(seed):
    return "".join(f" {(seed * 7 + n * n) % 7 + 3}" for n in range(3 + seed % 4))


class Scripted(transformers.LogitsProcessor):
    """The two devices' random numbers differ, so each sequence takes another of the best tokens."""

    def __call__(self, input_ids, scores):
        best = scores.topk(len(scores)).indices.diagonal()[:, None]
        return torch.full_like(scores, -torch.inf).scatter(1, best, 0.0)


def reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


KINDS = {
    "SFT": ({"prompt": 0, "completion": 1}, {}, {}),
    "DPO": ({"prompt": 0, "chosen": 1, "rejected": 2}, {}, {}),
    "GRPO": (
        {"prompt": 0},
        {"num_generations": 4, "max_completion_length": 5, "temperature": 0.7, "beta": 0.1},
        {"reward_funcs": reward},
    ),
}


def history(kind, model, folder, **options):
    columns, settings, arguments = KINDS[kind]
    rows = [{name: text(row + shift) for name, shift in columns.items()} for row in range(8)]
    quiet = {"report_to": [], "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    steps = {"max_steps": 3, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.3}
    config = getattr(trl, f"{kind}Config")(
        folder, **quiet | steps | settings | {"bf16": False} | options
    )
    torch.manual_seed(1)
    lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=make_tokenizer(),
        peft_config=lora,
        **arguments,
    )
    trainer.train()
    assert trainer.model.device.type == ("cpu" if config.use_cpu else "vulkan")
    logged = trainer.state.log_history[:-1]
    return [
        {key: value for key, value in row.items() if "time" not in key and "second" not in key}
        for row in logged
    ]


@pytest.fixture
def scripted_sampling(monkeypatch):
    stock = transformers.GenerationMixin._get_logits_processor

    def with_script(*args, **kwargs):
        return transformers.LogitsProcessorList([*stock(*args, **kwargs), Scripted()])

    monkeypatch.setattr(transformers.GenerationMixin, "_get_logits_processor", with_script)


def assert_same_history(found, expected, tolerance=1e-3):
    assert len(found) == 3
    for row, wanted in zip(found, expected, strict=True):
        assert row == pytest.approx(wanted, rel=tolerance, abs=tolerance / 10)


@pytest.mark.parametrize(
    ("kind", "family", "quantization"),
    [
        *((kind, "llama", each) for kind in KINDS for each in (None, {"bits": 4})),
        ("SFT", "llama", {"bits": 8}),
        ("SFT", "llama", {"bits": 4, "skip": ()}),
        ("SFT", "llama", {"bits": 8, "skip": ()}),
        ("GRPO", "gemma3_text", None),
    ],
)
def test_a_trainer_logs_what_it_does_on_the_cpu(
    tmp_path, scripted_sampling, kind, family, quantization
):
    model = tiny_model(family, **({"final_logit_softcapping": 2.0} if family != "llama" else {}))
    on_cpu = copy.deepcopy(hf.quantize(model, **quantization) if quantization else model)
    is_int8 = quantization and quantization["bits"] == 8
    if quantization and not is_int8:
        hf.dequantize(on_cpu)
    expected = history(kind, on_cpu, tmp_path, use_cpu=True)
    with gpuops.profile() as profile:
        found = history(kind, hf.optimize(model), tmp_path)
    assert "token_scores" in {kernel.name for kernel in profile.kernels}
    assert_same_history(found, expected)


def test_trls_default_of_bfloat16_autocast(tmp_path):
    model = hf.quantize(tiny_model(), bits=4)
    expected = history("SFT", copy.deepcopy(model), tmp_path, use_cpu=True)
    found = history("SFT", model, tmp_path, bf16=True)
    assert [row["loss"] for row in found] == pytest.approx([row["loss"] for row in expected], 1e-2)
    assert len(history("GRPO", hf.optimize(tiny_model()), tmp_path, bf16=True)) == 3


def test_a_model_that_has_trained_and_generated_is_freed(tmp_path):
    model = hf.optimize(tiny_model())
    history("SFT", model, tmp_path)
    model.eval().generate(torch.tensor([[5, 6]], device="vulkan"), max_new_tokens=3)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_padded_head_is_scored_up_to_its_vocabulary():
    hidden, weight, targets = torch.randn(3, 8), torch.randn(9, 8), torch.arange(3)
    rest = None, targets.to("vulkan"), 1.0, 4, None, 1.0, ("log_probs",), None, None, 7
    found = adapter.fused_scores(hidden.to("vulkan"), weight.to("vulkan"), *rest)[0]
    torch.testing.assert_close(found.cpu(), (hidden @ weight[:7].t()).log_softmax(1).diagonal())


def test_loss_options_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="have no effect"):
        history("SFT", hf.optimize(tiny_model(), z_loss=0.1), tmp_path)


def scores_from(function, **given):
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, 8).to("vulkan"), torch.randn(9, 8).to("vulkan")
    targets = torch.arange(3, device="vulkan")
    outputs, ids = ("log_probs",), (given.get("support_ids"), given.get("score_ids"))
    return function.apply(hidden, weight, None, targets, 1.0, 4, None, 1.0, outputs, *ids)


def own_function():
    return importlib.import_module("trl.kernels").ChunkedLogProbFunction


@pytest.mark.parametrize("name", ["support_ids", "score_ids"])
def test_lists_of_tokens_keep_trls_code(name):
    ids = {name: torch.tensor([[0, 1, 2, -1]] * 3, device="vulkan")}
    found = scores_from(adapter.FusedScores(own_function()), **ids)
    torch.testing.assert_close(found, scores_from(own_function(), **ids), rtol=0, atol=0)


@pytest.mark.parametrize("change", ["has other parameters", "gives other results"])
def test_a_trl_that_has_changed_gets_a_warning_and_its_own_code(change):
    class Changed(own_function()):
        @staticmethod
        def forward(ctx, hidden, *rest):
            return own_function().forward(ctx, 2 * hidden, *rest)

    if change == "gives other results":
        Changed.forward.__wrapped__ = own_function().forward
    with pytest.warns(UserWarning, match=f"{change}.*TRL's own code"):
        found = scores_from(adapter.FusedScores(Changed))
    torch.testing.assert_close(found, scores_from(Changed), rtol=0, atol=0)


def test_a_trl_without_the_function_gets_a_warning():
    with pytest.warns(UserWarning, match="does not exist"):
        adapter.warn_unless_adapted(types.SimpleNamespace())


def test_torch_compile_changes_no_loss(tmp_path):
    adapter.is_as_known.cache_clear()
    model = tiny_model()
    expected = history("SFT", copy.deepcopy(model), tmp_path, use_cpu=True)
    assert_same_history(history("SFT", hf.optimize(model), tmp_path, torch_compile=True), expected)


def test_torch_compile_with_a_quantized_head_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="Keep 'lm_head' in skip"):
        history("SFT", hf.quantize(tiny_model(), skip=()), tmp_path, torch_compile=True)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gpt_oss"])
def test_a_current_model_is_fine_tuned_and_then_generates(tmp_path, model_type, captures):
    model, prompt = every_model.tiny_model(model_type), torch.arange(3, 13).view(2, 5)
    on_cpu = copy.deepcopy(model)
    expected = history("SFT", on_cpu, tmp_path, use_cpu=True)
    assert_same_history(history("SFT", hf.optimize(model), tmp_path), expected)
    options = {"max_new_tokens": 12, "do_sample": False, "use_cache": True}
    tokens = model.eval().generate(prompt.to("vulkan"), **options)
    assert torch.equal(tokens.cpu(), on_cpu.eval().generate(prompt, **options))
    assert len(captures) == 1
