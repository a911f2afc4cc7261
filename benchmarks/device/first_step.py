"""Times a new process from its start to the end of the small Llama's first training step."""

import argparse
import importlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from benchmarks.device import models
from benchmarks.harness import HAS_CUDA, on_software


def take_step(device: str, small: bool, compiled: bool) -> None:
    if device == "vulkan":
        importlib.import_module("gpuops.device")
    workload = replace(models.TRAINING["small Llama"], variant="compiled" if compiled else "")
    workload = models.shrunk(workload) if small else workload
    model = models.build(workload, device, training=True)
    loss = models.training_step(model, models.random_tokens(workload, device))()
    print(loss.item(), time.time())


def time_process(device: str, cache: str | None) -> tuple[float, float]:
    """The loss, and the seconds until it was known."""
    command = [sys.executable, "-m", "benchmarks.device.first_step", "--on", device]
    command += ["--small"] if on_software() else []
    command += ["--compiled"] if cache else []
    settings = {"CUDA_VISIBLE_DEVICES": ""} if device == "vulkan" else {}
    settings |= {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/{device}"} if cache else {}
    start = time.time()
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    loss, end = map(float, output.split()[-2:])
    return loss, end - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.device.first_step", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compiled", action="store_true", help="under torch.compile")
    parser.add_argument("--on", help=argparse.SUPPRESS)
    parser.add_argument("--small", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.on:
        take_step(arguments.on, arguments.small, arguments.compiled)
        return
    devices = ["vulkan", "cuda" if HAS_CUDA else "cpu"]
    # The first round fills the driver's cache of pipelines, and Inductor's.
    with tempfile.TemporaryDirectory() as folder:
        cache = folder if arguments.compiled else None
        first, *rounds = [
            [time_process(device, cache) for device in devices]
            for _ in range(1 + arguments.repeats)
        ]
    assert math.isclose(first[0][0], first[1][0], rel_tol=0.01), f"the losses differ: {first}"
    for index, device in enumerate(devices):
        seconds = statistics.median(each[index][1] for each in rounds)
        print(f"{device}: {seconds:.2f} s; {first[index][1]:.2f} s the first time")


if __name__ == "__main__":
    main()
