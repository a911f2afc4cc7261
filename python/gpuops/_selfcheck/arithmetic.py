"""The special values that kernels rely on, and that Vulkan lets a driver lose."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpuops._selfcheck.case import Example, Op
from gpuops._selfcheck.comparison import Comparison

SPECIAL = torch.tensor([-torch.inf, torch.inf, torch.nan, -0.0, 0.0, -1.0, 2.0, -torch.inf])
# Each takes a column and a row of those.
FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "exp2": lambda column, row: row.exp2(),
    "maximum": lambda column, row: torch.maximum(column, row).abs(),
    "abs": lambda column, row: row.abs(),
    "fma": lambda column, row: torch.addcmul(row, column, row).abs(),
    "sum": lambda column, row: (
        (column * torch.eye(8, 512).to(row).where(column.isfinite(), 1)).sum(1).abs()
    ),
    "softmax": lambda column, row: row[[0, 4, 7]].softmax(0),
}


def as_codes(values: Tensor) -> Tensor:
    """Finite numbers that tell the special values, and the two zeros, apart."""
    values = values.cpu().double()
    return torch.stack([values.nan_to_num(3, 5, -5), values.signbit() & ~values.isnan()])


def special(name: str) -> Example:
    function, inputs = FUNCTIONS[name], {"column": SPECIAL[:, None], "row": SPECIAL}
    expected = as_codes(function(*inputs.values()))
    return Example(
        inputs,
        lambda column, row: [function(column, row)],
        lambda result: [Comparison("the result", as_codes(result), expected, 1e-5)],
    )


def denormals() -> Example:
    halves = torch.arange(1, 1025, dtype=torch.int16).view(torch.float16)
    halves = torch.cat([halves, -halves])
    return Example(
        {"halves": halves},
        lambda halves: [halves.float()],
        lambda result: [Comparison("the result", result, halves.double())],
    )


Op("aten.special_values", special).add(name=list(FUNCTIONS))
Op("aten.float16_denormals", denormals).add()
