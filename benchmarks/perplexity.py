"""Measures a language model's perplexity on real text before and after gpuops.hf.quantize."""

import argparse
import copy
import math
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import gpuops
import gpuops.hf

# The examples are scripts, not a package.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
from corpus import python_prose as python_prose
from corpus import read_text

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "with-head": {"skip": ()},
    "unrotated": {"rotate": ()},
    "unrotated-with-head": {"skip": (), "rotate": ()},
    "4-bit": {"bits": 4},
    "4-bit-with-head": {"bits": 4, "skip": ()},
    "4-bit-groups-of-16": {"bits": 4, "group_size": 16},
    "4-bit-groups-of-64": {"bits": 4, "group_size": 64},
    "gguf-Q4_0": {"gguf_format": "Q4_0"},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names or folders")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--context", type=int, default=512, help="tokens in a window")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--by-layer",
        action="store_true",
        help="instead of the variants, quantize one kind of layer at a time, without and with "
        "rotation",
    )
    arguments = parser.parse_args()
    if arguments.windows < 2 or arguments.context < 2:
        parser.error("--windows and --context must be 2 or more")
    return arguments


def token_windows(model_name: str, text: str, count: int, context: int) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    available = len(tokens) // context
    if available < count:
        raise SystemExit(f"The text has {available} windows of {context} tokens, not {count}.")
    return tokens[: available * context].view(available, context)[:: available // count][:count]


def one_kind_at_a_time(model: Any) -> dict[str, dict[str, Any]]:
    """A kind is what is left of a layer's name after the number of its block."""
    kinds: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            kinds.setdefault(".".join(name.split(".")[-2:]), []).append(name)
    variants: dict[str, dict[str, Any]] = {}
    for kind, names in kinds.items():
        others = [name for other in kinds.keys() - {kind} for name in kinds[other]]
        variants[kind] = {"skip": others, "rotate": ()}
        variants[f"{kind}, rotated"] = {"skip": others, "rotate": names}
    return variants


def rounded_by_gguf(model: Any, gguf_format: str) -> Any:
    """The same layers as `quantize` takes, after a round trip through llama.cpp's format."""
    import gguf  # only this peer needs it

    kind = gguf.GGMLQuantizationType[gguf_format]
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.t()
            codes = gguf.quantize(weight.cpu().contiguous().numpy(), kind)
            weight.copy_(torch.from_numpy(gguf.dequantize(codes, kind)))
    return model


def log_probabilities(model: Any, window: Tensor) -> Tensor:
    return model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def compare(model: Any, quantized: Any, windows: Tensor) -> Tensor:
    """For each window: the float model's mean loss, the quantized one's, and their divergence."""
    rows = []
    for window in windows:
        before, after = log_probabilities(model, window), log_probabilities(quantized, window)
        losses = [-each.gather(1, window[1:, None]).mean() for each in (before, after)]
        divergence = (before.exp() * (before - after)).sum(-1).mean()
        rows.append(torch.stack([*losses, divergence]))
    return torch.stack(rows).double()


def describe(rows: Tensor) -> str:
    before, after, divergence = rows.mean(0).tolist()
    standard_error = (rows[:, 1] - rows[:, 0]).std().item() / math.sqrt(len(rows))
    return (
        f"perplexity {math.exp(before):.2f} -> {math.exp(after):.2f}  "
        f"{math.expm1(after - before):+7.2%} ± {standard_error:.2%}  KL {divergence:.4f}"
    )


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    text = read_text(arguments.text) if arguments.text else python_prose()
    print(f"{gpuops.current_device().name}, {arguments.windows} x {arguments.context} tokens")
    for name in arguments.models:
        windows = token_windows(name, text, arguments.windows, arguments.context)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.to(arguments.device)
        variants = {variant: VARIANTS[variant] for variant in arguments.variants}
        print(name)
        for label, options in (
            one_kind_at_a_time(model) if arguments.by_layer else variants
        ).items():
            quantize: Any = rounded_by_gguf if "gguf_format" in options else gpuops.hf.quantize
            quantized = quantize(copy.deepcopy(model), **options)
            rows = compare(model, quantized, windows.to(arguments.device))
            print(f"  {label:28}{describe(rows)}", flush=True)


if __name__ == "__main__":
    main()
