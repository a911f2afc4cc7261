"""torch's elementwise ops, reductions, norms and random draws on the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops._selfcheck.case import BF16, F32, FLOATS, Example, Op, against_float64

Function = Callable[[Tensor, Tensor], Tensor]

# Each takes a matrix and one row.
ELEMENTWISE: dict[str, Function] = {
    "add": torch.add,
    "divide": torch.div,
    "remainder": lambda x, row: torch.fmod(x, row),
    "power": lambda x, row: x.abs() ** row,
    "exp": lambda x, row: x.exp(),
    "log": lambda x, row: x.abs().log(),
    "sine": lambda x, row: (x * 1024).sin(),
    "tanh": lambda x, row: x.tanh(),
    "gelu": lambda x, row: F.gelu(x),
    "silu": lambda x, row: F.silu(x),
}
REDUCTIONS: dict[str, Function] = {
    "sum": lambda x, row: x.sum(-1),
    "columns": lambda x, row: x.sum(0),
    "largest": lambda x, row: x.max(-1).values,
    "largest_of_columns": lambda x, row: x.max(0).values,
    "variance": lambda x, row: x.var(0),
    "norm": lambda x, row: x.norm(),
}
NORMS: dict[str, Function] = {
    "softmax": lambda x, row: x.softmax(-1),
    "log_softmax": lambda x, row: x.log_softmax(-1),
    "layer_norm": lambda x, row: F.layer_norm(x, row.shape, row, row.detach()),
    "rms_norm": lambda x, row: F.rms_norm(x, row.shape, row, 1e-6),
}
INTEGER: dict[str, Function] = {
    "multiply": torch.mul,
    "divide": torch.floor_divide,
    "sum": lambda x, row: x.sum(0),
    "index": lambda x, row: x.argmax(-1),
}


def of_reals(functions: dict[str, Function], name: str, dtype: torch.dtype, width: int) -> Example:
    function, floor = functions[name], 1e-6 if functions is ELEMENTWISE else 2e-5
    inputs = {"x": torch.randn(301, width).to(dtype), "row": torch.randn(width).to(dtype)}
    # A quotient or a power may overflow.
    finite = function(*(each.double() for each in inputs.values())).to(dtype).isfinite()
    return against_float64(
        inputs, lambda x, row: [function(x, row).cpu()[finite]], lambda e: 2e-6 * e.abs() + floor
    )


def gradients(name: str, dtype: torch.dtype, width: int) -> Example:
    def call(x: Tensor, row: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.requires_grad_(), row.requires_grad_()][: 1 + ("norm" in name)]
        return torch.autograd.grad(NORMS[name](x, row), leaves, upstream)

    sizes = {"x": (37, width), "row": (width,), "upstream": (37, width)}
    inputs = {key: torch.randn(size).to(dtype) for key, size in sizes.items()}
    return against_float64(inputs, call, lambda _: 5e-5)


def of_integers(name: str) -> Example:
    x, row = torch.randint(-(2**50), 2**50, (67, 130)), torch.randint(1, 2**12, (130,))
    expected = INTEGER[name](x, row)  # float64 could not hold it
    return against_float64(
        {"x": x, "row": row}, lambda x, row: [INTEGER[name](x, row).cpu() - expected]
    )


def draws(name: str) -> Example:
    """The mean and the mean square of many draws."""
    arguments, moments = {
        "uniform": ((-1, 1), [0, 1 / 3]),
        "normal": ((0, 1), [0, 1]),
        "bernoulli": ((0.25,), [0.25, 0.25]),
        "random": ((-1, 2), [0, 2 / 3]),
    }[name]

    def call(empty: Tensor) -> list[Tensor]:
        x = getattr(empty, f"{name}_")(*arguments).cpu().double()
        return [torch.stack([x.mean(), x.square().mean()])]

    exact, inputs = [torch.tensor(moments)], {"empty": torch.zeros(100_003)}
    return against_float64(inputs, call, lambda _: 0.03, lambda empty: exact)


add = Op("aten.elementwise", partial(of_reals, ELEMENTWISE)).add
add(name="add", dtype=FLOATS, width=[64, 67])
add(name=list(ELEMENTWISE)[1:], dtype=[F32, BF16], width=64)
Op("aten.integers", of_integers).add(name=list(INTEGER))
add = Op("aten.reduce", partial(of_reals, REDUCTIONS)).add
add(name=list(REDUCTIONS), dtype=[F32, BF16], width=204)
add = Op("aten.normalize", partial(of_reals, NORMS)).add
add(name=list(NORMS), dtype=FLOATS, width=576)
add(name="layer_norm", dtype=BF16, width=203)
add = Op("aten.normalize_backward", gradients).add
add(name=list(NORMS), dtype=F32, width=203)
add(name=list(NORMS)[2:], dtype=BF16, width=576)
add(name="layer_norm", dtype=[F32, BF16], width=[4096, 20000], model_size=True)
Op("aten.random", draws).add(name=["uniform", "normal", "bernoulli", "random"])
