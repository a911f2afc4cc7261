"""The device's gathers, scatters, sorts and scans. Small integers keep them exact."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpuops._selfcheck.case import BF16, F32, Example, Op, against_float64

ROWS, COLUMNS = 2500, 12

# Each takes a matrix and an index for each of its rows.
CALLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cat": lambda x, _: torch.cat([x[:, 4:], x[:, :4], x], 1),
    "index_select": lambda x, index: x.index_select(0, index.int()),
    "index": lambda x, index: x[index, index % COLUMNS],
    "index_fill": lambda x, index: x.index_fill(0, index, 1),
    "scatter": lambda x, index: x[:, 0].scatter(0, index, x[:, 1]),
    "index_add": lambda x, index: x.index_add(0, index, x),
    "scatter_reduce": lambda x, index: x[:, 0].scatter_reduce(0, index, x[:, 1], "amax"),
    "sort": lambda x, _: x.sort(dim=0, stable=True).indices,
    "topk": lambda x, _: x.topk(5, 1).values,
    "searchsorted": lambda x, _: torch.searchsorted(x[0].sort().values, x),
    "bincount": lambda _, index: index.bincount(),
    "histc": lambda x, _: x[:16].histc(9, -4.5, 4.5),
    # All the weight is on one category.
    "multinomial": lambda x, index: (
        torch.zeros_like(x).scatter(1, index[:, None] % COLUMNS, 1).multinomial(1)
    ),
    "cumsum": lambda x, _: x.flatten().cumsum(0),
    "cummax": lambda x, _: x.cummax(0).indices,
    "nonzero": lambda x, _: x.nonzero(),
}


def indexed(op: str, dtype: torch.dtype) -> Example:
    x = torch.randint(-4, 5, (ROWS, COLUMNS)).to(dtype)
    index = (torch.rand(ROWS) ** 8 * ROWS).long()  # a few repeat very often
    return against_float64({"x": x, "index": index}, lambda x, index: [CALLS[op](x, index)])


for op in CALLS:
    has_variants = op in ("index_add", "sort", "searchsorted", "cumsum")
    Op(f"aten.{op}", partial(indexed, op)).add(
        dtype=[BF16, F32, torch.int64] if has_variants else BF16
    )
