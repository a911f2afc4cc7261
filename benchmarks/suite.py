"""Selecting cases, and printing measurements."""

import re
from collections.abc import Iterator

import torch

import gpuops
from benchmarks import first_call, scaling
from benchmarks.attention import cached_attention
from benchmarks.harness import HAS_CUDA, Case, Measurement
from benchmarks.int8 import int8_linear, quantize_pack_int8
from benchmarks.kv_cache import kv_cache_update, textures
from benchmarks.loss import cross_entropy, distillation, forms, linear_cross_entropy

MODULES = (
    cross_entropy,
    forms,
    quantize_pack_int8,
    kv_cache_update,
    linear_cross_entropy,
    distillation,
    int8_linear,
    cached_attention,
    textures,
    scaling,
    first_call,
)
HEADER = f"  {'':<44}{'kernel µs':>11}{'x copy':>8}{'call µs':>11}{'extra MiB':>11}"


def select(pattern: str) -> Iterator[Case]:
    for module in MODULES:
        for case in module.cases():
            if not re.search(pattern, case.title):
                continue
            torch.manual_seed(0)
            print(f"\n{case.title}\n{HEADER}", flush=True)
            yield case
            gpuops.empty_cache()
            if HAS_CUDA:
                torch.cuda.empty_cache()


def show(row: Measurement, earlier: list[Measurement]) -> None:
    """The ratio is to the quickest of the device copies, which a case lists first."""
    copies = [m.kernel_us or m.call_us for m in earlier if m.name.startswith("device copy")]
    kernel = f"{row.kernel_us:.1f}" if row.kernel_us else ""
    ratio = f"{row.kernel_us / min(copies):.2f}" if row.kernel_us and copies else ""
    memory = "" if row.extra_bytes is None else f"{row.extra_bytes / 2**20:.1f}"
    print(f"  {row.name:<44}{kernel:>11}{ratio:>8}{row.call_us:>11.1f}{memory:>11}", flush=True)
