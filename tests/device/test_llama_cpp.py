"""GGUF files and adapters, with llama.cpp itself as the judge."""

import math
import os
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from gguf_models import MODELS, byte_tokenizer, small_model
from loading import load

from benchmarks.device.gguf_files import write_gguf

pytest.importorskip("trl", reason="scripts/test-transformers installs it, and llama.cpp")
import qlora


def llama(program, *arguments):
    command = [Path(os.environ["LLAMA_CPP"], f"llama-{program}"), *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("model_type", MODELS)
def test_a_file_means_what_it_does_to_llama_cpp(tmp_path, model_type):
    text, tokenizer = "the quick brown fox jumps over the lazy dog", byte_tokenizer()
    path = write_gguf(tmp_path / "m.gguf", small_model(model_type), tokenizer=tokenizer)
    llama(
        "debug",
        "-m",
        path,
        "-p",
        text,
        "-c",
        "256",
        "-t",
        "1",
        "--save-logits",
        "--logits-output-dir",
        tmp_path,
    )
    expected = torch.from_numpy(numpy.fromfile(tmp_path / "llamacpp-m.bin", numpy.float32))
    found = load(path)(torch.tensor([tokenizer(text).input_ids], device="vulkan")).logits[0, -1]
    assert (found.cpu() - expected).norm() < 3e-3 * expected.norm()  # its cache is float16


@pytest.mark.timeout(1200)
def test_a_chat_model_goes_from_gguf_through_training_to_llama_cpp(tmp_path):
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "q4_k_m.gguf"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    write_gguf(
        tmp_path / "float.gguf",
        transformers.AutoModelForCausalLM.from_pretrained(name),
        tokenizer=tokenizer,
    )
    llama("quantize", tmp_path / "float.gguf", path, "Q4_K_M", "1")

    ids = torch.tensor([tokenizer(qlora.__doc__ + qlora.read_examples.__doc__).input_ids])
    expanded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    with torch.no_grad():
        loss = load(path)(ids.to("vulkan"), labels=ids.to("vulkan")).loss.item()
        assert math.exp(loss - expanded(ids, labels=ids).loss.item()) == pytest.approx(1, abs=0.005)

    qlora.main(
        ["--model", str(path), "--output", str(tmp_path / "out"), "--steps", "6", "--tokens", "1"]
    )
    prompt = tokenizer.apply_chat_template(
        qlora.turn("user", qlora.QUESTIONS[0]), add_generation_prompt=True, tokenize=False
    )
    (tmp_path / "prompt").write_text(prompt + "\n")  # it drops one
    ask = (
        "completion",
        "-m",
        path,
        "-f",
        tmp_path / "prompt",
        "-no-cnv",
        "-n",
        "12",
        "--temp",
        "0",
        "-t",
        "1",
        "-c",
        "256",
    )
    assert qlora.ANSWER not in llama(*ask)
    assert qlora.ANSWER in llama(*ask, "--lora", tmp_path / "out" / "adapter.gguf")
