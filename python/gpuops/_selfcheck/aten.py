"""Cases of torch's elementwise ops, reductions, norms and random draws on the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison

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


def of_reals(
    functions: dict[str, Function], device: str, name: str, dtype: torch.dtype, width: int
) -> Reference:
    x, row = torch.randn(301, width).to(dtype), torch.randn(width).to(dtype)
    result = functions[name](x.to(device), row.to(device))

    def reference() -> list[Comparison]:
        exact = functions[name](x.double(), row.double())
        floor = 1e-6 if functions is ELEMENTWISE else 2e-5
        # float16 overflows where a quotient or a power is large.
        finite = exact.to(dtype).isfinite()
        noise = 2e-6 * exact[finite].abs() + floor
        return [Comparison("the result", result.cpu()[finite], exact[finite], noise)]

    return reference


def gradients(device: str, name: str, dtype: torch.dtype, width: int) -> Reference:
    def of(tensors: list[Tensor]) -> tuple[Tensor, ...]:
        x, row, upstream = (tensor.requires_grad_() for tensor in tensors)
        return torch.autograd.grad(NORMS[name](x, row), [x, row][: 1 + ("norm" in name)], upstream)

    given = [torch.randn(shape).to(dtype) for shape in [(37, width), (width,), (37, width)]]
    results = of([tensor.to(device) for tensor in given])
    return lambda: [
        Comparison("a gradient", result, exact, 5e-5)
        for result, exact in zip(results, of([t.double() for t in given]), strict=True)
    ]


def of_integers(device: str, name: str) -> Reference:
    x, row = torch.randint(-(2**50), 2**50, (67, 130)), torch.randint(1, 2**12, (130,))
    result = INTEGER[name](x.to(device), row.to(device))
    return lambda: [Comparison("the error", result.cpu() - INTEGER[name](x, row), 0 * result.cpu())]


def draws(device: str, name: str, dtype: torch.dtype) -> Reference:
    """The mean and the mean square of many draws."""
    arguments, moments = {
        "uniform": ((-1, 1), [0, 1 / 3]),
        "normal": ((0, 1), [0, 1]),
        "bernoulli": ((0.25,), [0.25, 0.25]),
        "random": ((-1, 2), [0, 2 / 3]),
    }[name]
    drawn = getattr(torch.empty(100_003, dtype=dtype, device=device), f"{name}_")(*arguments)

    def reference() -> list[Comparison]:
        x = drawn.cpu().double()
        found = torch.stack([x.mean(), x.square().mean()])
        return [Comparison("the moments", found, torch.tensor(moments), 0.03)]

    return reference


elementwise = partial(cases, "aten.elementwise", partial(of_reals, ELEMENTWISE))
reductions = partial(cases, "aten.reduce", partial(of_reals, REDUCTIONS))
norms = partial(cases, "aten.normalize", partial(of_reals, NORMS))
CASES = [
    *elementwise(name="add", dtype=FLOATS, width=[64, 67]),
    *elementwise(name=list(ELEMENTWISE)[1:], dtype=FLOATS[:1] + FLOATS[2:], width=64),
    *cases("aten.integers", of_integers, name=list(INTEGER)),
    *reductions(name=list(REDUCTIONS), dtype=FLOATS[:1] + FLOATS[2:], width=204),
    *norms(name=list(NORMS), dtype=FLOATS, width=576),
    *norms(name="layer_norm", dtype=torch.bfloat16, width=203),
    *cases("aten.normalize_backward", gradients, name=list(NORMS), dtype=FLOATS[0], width=203),
    *cases("aten.normalize_backward", gradients, name=list(NORMS)[2:], dtype=FLOATS[2], width=576),
    *cases(
        "aten.random", draws, name=["uniform", "normal", "bernoulli", "random"], dtype=FLOATS[0]
    ),
]
