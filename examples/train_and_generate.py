"""Trains a small character-level GPT with gpuops' loss, then generates and quantizes with it."""

import argparse
import importlib
from pathlib import Path

import torch
import torch.nn.functional as F
from corpus import python_prose, read_text
from small_gpt import SmallGPT
from torch import Tensor
from tqdm import tqdm

import gpuops

CONTEXT = 64
BATCH = 16


def sample_batch(text: Tensor) -> tuple[Tensor, Tensor]:
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1))
    windows = text[(starts + torch.arange(CONTEXT + 1)).to(text.device)]
    return windows[:, :-1], windows[:, 1:]


def train(model: SmallGPT, text: Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    print(f"{'step':>6} {'gpuops loss':>12} {'F.cross_entropy':>16}")
    for step in tqdm(range(1, steps + 1), desc="training", leave=False):
        optimizer.param_groups[0]["lr"] = 5e-3 * min(step / 30, 1.05 - step / steps)
        inputs, targets = sample_batch(text)
        logits = model(inputs)
        report = step in (1, steps) or step % max(1, steps // 10) == 0
        if report:  # before gpuops replaces the logits with their gradient
            # On the CPU, since the device's F.cross_entropy is gpuops' own.
            expected = F.cross_entropy(logits.detach().cpu().flatten(0, 1), targets.cpu().flatten())

        loss = gpuops.fused_cross_entropy_(logits, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()  # waits, or the progress bar would run ahead of the device
        if report:
            tqdm.write(f"{step:>6} {value:>12.6f} {expected.item():>16.6f}")


@torch.no_grad()
def generate(model: SmallGPT, prompt: Tensor, length: int) -> Tensor:
    """The prompt and its continuation."""
    caches = model.new_caches()
    tokens = fresh = prompt[None]
    for _ in range(length):
        if caches[0].length + fresh.shape[1] > CONTEXT:  # full: start again from the latest half
            fresh = tokens[:, -CONTEXT // 2 :]
            for cache in caches:
                cache.reset()
        fresh = torch.multinomial((model(fresh, caches)[:, -1] / 0.6).softmax(-1), 1)
        tokens = torch.cat([tokens, fresh], 1)
    return tokens[0]


@torch.no_grad()
def report_drift(model: SmallGPT, quantized: SmallGPT, tokens: Tensor) -> None:
    """Compares a prompt and then single tokens, through the cache, with one plain torch call."""
    pieces = tokens[None].split([len(tokens) - 8, *[1] * 8], 1)

    def cached_logits(chosen: SmallGPT) -> Tensor:
        caches = chosen.new_caches()
        return torch.cat([chosen(piece, caches) for piece in pieces], 1)

    expected = model(tokens[None])
    drift = (cached_logits(model) - expected).abs().max()
    error = (cached_logits(quantized) - expected).norm() / expected.norm()
    print(f"Cached logits are within {drift:.1e} of no cache; int8 layers move them by {error:.2%}")


@torch.no_grad()
def report_quantization(model: SmallGPT, text: Tensor) -> None:
    activations = model.hidden(sample_batch(text)[0]).flatten(0, 1)
    packed = gpuops.quantize_pack_int8(activations)
    error = (gpuops.dequantize_int8(packed) - activations).norm() / activations.norm()
    size = sum(field.nbytes for field in packed[:4])
    print(f"Activations {tuple(activations.shape)} as int8: relative error {error:.2%}, ", end="")
    print(f"{size:,} bytes instead of {activations.nbytes:,} ({size / activations.nbytes:.0%})")


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own reference)")
    parser.add_argument("--encoding", help="the file's encoding (default: UTF-8)")
    parser.add_argument("--steps", type=int, help="(default: 1000, or 250 on a software driver)")
    parser.add_argument("--length", type=int, default=300, help="characters to generate")
    parser.add_argument(
        "--device", choices=["vulkan", "cpu", "cuda"], default="vulkan", help="torch's device"
    )
    arguments = parser.parse_args(command_line)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --device vulkan runs on any GPU")
    try:
        prose = read_text(arguments.text, arguments.encoding) if arguments.text else python_prose()
    except (OSError, ValueError, LookupError) as error:
        parser.error(str(error))
    if len(prose) <= CONTEXT:
        parser.error(f"the text needs more than {CONTEXT} characters, and has {len(prose)}")

    if arguments.device == "vulkan":
        importlib.import_module("gpuops.device")
    torch.manual_seed(0)
    alphabet = sorted(set(prose))
    numbers = {character: i for i, character in enumerate(alphabet)}
    text = torch.tensor([numbers[character] for character in prose], device=arguments.device)
    model = SmallGPT(len(alphabet), CONTEXT).to(arguments.device)
    gpu = gpuops.current_device()
    print(f"{len(prose):,} characters of {len(alphabet)} kinds; ", end="")
    print(f"{arguments.device} tensors; kernels on {gpu.name}\n")

    is_slow = arguments.device == "vulkan" and gpu.kind == "software"
    usual_steps = 250 if is_slow else 1000
    train(model, text, usual_steps if arguments.steps is None else arguments.steps)
    quantized = model.quantized()
    tokens = generate(quantized, text[:16], arguments.length)
    print("\nGenerated through KVCache and Int8Linear:\n")
    print("".join(alphabet[i] for i in tokens.tolist()), end="\n\n")
    report_drift(model, quantized, text[:CONTEXT])
    report_quantization(model, text)


if __name__ == "__main__":
    main()
