"""Cases of the fused layers, with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison
from gpuops.nn._int8.rotation import hadamard_matrix


def plain_rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, weight_offset: float = 0
) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight_offset + weight)


def plain_gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def plain_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    half = cos.size(-1) // 2

    def rotated(x: Tensor) -> Tensor:
        a, b, rest = x.split([half, half, x.size(-1) - 2 * half], -1)
        turned = torch.cat([a, b], -1) * cos.unsqueeze(unsqueeze_dim)
        return torch.cat([turned + torch.cat([-b, a], -1) * sin.unsqueeze(unsqueeze_dim), rest], -1)

    return rotated(q), rotated(k)


def results_and_gradients(function: Callable[..., Any], tensors: list[Tensor], trained: int) -> Any:
    """The first `trained` tensors get gradients, of a fixed weighted sum of the results."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:trained]]
    results = function(*leaves, *tensors[trained:])
    results = [results] if isinstance(results, Tensor) else list(results)
    weights = [((torch.arange(r.numel()) * 7 % 13 - 5) / 4).view(r.shape).to(r) for r in results]
    return results + list(torch.autograd.grad(results, leaves, weights) if leaves else ())


def comparisons(found: list[Tensor], expected: list[Tensor]) -> list[Comparison]:
    return [
        Comparison(f"result {i}", result, exact, 2e-6 * (exact.abs() + exact.abs().max()))
        for i, (result, exact) in enumerate(zip(found, expected, strict=True))
    ]


def compared(
    name: str, device: str, tensors: list[Tensor], trained: int, **options: Any
) -> Reference:
    ours, plain = (partial(f, **options) for f in (getattr(gpuops, name), PLAIN[name]))
    found = results_and_gradients(ours, [tensor.to(device) for tensor in tensors], trained)

    def reference() -> list[Comparison]:
        expected = results_and_gradients(plain, [tensor.double() for tensor in tensors], trained)
        return comparisons(found, expected)

    return reference


PLAIN: dict[str, Callable[..., Any]] = {
    "rms_norm": plain_rms_norm,
    "gated_activation": plain_gated_activation,
    "rope": plain_rope,
}


def norm(
    device: str, dtype: torch.dtype, width: int, rows: int = 37, trained: int = 2
) -> Reference:
    tensors = [torch.randn(rows, width).to(dtype), torch.randn(width).to(dtype)]
    return compared("rms_norm", device, tensors, trained, weight_offset=1.0)


def gated(device: str, dtype: torch.dtype, width: int, activation: str) -> Reference:
    tensors = [3 * torch.randn(37, width).to(dtype) for _ in range(2)]
    return compared("gated_activation", device, tensors, 2, activation=activation)


def rope(device: str, dtype: torch.dtype, dim: int, rotated: int) -> Reference:
    heads = [torch.randn(2, 9, count, dim).to(dtype).transpose(1, 2) for count in (4, 2)]
    return compared("rope", device, [*heads, *torch.randn(2, 1, 9, rotated).to(dtype)], 2)


def chains(device: str, dtype: torch.dtype, width: int) -> Reference:
    """The ops that a graph joins. Each result is compared with float64 from the one before it."""
    a, b, weight = (
        torch.randn(shape).to(device, dtype) for shape in [(3, width), (3, width), (width,)]
    )
    vulkan, rotate = torch.get_device_module(device), torch.ops.gpuops._rotate_rows
    with vulkan.graph(graph := vulkan.Graph()):
        found = [
            total := a + b,
            normalized := gpuops.rms_norm(total, weight),
            rotate(normalized, 256),
        ]
        found += [product := gpuops.gated_activation(a, b), rotate(product, 256)]
    graph.replay()

    def reference() -> list[Comparison]:
        x, y, w, *own = (tensor.cpu().double() for tensor in (a, b, weight, *found))
        blocks = torch.block_diag(*[hadamard_matrix(256, x.device).double()] * (width // 256))
        expected = [x + y, plain_rms_norm(own[0], w), own[1] @ blocks]
        expected += [plain_gated_activation(x, y), own[3] @ blocks]
        return comparisons(found, expected)

    return reference


WIDE = [FLOATS[0], FLOATS[2]]
CASES = [
    *cases("rms_norm", norm, dtype=FLOATS, width=576),
    *cases("rms_norm", norm, dtype=FLOATS[2], width=[67, 2048], rows=3),
    *cases("rms_norm", norm, dtype=WIDE, width=[128, 4096, 20000], trained=[1, 2], model_size=True),
    *cases("gated_activation", gated, dtype=FLOATS, width=64, activation="silu"),
    *cases("gated_activation", gated, dtype=FLOATS[2], width=[64, 67], activation="gelu_tanh"),
    *cases("rope", rope, dtype=FLOATS, dim=64, rotated=64),
    *cases("rope", rope, dtype=FLOATS[2], dim=80, rotated=20),
    *cases("Graph", chains, dtype=FLOATS, width=2048),
    *cases("Graph", chains, dtype=WIDE, width=4096, model_size=True),
]
