"""Fine-tunes a language model with and without gpuops.hf.optimize, and plots both runs."""

import argparse
import importlib
import multiprocessing
import re
import resource
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from corpus import python_prose, read_text
from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config

import gpuops
import gpuops.hf

DEFAULT_MODEL = "distilbert/distilgpt2"
WARM_UP_STEPS = 2
GIB = 2**30


@dataclass
class Run:
    name: str
    losses: list[float]
    step_seconds: list[float]
    torch_bytes: int  # torch's peak on a GPU, and the whole process's on the CPU
    vulkan_bytes: int
    kernels_on: str | None

    @property
    def step_ms(self) -> float:
        return 1000 * statistics.median(self.step_seconds[WARM_UP_STEPS:] or self.step_seconds)


def load_config(arguments: argparse.Namespace) -> Any:
    if arguments.random_weights and arguments.model == DEFAULT_MODEL:
        return GPT2Config(n_layer=6)  # distilgpt2 is GPT-2 with half the layers
    return AutoConfig.from_pretrained(arguments.model)


def load_model(arguments: argparse.Namespace) -> Any:
    if arguments.random_weights:
        return AutoModelForCausalLM.from_config(load_config(arguments), dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)


def number_words(text: str, vocabulary_size: int) -> list[int]:
    """Stands in for a tokenizer: words and marks by rank, with the rarest sharing the last."""
    words = re.findall(r"\w+|\S", text)
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    return [min(ranks[word], vocabulary_size - 1) for word in words]


def load_tokens(arguments: argparse.Namespace) -> list[int]:
    text = read_text(arguments.text, arguments.encoding) if arguments.text else python_prose()
    config = load_config(arguments)
    longest = getattr(config, "max_position_embeddings", arguments.context)
    if not 2 <= arguments.context <= longest:
        raise ValueError(f"--context must be from 2 to {longest} for this model")
    with torch.device("meta"):  # learn of a refusal now, not after the stock run
        gpuops.hf.patch_loss(AutoModelForCausalLM.from_config(config))
    if arguments.random_weights:
        tokens = number_words(text, config.vocab_size)
    else:
        tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
    if len(tokens) < arguments.context:
        raise ValueError(f"the text needs {arguments.context} tokens, and has {len(tokens)}")
    return tokens


def sample_batch(tokens: Tensor, batch: int, context: int) -> Tensor:
    starts = torch.randint(len(tokens) - context + 1, (batch, 1))
    return tokens[starts + torch.arange(context)]


def peak_torch_bytes(device: str) -> int:
    if device != "cpu":
        return torch.get_device_module(device).max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def train(arguments: argparse.Namespace, token_list: list[int], patched: bool) -> Run:
    if arguments.device == "vulkan":
        importlib.import_module("gpuops.device")
    torch.manual_seed(0)  # both runs draw the same weights, batches and dropout
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    model = load_model(arguments).to(device).train()
    if patched:
        gpuops.hf.optimize(model)  # the only difference between the runs

    name = "optimized" if patched else "stock"
    tokens = torch.tensor(token_list)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    losses, step_seconds = [], []
    for _ in tqdm(range(arguments.steps), desc=name, leave=False, disable=None):
        batch = sample_batch(tokens, arguments.batch, arguments.context).to(device)
        start = time.perf_counter()
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = model(batch, labels=batch, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())  # on a GPU, this also waits for the step
        step_seconds.append(time.perf_counter() - start)

    # On the device they are part of torch's.
    vulkan_bytes = gpuops.stats()["peak_bytes_allocated"] if patched and device != "vulkan" else 0
    kernels_on = gpuops.current_device().name if patched else None
    return Run(name, losses, step_seconds, peak_torch_bytes(device), vulkan_bytes, kernels_on)


