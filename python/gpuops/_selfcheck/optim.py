"""Cases of the device's ops on lists of tensors: optimizers, `_foreach_` ops and loss scaling."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison

SIZES = [5, 20_003]
LEAST, MOST = 0.5, 2.0


def draw(dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty(size).uniform_(LEAST, MOST).to(dtype) for size in SIZES]


def copies(tensors: list[Tensor], where: Any) -> list[Tensor]:
    return [tensor.to(where, copy=True) for tensor in tensors]


def compared(results: list[Tensor], exact: list[Tensor]) -> list[Comparison]:
    return [
        Comparison(f"result {i}", result.cpu(), value, 2e-6 * (value.abs() + MOST))
        for i, (result, value) in enumerate(zip(results, exact, strict=True))
    ]


def foreach(device: str, dtype: torch.dtype, name: str, lists: int) -> Reference:
    op = getattr(torch, f"_foreach_{name}")
    inputs = [draw(dtype) for _ in range(lists)]
    results = op(*(copies(tensors, device) for tensors in inputs))
    return lambda: compared(results, op(*(copies(tensors, torch.float64) for tensors in inputs)))


def fused_step(device: str, dtype: torch.dtype, name: str) -> Reference:
    """The first step, whose states have not been rounded yet."""
    start, gradients = draw(dtype), draw(dtype)
    kind: Any = torch.optim.AdamW if name == "adamw" else torch.optim.SGD
    options = {"amsgrad": True} if name == "adamw" else {"momentum": 0.9}

    def stepped(where: Any, fused: bool) -> list[Tensor]:
        parameters = copies(start, where)
        for parameter, gradient in zip(parameters, copies(gradients, where), strict=True):
            parameter.grad = gradient
        kind(parameters, lr=0.1, weight_decay=0.3, fused=fused, **options).step()
        return parameters

    results = stepped(device, fused=True)
    return lambda: compared(results, stepped(torch.float64, fused=False))


def loss_scale(device: str) -> Reference:
    """An infinite gradient halves the scale."""
    gradient, found, scale, good_steps = copies(
        [torch.tensor([1, torch.inf]), torch.zeros(1), torch.full((1,), 8.0), torch.ones(1).int()],
        device,
    )
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, scale)
    torch._amp_update_scale_(scale, good_steps, found, 2.0, 0.5, 10)
    return lambda: compared([gradient[:1], scale], [torch.tensor([8.0]), torch.tensor([4.0])])


foreaches = partial(cases, "aten._foreach", foreach, dtype=FLOATS)
CASES = [
    *foreaches(name=["sqrt", "norm"], lists=1),
    *foreaches(name=["addcdiv", "lerp"], lists=3),
    *foreaches(dtype=torch.bfloat16, name=["add", "maximum"], lists=2),
    *cases("aten._fused", fused_step, dtype=FLOATS, name=["adamw", "sgd"]),
    *cases("aten._amp_update_scale_", loss_scale),
]
