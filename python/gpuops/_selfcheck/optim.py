"""The device's ops on lists of tensors: optimizers, `_foreach_` ops and loss scaling."""

from typing import Any

import torch
from torch import Tensor

from gpuops._selfcheck.case import BF16, FLOATS, Example, Op, against_float64

SIZES = [5, 20_003]
LEAST, MOST = 0.5, 2.0


def lists_of(count: int, dtype: torch.dtype) -> dict[str, Tensor]:
    sizes = enumerate(SIZES * count)
    return {f"t{i}": torch.empty(size).uniform_(LEAST, MOST).to(dtype) for i, size in sizes}


def noise_of(exact: Tensor) -> Tensor:
    return 2e-6 * (exact.abs() + MOST)


def foreach(dtype: torch.dtype, name: str, lists: int) -> Example:
    def call(**given: Tensor) -> list[Tensor]:
        tensors = list(given.values())
        return getattr(torch, f"_foreach_{name}")(
            *(tensors[i : i + 2] for i in range(0, 2 * lists, 2))
        )

    return against_float64(lists_of(lists, dtype), call, noise_of)


def fused_step(dtype: torch.dtype, name: str) -> Example:
    """The first step, whose states have not been rounded yet."""
    kind: Any = torch.optim.AdamW if name == "adamw" else torch.optim.SGD
    options = {"amsgrad": True} if name == "adamw" else {"momentum": 0.9}

    def call(t0: Tensor, t1: Tensor, t2: Tensor, t3: Tensor) -> list[Tensor]:
        t0.grad, t1.grad = t2, t3
        kind([t0, t1], lr=0.1, weight_decay=0.3, fused=not t0.is_cpu, **options).step()
        return [t0, t1]

    return against_float64(lists_of(2, dtype), call, noise_of)


def loss_scale() -> Example:
    """An infinite gradient halves the scale."""

    def call(gradient: Tensor, scale: Tensor) -> list[Tensor]:
        found, good_steps = scale.new_zeros(1), scale.new_ones(1).int()
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, scale)
        torch._amp_update_scale_(scale, good_steps, found, 2.0, 0.5, 10)
        return [gradient[:1], scale]

    inputs = {"gradient": torch.tensor([1, torch.inf]), "scale": torch.tensor([8.0])}
    return against_float64(inputs, call, formula=lambda gradient, scale: [scale, scale / 2])


add = Op("aten._foreach", foreach).add
add(dtype=FLOATS, name=["sqrt", "norm"], lists=1)
add(dtype=FLOATS, name=["addcdiv", "lerp"], lists=3)
add(dtype=BF16, name=["add", "maximum"], lists=2)
Op("aten._fused", fused_step).add(dtype=FLOATS, name=["adamw", "sgd"])
Op("aten._amp_update_scale_", loss_scale).add()
