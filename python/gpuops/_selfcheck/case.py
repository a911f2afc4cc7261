"""A call of an op with given sizes and options."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from gpuops._selfcheck.comparison import Comparison

FLOATS = [torch.float32, torch.float16, torch.bfloat16]

# Works out the float64 results, apart from the call since that is slow for a model's sizes.
Reference = Callable[[], list[Comparison]]


@dataclass(frozen=True)
class Case:
    op: str
    call: Callable[..., Reference]  # takes a torch device, and the arguments by name
    arguments: dict[str, Any]
    model_size: bool  # compiled for other vendors' GPUs, but left out of the self-check

    @property
    def name(self) -> str:
        words = [f"{name}={value}" for name, value in self.arguments.items()]
        return " ".join([self.op, *words]).replace("torch.", "").replace(", ", ",")

    @property
    def needs_device(self) -> bool:
        """Whether only `vulkan` tensors reach its kernels, as with all of torch's own ops."""
        return self.op.startswith(("aten.", "_rotate_rows", "Graph"))

    def run(self, device: str) -> Reference:
        torch.manual_seed(0)
        return self.call("vulkan" if self.needs_device else device, **self.arguments)


def cases(
    op: str, call: Callable[..., Reference], *, model_size: bool = False, **arguments: Any
) -> list[Case]:
    """One for each combination of the arguments that are lists."""
    choices = [value if isinstance(value, list) else [value] for value in arguments.values()]
    return [
        Case(op, call, dict(zip(arguments, values, strict=True)), model_size)
        for values in product(*choices)
    ]
