"""The decode rate of `generate` on CPU tensors: int8 layers and a resident cache, against plain
transformers on all cores. The model has Llama-3.2-1B's shape and random weights.

The prompt is run once, through gpuops, and every contender's cache starts from those keys and
values: a CPU prefill would take most of the time. All then decode the same given tokens. So the
check, of each one's logits against the plain float32 model's, covers the decoding steps only.

With --beams, it times beam search in the float32 model instead, with `make_cache` and with the
default cache, which must find the same sequences with the same scores.
"""

import argparse
import copy
import inspect
import json
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import gpuops
import gpuops.hf
from benchmarks.__main__ import describe_machine
from benchmarks.harness import on_software
from gpuops.nn import Int8Linear

# Layers, width, MLP width, query heads, cache heads, classes and prompt tokens.
SIZES = {"1b": (16, 2048, 8192, 32, 8, 128256, 4096), "small": (2, 256, 512, 4, 1, 1024, 64)}
WARM_UP_STEPS = 3
TOLERANCE = 0.15
BEAM_TOLERANCE = 1e-4
KeysAndValues = list[tuple[Tensor, Tensor]]
# Newer releases of transformers have renamed the argument.
IS_RENAMED = "cache" in inspect.signature(LlamaForCausalLM.forward).parameters
CACHE = "cache" if IS_RENAMED else "past_key_values"


def random_llama(size: str) -> Any:
    layers, width, mlp_width, query_heads, heads, classes, _ = SIZES[size]
    config = LlamaConfig.from_dict(
        {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": mlp_width,
            "num_attention_heads": query_heads,
            "num_key_value_heads": heads,
            "vocab_size": classes,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "eos_token_id": None,
        }
    )
    with torch.device("meta"):
        model: Any = LlamaForCausalLM(config)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    # Copying from random places in one pool is far quicker than drawing a billion numbers.
    run = 1 << 22
    pool = torch.randn(2 * run) * config.initializer_range
    for parameter in model.requires_grad_(False).parameters():
        for part in parameter.view(-1).split(run):
            start = int(torch.randint(run, ()))
            part.copy_(pool[start : start + len(part)]) if parameter.dim() > 1 else part.fill_(1)
    return model.eval()


def sharing_copy(model: Any) -> Any:
    layers = [module for module in model.modules() if isinstance(module, Int8Linear)]
    return copy.deepcopy(model, {id(shared): shared for shared in (*model.parameters(), *layers)})


def prefill(model: Any, prompt: Tensor) -> KeysAndValues:
    cache: Any = gpuops.hf.make_cache(model, 1, prompt.size(1))
    # In pieces, whose activations are small enough for the allocator to reuse their memory.
    for piece in prompt.split(512, 1):
        model.model(piece, **{CACHE: cache})
    return [(layer.keys, layer.values) for layer in cache.layers]


def filled_cache(
    model: Any, resident: bool, prompt: KeysAndValues, positions: int, beams: int = 1
) -> Any:
    cache: Any = gpuops.hf.make_cache(model, beams, positions) if resident else DynamicCache()
    for i, (k, v) in enumerate(prompt):
        if resident:
            cache.layers[i].store.update(k.transpose(1, 2), v.transpose(1, 2))
        else:
            cache.update(k.to(model.dtype), v.to(model.dtype), i)
    if beams > 1:
        cache.batch_repeat_interleave(beams)
    return cache


def median_step(times: list[float]) -> float:
    return statistics.median(end - begin for begin, end in pairwise(times[WARM_UP_STEPS - 1 :]))


def decode(model: Any, cache: Any, tokens: Tensor) -> tuple[Tensor, float]:
    """The logits of each token that the cache lacks, and the median seconds a step."""
    start = cache.get_seq_length() + 1
    times, logits = [], []

    def record_and_dictate(so_far: Tensor, scores: Tensor) -> Tensor:
        times.append(time.perf_counter())
        logits.append(scores)
        return scores.index_fill(1, tokens[0, so_far.size(1)], torch.inf)

    model.generate(
        tokens[:, :start],
        attention_mask=torch.ones_like(tokens[:, :start]),
        max_new_tokens=tokens.size(1) - start,
        logits_processor=[record_and_dictate],
        **{CACHE: cache},
    )
    return torch.cat(logits).double(), median_step(times)


def search(model: Any, cache: Any, tokens: Tensor, beams: int, steps: int) -> tuple[Any, float]:
    """Every beam, and the median seconds a step, which includes reordering the cache."""
    times = []

    def record(_: Tensor, scores: Tensor) -> Tensor:
        scores[0, 0].item()  # waits for a CUDA device
        times.append(time.perf_counter())
        return scores

    found = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=WARM_UP_STEPS + steps,
        num_beams=beams,
        num_return_sequences=beams,
        logits_processor=[record],
        return_dict_in_generate=True,
        output_scores=True,
        **{CACHE: cache},
    )
    return found, median_step(times)


