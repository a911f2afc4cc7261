"""Linear layers with their adapters and gates in one product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops._selfcheck.case import BF16, F16, F32, Example, Op
from gpuops._selfcheck.comparison import Comparison
from gpuops._selfcheck.planes import drawn_fields
from gpuops.nn._formats import FORMATS

COLUMNS, OUTPUTS, RANK = 256, 136, 16


def small_integers(*shape: int) -> Tensor:
    """Mostly 0, so that every sum on the way is exact in 16 bits."""
    return torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.2)


def adapted(dtype: torch.dtype, rows: int, format_name: str = "") -> Example:
    """Two layers of one weight, with the gradients of the input and of the float32 adapter."""
    x, upstream = small_integers(rows, COLUMNS).to(dtype), small_integers(rows, OUTPUTS).to(dtype)
    down, up = small_integers(RANK, COLUMNS).float(), small_integers(OUTPUTS, RANK).float()
    fields = [small_integers(OUTPUTS, COLUMNS).to(dtype)]
    weight = fields[0].double()
    if format_name:
        fields = drawn_fields(format_name, OUTPUTS, COLUMNS)
        weight = FORMATS[format_name].decoded(fields, COLUMNS)

    def call(x: Tensor, down: Tensor, up: Tensor, **given: Tensor) -> list[Tensor]:
        leaves = [each.requires_grad_() for each in (x, down, up)]
        results = torch.ops.gpuops._joined_linear(
            x, [*given.values(), down, up] * 2, [format_name] * 2, [len(given), 0, 2] * 2, [2.0] * 2
        )
        return [results[1], *torch.autograd.grad(results, leaves, [upstream.to(x)] * 2)]

    def compare(*found: Tensor) -> list[Comparison]:
        x64, g, a, b = (each.double() for each in (x, upstream, down, up))
        whole = weight + 2 * b @ a
        # A decoded weight is rounded, and so is the first layer's share of the input's gradient.
        noise, bound = (
            bool(format_name) * (torch.finfo(dtype).eps + 1e-6),
            weight.abs() + whole.abs(),
        )
        return [
            Comparison("the result", found[0], x64 @ whole.T, noise * x64.abs() @ bound.T),
            Comparison(
                "the input's gradient", found[1], 2 * g @ whole, 2 * noise * g.abs() @ bound
            ),
            Comparison("the first matrix's gradient", found[2], 4 * (g @ b).T @ x64),
            Comparison("the second matrix's gradient", found[3], 4 * g.T @ (x64 @ a.T)),
        ]

    named = {f"field{i}": each for i, each in enumerate(fields)}
    return Example({"x": x, "down": down, "up": up} | named, call, compare)


def gated(dtype: torch.dtype) -> Example:
    x = small_integers(130, COLUMNS).to(dtype)
    gate, up = small_integers(2, OUTPUTS, COLUMNS).to(dtype)
    exact = F.silu(x.double() @ gate.double().T) * (x.double() @ up.double().T)
    return Example(
        {"x": x, "gate": gate, "up": up},
        lambda x, gate, up: torch.ops.gpuops._joined_linear(
            x, [gate, up], [""] * 2, [1, 0, 0] * 2, [1.0] * 2, "silu"
        ),
        lambda result: [Comparison("the result", result, exact, 2e-5 * exact.abs())],
    )


add = Op("_joined_linear", adapted).add
add(dtype=[F32, BF16], rows=[3, 130])
add(dtype=F16, rows=130)
add(dtype=BF16, rows=[3, 130], format_name="q4_k")
Op("_joined_linear with a gate", gated).add(dtype=BF16)
