"""Measures the cases that match a pattern on one device, and prints each result as JSON."""

import importlib
import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch

from benchmarks.device import models, operators
from benchmarks.device.timing import MARK, Result, Timer


def cases(small: bool) -> dict[str, Callable[[Timer], Result]]:
    def sized(workload: models.Workload) -> models.Workload:
        return models.shrunk(workload) if small else workload

    found: dict[str, Callable[[Timer], Result]] = {
        f"train {name}": partial(models.train, sized(workload))
        for name, workload in models.TRAINING.items()
    }
    found["decode 1B"] = partial(models.decode, sized(models.DECODING), count=4 if small else 48)
    found["issue a small op"] = operators.small
    for dtype in (torch.float32, torch.bfloat16):
        for name in operators.LARGE:
            title = f"large {name}, {str(dtype).removeprefix('torch.')}"
            found[title] = partial(operators.large, name, dtype, 2**21 if small else 2**29)
    return found


def main(device: str, pattern: str, size: str) -> None:
    if device == "vulkan":
        importlib.import_module("gpuops.device")
    timer = Timer(device)
    for title, measure in cases(size == "small").items():
        if re.search(pattern, title):
            print(f"\n{MARK}{json.dumps([title, asdict(measure(timer))])}", flush=True)
            timer.module.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
