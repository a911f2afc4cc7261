"""The loss, forward and backward."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

import gpuops
from benchmarks.harness import (
    HAS_CUDA,
    Case,
    Contender,
    Engine,
    device_copies,
    on_software,
    repeated,
)

Loss = Callable[..., Tensor]
Place = Callable[[Tensor], Tensor]
FORMS: list[Loss] = [gpuops.fused_cross_entropy_, gpuops.fused_cross_entropy]
BLOCK_ROWS = 16


def eager(logits: Tensor, target: Tensor) -> Tensor:
    """Upcasts first, as transformers does."""
    return F.cross_entropy(logits.float(), target)


def liger() -> Loss | None:
    with suppress(ImportError):
        from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss

        return LigerCrossEntropyLoss()
    return None


class Problem:
    def __init__(
        self, rows: int, classes: int, dtype: torch.dtype, smoothing: float = 0, z_loss: float = 0
    ) -> None:
        self.rows, self.dtype = rows, dtype
        # Whole repeats, so that the mean over all rows is the block's.
        block_rows = max(n for n in range(1, BLOCK_ROWS + 1) if rows % n == 0)
        self.block = torch.randn(block_rows, classes).mul(2).to(dtype)
        self.target = torch.randint(classes, (block_rows,))
        self.options = {"label_smoothing": smoothing, "z_loss": z_loss} if smoothing else {}
        exact = self.block.double().requires_grad_()
        self.loss = F.cross_entropy(exact, self.target, label_smoothing=smoothing)
        self.loss = self.loss + z_loss * exact.logsumexp(1).square().mean()
        self.gradient = torch.autograd.grad(self.loss, exact)[0] * block_rows / rows
        smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        self.floor = 1e-5 * smoothing / classes / rows + smallest

    def check(self, result: tuple[Tensor, Tensor]) -> None:
        loss, gradient = result
        # Some peers return a 16-bit loss, or round the gradient twice.
        tolerance = 1e-4 if self.dtype == torch.float32 else 2e-2
        torch.testing.assert_close(loss.double().cpu(), self.loss, rtol=tolerance, atol=0)
        for rows in (gradient[: len(self.block)], gradient[-len(self.block) :]):
            actual = gpuops.to_host(rows).double()
            torch.testing.assert_close(actual, self.gradient, rtol=tolerance, atol=self.floor)

    def contender(
        self, name: str, engine: Engine, loss_of: Loss, device: str, place: Place
    ) -> Contender:
        source = repeated(self.block.to(device), self.rows, place).requires_grad_()
        target = repeated(self.target.to(device), self.rows, torch.clone)

        def run(fresh: list[Tensor]) -> tuple[Tensor, Tensor]:
            # As in a model, the logits are no leaf and the caller keeps no reference to them.
            edge = get_gradient_edge(fresh[0])
            loss = loss_of(fresh.pop(), target, **self.options)
            return loss.detach(), torch.autograd.grad(loss, [edge])[0]

        repeats = 5 if device == "cpu" and place is torch.clone else 15
        on_cuda = device == "cuda"
        return Contender(name, engine, run, self.check, lambda: [place(source)], repeats, on_cuda)


def on_resident(rows: int, classes: int, form: Loss = gpuops.fused_cross_entropy_) -> Contender:
    problem = Problem(rows, classes, torch.bfloat16)
    return problem.contender(form.__name__, "vulkan", form, "cpu", gpuops.resident)


def resident_kernels(*shape: int, dtype: torch.dtype, **options: float) -> Iterator[Contender]:
    problem = Problem(shape[0], shape[1], dtype, **options)
    yield from device_copies(2 * shape[0] * shape[1] * dtype.itemsize)
    for form in FORMS:
        yield problem.contender(form.__name__, "vulkan", form, "cpu", gpuops.resident)


def cpu_calls(rows: int, classes: int, dtype: torch.dtype) -> Iterator[Contender]:
    problem = Problem(rows, classes, dtype)
    yield problem.contender("eager", "cpu", eager, "cpu", torch.clone)
    for form in FORMS:
        yield problem.contender(form.__name__, "vulkan", form, "cpu", torch.clone)


def cuda_calls(rows: int, classes: int, dtype: torch.dtype) -> Iterator[Contender]:
    problem = Problem(rows, classes, dtype)
    torch.compiler.reset()
    peers = {"eager": eager, "compiled": torch.compile(eager, dynamic=False), "Liger": liger()}
    for name, peer in peers.items():
        if peer is not None:
            yield problem.contender(name, "cuda", peer, "cuda", torch.clone)
    for where, place in (("resident", gpuops.resident), ("torch's allocator", torch.clone)):
        for form in FORMS:
            yield problem.contender(f"{form.__name__}, {where}", "vulkan", form, "cuda", place)


def cases() -> Iterator[Case]:
    def case(
        kind: str,
        contenders: Callable[..., Iterator[Contender]],
        rows: int,
        classes: int,
        dtype: torch.dtype = torch.bfloat16,
        **options: float,
    ) -> Case:
        title = f"loss {kind} {rows}x{classes} {str(dtype).removeprefix('torch.')}"
        title += "".join(f" {name}" for name in options)
        build = functools.partial(contenders, rows, classes, dtype=dtype, **options)
        return Case(title, build, device_bytes=3 * rows * classes * dtype.itemsize)

    if on_software():
        for dtype in (torch.float32, torch.bfloat16):
            yield case("cpu", cpu_calls, 512, 32000, dtype)
        return
    for dtype in (torch.bfloat16, torch.float32):
        for classes in (32000, 50257, 128256):
            yield case("kernel", resident_kernels, 8192, classes, dtype)
    yield case("kernel", resident_kernels, 8192, 128256, torch.float16)
    yield case("kernel", resident_kernels, 8192, 128256, smoothing=0.1, z_loss=1e-4)
    for rows in (4096, 16):
        yield case("kernel", resident_kernels, rows, 262144)
    for rows in (2048, 128, 16):
        yield case("cpu", cpu_calls, rows, 50257, torch.float32)
    if HAS_CUDA:
        for shape in [(8192, 128256), (8192, 32000), (8192, 50257), (4096, 262144)]:
            yield case("cuda", cuda_calls, *shape)
        for rows in (2048, 512, 16):
            yield case("cuda", cuda_calls, rows, 128256)
