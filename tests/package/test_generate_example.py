import re
import subprocess
import sys

import generate
import pytest
import torch
import transformers
from corpus import python_prose
from hf_models import exact_copy, tiny_model

import gpuops

pytestmark = pytest.mark.filterwarnings("error:`past_key_values`")
PROMPT = "The name of a class"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, and the model's float64 continuation of the prompt."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([python_prose()[:5000]], 300)
    model = tiny_model(vocab_size=len(tokenizer), eos_token_id=None)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    tokens = exact_copy(model).generate(**inputs, max_new_tokens=8)[0, -8:]
    return str(folder), tokenizer.decode(tokens, skip_special_tokens=True)


def test_it_streams_the_models_text_and_reports(saved, capsys, device):
    folder, expected = saved
    generate.main([PROMPT, "--model", folder, "--tokens", "8", "--device", device])
    printed = capsys.readouterr().out
    assert f"\n\n{expected}\n\nPrompt: " in printed
    assert float(re.search(r"Output: 8 tokens, ([\d.]+) a second", printed)[1]) > 0
    assert re.search(r"Memory: weights [\d.]+ MiB, cache [\d.]+ MiB", printed)


def test_it_chats_on_the_device(saved):
    folder, expected = saved
    command = [sys.executable, generate.__file__, PROMPT, "--model", folder, "--tokens=8", "--chat"]
    result = subprocess.run(command, input="and then\n\n", capture_output=True, text=True)
    assert result.returncode == 0 and "not replayed" not in result.stderr, result.stderr
    assert "vulkan tensors" in result.stdout and f"\n\n{expected}\n\n> " in result.stdout
    assert result.stdout.count("\n> ") >= 2 and "Output: 8 tokens" in result.stdout


def test_the_int8_options(saved, capsys, monkeypatch, device):
    reported = []
    monkeypatch.setattr(generate, "report_memory", lambda *arguments: reported.extend(arguments))
    options = f"--int8 --int8-cache --tokens 2 --temperature 0.7 --device {device}".split()
    generate.main([PROMPT, "--model", saved[0], *options])
    model, cache = reported
    assert model.lm_head.weight.dtype == cache.layers[0].store.k_cache.dtype == torch.int8
    assert cache.get_seq_length() > 1 and "Output: 2 tokens" in capsys.readouterr().out


def test_the_int4_option_keeps_the_head_in_8_bits(saved, monkeypatch):
    reported = []
    monkeypatch.setattr(generate, "report_memory", lambda *arguments: reported.extend(arguments))
    generate.main([PROMPT, "--model", saved[0], "--int4", "--tokens", "2", "--device", "cpu"])
    model, _ = reported
    assert isinstance(model.lm_head, gpuops.nn.Int8Linear)
    assert isinstance(model.model.layers[0].mlp.up_proj, gpuops.nn.Int4Linear)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([""], "prompt is empty"),
        (["--tokens", "0"], "1 or more"),
        (["--tokens", "2048"], "of 2048"),
    ],
)
def test_mistakes_are_explained(saved, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        generate.main(["--model", saved[0], "--device", "cpu", *options])
    assert message in capsys.readouterr().err
