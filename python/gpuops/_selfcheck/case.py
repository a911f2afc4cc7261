"""An op, a call of it with its reference, and the sizes and options that the self-check tries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

import gpuops
from gpuops._selfcheck.comparison import Comparison

FLOATS = F32, F16, BF16 = [torch.float32, torch.float16, torch.bfloat16]
Shape = tuple[int, int]


@dataclass(frozen=True)
class Example:
    inputs: dict[str, Tensor]  # on the CPU, under the names that the op's errors use
    call: Callable[..., Sequence[Tensor]]  # takes those by name, and gives all it made or wrote
    compare: Callable[..., list[Comparison]]  # takes what `call` gave
    written: tuple[str, ...] = ()


def against_float64(
    inputs: dict[str, Tensor],
    call: Callable[..., Sequence[Tensor]],
    noise: Callable[[Tensor], Tensor | float] = lambda exact: 0,
    formula: Callable[..., Sequence[Tensor]] | None = None,
) -> Example:
    """The reference is `formula`, or else `call` itself, on float64 inputs."""

    def compare(*results: Tensor) -> list[Comparison]:
        wide = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
        pairs = enumerate(zip(results, (formula or call)(**wide), strict=True))
        return [Comparison(f"result {i}", ours, exact, noise(exact)) for i, (ours, exact) in pairs]

    return Example(inputs, call, compare)


@dataclass(frozen=True)
class Case:
    title: str
    make: Callable[..., Example]
    arguments: dict[str, Any]
    model_size: bool  # compiled for other vendors' GPUs, but left out of the self-check

    @property
    def op(self) -> str:
        return self.title.partition(" with ")[0]

    @property
    def name(self) -> str:
        words = [f"{name}={value}" for name, value in self.arguments.items()]
        return " ".join([self.title, *words]).replace("torch.", "").replace(", ", ",")

    @property
    def needs_device(self) -> bool:
        """Whether only `vulkan` tensors reach its kernels, as with all of torch's own ops."""
        return self.op.startswith(("aten.", "_", "Graph"))

    def run(self, device: str) -> Callable[[], list[Comparison]]:
        """The comparing is apart from the call, since it is slow for a model's sizes."""
        torch.manual_seed(0)
        example, device = self.make(**self.arguments), "vulkan" if self.needs_device else device
        placed = {name: tensor.to(device, copy=True) for name, tensor in example.inputs.items()}
        placed |= {name: gpuops.resident(placed[name]) for name in example.written}
        results = example.call(**placed)
        return lambda: example.compare(*results)


@dataclass
class Op:
    """A row of `OPS`. For a public op, `make` needs only a `shape`: rows, and a width."""

    title: str
    make: Callable[..., Example]
    cases: list[Case] = field(default_factory=list)

    def __post_init__(self) -> None:
        OPS[self.title] = self

    def add(self, *, model_size: bool = False, **arguments: Any) -> None:
        """A case for each combination of the arguments that are lists."""
        choices = [value if isinstance(value, list) else [value] for value in arguments.values()]
        for values in product(*choices):
            chosen = dict(zip(arguments, values, strict=True))
            self.cases.append(Case(self.title, self.make, chosen, model_size))


OPS: dict[str, Op] = {}
