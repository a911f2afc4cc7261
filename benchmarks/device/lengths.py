"""Measures the memory that LoRA steps of drawn lengths reserve, beside what they allocate."""

import argparse
import importlib
import random

import torch

from benchmarks.device import models
from benchmarks.device.timing import Timer
from benchmarks.harness import on_software


def measure(seed: int, steps: int) -> None:
    workload = models.TRAINING["1B LoRA"]
    workload = models.shrunk(workload) if on_software() else workload
    timer, chooser = Timer("vulkan"), random.Random(seed)
    model = models.VARIANTS["optimized"](models.build(workload, "vulkan", training=True))
    tokens, losses = models.random_tokens(workload, "vulkan"), []
    step = models.training_step(model, tokens)
    timer.module.empty_cache()
    timer.module.reset_peak_memory_stats()

    def train() -> None:
        for _ in range(steps):
            losses.append(
                step(tokens[:, : chooser.randint(workload.tokens // 16, workload.tokens)])
            )

    seconds = timer.seconds(train)
    assert torch.stack(losses).isfinite().all()
    allocated, reserved = timer.module.max_memory_allocated(), timer.module.max_memory_reserved()
    print(
        f"{steps} steps in {seconds:.1f} s: at most {allocated >> 20} MiB allocated, and "
        f"{reserved >> 20} reserved, which is {reserved / allocated:.2f} times as much"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.device.lengths", description=__doc__
    )
    parser.add_argument("--seed", type=int, default=0)
    importlib.import_module("gpuops.device")
    measure(parser.parse_args().seed, 3 if on_software() else 200)


if __name__ == "__main__":
    main()
