"""Others' tools, unchanged, with the device as the default, against themselves on the CPU."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from commands import autoloading, saved
from hf_models import VOCABULARY, tiny_model

lm_eval = pytest.importorskip("lm_eval", reason="scripts/test-transformers installs it")
sentence_transformers = pytest.importorskip("sentence_transformers")
TEXTS = ["4 9 5 7", "8 3", "6 6 10 4 9 3 5", "7 5 8"]


@pytest.fixture(autouse=True)
def the_default(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "vulkan")


def answers_of_lm_eval(folder, **options):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(folder, batch_size=2, **options)
    scored = [Instance("loglikelihood", {}, (text, " 5 6"), 0) for text in TEXTS]
    limits = {"until": ["never"], "max_gen_toks": 4}
    continued = [Instance("generate_until", {}, (text, limits), 0) for text in TEXTS]
    scores = [score for score, _ in model.loglikelihood(scored)]
    return model.model.device.type, scores, model.generate_until(continued)


@pytest.mark.parametrize(
    ("options", "is_default", "expected"),
    [
        ({}, True, "vulkan"),
        ({"device": "cuda:0"}, True, "vulkan"),  # its command line's default
        ({"device": "vulkan"}, False, "vulkan"),
        ({"device": "cuda:0"}, False, "cuda" if torch.cuda.is_available() else "cpu"),
    ],
)
def test_lm_eval_scores_and_generates(options, is_default, expected, tmp_path, monkeypatch):
    folder = saved(tiny_model(), tmp_path)
    on_cpu = answers_of_lm_eval(folder, device="cpu")
    if not is_default:
        monkeypatch.delenv("ACCELERATE_TORCH_DEVICE")
    device, scores, texts = answers_of_lm_eval(folder, **options)
    assert (on_cpu[0], device) == ("cpu", expected)
    assert scores == pytest.approx(on_cpu[1], rel=1e-5) and texts == on_cpu[2] and all(texts)


@pytest.fixture
def encoder(tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **shape)
    return saved(transformers.BertModel(config), tmp_path)


def test_sentence_transformers_encodes(encoder):
    on_cpu = sentence_transformers.SentenceTransformer(encoder, device="cpu")
    for _ in range(2):
        model = sentence_transformers.SentenceTransformer(encoder)
        assert (on_cpu.device.type, model.device.type) == ("cpu", "vulkan")
        torch.testing.assert_close(model.encode(TEXTS), on_cpu.encode(TEXTS))


def test_sentence_transformers_trains_where_it_is_asked_to(encoder, tmp_path, monkeypatch):
    """Its trainer makes a second set of arguments, which must not move the first."""
    import datasets
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def train(device, use_cpu=False):
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = sentence_transformers.SentenceTransformer(
            encoder, device=device, config_kwargs=no_dropout
        )
        arguments = sentence_transformers.SentenceTransformerTrainingArguments(
            tmp_path, max_steps=2, learning_rate=1e-2, use_cpu=use_cpu, save_strategy="no"
        )
        pairs = datasets.Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})
        trainer = sentence_transformers.SentenceTransformerTrainer(
            model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)
        )
        return trainer.train().training_loss, model.device.type

    loss, device = train("cpu", use_cpu=True)
    assert device == "cpu"
    assert train(None) == (pytest.approx(loss, rel=1e-4), "vulkan")
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE")
    assert train("vulkan") == (pytest.approx(loss, rel=1e-4), "vulkan")


def test_trls_command_trains(tmp_path):
    import datasets
    import trl

    folder, rows = saved(tiny_model(), tmp_path / "model"), [{"text": text} for text in TEXTS]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1, "bf16": False}
    settings |= {"per_device_train_batch_size": 2, "report_to": "none"}
    paths = {
        "model_name_or_path": folder,
        "dataset_name": tmp_path / "data",
        "output_dir": tmp_path,
    }
    flags = [f"--{name}={value}" for name, value in (settings | paths).items()]
    command = [sys.executable, "-c", "from trl.cli import main; main()", "sft", *flags]
    environment = autoloading() | {"HF_HOME": str(tmp_path / "cache")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "checkpoint-3/rng_state_vulkan_0.pth").exists()

    config = trl.SFTConfig(str(tmp_path / "cpu"), use_cpu=True, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    on_cpu = trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows))
    on_cpu.train()
    found = json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["log_history"]
    expected = [entry["loss"] for entry in on_cpu.state.log_history[:3]]
    assert [entry["loss"] for entry in found] == pytest.approx(expected, rel=1e-4)
