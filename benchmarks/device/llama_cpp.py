"""Times llama.cpp with its own `llama-bench`, on random weights in the shape of a Llama config."""

import functools
import json
import statistics
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy

from benchmarks.device import models
from benchmarks.device.timing import Result

FORMATS = {"optimized": "F16", "optimized int8": "Q8_0", "optimized int4": "Q4_0"}


def write_gguf(path: Path, config: Any, format_name: str) -> None:
    import gguf  # only this peer needs it

    width, inner = config.hidden_size, config.intermediate_size
    shared = config.num_key_value_heads * config.head_dim
    file, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[format_name]
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(width)
    file.add_feed_forward_length(inner)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_rope_dimension_count(config.head_dim)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)

    def add(name: str, *shape: int, kind: Any = kind) -> None:
        if len(shape) == 1:
            file.add_tensor(f"{name}.weight", numpy.ones(shape, numpy.float32))
            return
        # A few rows are repeated, since quantizing them all would take minutes.
        rows = numpy.random.default_rng(0).standard_normal((61, shape[1]), numpy.float32) * 0.02
        tiled = gguf.quantize(rows, kind)[numpy.arange(shape[0]) % len(rows)]
        file.add_tensor(f"{name}.weight", tiled, raw_dtype=kind)

    # It is the head too, which gpuops keeps in 8 bits beside 4-bit layers.
    head = gguf.GGMLQuantizationType.Q8_0 if format_name == "Q4_0" else kind
    add("token_embd", config.vocab_size, width, kind=head)
    add("output_norm", width)
    for layer in range(config.num_hidden_layers):
        for name, rows in {"q": width, "k": shared, "v": shared, "output": width}.items():
            add(f"blk.{layer}.attn_{name}", rows, width)
        for name, shape in {
            "gate": (inner, width),
            "up": (inner, width),
            "down": (width, inner),
        }.items():
            add(f"blk.{layer}.ffn_{name}", *shape)
        add(f"blk.{layer}.attn_norm", width)
        add(f"blk.{layer}.ffn_norm", width)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


@functools.cache
def quickest_seconds(program: Path, model: Path, prompt: int, count: int) -> float:
    """For each of `count` tokens, or with 0 for the prompt at its best batch size."""
    batches = ",".join(str(size) for size in (512, 1024, 2048, 4096) if size <= max(prompt, 512))
    work = f"-p 0 -n {count} -d {prompt}" if count else f"-p {prompt} -n 0 -b 4096 -ub {batches}"
    # Enough repeats that most come after the GPU has regained its clock.
    repeats = 60 if prompt <= 512 and not count else 11
    options = f"-ngl 99 -fa 1 -r {repeats} -o json {work}".split()
    runs = json.loads(subprocess.check_output([program, "-m", model, *options]))
    return float(min(statistics.median(run["samples_ns"]) for run in runs)) / 1e9 / max(count, 1)


def measure(program: Path, titles: Collection[str], small: bool) -> dict[str, Result]:
    """The peers of those cases that have one, under their titles. It does not sample tokens."""
    size = models.shrunk if small else lambda workload: workload
    results = {}
    for variant, format_name in FORMATS.items():
        works = {f"{name} ({variant})": work for name, work in models.GENERATION.items()}
        works = {title: work for title, work in works.items() if title in titles}
        if not works:
            continue
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model.gguf")
            write_gguf(model, size(models.DECODING).config, format_name)
            for title, (workload, count) in works.items():
                seconds = quickest_seconds(program, model, size(workload).tokens, count)
                results[title] = Result(seconds, [], 0)
    return results
