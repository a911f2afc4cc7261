"""Measures the memory for loading a model of Llama-3-8B's shape in 4 bits, and for LoRA on it."""

import argparse
import importlib
import json
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

import gpuops.hf
from benchmarks.device import models
from benchmarks.device.timing import Timer
from benchmarks.harness import assert_near, on_software, resident_set_bytes

WORKLOAD = models.Workload(
    models.llama(4096, 14336, 32, 32, 8, 128256), torch.bfloat16, 1, 1024, 16
)
CHECKED_LAYER = "model.layers.1.mlp.down_proj"


def write_checkpoint(folder: Path, workload: models.Workload) -> None:
    """A file for each tensor, so that writing holds only one."""
    workload.config.tie_word_embeddings = False
    workload.config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(workload.config).state_dict()
    for name, like in shapes.items():
        tensor = torch.empty(like.shape, dtype=workload.dtype)
        models.fill([(name, tensor)])
        save_file({name: tensor}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def with_peak_private_bytes(work: Callable[[], Any]) -> tuple[Any, int]:
    """Sampled, since Linux keeps a peak only of the total, which counts mapped files."""
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(resident_set_bytes("RssAnon"))

    threading.Thread(target=sample, daemon=True).start()
    try:
        return work(), max(samples)
    finally:
        done.set()


def load(folder: Path, workload: models.Workload) -> Any:
    model, peak = with_peak_private_bytes(
        lambda: transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=workload.dtype,
            quantization_config=gpuops.hf.QuantizationConfig(bits=4),
            device_map="vulkan",
        )
    )
    [stored] = load_file(folder / f"{CHECKED_LAYER}.weight.safetensors").values()
    assert_near(model.get_submodule(CHECKED_LAYER).dequantize().cpu(), stored.double(), 0.1)
    print(f"loading: {peak / 2**30:.2f} GiB of private host memory")
    return model


def train(model: Any, workload: models.Workload) -> None:
    gpuops.hf.optimize(model).gradient_checkpointing_enable()
    model = models.with_lora(model, workload.lora_rank, workload.lora_targets).train()
    step = models.training_step(model, models.random_tokens(workload, "vulkan"))
    timer, losses = Timer("vulkan"), []
    seconds = [timer.seconds(lambda: losses.append(step().item())) for _ in range(4)]
    assert losses[-1] < losses[0], f"the loss does not fall: {losses}"
    reserved = timer.module.max_memory_reserved() / 2**30
    print(f"a step: {seconds[-1]:.3f} s; {reserved:.2f} GiB reserved at most")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device.qlora", description=__doc__)
    parser.add_argument("--scratch", help="a folder with 16 GB free on a disk, for the checkpoint")
    scratch = parser.parse_args().scratch
    importlib.import_module("gpuops.device")
    workload = models.shrunk(WORKLOAD) if on_software() else WORKLOAD
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_checkpoint(Path(folder), workload)
        train(load(Path(folder), workload), workload)


if __name__ == "__main__":
    main()
