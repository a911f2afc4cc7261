"""Cases of the matrix product, alone, in groups and in the loss of a linear head."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

import gpuops
from gpuops._selfcheck.case import FLOATS, Reference, cases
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


def product(_device: str, dtype: torch.dtype, layouts: str, tiles: str) -> Reference:
    """Always of CPU tensors, since torch multiplies CUDA ones. A layout of T is transposed."""
    m, k, n = SHAPES[tiles]
    a, b = (
        torch.randn(shape).to(dtype) if layout == "N" else torch.randn(shape[::-1]).to(dtype).t()
        for shape, layout in zip([(m, k), (k, n)], layouts, strict=True)
    )
    result = torch.ops.gpuops._matmul(a, b)
    a, b = a.double(), b.double()
    return lambda: [Comparison("the product", result, a @ b, 1e-6 * (a.abs() @ b.abs()))]


def grouped(device: str, dtype: torch.dtype, cut: str) -> Reference:
    """Three experts' results, or the gradients of their weights."""
    ends = [0, 3, 150, 208]
    parts = [slice(*pair) for pair in pairwise(ends)]
    a, b = torch.randn(208, 136).to(dtype), torch.randn(3, 72, 136).to(dtype).mT
    if cut == "depth":
        a, b = a.T, torch.randn(208, 72).to(dtype)
    offsets = torch.tensor(ends[1:], dtype=torch.int32)
    result = torch._grouped_mm(a.to(device), b.to(device), offsets.to(device))

    def exact(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if cut == "depth":
            return torch.stack([a[:, part] @ b[part] for part in parts])
        return torch.cat([a[part] @ own for part, own in zip(parts, b, strict=True)])

    a, b = a.double(), b.double()
    return lambda: [
        Comparison("the product", result.cpu(), exact(a, b), 1e-6 * exact(a.abs(), b.abs()))
    ]


def head(device: str, dtype: torch.dtype, rows: int, features: int, classes: int) -> Reference:
    """Each 128 rows are a chunk, whose products add to those of the one before."""
    # Small multiples of 1/4, whose logits every type holds exactly.
    x, w, b = (
        torch.randint(-1, 2, shape) / 2
        for shape in [(rows, features), (classes, features), (classes,)]
    )
    target = torch.randint(classes, (rows,))
    leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in (x, w, b)]
    loss = gpuops.linear_cross_entropy(
        leaves[0],
        leaves[1],
        target.to(device),
        linear_bias=leaves[2],
        reduction="sum",
        chunk_rows=128,
    )
    x_gradient, w_gradient, _ = torch.autograd.grad(loss, leaves)

    def reference() -> list[Comparison]:
        logits = F.linear(x.double(), w.double(), b.double()).requires_grad_()
        exact = F.cross_entropy(logits, target, reduction="sum")
        # The op rounds this gradient too, and may round a near tie the other way.
        g = torch.autograd.grad(exact, logits)[0].to(dtype).double()
        error = (2e-5 + torch.finfo(dtype).eps) * (g.abs() + torch.finfo(dtype).tiny)
        return [
            Comparison("the loss", loss, exact, 2e-5 * exact.detach()),
            Comparison("input's gradient", x_gradient, g @ w.double(), error @ w.abs().double()),
            Comparison(
                "weight's gradient", w_gradient, g.T @ x.double(), error.T @ x.abs().double()
            ),
        ]

    return reference


products = partial(cases, "matmul", product, dtype=FLOATS)
heads = partial(cases, "linear_cross_entropy", head)
CASES = [
    *products(layouts=["NT", "NN", "TN"], tiles=["whole", "ragged"]),
    *products(dtype=torch.bfloat16, layouts="TT", tiles="ragged"),
    *products(layouts="NN", tiles=["half", "split"]),
    *products(dtype=FLOATS[:2], layouts=["NT", "TN"], tiles="narrow"),
    *products(dtype=FLOATS[:2], layouts="TN", tiles="low"),
    *products(layouts=["NT", "NN"], tiles="rows"),
    *cases("aten._grouped_mm", grouped, dtype=FLOATS, cut=["rows", "depth"]),
    *heads(dtype=FLOATS, rows=300, features=72, classes=203),
    *heads(dtype=FLOATS[1:], rows=384, features=256, classes=32000, model_size=True),
]
