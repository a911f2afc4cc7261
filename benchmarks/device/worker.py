"""Measures the cases that match a pattern on one device, and prints each result as JSON."""

import gc
import importlib
import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.device import autocast_models, models, operators, serving
from benchmarks.device.timing import MARK, Result, Timer


def cases(device: str, small: bool) -> dict[str, Callable[[Timer], Result]]:
    """A title ends with its variant in brackets, if it has one."""
    found: dict[str, Callable[[Timer], Result]] = {}

    def add(title: str, measure: Any, workload: models.Workload, variants: list[str]) -> None:
        for variant in variants:
            varied = replace(models.shrunk(workload) if small else workload, variant=variant)
            found[f"{title} ({variant})" if variant else title] = partial(measure, varied)

    ours = ["optimized"] if device == "vulkan" else []
    int8, int4 = (f"{'optimized' if ours else 'rounded to'} int{bits}" for bits in (8, 4))
    for name, workload in models.TRAINING.items():
        quantized = [int4] if name in ("1B LoRA", "mixture LoRA") else []
        if name == "1B LoRA" and ours:
            quantized.append("optimized int4, float32 adapters")
        compiled = ["compiled"] if name == "small Llama" or device == "cuda" else []
        add(f"train {name}", models.train, workload, ["", *ours, *quantized, *compiled])
    for name in autocast_models.TRAINING:
        if "UNet" not in name or find_spec("diffusers"):
            found[f"train {name}"] = partial(autocast_models.train, name, small, False)
        if f"train {name}" in found and (device == "cuda" or name in ("ViT-B/16", "BERT-base")):
            found[f"train {name} (compiled)"] = partial(autocast_models.train, name, small, True)
    for title, (workload, count) in models.GENERATION.items():
        measure = partial(models.generate, count=min(count, 4) if small else count)
        # transformers compiles only the steps after the prompt.
        compiled = ["compiled"] if device == "cuda" and count else []
        add(title, measure, workload, ["", *ours, int8, int4, *compiled])
    add("serve 1B", serving.serve, serving.WORKLOAD, ["", *ours, int8, int4])
    if device == "cpu":
        return {
            title: each
            for title, each in found.items()
            if not re.search(r"\(|long|8B|batch|serve", title)
        }
    # Liger changes transformers' own functions, so it comes after the stock models.
    for name in ["small Llama", "1B LoRA"] if not ours and find_spec("liger_kernel") else []:
        add(f"train {name}", models.train, models.TRAINING[name], ["Liger"])
    found["issue a small op"] = operators.small
    for name in ("int4", "q4_k") if ours else ():
        found[f"one row times {name}"] = partial(
            operators.packed_row, name, 512 if small else 128256
        )
    for dtype in (torch.float32, torch.bfloat16):
        for name in (*operators.LARGE, *operators.FUSED):
            title = f"large {name}, {str(dtype).removeprefix('torch.')}"
            measure = partial(operators.large, name, dtype, 2**22 if small else 2**29)
            found[title] = measure
            if ours and name in operators.COMPILED:
                found[f"{title} (compiled)"] = partial(measure, compiled=True)
    return found


def main(device: str, pattern: str, size: str) -> None:
    if device != "cuda":  # transformers would give its kernels any device's tensors
        sys.modules["fla"] = None  # type: ignore[assignment]
    if device == "vulkan":
        importlib.import_module("gpuops.device")
    timer = Timer(device)
    for title, measure in cases(device, size == "small").items():
        if re.search(pattern, title):
            print(f"{device}: {title}", file=sys.stderr)
            try:
                print(f"\n{MARK}{json.dumps([title, asdict(measure(timer))])}", flush=True)
            except Exception as error:
                if device != "cuda" or "compiled" not in title:
                    raise
                print(f"it does not compile: {error}", file=sys.stderr)
            torch.compiler.reset()
            gc.collect()
            if device != "cpu":
                timer.module.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
