"""The fused layers, with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import BF16, F32, FLOATS, Example, Op, Shape, against_float64
from gpuops._selfcheck.comparison import Comparison
from gpuops.nn._int8.rotation import hadamard_matrix
from gpuops.ops.layers import plain_rope


def plain_rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, weight_offset: float = 0
) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight_offset + weight)


def plain_gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def results_and_gradients(function: Callable[..., Any], tensors: list[Tensor], trained: int) -> Any:
    """The first `trained` tensors get gradients, of a fixed weighted sum of the results."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:trained]]
    results = function(*leaves, *tensors[trained:])
    results = [results] if isinstance(results, Tensor) else list(results)
    weights = [((torch.arange(r.numel()) * 7 % 13 - 5) / 4).view(r.shape).to(r) for r in results]
    return results + list(torch.autograd.grad(results, leaves, weights) if leaves else ())


def noise_of(exact: Tensor) -> Tensor:
    return 2e-6 * (exact.abs() + exact.abs().max())


def layer(name: str, inputs: dict[str, Tensor], trained: int = 2, **options: Any) -> Example:
    def run(function: Callable[..., Any], **given: Tensor) -> Any:
        return results_and_gradients(
            partial(function, **options), [given[n] for n in inputs], trained
        )

    ours, plain = partial(run, getattr(gpuops, name)), partial(run, PLAIN[name])
    return against_float64(inputs, ours, noise_of, plain)


PLAIN: dict[str, Callable[..., Any]] = {
    "rms_norm": plain_rms_norm,
    "gated_activation": plain_gated_activation,
    "rope": plain_rope,
}


def norm(shape: Shape, dtype: torch.dtype = F32, trained: int = 2) -> Example:
    inputs = {"x": torch.randn(shape).to(dtype), "weight": torch.randn(shape[1]).to(dtype)}
    return layer("rms_norm", inputs, trained, weight_offset=1.0)


def gated(shape: Shape, dtype: torch.dtype = F32, activation: str = "silu") -> Example:
    inputs = {name: 3 * torch.randn(shape).to(dtype) for name in ("gate", "up")}
    return layer("gated_activation", inputs, activation=activation)


def rope(shape: Shape, dtype: torch.dtype = F32, rotated: int = 0) -> Example:
    rows, dim = shape
    q, k = (torch.randn(1, rows, count, dim).to(dtype).transpose(1, 2) for count in (4, 2))
    cos, sin = (torch.randn(1, rows, rotated or dim).to(dtype) for _ in range(2))
    return layer("rope", {"q": q, "k": k, "cos": cos, "sin": sin})


def chains(dtype: torch.dtype, width: int) -> Example:
    """The ops that a graph joins. Each result is compared with float64 from the one before it."""
    sizes = {"a": (3, width), "b": (3, width), "weight": (width,)}
    inputs = {name: torch.randn(size).to(dtype) for name, size in sizes.items()}

    def call(a: Tensor, b: Tensor, weight: Tensor) -> list[Tensor]:
        vulkan, rotate = torch.get_device_module(a.device), torch.ops.gpuops._rotate_rows
        with vulkan.graph(graph := vulkan.Graph()):
            found = [total := a + b, normed := gpuops.rms_norm(total, weight), rotate(normed, 256)]
            found += [product := gpuops.gated_activation(a, b), rotate(product, 256)]
        graph.replay()
        return [each.cpu() for each in found]

    def compare(*found: Tensor) -> list[Comparison]:
        x, y, w, *own = (tensor.double() for tensor in (*inputs.values(), *found))
        blocks = torch.block_diag(*[hadamard_matrix(256, x.device).double()] * (width // 256))
        exact = [x + y, plain_rms_norm(own[0], w), own[1] @ blocks]
        exact += [plain_gated_activation(x, y), own[3] @ blocks]
        return [Comparison(f"result {i}", found[i], e, noise_of(e)) for i, e in enumerate(exact)]

    return Example(inputs, call, compare)


add = Op("rms_norm", norm).add
add(dtype=FLOATS, shape=(37, 576))
add(dtype=BF16, shape=[(3, 67), (3, 2048)])
add(dtype=[F32, BF16], shape=[(37, 128), (37, 4096), (37, 20000)], trained=[1, 2], model_size=True)
add = Op("gated_activation", gated).add
add(dtype=FLOATS, shape=(37, 64))
add(dtype=BF16, shape=[(37, 64), (37, 67)], activation="gelu_tanh")
add = Op("rope", rope).add
add(dtype=FLOATS, shape=(18, 64))
add(dtype=BF16, shape=(18, 80), rotated=20)
add = Op("Graph", chains).add
add(dtype=FLOATS, width=2048)
add(dtype=[F32, BF16], width=4096, model_size=True)
