"""The head's product with the loss, forward and backward, and the matrix product alone."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from benchmarks.harness import HAS_CUDA, Case, Contender, Engine, assert_near, on_software, repeated

LinearLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
BLOCK_ROWS = 16


def eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def peers(device: str) -> Iterator[tuple[str, LinearLoss]]:
    yield "eager", eager
    if hasattr(F, "linear_cross_entropy"):
        yield "F.linear_cross_entropy", F.linear_cross_entropy
    if device == "cpu":
        return
    yield "compiled", torch.compile(eager, dynamic=False)
    with suppress(ImportError):
        from liger_kernel.transformers.fused_linear_cross_entropy import (
            LigerFusedLinearCrossEntropyLoss,
        )

        liger = LigerFusedLinearCrossEntropyLoss()
        yield "Liger", lambda x, weight, target: liger(weight, x, target)
    with suppress(ImportError):
        from cut_cross_entropy import linear_cross_entropy

        yield "Cut Cross-Entropy", linear_cross_entropy


def linear_calls(
    device: str, rows: int, features: int, classes: int, dtype: torch.dtype, with_peers: bool
) -> Iterator[Contender]:
    block = torch.randn(BLOCK_ROWS, features, device=device).to(dtype)
    labels = torch.randint(classes, (BLOCK_ROWS,), device=device)
    weight = (torch.randn(classes, features, device=device) / features**0.5).to(dtype)
    exact = [t.double().requires_grad_() for t in (block, weight)]
    exact_loss = F.cross_entropy(F.linear(*exact), labels)
    of_block, of_weight = torch.autograd.grad(exact_loss, exact)
    # The rows of classes that are no target are far smaller, so they are judged apart.
    others = torch.arange(classes - 512, classes, device=device)
    others = others[~torch.isin(others, labels)]
    expected = [of_block * BLOCK_ROWS / rows, of_weight[labels], of_weight[others]]
    del exact, of_weight
    x, target = repeated(block, rows, torch.clone), repeated(labels, rows, torch.clone)
    leaves = [x.requires_grad_(), weight.requires_grad_()]

    def contender(name: str, engine: Engine, loss_of: LinearLoss) -> Contender:
        def run(_: None) -> tuple[Tensor, ...]:
            loss = loss_of(x, weight, target)
            return loss.detach(), *torch.autograd.grad(loss, leaves)

        def check(result: tuple[Tensor, ...]) -> None:
            tolerance = 1e-4 if dtype == torch.float32 else 5e-2
            assert_near(result[0], exact_loss, tolerance)
            assert_near(result[1][-BLOCK_ROWS:], expected[0], tolerance)
            assert_near(result[2][labels], expected[1], tolerance)
            # Cut Cross-Entropy drops small probabilities from the gradient by design.
            if name != "Cut Cross-Entropy":
                assert_near(result[2][others], expected[2], tolerance)

        return Contender(name, engine, run, check, repeats=5 if with_peers else 1)

    engine: Engine = "cuda" if device == "cuda" else "cpu"
    yield contender(
        "linear_cross_entropy",
        "cuda" if device == "cuda" else "vulkan",
        gpuops.linear_cross_entropy,
    )
    for name, peer in peers(device) if with_peers else ():
        yield contender(name, engine, peer)


def products(side: int, dtype: torch.dtype) -> Iterator[Contender]:
    """`a @ b.t()`, as in a linear layer."""
    device = "cuda" if HAS_CUDA else "cpu"
    a, b = (torch.randn(side, side, device=device).to(dtype) for _ in range(2))
    expected = a[-64:].double() @ b.double().t()

    def check(result: Tensor) -> None:
        assert_near(gpuops.to_host(result[-64:]), expected, max(1e-5, torch.finfo(dtype).eps))

    if HAS_CUDA:
        yield Contender("cuBLAS", "cuda", lambda _: a @ b.t(), check)
    left, right = gpuops.resident(a.cpu()), gpuops.resident(b.cpu()).t()
    yield Contender(
        "Vulkan product", "vulkan", lambda _: torch.ops.gpuops._matmul(left, right), check
    )


def cases() -> Iterator[Case]:
    def linear(device: str, *shape: int, dtype: torch.dtype, with_peers: bool = True) -> Case:
        title = f"linear {device} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
        return Case(
            title, lambda: linear_calls(device, shape[0], shape[1], shape[2], dtype, with_peers)
        )

    side = 512 if on_software() else 8192
    for dtype in (torch.bfloat16, torch.float32):
        title = f"product {side}x{side}x{side} {str(dtype).removeprefix('torch.')}"
        yield Case(title, functools.partial(products, side, dtype))
    if on_software():
        yield linear("cpu", 128, 128, 4096, dtype=torch.float32)
        return
    # The larger row counts show that scratch memory levels off.
    for times in (1, 10, 20):
        yield linear("cpu", 2048 * times, 768, 50257, dtype=torch.float32, with_peers=times == 1)
    for times in (1, 10, 20) if HAS_CUDA else ():
        yield linear(
            "cuda", 8192 * times, 4096, 128256, dtype=torch.bfloat16, with_peers=times == 1
        )
