"""Each kernel at a usual size, at a nearby odd size, and at ten times the work.

A contender's name gives its work relative to the first, which is what its time should be.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import gpuops
from benchmarks.attention import cached_attention
from benchmarks.harness import Case, Contender, on_software
from benchmarks.int8 import int8_linear, quantize_pack_int8
from benchmarks.kv_cache import kv_cache_update
from benchmarks.loss import cross_entropy

Shape = tuple[int, ...]
FULL_SIZE_BYTES = 24 * 2**30


def contenders(build: Callable[..., Contender], shapes: list[Shape]) -> Iterator[Contender]:
    for shape in shapes:
        name = f"{'x'.join(map(str, shape))}, work {math.prod(shape) / math.prod(shapes[0]):.3f}"
        yield replace(build(*shape), name=name, repeats=3 if on_software() else 7)


def usual_rows() -> int:
    if on_software():
        return 32
    return 8192 if gpuops.current_device().memory_bytes >= FULL_SIZE_BYTES else 1024


def cases() -> Iterator[Case]:
    def case(title: str, build: Callable[..., Contender], *shapes: Shape) -> Case:
        return Case(f"scaling {title}", functools.partial(contenders, build, list(shapes)))

    n = usual_rows()
    half = n // 2
    k, features = (256, 512) if on_software() else (4096, 14336)
    yield case(
        "fused_cross_entropy_, rows x classes",
        cross_entropy.on_resident,
        *[(n, 32000), (n + 3, 32003), (10 * n, 32000)],
    )
    yield case(
        "quantize_pack_int8, rows x K",
        quantize_pack_int8.on_resident,
        *[(2 * n, k), (2 * n + 3, k + 3), (20 * n, k)],
    )
    yield case(
        "kv_cache_update, tokens of 8 sequences",
        kv_cache_update.on_resident,
        *[(half,), (half + 3,), (10 * half,)],
    )
    yield case(
        "int8_linear, rows x K x N",
        int8_linear.on_resident,
        *[(half, k, features), (half + 3, k + 3, features + 3), (10 * half, k, features)],
    )
    yield case(
        "int8_linear of one row, rows x K x N",
        int8_linear.on_resident,
        *[(1, k, features), (1, k + 3, features + 3), (1, k, 10 * features)],
    )
    yield case(
        "cached_attention decode, batch x tokens x positions",
        cached_attention.on_resident,
        *[(16, 1, n), (16, 1, n + 3), (16, 1, 10 * n)],
    )
    yield case(
        "cached_attention prefill, batch x tokens x positions",
        cached_attention.on_resident,
        *[(1, half, half), (1, half + 3, half + 3), (10, half, half)],
    )