def beam_measurements(
    size: str, prompt_tokens: int, steps: int, beams: int, device: str
) -> Iterator[dict[str, Any]]:
    plain = random_llama(size).to(device)
    ours = sharing_copy(plain)
    tokens = torch.randint(plain.config.vocab_size, (1, prompt_tokens + 1)).to(device)
    prompt, positions = prefill(ours, tokens[:, :-1]), tokens.size(1) + WARM_UP_STEPS + steps
    expected = None
    for name, model in {"plain": plain, "make_cache": ours}.items():
        cache = filled_cache(model, model is ours, prompt, positions, beams)
        found, seconds = search(model, cache, tokens, beams, steps)
        expected = found if expected is None else expected
        if not torch.equal(found.sequences, expected.sequences):
            sys.exit("Beam search found other sequences with make_cache")
        error = (found.sequences_scores / expected.sequences_scores - 1).abs().max().item()
        yield {"name": name, "dtype": "float32", "tokens_per_second": 1 / seconds, "error": error}


def measurements(size: str, prompt_tokens: int, steps: int) -> Iterator[dict[str, Any]]:
    began = time.perf_counter()
    plain = random_llama(size)
    float_head = gpuops.hf.quantize(sharing_copy(plain))
    int8_head = gpuops.hf.quantize(sharing_copy(float_head), skip=())
    models = {"plain": plain, "gpuops": float_head, "gpuops, skip=()": int8_head}
    tokens = torch.randint(plain.config.vocab_size, (1, prompt_tokens + WARM_UP_STEPS + steps + 1))
    built = time.perf_counter()
    print(f"Built and quantized in {built - began:.1f} s", flush=True)
    prompt = prefill(float_head, tokens[:, :prompt_tokens])
    print(f"{prompt_tokens} prompt tokens in {time.perf_counter() - built:.1f} s\n", flush=True)

    expected = None
    for dtype in ("float32", "bfloat16"):
        # The models share these. `to` would also round the rotary frequencies.
        for parameter in plain.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype))
        for name, model in models.items():
            cache = filled_cache(model, model is not plain, prompt, tokens.size(1))
            logits, seconds = decode(model, cache, tokens)
            expected = logits if expected is None else expected
            error = ((logits - expected).norm() / expected.norm()).item()
            yield {"name": name, "dtype": dtype, "tokens_per_second": 1 / seconds, "error": error}


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generate", description=__doc__)
    parser.add_argument("--size", choices=SIZES, help="default: 1b, or small on a software driver")
    parser.add_argument("--prompt", type=int, help="tokens (default: 4096 for 1b)")
    parser.add_argument("--steps", type=int, default=16, help="timed tokens (%(default)s)")
    parser.add_argument("--beams", type=int, help="time a beam search of this width instead")
    parser.add_argument("--device", default="cpu", help="torch's device, with --beams")
    parser.add_argument("--json", type=Path, default=Path("benchmark-generate.json"))
    arguments = parser.parse_args(command_line)
    size = arguments.size or ("small" if on_software() else "1b")
    prompt_tokens = SIZES[size][-1] if arguments.prompt is None else arguments.prompt
    if prompt_tokens < 1 or arguments.steps < 1:
        parser.error("--prompt and --steps must be 1 or more")
    beams, device = arguments.beams, arguments.device
    if beams is None and device != "cpu":
        parser.error("--device needs --beams")
    if beams is not None and beams < 2:
        parser.error("--beams must be 2 or more")
    if beams:
        checked, tolerance = "scores", BEAM_TOLERANCE
        results = beam_measurements(size, prompt_tokens, arguments.steps, beams, device)
    else:
        checked, tolerance = "logits", TOLERANCE
        results = measurements(size, prompt_tokens, arguments.steps)

    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    report = describe_machine()
    report.update(size=size, prompt_tokens=prompt_tokens, beams=beams, tensors=device, rows=rows)
    print(f"{size} Llama; {report['device']['name']}; {report['cpu_threads']} CPU threads")
    with torch.no_grad():
        for row in results:
            rows.append(row)
            print(f"{row['name']:<16}{row['dtype']:<9}{row['tokens_per_second']:>8.2f}", end="")
            print(f" tokens a second, {checked} off by {row['error']:.4%}", flush=True)
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")

    if wrong := [row for row in rows if not row["error"] < tolerance]:
        sys.exit(f"The {checked} are off by more than {tolerance:.2%}: {wrong}")
    baseline = max(row["tokens_per_second"] for row in rows if row["name"] == "plain")
    print("\nAgainst the faster plain dtype:")
    for row in rows:
        print(f"{row['name']:<16}{row['dtype']:<9}{row['tokens_per_second'] / baseline:>8.2f}x")


if __name__ == "__main__":
    main()
