"""The product of floating matrices, alone and in groups."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from gpuops._selfcheck.case import BF16, F16, F32, FLOATS, Example, Op, against_float64
from gpuops._selfcheck.comparison import Comparison

# m, k and n.
SHAPES = {
    "whole": (128, 256, 256),
    "ragged": (131, 301, 251),
    "half": (131, 128, 192),
    "split": (40, 4100, 50),
    "narrow": (200, 264, 16),
    "low": (16, 264, 200),
    "rows": (3, 2052, 139),
}


def of_two(
    a: Tensor, b: Tensor, op: Callable[..., Tensor], exact: Callable[..., Tensor]
) -> Example:
    return against_float64(
        {"a": a, "b": b},
        lambda a, b: [op(a, b)],
        lambda _: 1e-6 * exact(a.double().abs(), b.double().abs()),
        lambda a, b: [exact(a, b)],
    )


def product(dtype: torch.dtype, layouts: str, tiles: str) -> Example:
    """Always of CPU tensors, since torch multiplies CUDA ones. A layout of T is transposed."""
    m, k, n = SHAPES[tiles]
    a, b = (
        torch.randn(shape).to(dtype) if layout == "N" else torch.randn(shape[::-1]).to(dtype).t()
        for shape, layout in zip([(m, k), (k, n)], layouts, strict=True)
    )
    return of_two(a, b, lambda *_: torch.ops.gpuops._matmul(a, b), torch.mm)


def grouped(dtype: torch.dtype, cut: str) -> Example:
    """Three experts' results, or the gradients of their weights."""
    ends = [0, 3, 150, 208]
    parts, offsets = [slice(*pair) for pair in pairwise(ends)], torch.tensor(ends[1:]).int()
    a, b = torch.randn(208, 136).to(dtype), torch.randn(3, 72, 136).to(dtype).mT
    if cut == "depth":
        a, b = a.T, torch.randn(208, 72).to(dtype)

    def exact(a: Tensor, b: Tensor) -> Tensor:
        if cut == "depth":
            return torch.stack([a[:, part] @ b[part] for part in parts])
        return torch.cat([a[part] @ own for part, own in zip(parts, b, strict=True)])

    return of_two(a, b, lambda a, b: torch._grouped_mm(a, b, offsets.to(a.device)), exact)


def indexed(dtype: torch.dtype, layout: str) -> Example:
    """Five rows, each of which chooses one of three experts."""
    index, a = torch.tensor([2, 0, 2, 1, 0]), torch.randn(5, 520).to(dtype)
    b = torch.randn(3, 520, 72).to(dtype) if layout == "N" else torch.randn(3, 72, 520).to(dtype).mT
    return of_two(
        a,
        b,
        lambda a, b: torch.ops.gpuops._indexed_matmul(a, b, index.to(a.device)),
        lambda a, b: (a.unsqueeze(1) @ b[index]).squeeze(1),
    )


def inner_loop(dtype: torch.dtype, loads: bool) -> Example:
    """Its result is empty on a device that has no such matrices."""
    a, b = torch.randint(-3, 4, (2, 256, 256)).to(dtype)

    def call(a: Tensor, b: Tensor) -> list[Tensor]:
        sums, depth, step = torch.ops.gpuops._matrix_probe(a, b, 2, 3, loads)
        return [sums, torch.tensor([depth, step])]

    def compare(sums: Tensor, depths: Tensor) -> list[Comparison]:
        (m, n), (depth, step) = sums.shape, depths.tolist()
        exact = a[:m, :depth].double() @ b[:n, :depth].double().T * (3 * step // max(depth, 1))
        return [Comparison("the sums", sums, exact)]

    return Example({"a": a, "b": b}, call, compare)


Op("_matrix_probe", inner_loop).add(dtype=[F16, BF16], loads=[False, True])
add = Op("matmul", product).add
add(dtype=FLOATS, layouts=["NT", "NN", "TN"], tiles=["whole", "ragged"])
add(dtype=BF16, layouts="TT", tiles="ragged")
add(dtype=FLOATS, layouts="NN", tiles=["half", "split"])
add(dtype=[F32, F16], layouts=["NT", "TN"], tiles="narrow")
add(dtype=[F32, F16], layouts="TN", tiles="low")
add(dtype=FLOATS, layouts=["NT", "NN"], tiles="rows")
Op("aten._grouped_mm", grouped).add(dtype=FLOATS, cut=["rows", "depth"])
Op("_indexed_matmul", indexed).add(dtype=[F32, BF16], layout=["N", "T"])