def train_in_new_process(arguments: argparse.Namespace, tokens: list[int], patched: bool) -> Run:
    """So that neither run inherits the other's peak memory or warm caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, arguments, tokens, patched).result()


def report(runs: list[Run]) -> None:
    print(f"{'':<10} {'first loss':>10} {'last loss':>10} {'step ms':>10} ", end="")
    print(f"{'peak GiB':>9} {'Vulkan GiB':>11}")
    for run in runs:
        print(f"{run.name:<10} {run.losses[0]:>10.5f} {run.losses[-1]:>10.5f} ", end="")
        print(f"{run.step_ms:>10.1f} {run.torch_bytes / GIB:>9.2f} {run.vulkan_bytes / GIB:>11.2f}")
    gap = max(abs(a - b) for a, b in zip(*(run.losses for run in runs), strict=True))
    print(f"The losses differ by at most {gap:.1e}.")


def plot(runs: list[Run], title: str, device: str, path: Path) -> None:
    from matplotlib.figure import Figure  # here, so that the training processes do without it

    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(title)
    curves, times, memory = figure.subplots(1, 3, width_ratios=[3, 1, 1])
    names, colours = [run.name for run in runs], ["darkgray", "tab:blue"]
    for run, colour, width in zip(runs, colours, (4, 1.25), strict=True):
        steps = range(1, len(run.losses) + 1)
        curves.plot(steps, run.losses, color=colour, linewidth=width, label=run.name)
    curves.set(title="Training loss", xlabel="step", ylabel="nats per token")
    curves.locator_params("x", integer=True)
    curves.legend()

    times.bar_label(times.bar(names, [run.step_ms for run in runs], color=colours), fmt="%.1f")
    times.set(title="Median step time", ylabel="ms")
    times.margins(y=0.1)

    by_torch = [run.torch_bytes / GIB for run in runs]
    by_vulkan = [run.vulkan_bytes / GIB for run in runs]
    memory.bar(names, by_torch, color=colours)
    tops = memory.bar(names, by_vulkan, bottom=by_torch, color="lightblue", label="Vulkan buffers")
    totals = [a + b for a, b in zip(by_torch, by_vulkan, strict=True)]
    memory.bar_label(tops, [f"{total:.2f}" for total in totals])
    kind = "process" if device == "cpu" else "GPU"
    memory.set(title=f"Peak {kind} memory", ylabel="GiB", ylim=(0, 1.3 * max(totals)))
    memory.legend(loc="upper center")
    figure.savefig(path, dpi=120)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder (%(default)s)")
    add("--random-weights", action="store_true", help="take only the model's shape; no tokenizer")
    add("--text", type=Path, help="a text file (default: Python's own reference)")
    add("--encoding", help="the file's encoding (default: UTF-8)")
    add("--device", choices=["vulkan", "cpu", "cuda"], default="vulkan", help="torch's device")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="autocast")
    add("--steps", type=positive, default=30)
    add("--batch", type=positive, default=4, help="sequences in a step")
    add("--context", type=positive, default=128, help="tokens in a sequence")
    add("--learning-rate", type=float, default=1e-4)
    add("--output", type=Path, default=Path("finetune.png"), help="the plot (%(default)s)")
    return parser


def main(command_line: list[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_args(command_line)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --device vulkan runs on any GPU")
    if not arguments.output.parent.is_dir():
        parser.error(f"there is no folder {arguments.output.parent} for the plot")
    try:
        tokens = load_tokens(arguments)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(str(error))

    runs = [train_in_new_process(arguments, tokens, patched) for patched in (False, True)]
    title = (
        f"{arguments.model}{' (random weights)' if arguments.random_weights else ''}, "
        f"{arguments.batch} x {arguments.context} tokens a step, {arguments.dtype}\n"
        f"{arguments.device} tensors; kernels on {runs[1].kernels_on}"
    )
    print(title, end="\n\n")
    report(runs)
    plot(runs, title, arguments.device, arguments.output)
    print(f"Plotted in {arguments.output}")


if __name__ == "__main__":
    main()
