"""A kernel of each form that `torch.compile` writes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpuops._selfcheck.case import BF16, Example, Op, against_float64
from gpuops._selfcheck.layers import noise_of


def block(x: Tensor, weight: Tensor, wide: Tensor, rows: Tensor) -> list[Tensor]:
    return [
        F.layer_norm(x, x.shape[-1:], weight),
        F.gelu(x[rows]) * weight,
        wide.softmax(-1),
        x[1:].var(0),
    ]


def generated(dtype: torch.dtype) -> Example:
    inputs = {
        "x": torch.randn(512, 4096),
        "weight": torch.randn(4096),
        "wide": torch.randn(8, 20000),
    }
    inputs = {name: each.to(dtype) for name, each in inputs.items()}
    inputs["rows"] = torch.randint(512, (100,))
    return against_float64(inputs, torch.compile(block), noise_of, block)


Op("_run_generated", generated).add(dtype=BF16, model_size=True)
