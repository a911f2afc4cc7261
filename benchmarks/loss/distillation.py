"""The Jensen-Shannon divergence of two heads' predictions, forward and backward."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from benchmarks.harness import HAS_CUDA, Case, Contender, Engine, assert_near, on_software, repeated

BLOCK_ROWS = 16


def eager(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    q = F.linear(x, weight).log_softmax(1, dtype=dtype)
    p = F.linear(teacher_x, teacher_weight).log_softmax(1, dtype=dtype)
    middle = ((p.exp() + q.exp()) / 2).log()
    return (p.exp() * (p - middle) + q.exp() * (q - middle)).sum(1).mean() / 2


def contenders(
    device: str, rows: int, features: int, classes: int, dtype: torch.dtype
) -> Iterator[Contender]:
    blocks = [torch.randn(BLOCK_ROWS, features, device=device).to(dtype) for _ in "st"]
    heads = [
        (torch.randn(classes, features, device=device) / features**0.5).to(dtype) for _ in "st"
    ]
    exact = [each.double().requires_grad_() for each in (blocks[0], heads[0])]
    expected = eager(exact[0], exact[1], blocks[1].double(), heads[1].double())
    of_block, of_head = (each[-512:].clone() for each in torch.autograd.grad(expected, exact))
    del exact
    x, teacher_x = (repeated(block, rows, torch.clone) for block in blocks)
    leaves = [x.requires_grad_(), heads[0].requires_grad_()]

    def run(loss_of: Callable[..., Tensor], _: None) -> tuple[Tensor, ...]:
        loss = loss_of(*leaves, teacher_x, heads[1])
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    def check(result: tuple[Tensor, ...]) -> None:
        tolerance = 1e-4 if dtype == torch.float32 else 5e-2
        assert_near(result[0], expected, tolerance)
        assert_near(result[1][-BLOCK_ROWS:], of_block * BLOCK_ROWS / rows, tolerance)
        assert_near(result[2][-512:], of_head, tolerance)

    def contender(name: str, engine: Engine, loss_of: Callable[..., Tensor]) -> Contender:
        return Contender(name, engine, functools.partial(run, loss_of), check, repeats=5)

    ours = functools.partial(gpuops.linear_distillation_loss, beta=0.5)
    yield contender("linear_distillation_loss", "cuda" if HAS_CUDA else "vulkan", ours)
    yield contender("eager", "cuda" if HAS_CUDA else "cpu", eager)
    if HAS_CUDA:
        with suppress(ImportError):
            from liger_kernel.transformers.fused_linear_jsd import LigerFusedLinearJSD

            liger = LigerFusedLinearJSD(jsd_beta=0.5)
            yield contender("Liger", "cuda", lambda *tensors: liger(*tensors, None))


def cases() -> Iterator[Case]:
    device, dtype = ("cuda", torch.bfloat16) if HAS_CUDA else ("cpu", torch.float32)
    shape = (
        (4096, 2048, 128256)
        if HAS_CUDA
        else (128, 128, 4096)
        if on_software()
        else (1024, 768, 50257)
    )
    title = f"distillation {device} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    yield Case(title, functools.partial(contenders, device, *shape, dtype))
