"""The loss of images and of probability targets, forward and backward."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

import gpuops
from benchmarks.harness import Case, Contender, assert_near, device_copies, on_software, repeated
from benchmarks.loss.cross_entropy import FORMS, Loss


def contenders(shape: tuple[int, ...], soft: bool, dtype: torch.dtype) -> Iterator[Contender]:
    """Every item of the batch repeats the first."""
    batch, classes, *pixels = shape
    block = torch.randn(1, *shape[1:]).mul(2).to(dtype)
    labels = torch.randint(classes, (1, *pixels))
    labels = torch.randn(block.shape).softmax(1).to(dtype) if soft else labels
    exact = block.double().requires_grad_()
    expected = F.cross_entropy(exact, labels.double() if soft else labels)
    gradient = torch.autograd.grad(expected, exact)[0] / batch
    source = repeated(block, batch, gpuops.resident).requires_grad_()
    target = repeated(labels, batch, gpuops.resident)

    def run(form: Loss, fresh: list[Tensor]) -> tuple[Tensor, Tensor]:
        edge = get_gradient_edge(fresh[0])
        loss = form(fresh.pop(), target, class_dim=1)
        return loss.detach(), torch.autograd.grad(loss, [edge])[0]

    def check(result: tuple[Tensor, Tensor]) -> None:
        assert_near(gpuops.to_host(result[0]), expected, 1e-5)
        assert_near(gpuops.to_host(result[1][-1:]), gradient, max(1e-5, torch.finfo(dtype).eps))

    # The logits and the target are read, and the gradient is written.
    yield from device_copies(2 * source.nbytes + target.nbytes)
    for form in FORMS:
        call = functools.partial(run, form)
        yield Contender(form.__name__, "vulkan", call, check, lambda: [gpuops.resident(source)])


def cases() -> Iterator[Case]:
    images, rows = (
        ((2, 21, 64, 64), (64, 4000)) if on_software() else ((16, 21, 512, 512), (8192, 32000))
    )
    for kind, shape in ("images", images), ("probabilities", rows):
        for dtype in (torch.float32, torch.bfloat16):
            title = f"loss {kind} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
            yield Case(
                title,
                functools.partial(contenders, shape, kind == "probabilities", dtype),
                device_bytes=6 * torch.Size(shape).numel() * dtype.itemsize,
            )
