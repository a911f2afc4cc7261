"""Times llama.cpp with its own `llama-bench`, on random weights in the shape of a Llama config."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy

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

    def add(name: str, *shape: int) -> None:
        if len(shape) == 1:
            file.add_tensor(f"{name}.weight", numpy.ones(shape, numpy.float32))
            return
        # A few rows are repeated, since quantizing them all would take minutes.
        rows = numpy.random.default_rng(0).standard_normal((61, shape[1]), numpy.float32) * 0.02
        tiled = gguf.quantize(rows, kind)[numpy.arange(shape[0]) % len(rows)]
        file.add_tensor(f"{name}.weight", tiled, raw_dtype=kind)

    add("token_embd", config.vocab_size, width)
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


def measure(program: Path, config: Any, prompt: int) -> dict[str, Result]:
    """Under the titles of the cases that they are peers of. It does not sample tokens."""
    works = {"prompt": f"-p {prompt} -n 0 -ub {prompt}", "decode": f"-p 0 -n 64 -d {prompt}"}
    results = {}
    for variant, format_name in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model := Path(folder, "model.gguf"), config, format_name)
            for work, flags in works.items():
                options = f"-ngl 99 -fa 1 -o json {flags}".split()
                [run] = json.loads(subprocess.check_output([program, "-m", model, *options]))
                seconds = statistics.median(run["samples_ns"]) / 1e9 / max(run["n_gen"], 1)
                results[f"{work} 1B ({variant})"] = Result(seconds, [], 0)
    return results
