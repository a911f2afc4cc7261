"""Measures on a pretrained model what scaled bfloat16 and quantized inputs cost in quality."""

import argparse
import importlib
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

import gpuops.hf
from benchmarks import perplexity
from benchmarks.device import models
from benchmarks.device.gguf_files import Kind, write_gguf
from gpuops import _C

MODEL = "HuggingFaceTB/SmolLM2-135M"


def windows_of(count: int, tokens: int) -> torch.Tensor:
    return perplexity.token_windows(MODEL, perplexity.python_prose(), count, tokens)


def use_matrices(allowed: bool) -> None:
    for name in "matmul.extensions", "attention.extensions":
        _C.set_tuning(name, 2 * allowed)


def loss_curves() -> None:
    """The portable kernels sum exact products in float32, as bfloat16 matrices do."""
    batches = windows_of(4, 64).to("vulkan")
    for title, allowed in ("matrices", True), ("portable", False):
        use_matrices(allowed)
        model = models.with_lora(gpuops.hf.load(MODEL, dtype=torch.bfloat16), 16).train()
        step = models.training_step(model, batches, 1e-3)
        losses = [step(batches[i % len(batches), None]).item() for i in range(12)]
        print(title, *(f"{loss:.3f}" for loss in losses), flush=True)


@torch.no_grad()
def divergences() -> None:
    exact: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    windows = windows_of(2, 256)
    expected = exact(windows).logits.log_softmax(-1)
    use_matrices(False)
    for kind in Kind.Q4_0, Kind.Q8_0:

        def encode(name: str, values: torch.Tensor, kind: Kind = kind) -> tuple[Any, Kind]:
            return gguf.quantize(values.numpy(), kind), kind

        with tempfile.TemporaryDirectory() as folder:
            model = gpuops.hf.load(write_gguf(Path(folder, "model.gguf"), exact, encode))
        for title, dots in ("float inputs", 0), ("quantized inputs", 1):
            _C.set_tuning("matmul.dots", dots)
            found = model(windows.to("vulkan")).logits.cpu().float().log_softmax(-1)
            divergence = (expected.exp() * (expected - found)).sum(-1).mean()
            print(f"{kind.name}, {title}: KL {divergence:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.device.narrow_arithmetic", description=__doc__
    )
    parser.add_argument("measure", choices=["training", "inference"])
    measure = parser.parse_args().measure
    importlib.import_module("gpuops.device")
    loss_curves() if measure == "training" else divergences()


if __name__ == "__main__":
    main()
