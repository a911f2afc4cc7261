"""Measures GGUF files of popular shapes: their memory, and generation beside llama.cpp."""

import argparse
import copy
import gc
import importlib
import math
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

import gpuops.hf
from benchmarks.device import llama_cpp, models, qlora
from benchmarks.device.gguf_files import Kind, drawn_blocks, write_gguf
from benchmarks.device.timing import Timer
from benchmarks.harness import on_software

QWEN_30B = copy.deepcopy(models.MIXTURE)
QWEN_30B.num_hidden_layers = 48
# A config and its type. Heads are Q6_K, except beside MXFP4 experts, where all else is float.
FILES = {
    "memory 1B Q8_0": (models.LLAMA_1B, "Q8_0"),
    "memory 8B Q4_K": (models.LLAMA_8B, "Q4_K"),
    "memory 8B Q8_0": (models.LLAMA_8B, "Q8_0"),
    "memory gpt-oss-20b": (
        transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32),
        "MXFP4",
    ),
    "memory Qwen3-30B Q3_K": (QWEN_30B, "Q3_K"),
    "memory Qwen3-30B Q4_K": (QWEN_30B, "Q4_K"),
    "speed 1B": (models.LLAMA_1B, "Q4_K"),
    "speed 8B": (models.LLAMA_8B, "Q4_K"),
    "speed Q4_0 8B": (models.LLAMA_8B, "Q4_0"),
    "speed mixture": (models.MIXTURE, "Q4_K"),
}


def written(folder: Path, title: str, config: Any) -> Path:
    def encode(name: str, values: torch.Tensor) -> tuple[Any, Kind]:
        kind = getattr(Kind, FILES[title][1])
        if kind == Kind.MXFP4 and "_exps" not in name:
            rows = (0.02 * torch.randn(1021, values.size(1))).half()
            return rows[torch.arange(len(values)) % len(rows)].numpy(), Kind.F16
        kind = Kind.Q6_K if name == "output.weight" else kind
        kind = Kind.Q8_0 if values.size(-1) % 256 and kind != Kind.MXFP4 else kind
        return drawn_blocks(kind, list(values.shape)), kind

    path = folder / f"{title}.gguf"
    if not path.exists():
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        write_gguf(path, model, encode)
    return path


def time_generation(
    model: Any, workload: models.Workload, path: Path, program: Path | None
) -> None:
    timer = Timer("vulkan")
    for title, count in ("a token", 4 if on_software() else 256), ("the prompt", 0):
        result = models.generate(workload, timer, count, model)
        print(f"{title}: {result.seconds * 1e3:.2f} ms", flush=True)
        if program:
            peer = llama_cpp.quickest_seconds(program, path, workload.tokens, count)
            print(f"  llama.cpp {peer * 1e3:.2f} ms, speed {peer / result.seconds:.2f}", flush=True)
    found = models.checked_logits(model, workload)
    expected = models.checked_logits(gpuops.hf.dequantize(model), workload)
    error = math.dist(found, expected) / math.hypot(*expected)
    verdict = ", WRONG" if error > result.tolerance else ""
    print(f"its logits are {error:.1%} from the expanded model's{verdict}")


def measure(folder: Path, title: str, program: Path | None) -> None:
    is_training = title.startswith("memory")
    workload = models.Workload(
        FILES[title][0], torch.bfloat16, 1, 1024 if is_training else 512, 16, models.ATTENTION
    )
    workload = models.shrunk(workload) if on_software() else workload
    path = written(folder, title, workload.config)
    Timer("vulkan").module.reset_peak_memory_stats()
    model, private = qlora.with_peak_private_bytes(lambda: gpuops.hf.load(path))
    size, host = path.stat().st_size / 2**30, private / 2**30
    print(f"{title}: {size:.2f} GiB load in {host:.2f} GiB of private host memory", flush=True)
    if not is_training:
        return time_generation(model, workload, path, program)
    prompt = models.random_tokens(replace(workload, tokens=4 * workload.tokens), "vulkan")
    model.generate(prompt, min_new_tokens=8, max_new_tokens=8, pad_token_id=0)
    memory = Timer("vulkan").module
    print(f"generating: {memory.max_memory_reserved() / 2**30:.2f} GiB reserved at most")
    memory.empty_cache()
    memory.reset_peak_memory_stats()
    qlora.train(model, workload)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.device.downloads", description=__doc__
    )
    parser.add_argument("--only", default="", help="a regular expression for the files' titles")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the files, which take 72 GB together"
    )
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program, to time as a peer")
    arguments = parser.parse_args()
    importlib.import_module("gpuops.device")
    for title in filter(re.compile(arguments.only).search, FILES):
        with tempfile.TemporaryDirectory() as folder:
            measure(arguments.keep or Path(folder), title, arguments.llama_bench)
        gc.collect()
        Timer("vulkan").module.empty_cache()


if __name__ == "__main__":
    main()
