"""Times llama.cpp with its own `llama-bench`, on random weights in the shape of a config."""

import functools
import json
import statistics
import subprocess
import tempfile
from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers

from benchmarks.device import models
from benchmarks.device.timing import Result

FORMATS = {"optimized": "F16", "optimized int8": "Q8_0", "optimized int4": "Q4_0"}


def write_model(path: Path, config: Any, format_name: str) -> None:
    import gguf  # only this peer needs it

    from benchmarks.device.gguf_files import Kind, write_gguf

    def encode(name: str, values: torch.Tensor) -> tuple[Any, Kind]:
        # gpuops keeps a head in 8 bits beside 4-bit layers.
        head = "token_embd.weight" if config.tie_word_embeddings else "output.weight"
        kind = Kind.Q8_0 if (name, format_name) == (head, "Q4_0") else getattr(Kind, format_name)
        # A few rows are repeated, since quantizing them all would take minutes.
        rows = numpy.random.default_rng(0).standard_normal((61, values.size(-1)), numpy.float32)
        repeats = numpy.arange(values.shape[:-1].numel()).reshape(values.shape[:-1]) % len(rows)
        return gguf.quantize(rows * 0.02, kind)[repeats], kind

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    write_gguf(path, model, encode)


@functools.cache
def quickest_seconds(program: Path, model: Path, prompt: int, count: int) -> float:
    """For each of `count` tokens, or with 0 for the prompt at its best batch size."""
    batches = ",".join(str(size) for size in (512, 1024, 2048, 4096) if size <= max(prompt, 512))
    work = f"-p 0 -n {count} -d {prompt}" if count else f"-p {prompt} -n 0 -b 4096 -ub {batches}"
    # Enough repeats that most come after the GPU has regained its clock.
    repeats = 5 if count else 60 if prompt <= 512 else 11
    options = f"-ngl 99 -fa 1 -r {repeats} -o json {work}".split()
    runs = json.loads(subprocess.check_output([program, "-m", model, *options]))
    return float(min(statistics.median(run["samples_ns"]) for run in runs)) / 1e9 / max(count, 1)


def measure(program: Path, titles: Collection[str], small: bool) -> dict[str, Result]:
    """The peers of those cases that have one, under their titles. It does not sample tokens."""
    size = models.shrunk if small else lambda workload: workload
    results = {}
    for (variant, format_name), model_name in product(FORMATS.items(), ("1B", "8B", "mixture")):
        works = {
            title: work
            for name, work in models.GENERATION.items()
            if name.endswith(model_name) and (title := f"{name} ({variant})") in titles
        }
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model.gguf")
            for title, (workload, count) in works.items():
                if not model.exists():
                    write_model(model, size(workload).config, format_name)
                seconds = quickest_seconds(program, model, size(workload).tokens, count)
                results[title] = Result(seconds, [], 0)
    return results
