"""The wall time of each op's first call, which compiles its kernels.

The ops run in turn in one fresh process, with the driver's shader cache off, so a kernel that two
of them share counts for the first. Run as a module, this is that process.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import gpuops
from benchmarks.attention import cached_attention
from benchmarks.harness import Case, Contender, Measurement, on_software
from benchmarks.int8 import int8_linear, quantize_pack_int8
from benchmarks.kv_cache import kv_cache_update
from benchmarks.loss import cross_entropy, linear_cross_entropy

NO_SHADER_CACHE = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}


def start_up() -> Contender:
    def check(tensor: torch.Tensor) -> None:
        assert gpuops.is_resident(tensor)

    return Contender("device start-up", "vulkan", gpuops.resident, check, lambda: torch.zeros(1))


def ops() -> Iterator[Contender]:
    yield start_up()  # before anything else asks about the device
    rows, width = (32, 256) if on_software() else (1024, 4096)
    for form in cross_entropy.FORMS:
        yield cross_entropy.on_resident(rows, 32000, form)
    yield from linear_cross_entropy.linear_calls("cpu", rows, 128, width, torch.float32, False)
    yield quantize_pack_int8.on_resident(rows, width)
    yield kv_cache_update.on_resident(rows)
    for count in (1, 16, rows):
        yield replace(
            int8_linear.on_resident(count, width, width), name=f"int8_linear, M = {count}"
        )
    for kind, tokens in [("decode", 1), ("prefill", rows)]:
        yield replace(
            cached_attention.on_resident(1, tokens, rows), name=f"cached_attention, {kind}"
        )


def first_call_us(contender: Contender) -> float:
    argument = contender.prepare()
    start = time.perf_counter()
    result = contender.run(argument)
    elapsed = time.perf_counter() - start
    contender.check(result)
    return elapsed * 1e6


def measurements() -> Iterator[Measurement]:
    child = subprocess.run(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[1],
        env=os.environ | NO_SHADER_CACHE,
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise RuntimeError(f"the fresh process failed:\n{child.stderr}")
    for name, call_us in json.loads(child.stdout.splitlines()[-1]).items():
        yield Measurement(name, None, call_us, None)


def cases() -> Iterator[Case]:
    yield Case("first call, shader cache off", measurements)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps({contender.name: first_call_us(contender) for contender in ops()}))
